"""The requests about traced functions: lenses, their command, the linked views and the tree."""

import contextlib
import typing
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from jaxscope.server import graphs, lenses
from jaxscope.server.documents import Document, path_of
from jaxscope.server.explorer import views
from jaxscope.server.tracing.checks import Checks
from jaxscope.server.tracing.choices import write_choice
from jaxscope.server.tracing.explorer import Explorer
from jaxscope.server.tracing.subjects import Subject
from jaxscope.source.traces import IR


def register(
    server: LanguageServer,
    explorer: Explorer,
    checks: Checks,
    catch_up: Callable[[], Awaitable[None]],
    other_lenses: Callable[[Document], list[types.CodeLens]] = lambda _: [],
) -> None:
    async def about(params: Any, answer: Callable[[Subject], Awaitable[Any]]) -> dict[str, Any]:
        await catch_up()
        where, saved = getattr(params, "function", None), getattr(params, "saved", False) is True
        where = getattr(params, "line", None) if where is None else where
        if not isinstance(where, str | int):
            raise JsonRpcInvalidParams("expected a `function` or a `line`")
        reply: dict[str, Any] = {}
        try:
            subject = views.find_subject(
                explorer, _path(getattr(params, "uri", None)), where, saved
            )
            reply["function"] = subject.key
            return reply | await answer(subject)
        except views.Unavailable as reason:
            return reply | {"problem": str(reason)}

    @server.feature("jaxscope/listing")
    async def listing(params: Any) -> dict[str, Any]:
        ir, grad = getattr(params, "ir", "jaxpr"), getattr(params, "grad", False) is True
        if ir not in typing.get_args(IR):
            raise JsonRpcInvalidParams(f"`ir` must be one of {', '.join(typing.get_args(IR))}")
        return await about(params, lambda s: views.listing(explorer, s, typing.cast(IR, ir), grad))

    @server.feature("jaxscope/scopes")
    async def scopes(params: Any) -> dict[str, Any]:
        return await about(params, lambda subject: views.scopes(explorer, subject))

    @server.feature("jaxscope/signatures")
    async def signatures(params: Any) -> dict[str, Any]:
        async def answer(subject: Subject) -> dict[str, Any]:
            return lenses.signatures(subject)

        return await about(params, answer)

    @server.feature(types.TEXT_DOCUMENT_CODE_LENS)
    async def code_lenses(params: types.CodeLensParams) -> list[types.CodeLens] | None:
        await catch_up()
        workspace = server.client_capabilities.workspace
        if not (workspace and workspace.code_lens and workspace.code_lens.refresh_support):
            # This client would not ask again when the traces are done.
            await checks.settled()
        document = explorer.view.documents.open.get(params.text_document.uri)
        module = document and explorer.module(document.path)
        own = lenses.lenses(checks, document, module) if document and module else []
        if document is None:
            return []
        if module and explorer.has_views:
            # First, as a signature may fill the line.
            own = [*graphs.lenses(checks, document, module), *own]
        return [*lenses.compilations(explorer.view, document), *own, *other_lenses(document)]

    # pygls converts arguments to their annotated types, and on Python 3.10 `Any` is not one.
    @server.command(lenses.SET_ARGUMENTS)
    async def set_arguments(*arguments) -> None:  # noqa: ANN002
        uri, function, *chosen = (*arguments, None, None)[: max(len(arguments), 2)]
        if not isinstance(function, str) or any(
            type(c) not in (str, int, type(None)) for c in chosen
        ):
            raise JsonRpcInvalidParams("expected a URI, a function, and text, an index or null")
        await catch_up()
        try:
            subject = views.find_subject(explorer, _path(uri), function)
            choice = chosen[0] if chosen else await _ask(server, subject)
            write_choice(subject.root, subject.path, subject.key, choice)
        except (views.Unavailable, OSError) as error:
            message = f"jaxscope: cannot remember the arguments. {error}"
            server.window_show_message(types.ShowMessageParams(types.MessageType.Error, message))
        checks.schedule()


async def _ask(server: LanguageServer, subject: Subject) -> Any:
    """The protocol can offer a list, but cannot ask for text."""
    titles = [f"{n}: {text}" for n, text in enumerate(lenses.signatures(subject)["signatures"], 1)]
    message = "To type arguments, write `# jaxscope: args f32[8,3], 2` above the `def`."
    if len(titles) < 2:
        server.window_show_message(types.ShowMessageParams(types.MessageType.Info, message))
        return subject.choice
    actions = [types.MessageActionItem(title) for title in titles]
    picked = await server.window_show_message_request_async(
        types.ShowMessageRequestParams(
            types.MessageType.Info, f"Pick a signature. {message}", actions
        )
    )
    with contextlib.suppress(ValueError):
        return titles.index(picked.title if picked else "")
    return subject.choice


def _path(uri: Any) -> Path:
    if not isinstance(uri, str) or (path := path_of(uri)) is None:
        raise JsonRpcInvalidParams("expected the URI of a file")
    return path.resolve()
