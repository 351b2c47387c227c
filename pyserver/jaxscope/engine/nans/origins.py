"""Where each non-finite element came from.

Every such element has a tag: an integer that names its trail, and the element of the trail's birth
that it descends from. Tags are ordered by blame, so when several meet, the smallest goes on.
"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.places import Place
from jaxscope.engine.ir.program import Op
from jaxscope.model.findings import Pass

NO_TAG = np.iinfo(np.int64).max
_ELEMENT_BITS, _TRAIL_BITS = 34, 26
ELEMENT_MASK = (1 << _ELEMENT_BITS) - 1

Tags = np.ndarray
"""int64, shaped like the value, and `NO_TAG` where that is finite."""


@dataclass(frozen=True)
class CallInfo:
    """The call under examination."""

    caller: Place | None
    function: str | None
    number: int | None
    serial: int = 0
    """Its position among all of the run's calls."""
    shard: int | None = None
    """Set when copies of this one shard stand in for all of its arguments' others."""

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
    elements: Any = None
    """Sorted flat indices of some of the elements born, for which the next two hold values."""
    results: Any = None
    operands: list[Any] = field(default_factory=list)
    """Empty unless the op is elementwise."""
    ranges: list[tuple[str, float, float]] = field(default_factory=list)
    """Otherwise, each operand's type, minimum and maximum."""
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By function and parameter, each small argument with the axes of its `vmap` lanes."""
    skips_calls: bool = False
    """It is taken to have come through calls that were not examined."""
    serial: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True, eq=False)
class Step:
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
    steps: tuple[Step, ...] = ()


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

    def extend(self, trail: Trail, step: Step, nan: bool, pass_: Pass) -> int:
        return self.add(replace(trail, nan=nan, pass_=pass_, steps=(*trail.steps, step)))

    def trail(self, tag: int) -> Trail:
        return self._trails[_number_of(tag)]

    def hold(self, tags: Tags, holder: object) -> None:
        """Have `prune` keep these tags' trails while `holder` lives."""
        self._held[holder] = set(map(_number_of, first_of_each_trail(tags)))

    def prune(self) -> set[Birth]:
        """Call this between examinations. Returns the births that remain."""
        self._trails = {n: self._trails[n] for held in list(self._held.values()) for n in held}
        return {trail.birth for trail in self._trails.values()}

    def births(self, arrays: Iterable[Tags | None]) -> set[Birth]:
        """The births that these tags lead back to, leaving out given values."""
        tags = (tag for tags in arrays if tags is not None for tag in first_of_each_trail(tags))
        return {birth for tag in tags if (birth := self.trail(tag).birth).kind != "given"}

    def given(self, value: Any, birth: Birth) -> Tags | None:
        """Tags for a value that came from outside."""
        host = non_finite(value)
        if host is None:
            return None
        tags = np.full(host.shape, NO_TAG)
        for nan, mask in ((False, np.isinf(host)), (True, np.isnan(host))):
            if mask.any():
                tags[mask] = self.add(Trail(birth, nan, "forward")) + np.flatnonzero(mask)
        return tags


def _number_of(tag: int) -> int:
    return (int(tag) >> _ELEMENT_BITS) & ((1 << _TRAIL_BITS) - 1)


def first_of_each_trail(tags: Tags) -> list[int]:
    """The smallest tag of each trail that is present, in order."""
    present = np.unique(tags[tags != NO_TAG])
    _, firsts = np.unique(present >> _ELEMENT_BITS, return_index=True)
    return [int(tag) for tag in present[firsts]]


def same_trail(tags: Tags, tag: int) -> Any:
    return (tags >> _ELEMENT_BITS) == (tag >> _ELEMENT_BITS)


def is_inexact(value: Any) -> bool:
    dtype = value.dtype
    if dtype not in _inexact:
        _inexact[dtype] = jnp.issubdtype(dtype, np.inexact)
    return _inexact[dtype]


_inexact: dict[Any, bool] = {}


def non_finite(value: Any) -> np.ndarray | None:
    """`value` on the host if it has a NaN or an infinity, or else None."""
    if value is None or not is_inexact(value):
        return None
    host = np.asarray(value)
    return None if np.isfinite(host).all() else host
