"""The answers to `jaxscope/listing` and `jaxscope/scopes`, behind the linked views and the tree."""

import asyncio
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxscope.model.programs import Work
from jaxscope.model.spelling import spell_bytes, spell_flops
from jaxscope.server.explorer import facts
from jaxscope.server.explorer.functions import UNTRUSTED, how_to_allow_more
from jaxscope.server.explorer.listings import heading, listing_of
from jaxscope.server.tracing.explorer import Explorer
from jaxscope.server.tracing.subjects import Subject
from jaxscope.source.functions import read_module
from jaxscope.source.traces import IR, Failure, spell_origins, spell_signature, syntax_error

_PATIENCE_FOR_A_VIEW = 6
"""Times that for a hover: a view is asked for on purpose, and closing it cancels its trace."""


class Unavailable(Exception):
    """There is nothing to show. The message says why, to the user."""


def find_subject(explorer: Explorer, path: Path, where: str | int, saved: bool = False) -> Subject:
    """`where` is a function's key, or a line from 0 inside it."""
    texts = {} if saved else explorer.view.documents.texts()
    try:
        module = read_module(path, texts)
    except SyntaxError as error:
        raise _unavailable(syntax_error(error, str(path))) from None
    except OSError as error:
        raise Unavailable(f"Cannot read {path.name}: {error.strerror}.") from None
    if isinstance(where, str):
        function = module.by_key.get(where)
        problem = f"{path.name} has no function `{where}`."
    else:
        around = [
            f for f in module.functions if f.first_line <= where + 1 <= (f.node.end_lineno or 0)
        ]
        lambdas = (f for f in module.lambdas if f.node.lineno == where + 1)
        function = around[-1] if around else next(lambdas, None)
        problem = "Put the cursor in a function."
    if function is None:
        raise Unavailable(problem)
    return replace(explorer.subject(path, module, function), texts=texts)


async def listing(explorer: Explorer, subject: Subject, ir: IR, grad: bool) -> dict[str, Any]:
    if (tracer := explorer.tracer) is None:
        raise Unavailable(UNTRUSTED)
    limits = replace(subject.limits, seconds=subject.limits.seconds * _PATIENCE_FOR_A_VIEW)
    request = subject.request(ir=ir, grad=grad, limits=limits)
    answer = await listing_of(subject, request, lambda r: tracer.trace(r, subject.key))
    if answer.failure:
        raise _unavailable(answer.failure)
    files = {file for chain in answer.sources for file, _ in chain}
    uris = {file: explorer.view.documents.uri_of(Path(file)) for file in files}
    return {
        "heading": heading(subject.function.node.name, answer),
        "text": answer.text,
        "sources": [[[uris[file], line - 1] for file, line in chain] for chain in answer.sources],
        "rows": answer.rows,
    }


@dataclass
class _Scope:
    first: Work
    flops: int = 0
    bytes: int = 0
    children: dict[str, "_Scope"] = field(default_factory=dict)


async def scopes(explorer: Explorer, subject: Subject) -> dict[str, Any]:
    if explorer.tracer is None:
        raise Unavailable(UNTRUSTED)
    if not await asyncio.to_thread(getattr, subject, "is_traceable"):
        raise Unavailable(f"`{subject.key}` does not use JAX.")
    answer = await explorer.tracer.trace(subject.request(ir="profile"), subject.key)
    if answer.failure:
        raise _unavailable(answer.failure)
    roots: dict[str, _Scope] = {}
    for work in (work for work in facts.both_passes(answer) if work.is_own):
        level = roots
        for name in _segments(work.stack):
            scope = level.setdefault(name, _Scope(work))
            scope.flops, scope.bytes = scope.flops + work.flops, scope.bytes + work.bytes
            level = scope.children

    def describe(level: dict[str, _Scope], above: str) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "stack": above + name,
                "cost": f"{spell_flops(scope.flops)}, {spell_bytes(scope.bytes)}",
                "backward": scope.first.backward,
                "uri": explorer.view.documents.uri_of(Path(scope.first.file)),
                "line": scope.first.line - 1,
                "children": describe(scope.children, f"{above}{name}/"),
            }
            for name, scope in level.items()
        ]

    lines = [spell_signature(subject.function.node.name, answer), spell_origins(answer.arguments)]
    lines += ["Includes the backward pass of its gradient."] if answer.gradient else []
    return {"heading": list(filter(None, lines)), "scopes": describe(roots, "")}


def _segments(stack: str) -> list[str]:
    """Split at each slash that is outside parentheses."""
    segments, depth = [""], 0
    for token in re.split(r"([()/])", stack):
        depth += (token == "(") - (token == ")")
        if token == "/" and depth <= 0:
            segments.append("")
        else:
            segments[-1] += token
    return segments


def _unavailable(failure: Failure) -> Unavailable:
    place = f" ({Path(failure.place.file).name}:{failure.place.line})" if failure.place else ""
    sentences = f"Cannot trace: {failure.message}{place}.", failure.help, how_to_allow_more(failure)
    return Unavailable(" ".join(filter(None, sentences)))
