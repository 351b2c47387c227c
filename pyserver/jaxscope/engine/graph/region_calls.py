"""Running a call as far as a region, to learn that region's real arguments."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxscope.engine.graph.activity import Array
from jaxscope.engine.graph.regions import Region
from jaxscope.engine.ir.program import Atom, CannotExamine, Op, Program
from jaxscope.engine.ir.rewrite import EagerRule, rewrite


@dataclass(frozen=True)
class RegionCall:
    """One time that the call came to a region."""

    region: Region
    arguments: list[Array]
    iterations: tuple[int, ...]
    is_faulty: bool


def find_call(program: Program, arguments: Sequence[Array], regions: list[Region]) -> RegionCall:
    """The first with a result that is not finite, or else the first region's last."""
    if len(regions) > 1 or regions[0].is_nested:
        for region in regions:
            region.probe.inputs += region.results
    finder = _Finder(regions)
    with contextlib.suppress(_Found):
        rewrite(_needed_for(program, regions), arguments, finder)
    if finder.found is None:
        raise CannotExamine("the call reaches it only by way of a callback, or not at all")
    return finder.found


class _Found(Exception):
    pass


class _Finder(EagerRule):
    def __init__(self, regions: list[Region]) -> None:
        super().__init__()
        self._regions = {region.probe: region for region in regions}
        self.found: RegionCall | None = None

    def observe(self, op: Op, inputs: list[Array]) -> None:
        if (region := self._regions.get(op)) is None:
            return
        count = len(region.program.inputs)
        is_faulty = not all(np.isfinite(result).all() for result in inputs[count:])
        if is_faulty or self.found is None or self.found.region is region:
            self.found = RegionCall(region, inputs[:count], tuple(self.iterations), is_faulty)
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
