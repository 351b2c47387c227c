"""How much of a loop is run: all of a short one, and of training the first steps and the last."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jaxscope.engine.hover.dry_run.unknown import UNKNOWN, Skip, known

_MAX_ROUNDS, _FIRST_ROUNDS = 128, 2
_SECONDS = 0.1
"""For the rounds after the first, of a loop that updates a state."""


class Loop:
    def __init__(
        self,
        items: Iterable[object],
        repeats: bool,
        counts: bool,
        failed: Callable[[], None],
        is_whole: bool = False,
    ) -> None:
        """It `repeats` if it updates a state, and `counts` if its variable may pick a shape."""
        self._items, self._repeats, self._counts, self._failed = items, repeats, counts, failed
        self._is_whole = is_whole
        self.skips_to_last = True
        self.has_gap = False
        """Whether rounds were left out since the last that began."""
        self._is_alike = True
        """Whether those would have done as the others did."""
        self._types: dict[str, object] = {}

    def __iter__(self) -> Iterator[object]:
        try:
            yield from self._rounds(known(self._items))
        except GeneratorExit:
            raise
        except BaseException:
            self._failed()
            self.lose_track()

    def lose_track(self) -> None:
        """There is no telling how it goes on."""
        self.has_gap, self._is_alike = True, False

    def note(self, name: str, value: object) -> object:
        """Of a variable that the loop changes, before each round and after the last."""
        before, now = self._types.get(name), _type_of(value)
        self._types[name] = now
        if not self.has_gap:
            return value
        return value if self._is_alike and now is not None and before == now else UNKNOWN

    def _rounds(self, items: Iterable[object]) -> Iterator[object]:
        is_range = type(items) is range
        is_long = is_range and len(items) > _MAX_ROUNDS  # pyright: ignore[reportArgumentType]
        rest, since, kinds = iter(items), 0.0, []
        for number, item in enumerate(rest):
            since = time.monotonic() if number <= _FIRST_ROUNDS else since
            kinds.append(_type_of(item, with_numbers=False))
            is_slow = self._repeats and time.monotonic() > since + _SECONDS
            is_enough = is_long or is_slow or number == _MAX_ROUNDS
            if number >= _FIRST_ROUNDS and is_enough and not self._is_whole:
                break
            self.has_gap = False
            yield item
        else:
            return
        self.has_gap = True
        if isinstance(items, range):
            self._is_alike = is_long or not self._counts
            yield from items[-1:] if self.skips_to_last else ()
        elif number < _MAX_ROUNDS:
            # Layers differ where batches do not.
            is_lazy = hasattr(items, "gi_frame") or type(items) is itertools.count
            others = () if is_lazy else itertools.islice(rest, _MAX_ROUNDS)
            kinds += (_type_of(other, with_numbers=False) for other in others)
            is_picked = self._counts or type(item) is int
            self._is_alike = all(kind == kinds[0] for kind in kinds) and (is_lazy or not is_picked)


def _type_of(value: object, with_numbers: bool = True) -> object:
    """What a later statement's shapes could depend on. None if it cannot be told."""

    def of_leaf(leaf: object) -> object:
        if leaf is UNKNOWN:
            return None
        if isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf.shape, leaf.dtype
        if type(leaf) is float or (type(leaf) is int and not with_numbers):
            return type(leaf)
        return leaf if type(leaf) in (int, bool, str) else id(leaf)

    try:
        leaves, structure = jax.tree.flatten(value)
        return str(structure), [of_leaf(leaf) for leaf in leaves]
    except (Exception, Skip):
        return None
