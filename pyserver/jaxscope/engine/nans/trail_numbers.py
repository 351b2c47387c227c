"""Between a piece's own numbering of trails and the run's: its sites become births and steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxscope.engine.ir.program import Atom, Op
from jaxscope.engine.nans import cause, propagation
from jaxscope.engine.nans.cause import TrailEvent, TrailKind
from jaxscope.engine.nans.origins import (
    ELEMENT_MASK,
    NO_TAG,
    Birth,
    CallInfo,
    Origins,
    Tags,
    Trail,
    TrailStep,
)
from jaxscope.engine.nans.piece_runs import InputTags, PieceResult
from jaxscope.model.findings import Pass
from jaxscope.model.spelling import spell_type

PASSES: tuple[Pass, ...] = ("forward", "tangent", "backward")
_KEPT_ELEMENTS = 4096


class TrailNumbers:
    """For one run of one piece."""

    def __init__(self, origins: Origins, inputs: dict[Atom, Tags]) -> None:
        self._origins = origins
        starts = {tag & ~ELEMENT_MASK for tags in inputs.values() for tag in tags.firsts}
        self.kinds: dict[int, TrailKind] = {}
        self._starts: dict[int, int] = {}
        """For each of the piece's trails, the run's tag for element 0."""
        births: dict[Birth, int] = {}
        for start in sorted(starts)[: cause.MAX_TRAILS // 2]:
            trail = origins.trail(start)
            birth = trail.birth
            given = None if birth.kind != "given" else "named" if birth.name else "literal"
            number = births.setdefault(birth, -1 - len(births))
            kind = TrailKind(trail.nan, PASSES.index(trail.pass_), given, number)
            self._starts[own := cause.trail_of(kind, len(self.kinds))] = start
            self.kinds[own] = kind
        self.given = {atom: self._given(tags) for atom, tags in inputs.items()}

    def _given(self, tags: Tags) -> InputTags:
        firsts = tags.firsts if tags.each is not None else (tags.first(True), tags.first(False))
        own = self._own(np.array(firsts))
        elements = {
            int(tag >> propagation.ELEMENT_BITS): tag & cause.ELEMENT_MASK
            for tag in own[own != propagation.NO_TAG]
        }
        if isinstance(tags.each, np.ndarray):
            return InputTags(elements, self._own(tags.each))
        choices = None if tags.each is None else self._own(np.array(tags.choices))
        return InputTags(elements, tags.each, choices)

    def _own(self, tags: np.ndarray) -> np.ndarray:
        own = np.full(tags.shape, propagation.NO_TAG, np.int32)
        starts = tags & ~ELEMENT_MASK
        for trail, start in self._starts.items():
            own = np.where(
                starts == start, tags & cause.ELEMENT_MASK | trail << propagation.ELEMENT_BITS, own
            )
        return own.astype(np.int32)

    def add(
        self,
        site: TrailEvent,
        record: dict[str, Any],
        kinds: dict[int, TrailKind],
        now: "BirthContext",
    ) -> list[int]:
        """Returns a tag of each trail that is born there."""
        origins = self._origins
        parent = origins.trail(self._starts[site.parent]) if site.parent in self._starts else None
        if site.event in ("became NaN", "entered derivative"):
            if parent:
                (own,) = site.trails
                operands, zeros = tuple(x[()] for x in record["operands"]), bool(record["zeros"])
                steps = [TrailStep(site.event, site.op, now.call, operands, zeros)] * int(
                    record["is_there"]
                )
                later = replace(parent, nan=kinds[own].nan, pass_=PASSES[kinds[own].pass_])
                self._starts[own] = origins.add(replace(later, steps=(*parent.steps, *steps)))
            return []
        if (birth := _birth(site, record, parent and parent.birth, now)) is None:
            return []
        tags = []
        for own in site.trails:
            nan = kinds[own].nan
            self._starts[own] = origins.add(Trail(birth, nan, PASSES[kinds[own].pass_]))
            elements = birth.elements[np.isnan(birth.results) == nan]
            tags += [self._starts[own] + int(element) for element in elements[:1]]
        return tags

    def tags_of(self, found: PieceResult, atom: Atom) -> Tags | None:
        if not found.tags or atom not in found.tags:
            return None
        own, choice = found.tags[atom]
        tags = self._of_run(np.array(own, np.int32))
        if not isinstance(own, list):
            return Tags.of(tags)
        firsts = tuple(sorted(int(tag) for tag in tags if tag != NO_TAG))
        return Tags(firsts, choice, tuple(map(int, tags))) if firsts else None

    def _of_run(self, own: np.ndarray) -> np.ndarray:
        tags, trails = np.full(own.shape, NO_TAG), own >> propagation.ELEMENT_BITS
        for trail in map(int, np.unique(trails)):
            if (start := self._starts.get(trail)) is not None:
                names_element = self._origins.trail(start).birth.index is None
                elements = (own & cause.ELEMENT_MASK).astype(np.int64) * names_element
                tags = np.where(trails == trail, start + elements, tags)
        return tags


@dataclass(frozen=True)
class BirthContext:
    call: CallInfo
    iterations: tuple[int, ...]
    is_fused: bool
    arguments: Callable[[Op], dict[str, dict[str, Any]]]
    sharding: Callable[[TrailEvent], Any]


def _birth(
    site: TrailEvent, record: dict[str, Any], parent: Birth | None, now: BirthContext
) -> Birth | None:
    op, aval = site.op, site.op.outputs[site.position].aval
    kind: Any = "fusion" if now.is_fused and site.event == "computed" else site.event
    birth = Birth(kind, op, now.call, None, parent, now.iterations, aval.shape, aval.dtype)
    if "mask" in record:
        elements = np.flatnonzero(record["mask"])
        birth.count, kept = elements.size, elements[:_KEPT_ELEMENTS]
    else:
        birth.count, kept = int(record["count"]), np.zeros(1, int)
        birth.index = tuple(map(int, record["index"]))
    if not birth.count:
        return None
    birth.elements, birth.results = kept, np.ravel(record["result"])[kept]
    birth.operands = [np.ravel(x)[kept] for x in record["operands"]]
    birth.ranges = [_range(x.aval, ends) for x, ends in zip(op.inputs, record["ranges"])]
    birth.arguments, birth.sharding = now.arguments(op), now.sharding(site)
    return birth


def _range(aval: Any, ends: Sequence[Any]) -> tuple[str, float, float]:
    low, high = map(float, ends or (np.nan, np.nan))
    return spell_type(aval.dtype.name, aval.shape), low, high
