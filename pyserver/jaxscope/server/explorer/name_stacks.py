"""The answer to `jaxscope/scopes`: a function's name stacks as a tree, with their costs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from jaxscope.model.programs import Work
from jaxscope.model.spelling import spell_bytes, spell_flops
from jaxscope.server.explorer import line_profiles
from jaxscope.server.explorer.lookup import UNTRUSTED, Unavailable, cannot_trace
from jaxscope.server.state import State
from jaxscope.server.tracing.targets import Target
from jaxscope.source.listings import split_scopes
from jaxscope.source.traces import spell_origins, spell_signature


class Node(TypedDict):
    name: str
    stack: str
    cost: str
    backward: bool
    uri: str
    line: int
    children: list["Node"]


class Tree(TypedDict):
    heading: list[str]
    scopes: list[Node]


@dataclass
class _Scope:
    first: Work
    flops: int = 0
    bytes: int = 0
    is_partial: bool = False
    children: dict[str, "_Scope"] = field(default_factory=dict)


async def tree(state: State, target: Target) -> Tree:
    if state.tracer is None:
        raise Unavailable(UNTRUSTED)
    if not await target.can_trace():
        raise Unavailable(f"`{target.key}` does not use JAX.")
    answer = await state.tracer.trace(target.request(ir="profile"), target.key)
    if answer.failure:
        raise cannot_trace(answer.failure)
    roots: dict[str, _Scope] = {}
    for work in (work for work in line_profiles.both_passes(answer) if work.is_own):
        level = roots
        for name in split_scopes(work.stack):
            scope = level.setdefault(name, _Scope(work))
            scope.flops, scope.bytes = scope.flops + work.flops, scope.bytes + work.bytes
            scope.is_partial |= work.is_partial
            level = scope.children

    def describe(level: dict[str, _Scope], above: str) -> list[Node]:
        return [
            {
                "name": name,
                "stack": above + name,
                "cost": f"{spell_flops(scope.flops, scope.is_partial)}, {spell_bytes(scope.bytes)}",
                "backward": scope.first.backward,
                "uri": state.documents.uri_of(Path(scope.first.file)),
                "line": scope.first.line - 1,
                "children": describe(scope.children, f"{above}{name}/"),
            }
            for name, scope in level.items()
        ]

    lines = [spell_signature(target.function.node.name, answer), spell_origins(answer.arguments)]
    lines += ["Includes the backward pass of its gradient."] if answer.gradient else []
    return {"heading": list(filter(None, lines)), "scopes": describe(roots, "")}
