"""Running a call as far as a region, to learn that region's real arguments."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxscope.engine.gradients.interpreter import Cell, Interpreter
from jaxscope.engine.graph.regions import Region
from jaxscope.engine.ir.program import Atom, CannotExamine, Op, Program


@dataclass(frozen=True)
class Visit:
    """One time that the call came to a region."""

    region: Region
    arguments: list[Any]
    iterations: tuple[int, ...]
    is_faulty: bool


def visit(program: Program, arguments: Sequence[Any], regions: list[Region]) -> Visit:
    """The first with a result that is not finite, or else the first region's last."""
    if len(regions) > 1 or regions[0].is_nested:
        for region in regions:
            region.probe.inputs += region.results
    visitor = _Visitor(regions)
    with contextlib.suppress(_Found):
        visitor.run(_needed_for(program, regions), [Cell(value) for value in arguments])
    if visitor.found is None:
        raise CannotExamine("the call reaches it only by way of a callback, or not at all")
    return visitor.found


class _Found(Exception):
    pass


class _Visitor(Interpreter[None]):
    def __init__(self, regions: list[Region]) -> None:
        super().__init__()
        self._regions = {region.probe: region for region in regions}
        self.found: Visit | None = None

    def track(self, op: Op, inputs: list[Cell[None]], outputs: list[Any]) -> list[Cell[None]]:
        return [Cell(output) for output in outputs]

    def stack(self, cells: Sequence[Cell[None]]) -> None:
        return None

    def observation(self, op: Op, inputs: list[Cell[None]]) -> None:
        if (region := self._regions.get(op)) is None:
            return
        values, count = [cell.value for cell in inputs], len(region.program.inputs)
        is_faulty = not all(np.isfinite(result).all() for result in values[count:])
        if is_faulty or self.found is None or self.found.region is region:
            self.found = Visit(region, values[:count], tuple(self.iterations), is_faulty)
        if is_faulty:
            raise _Found


def _needed_for(program: Program, regions: list[Region]) -> Program:
    probes = {region.probe for region in regions}
    needed: set[Atom] = set()
    ops = []
    for op in reversed(program.ops):
        holds_probe = any(inner in probes for inner in Program([], [op]).walk())
        if holds_probe or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            ops.append(op)
    return replace(program, ops=ops[::-1], outputs=[], compiled={})
