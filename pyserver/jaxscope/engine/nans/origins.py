"""Where each non-finite element came from.

Every such element has a tag: an integer that names its trail, and the element of the trail's birth
that it descends from. Tags are ordered by blame, so when several meet, the smallest goes on.
"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from jaxscope.engine.ir.places import Place
from jaxscope.engine.ir.program import Op
from jaxscope.model.findings import Pass

NO_TAG = np.iinfo(np.int64).max
_ELEMENT_BITS, _TRAIL_BITS = 34, 26
ELEMENT_MASK = (1 << _ELEMENT_BITS) - 1


@dataclass(frozen=True, eq=False)
class Tags:
    """Of one value. An element that `each` says nothing of has the first tag of its own kind."""

    firsts: tuple[int, ...]
    """The smallest tag of each trail, in order."""
    each: Any = None
    """Broadcasts to the value's shape. On the host it holds tags, and on a device, where it takes
    a byte for each element, positions in `choices`."""
    choices: tuple[int, ...] = ()
    slices: tuple[tuple[range, "Tags"], ...] = ()
    """For a large value that a loop stacked, those of its iterations."""

    @classmethod
    def of(cls, each: np.ndarray) -> "Tags | None":
        firsts = first_of_each_trail(each)
        return cls(tuple(firsts), each) if firsts else None

    @property
    def has_nan(self) -> bool:
        return is_nan_tag(self.firsts[0])

    def first(self, nan: bool) -> int:
        return next((tag for tag in self.firsts if is_nan_tag(tag) == nan), NO_TAG)

    def on(self, value: np.ndarray) -> np.ndarray:
        """The tag of each element of a value on the host, and `NO_TAG` where it has none."""
        is_nan = np.isnan(value)
        tags = np.where(is_nan, self.first(True), self.first(False))
        if isinstance(self.each, np.ndarray):
            fits = (self.each != NO_TAG) & (is_nan_tag(self.each) == is_nan)
            tags = np.where(fits, self.each, tags)
        return np.where(np.isfinite(value), NO_TAG, tags)

    def of_kinds(self, nans: int, infs: int) -> "Tags | None":
        """For a value that has so many of each."""
        firsts = tuple(tag for tag in self.firsts if (nans if is_nan_tag(tag) else infs))
        return replace(self, firsts=firsts) if firsts else None

    def explains(self, nans: int, infs: int) -> bool:
        return all(self.first(nan) != NO_TAG for nan, n in ((True, nans), (False, infs)) if n)


@dataclass(slots=True)
class Tagged:
    value: Any
    """None when it depends on a callback, and only its type when it is not worth its memory."""
    tags: Tags | None = None


@dataclass(frozen=True)
class CallInfo:
    """The call under examination."""

    caller: Place | None
    function: str | None
    number: int | None
    serial: int = 0
    """Its position among all of the run's calls."""

    @property
    def stack(self) -> tuple[Any, ...]:
        """The name stack under which it was made."""
        return self.caller.stack if self.caller else ()


@dataclass(eq=False)
class Birth:
    kind: Literal["computed", "given", "data", "fusion"]
    """`given` is a literal or an argument that was already non-finite: a mask, and no fault.
    `data` is a given NaN at the first operation that computed with it."""
    op: Op | None
    call: CallInfo
    name: str | None = None
    """For a given argument, its pytree path."""
    parent: "Birth | None" = None
    """The given value that this one came from."""
    iterations: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: Any = None
    count: int = 0
    index: tuple[int, ...] | None = None
    """Of the one element that is known, when the result is large. Its tags then name none."""
    sharding: Any = None
    """Of the result, in a job of several processes."""
    elements: Any = None
    """Sorted flat indices of some of the elements born, for which the next two hold values."""
    results: Any = None
    operands: list[Any] = field(default_factory=list)
    """Empty unless the op is elementwise."""
    ranges: list[tuple[str, float, float]] = field(default_factory=list)
    """Otherwise, each operand's type, minimum and maximum."""
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By function and parameter, each small argument with the axes of its `vmap` lanes."""
    came_out: Any = None
    """Its call, and the first result of that which it reached."""
    spoilt_lanes: tuple[dict[int, int | None], int] | None = None
    """Those of the outermost `vmap` in which its loop gave NaN, and how many there are in all.
    Each has the iteration from which the loop's stacked results are NaN, if there are any."""
    skips_calls: bool = False
    """It is taken to have come through calls that were not examined."""
    has_drifted: bool = False
    """Its call gave other results when it was run again, as a long loop may from rounding."""
    serial: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True, eq=False)
class TrailStep:
    """A turn in a trail, worth telling."""

    kind: Literal["became NaN", "entered derivative"]
    op: Op
    call: CallInfo
    operands: tuple[Any, ...]
    meets_only_zeros: bool
    """What it is multiplied by is zero, as the gradient of a value that was masked is."""


@dataclass(frozen=True, eq=False)
class Trail:
    birth: Birth
    nan: bool
    pass_: Pass
    steps: tuple[TrailStep, ...] = ()


class Origins:
    """All the trails of a run."""

    def __init__(self) -> None:
        self._trails: dict[int, Trail] = {}
        self._numbers = itertools.count()
        self._held: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()

    def add(self, trail: Trail) -> int:
        """The trail's tag, for element 0 of its birth."""
        self._trails[number := next(self._numbers)] = trail
        blame = 2 * (not trail.nan) + (trail.birth.kind == "given")
        return ((blame << _TRAIL_BITS) | number) << _ELEMENT_BITS

    def explaining(self, tags: Tags, nans: int, infs: int) -> Tags | None:
        """Have `tags` speak for a value of these counts, though they have only the other kind."""
        if not tags.explains(nans, infs):
            first = min(tags.firsts, key=lambda tag: self.trail(tag).birth.kind == "given")
            trail = self.trail(first)
            other = self.add(replace(trail, nan=not trail.nan)) + (first & ELEMENT_MASK)
            tags = replace(tags, firsts=tuple(sorted((*tags.firsts, other))))
        return tags.of_kinds(nans, infs)

    def trail(self, tag: int) -> Trail:
        return self._trails[number_of(tag)]

    def hold(self, tags: Tags, holder: object) -> None:
        """Have `prune` keep these tags' trails while `holder` lives."""
        self._held[holder] = set(map(number_of, tags.firsts))

    def prune(self) -> set[Birth]:
        """Call this between examinations. Returns the births that remain."""
        self._trails = {n: self._trails[n] for held in list(self._held.values()) for n in held}
        return {trail.birth for trail in self._trails.values()}

    def births(self, several: Iterable[Tags | None]) -> set[Birth]:
        """The births that these tags lead back to, leaving out given values."""
        tags = (tag for tags in several if tags for tag in tags.firsts)
        return {birth for tag in tags if (birth := self.trail(tag).birth).kind != "given"}

    def given(self, nans: int, infs: int, birth: Birth) -> Tags | None:
        """Tags for a value that came from outside."""
        kinds = [nan for nan, count in ((True, nans), (False, infs)) if count]
        return (
            Tags(tuple(self.add(Trail(birth, nan, "forward")) for nan in kinds)) if kinds else None
        )


def is_nan_tag(tag: Any) -> Any:
    return tag >> (_ELEMENT_BITS + _TRAIL_BITS) < 2


def number_of(tag: int) -> int:
    return (int(tag) >> _ELEMENT_BITS) & ((1 << _TRAIL_BITS) - 1)


def first_of_each_trail(tags: np.ndarray) -> list[int]:
    """The smallest tag of each trail that is present, in order."""
    present = np.unique(tags[tags != NO_TAG])
    _, firsts = np.unique(present >> _ELEMENT_BITS, return_index=True)
    return [int(tag) for tag in present[firsts]]


def same_trail(tags: np.ndarray, tag: int) -> Any:
    return (tags >> _ELEMENT_BITS) == (tag >> _ELEMENT_BITS)
