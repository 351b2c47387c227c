"""The requests about one function: its listings, its name stacks and its arguments."""

import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from jaxscope.server.explorer import arguments, name_stacks
from jaxscope.server.explorer.listings import heading, listing_of
from jaxscope.server.explorer.lookup import UNTRUSTED, Unavailable, cannot_trace, find_target
from jaxscope.server.lsp import messages
from jaxscope.server.state import State
from jaxscope.server.tracing.targets import Target
from jaxscope.source.traces import IR

_PATIENCE_FOR_A_VIEW = 6
"""Times that for a hover: a view is asked for on purpose, and closing it cancels its trace."""

_Reply = Mapping[str, object]


class _Listing(TypedDict):
    heading: list[str]
    text: str | None
    sources: list[list[tuple[str, int]]]
    rows: Sequence[int]


def register(
    server: LanguageServer,
    state: State,
    catch_up: Callable[[], Awaitable[None]],
    on_arguments_chosen: Callable[[], None],
) -> None:
    async def about(
        params: messages.Params, answer: Callable[[Target], Awaitable[_Reply]]
    ) -> _Reply:
        await catch_up()
        where, saved = getattr(params, "function", None), getattr(params, "saved", False) is True
        where = getattr(params, "line", None) if where is None else where
        if not isinstance(where, str | int):
            raise JsonRpcInvalidParams("expected a `function` or a `line`")
        reply: dict[str, object] = {}
        try:
            target = find_target(state, getattr(params, "uri", None), where, saved)
            reply["function"] = target.key
            return {**reply, **await answer(target)}
        except Unavailable as reason:
            return {**reply, "problem": str(reason)}

    @server.feature("jaxscope/listing")
    async def listing(params: messages.Params) -> _Reply:
        ir, grad = getattr(params, "ir", "jaxpr"), getattr(params, "grad", False) is True
        if ir not in typing.get_args(IR):
            raise JsonRpcInvalidParams(f"`ir` must be one of {', '.join(typing.get_args(IR))}")
        return await about(
            params, lambda target: _listing(state, target, typing.cast(IR, ir), grad)
        )

    @server.feature("jaxscope/scopes")
    async def scopes(params: messages.Params) -> _Reply:
        return await about(params, lambda target: name_stacks.tree(state, target))

    @server.feature("jaxscope/signatures")
    async def signatures(params: messages.Params) -> _Reply:
        return await about(params, arguments.signatures)

    @server.feature("jaxscope/checkArguments")
    async def check_arguments(params: messages.Params) -> _Reply:
        text = str(getattr(params, "text", ""))
        return await about(params, lambda target: arguments.check(target, text))

    @messages.command(server, arguments.SET_ARGUMENTS)
    async def set_arguments(given: Sequence[object]) -> None:
        await catch_up()
        await arguments.set_arguments(server, state, given)
        on_arguments_chosen()


async def _listing(state: State, target: Target, ir: IR, grad: bool) -> _Listing:
    if (workers := state.tracer) is None:
        raise Unavailable(UNTRUSTED)
    limits = replace(target.limits, seconds=target.limits.seconds * _PATIENCE_FOR_A_VIEW)
    request = target.request(ir=ir, grad=grad, limits=limits)
    profile = state.overlay.runs.profile_of(target.path)
    answer = await listing_of(target, request, lambda r: workers.trace(r, target.key), profile)
    if answer.failure:
        raise cannot_trace(answer.failure)
    files = {file for chain in answer.sources for file, _ in chain}
    uris = {file: state.documents.uri_of(Path(file)) for file in files}
    return {
        "heading": heading(target.function.node.name, answer),
        "text": answer.text,
        "sources": [[(uris[file], line - 1) for file, line in chain] for chain in answer.sources],
        "rows": answer.rows,
    }
