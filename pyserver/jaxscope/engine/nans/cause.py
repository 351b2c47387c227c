"""Carrying a tag beside each non-finite element through a straight run of ops.

A tag names a trail and an element of that trail's birth. Where tags meet the smallest goes on, and
where a mask drops an element its tag goes with it. No value is changed, so the program takes the
path that it took. The same code runs on small arrays in NumPy, and is traced for large ones: the
census then says beforehand which trails may begin, and where.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import lax

from jaxscope.engine.ir.program import WITNESS, Atom, Op, is_inexact, is_small
from jaxscope.engine.nans import census as censuses
from jaxscope.engine.nans import propagation
from jaxscope.engine.nans.census import Census, Contains
from jaxscope.engine.nans.propagation import ELEMENT_BITS, NO_TAG

ELEMENT_MASK = (1 << ELEMENT_BITS) - 1
_NUMBER_BITS = 11
MAX_TRAILS = (1 << _NUMBER_BITS) - 1
MAX_FOCUSED = 64
_HANDS_ON = ("convert_element_type", "sort", WITNESS)


class TrailKind(NamedTuple):
    """What the rules need to know of a trail."""

    nan: bool
    pass_: int
    given: Literal["named", "literal"] | None
    birth: int
    """Equal for trails of one birth. For one in this run of ops, it is its site's position."""


class OpRole(NamedTuple):
    """What the rules need to know of an op's place."""

    pass_: int
    pass_of_birth: int
    chooses_failure: bool
    """It is how a library reports a failure, with a NaN of its own making."""
    chooses_out_of_support: bool


@dataclass
class TrailEvent:
    """Where a trail begins, or takes a turn."""

    op: Op
    position: int
    event: Literal["computed", "data", "became NaN", "entered derivative"]
    parent: int | None
    trails: list[int] = field(default_factory=list)


@dataclass
class ValueTags:
    """One value's tags."""

    trails: dict[int, Any]
    """Those that it may have. With no `tags` each has the first of its elements that is there."""
    tags: Any = None
    """None if a NaN can be of only one trail, and an infinity too."""


def is_nan_trail(trail: Any) -> Any:
    return trail >> _NUMBER_BITS < 2


def trail_of(kind: TrailKind, number: int) -> int:
    """In the order of blame: a NaN before an infinity, a computed one first, then the earliest."""
    return (2 * (not kind.nan) + bool(kind.given)) << _NUMBER_BITS | number


class TagPropagator:
    def __init__(
        self,
        xp: Any,
        kinds: dict[int, TrailKind],
        role_of: Callable[[Op], OpRole],
        census: Census,
        focus: Any = None,
    ) -> None:
        """`focus` says, for each site that is large, which of its elements to record, or -1."""
        self._xp, self._is_traced = xp, xp is not np
        self._role_of, self._census, self._focus = role_of, census, focus
        self.kinds = dict(kinds)
        self.marks: dict[Atom, ValueTags] = {}
        self.sites: list[TrailEvent] = []
        self.records: list[dict[str, Any]] = []
        """For each site, a few numbers. The arrays of a small birth are there whole."""
        self._turns: dict[tuple[int, bool, int], int] = {}

    def enter(self, atom: Atom, value: Any, elements: dict[int, Any], tags: Any) -> None:
        """For an input. Where `tags` has none, an element is of the first trail of its kind."""
        tags = None if tags is None and self._is_traced else self._filled(tags, elements, value)
        self.marks[atom] = ValueTags(elements, tags)

    def step(self, op: Op, values: Sequence[Any], results: Sequence[Any]) -> None:
        sources = censuses.sources(op, self._census)
        marks = [self.marks.get(x) if x in sources else None for x in op.inputs]
        incoming = sorted({trail for each in marks if each for trail in each.trails})
        for position, (var, y) in enumerate(zip(op.outputs, results)):
            if has := self._census.get(var):
                meeting = propagation.TaggedOp(self._xp, op, values, (), incoming, position, y)
                self.marks[var] = self._without_tags(meeting, marks, has) or self._with_tags(
                    meeting, marks, has
                )

    def _without_tags(
        self, m: propagation.TaggedOp, marks: list[ValueTags | None], has: Contains
    ) -> ValueTags | None:
        """Most of a large program only hands on a NaN from one place, which needs no arrays."""
        given = [each for each in marks if each]
        if (
            has & (Contains.NEW_NAN | Contains.NEW_INF)
            or not given
            or any(e.tags is not None for e in given)
        ):
            return None
        elements: dict[int, Any] = {}
        for trail, nan in self._outcomes(m.trails, has):
            if (later := self._next_trail(m, trail, nan)) is None:
                return None
            later = next((t for t in elements if self._are_alike(t, later)), later)
            own = [each.trails[trail] for each in given if trail in each.trails]
            elements[later] = reduce(self._xp.minimum, [*own, elements.get(later, own[0])])
        return ValueTags(elements) if _has_one_of_each_kind(elements) else None

    def _with_tags(
        self, m: propagation.TaggedOp, marks: list[ValueTags | None], has: Contains
    ) -> ValueTags:
        xp, y = self._xp, m.result
        m = replace(m, tags=[each and self.tags_of(each, x) for each, x in zip(marks, m.values)])
        inherited = tags = propagation.inherit(m)
        trails, first_site = set(), len(self.sites)
        for trail, nan in self._outcomes(m.trails, has):
            later = self._next_trail(m, trail, nan)
            mask = (inherited >> ELEMENT_BITS == trail) & (xp.isnan(y) == nan)
            if not self._is_traced and not mask.any():
                continue
            if later is None and self.kinds[trail].given:
                tags = self._tag_births_from_given(m, tags, mask, trail, nan, trails)
                continue
            later = self._add_step(m, mask, trail, nan) if later is None else later
            trails.add(later)
            if later != trail:
                tags = xp.where(mask, tags & ELEMENT_MASK | later << ELEMENT_BITS, tags)
        new = [
            nan
            for nan, flag in ((True, Contains.NEW_NAN), (False, Contains.NEW_INF))
            if flag in has
        ]
        born = ~xp.isfinite(y) & (inherited == NO_TAG)
        tags = self._tag_births(
            m, tags, born, new, TrailEvent(m.op, m.position, "computed", None), trails
        )
        elements = dict.fromkeys(sorted(trails), 0)
        if not self._is_traced:
            return ValueTags(elements, tags)
        mixes = m.op.name not in propagation.ELEMENTWISE and m.op.name not in propagation.MOVES
        if mixes:
            # The census cannot tell an op's own NaN from one that it was given.
            tags = self._filled(tags, elements, y)
        is_born = any(site.event in ("computed", "data") for site in self.sites[first_site:])
        had_tags = is_born or any(each and each.tags is not None for each in marks)
        # With one element no mask can choose among them, and with all of them none does.
        is_moot = Contains.ONE in has or (
            mixes and Contains.NOTHING_FINITE in has and not is_small(y)
        )
        if _has_one_of_each_kind(elements) and (is_moot or not had_tags):
            return ValueTags({trail: self._least(tags, trail) for trail in elements})
        return ValueTags(elements, tags)

    def _outcomes(self, trails: Sequence[int], has: Contains) -> list[tuple[int, bool]]:
        """Each trail, with whether it may be a NaN in the result."""
        kinds = [nan for nan, flag in ((False, Contains.INF), (True, Contains.NAN)) if flag in has]
        may_turn = Contains.NAN_FROM_INF in has
        return [
            (trail, nan)
            for trail in trails
            for nan in kinds
            if self.kinds[trail].nan == nan or not self._is_traced or (nan and may_turn)
        ]

    def _next_trail(self, m: propagation.TaggedOp, trail: int, nan: bool) -> int | None:
        """The trail that it goes on as, or None if a new one begins here."""
        kind, role, op = self.kinds[trail], self._role_of(m.op), m.op
        if kind.given and kind.nan:
            is_moved = op.name in propagation.MOVES or op.name in _HANDS_ON
            is_failure = role.chooses_failure and kind.given == "literal"
            return trail if is_moved and not is_failure else None
        if kind.given:
            return None if nan or role.chooses_out_of_support else trail
        pass_ = max(kind.pass_, role.pass_)
        if (nan, pass_) == (kind.nan, kind.pass_):
            return trail
        if not self._is_traced:
            return None
        # Each site costs time to compile, and a second of the same kind tells nothing new.
        for other in m.trails if nan != kind.nan else ():
            if self.kinds[other].nan == nan and self.kinds[other].birth == kind.birth:
                return self._next_trail(m, other, nan)
        return self._turns.get((trail, nan, pass_)) if nan == kind.nan else None

    def _add_step(self, m: propagation.TaggedOp, mask: Any, trail: int, nan: bool) -> int:
        kind = self.kinds[trail]
        pass_ = max(kind.pass_, self._role_of(m.op).pass_)
        if len(self.kinds) >= MAX_TRAILS:
            return trail
        later = self._turns[trail, nan, pass_] = self._add(kind._replace(nan=nan, pass_=pass_))
        event = "became NaN" if nan and not kind.nan else "entered derivative"
        self.sites.append(TrailEvent(m.op, m.position, event, trail, [later]))
        self.records.append(self._first_of(m, mask) | {"zeros": self._meets_only_zeros(m, mask)})
        return later

    def _tag_births_from_given(
        self, m: propagation.TaggedOp, tags: Any, mask: Any, trail: int, nan: bool, trails: set[int]
    ) -> Any:
        site = TrailEvent(m.op, m.position, "computed", None)
        if not self.kinds[trail].nan:
            site.parent = trail if nan else None
        elif m.op.name not in propagation.MOVES:
            site.event, site.parent = "data", trail
        else:
            # `where(isnan(x), nan, x)` only hands on the NaN that `x` had.
            for other in (other for other in m.tags if other is not None):
                earlier = mask & (other < tags)
                tags, mask = self._xp.where(earlier, other, tags), mask & ~earlier
            present = np.unique(tags >> ELEMENT_BITS) if not self._is_traced else m.trails
            trails.update(t for t in m.trails if t < trail and t in present)
        return self._tag_births(m, tags, mask, [nan], site, trails)

    def _tag_births(
        self,
        m: propagation.TaggedOp,
        tags: Any,
        mask: Any,
        kinds: list[bool],
        site: TrailEvent,
        trails: set[int],
    ) -> Any:
        xp, y = self._xp, m.result
        if not self._is_traced:
            kinds = [nan for nan in (True, False) if (mask & (np.isnan(y) == nan)).any()]
        if not kinds or len(self.kinds) + 2 > MAX_TRAILS:
            return tags
        elements = self._elements(y.shape)
        for nan in sorted(kinds):
            kind = TrailKind(nan, self._role_of(m.op).pass_of_birth, None, len(self.sites))
            site.trails.append(trail := self._add(kind))
            tags = xp.where(mask & (xp.isnan(y) == nan), elements | trail << ELEMENT_BITS, tags)
        trails.update(site.trails)
        self.records.append(self._birth_record(m, mask, elements))
        self.sites.append(site)
        return tags

    def _birth_record(self, m: propagation.TaggedOp, mask: Any, elements: Any) -> dict[str, Any]:
        xp, y = self._xp, m.result
        is_elementwise = m.op.name in propagation.ELEMENTWISE
        ranges = [] if is_elementwise else [_range(xp, x) for x in m.values[:3]]
        if is_small(y):
            operands = [xp.broadcast_to(x, y.shape) for x in m.values] if is_elementwise else []
            return {"mask": mask, "result": y, "operands": operands, "ranges": ranges}
        focus = self._focus[min(len(self.sites), MAX_FOCUSED)]
        record = self._first_of(m, mask & ((focus < 0) | (elements == focus)))
        return record | {"ranges": ranges, "count": mask.sum(dtype=np.uint32)}

    def _first_of(self, m: propagation.TaggedOp, mask: Any) -> dict[str, Any]:
        """Found by reductions, since flattening or indexing would gather a sharded array."""
        xp, index, is_there = self._xp, [], mask.any()
        for axis, length in enumerate(mask.shape):
            along = self._iota(mask.shape, axis)
            index.append(xp.where(mask, along, length).min())
            mask = mask & (along == index[-1])
        operands = m.values if m.op.name in propagation.ELEMENTWISE else ()
        result, *operands = (
            xp.where(mask, x, np.zeros((), x.dtype)).sum().astype(x.dtype)
            for x in (m.result, *operands)
        )
        return {"is_there": is_there, "index": index, "result": result, "operands": operands}

    def _meets_only_zeros(self, m: propagation.TaggedOp, mask: Any) -> Any:
        zeros = [x == 0 for x in m.values if is_inexact(x)]
        if m.op.name in propagation.ELEMENTWISE:
            return reduce(self._xp.logical_or, [(zero | ~mask).all() for zero in zeros])
        # Which elements meet is not known here, so a zero anywhere has the benefit of the doubt.
        return reduce(
            self._xp.logical_or, [z.any() for z in zeros], np.bool_(m.op.name in propagation.MOVES)
        )

    def tags_of(self, marks: ValueTags, value: Any) -> Any:
        return self._filled(None, marks.trails, value) if marks.tags is None else marks.tags

    def _filled(self, tags: Any, elements: dict[int, Any], value: Any) -> Any:
        xp, first = self._xp, {True: np.int32(NO_TAG), False: np.int32(NO_TAG)}
        for trail in sorted(elements, reverse=True):
            first[is_nan_trail(trail)] = self.tag(trail, elements[trail])
        is_nan = xp.isnan(value)
        filled = xp.where(is_nan, first[True], first[False])
        if tags is not None:
            fits = (tags != NO_TAG) & (is_nan_trail(tags >> ELEMENT_BITS) == is_nan)
            filled = xp.where(fits, tags, filled)
        return xp.where(xp.isfinite(value), NO_TAG, filled).astype(np.int32)

    def tag(self, trail: int, element: Any) -> Any:
        """An `element` of `NO_TAG` says that the trail is not there after all."""
        return self._xp.asarray(element | trail << ELEMENT_BITS, np.int32)

    def _least(self, tags: Any, trail: int) -> Any:
        return self._xp.where(tags >> ELEMENT_BITS == trail, tags & ELEMENT_MASK, NO_TAG).min(
            initial=NO_TAG
        )

    def _elements(self, shape: tuple[int, ...]) -> Any:
        """Each one's flat index, which in a large array wraps around."""
        elements = self._xp.zeros(shape, np.int32)
        for axis in range(len(shape)):
            elements = elements + self._iota(shape, axis) * (
                math.prod(shape[axis + 1 :]) & ELEMENT_MASK
            )
        return elements & ELEMENT_MASK

    def _iota(self, shape: tuple[int, ...], axis: int) -> Any:
        if self._is_traced:
            return lax.broadcasted_iota(np.int32, shape, axis)
        return np.indices(shape, np.int32, sparse=True)[axis]

    def _add(self, kind: TrailKind) -> int:
        trail = trail_of(kind, len(self.kinds))
        self.kinds[trail] = kind
        return trail

    def _are_alike(self, first: int, second: int) -> bool:
        return self.kinds[first] == self.kinds[second]


def _has_one_of_each_kind(trails: dict[int, Any]) -> bool:
    return len({is_nan_trail(trail) for trail in trails}) == len(trails)


def _range(xp: Any, x: Any) -> list[Any]:
    if not x.size or not (is_inexact(x) or np.dtype(getattr(x.dtype, "type", "O")).kind in "biu"):
        return []
    x = xp.abs(x) if xp.iscomplexobj(x) else x
    return [x.min(), x.max()]
