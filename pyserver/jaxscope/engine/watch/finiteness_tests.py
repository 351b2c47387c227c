"""Following the outcome of `isnan` and its kin, through `any` and the like, to where it is read."""

import weakref
from collections.abc import Sequence
from functools import partial

import jax

from jaxscope.engine.watch.records import Slot

_MAX_TESTED = 1000


class FinitenessTests:
    """An outcome is listed, with the results that were tested, for as long as it is alive."""

    def __init__(self) -> None:
        self._outcomes: dict[int, tuple[weakref.ref[jax.Array], list[Slot]]] = {}

    def note(self, outcomes: Sequence[jax.Array], tested: list[Slot]) -> None:
        for outcome in outcomes:
            forget = partial(self._outcomes.pop, id(outcome))
            self._outcomes[id(outcome)] = weakref.ref(outcome, forget), tested[-_MAX_TESTED:]

    def tested_by(self, array: object) -> Sequence[Slot]:
        found = self._outcomes.get(id(array))
        return found[1] if found and found[0]() is array else ()
