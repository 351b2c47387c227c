"""A blind search for arguments, led by how each guess fails."""

import heapq
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxscope.engine.hover.abstract import array, is_traced
from jaxscope.engine.hover.failures import lines_of
from jaxscope.engine.hover.options import SIZE, Slot, template
from jaxscope.source.usage import Usage

_IMAGES = ((28, 1), (32, 3), (64, 3), (224, 3), (84, 4))
"""The side and the channels of the usual data sets. A dense layer after convolutions needs one."""


Model = Literal["vectors", "images"] | None
"""What the module takes whose method is called, if there is one."""


class Parameter(NamedTuple):
    usage: Usage
    annotation: str = ""
    is_setting: bool = False
    """As against data: it is static, or a constructor's."""
    is_optional: bool = False
    """Its default is None, which it keeps unless an error names it."""
    made: object = None
    """Its template, if it is an object of the user's."""


@dataclass
class LastFailure:
    """How the latest guess failed. Whoever tries it fills this in before asking for the next."""

    progress: list[int] = field(default_factory=list)
    """The user's lines that the trace had reached, outermost first."""
    message: str = ""

    def note(self, error: Exception) -> None:
        self.progress = [span.line for span in lines_of(error)]
        self.message = str(error).strip().split("\n\n")[0]


class _Guess(NamedTuple):
    choice: tuple[int, ...]
    """An option for each slot."""
    size: int
    axes: Literal["all", "last", "first"] = "last"
    """Those that have `size`. The others have `SIZE`."""
    side: int = SIZE


def templates(parameters: Sequence[Parameter]) -> dict[str, object]:
    return {
        p.usage.name: p.made or template(p.usage, p.annotation, p.is_setting) for p in parameters
    }


def guesses(
    parameters: Sequence[Parameter],
    sizes: list[int],
    feedback: LastFailure,
    model: Model = None,
) -> Iterator[dict[str, object]]:
    """`sizes` are those of the arguments that are known."""
    needed = [each for each in parameters if not each.is_optional]
    while True:
        for guess in _search(templates(needed), sizes, feedback, model):
            yield guess
            left_out = {p.usage.name: p for p in parameters if p.usage.name not in guess}
            named = [left_out[w] for w in re.findall(r"\w+", feedback.message) if w in left_out]
            if named:
                needed += named[:1]
                break
        else:
            return


def _search(
    template: dict[str, object], sizes: list[int], feedback: LastFailure, model: Model
) -> Iterator[dict[str, object]]:
    """Each guess differs in one respect from an earlier one. Those that got furthest go first."""
    slots, structure = jax.tree.flatten(template)
    slots = [slot if isinstance(slot, Slot) else Slot([slot]) for slot in slots]
    is_for_module, has_images = model is not None, model == "images"
    first_size = sizes[0] if sizes else SIZE
    ranks = (4, 3, 2) if has_images else (1, 2, 3) if is_for_module else (1, 2, 0, 3)
    axes = "last" if is_for_module else "all"
    seeds = [_Guess((0,) * len(slots), first_size, axes)] * (not has_images)
    seeds += [_Guess(_all_of_rank(slots, rank), first_size, axes) for rank in ranks]
    for side, channels in _IMAGES if has_images else ():
        seeds.append(_Guess(_all_of_rank(slots, 4), channels, "last", side))
        seeds.append(_Guess(_all_of_rank(slots, 3), channels, "first", side))
    queue = [([-math.inf], order, seed) for order, seed in enumerate(seeds)]
    tried: set[object] = set()
    while queue:
        *_, guess = heapq.heappop(queue)
        choice = guess.choice
        leaves = [_sized(slot.options[i], guess, slot) for slot, i in zip(slots, choice)]
        shapes = (leaf if type(leaf) is int else getattr(leaf, "shape", None) for leaf in leaves)
        if (key := (choice, *shapes)) in tried:
            continue
        tried.add(key)
        yield structure.unflatten(leaves)
        furthest_first: list[float] = [*(-line for line in feedback.progress), 0]
        # An error about shapes names the sizes that the function's constants have.
        spelt = " ".join(re.findall(r"[(\[][\d, ]+[)\]]", feedback.message))
        wanted = [n for n in map(int, re.findall(r"\d+", spelt)) if n > 1]
        named = [n for n in map(int, re.findall(r"\b\d{1,4}\b", feedback.message)) if n > 1]
        for size in {*wanted, *named, *sizes}:
            # A layer's weights demand the size of one axis alone.
            for axes in ("last", "all", "first") if sizes else ("all",):
                cost = sum(choice) + (axes == "first") + 3 * (size not in (*wanted, *sizes))
                heapq.heappush(queue, (furthest_first, cost, _Guess(choice, size, axes)))
        for at, slot in enumerate(slots):
            for option in range(len(slot.options)):
                changed = (*choice[:at], option, *choice[at + 1 :])
                heapq.heappush(
                    queue, (furthest_first, sum(changed), guess._replace(choice=changed))
                )


def _all_of_rank(slots: list[Slot], rank: int) -> tuple[int, ...]:
    """All arrays alike, which is what elementwise code wants."""
    return tuple(
        next((i for i, o in enumerate(slot.options) if is_traced(o) and o.ndim == rank), 0)
        if is_traced(slot.options[0]) and not slot.is_sure
        else 0
        for slot in slots
    )


def _sized(option: object, guess: _Guess, slot: Slot) -> object:
    if slot.is_width and type(option) is int and option == SIZE:
        return guess.size
    if not is_traced(option) or not option.ndim:
        return option
    if guess.axes != "all" and jnp.issubdtype(option.dtype, jnp.integer):
        return option  # Tokens have no width.
    if guess.axes == "all":
        return array(option.dtype, *[guess.size] * option.ndim)
    others = [SIZE] * (option.ndim - 3) + [guess.side] * min(option.ndim - 1, 2)
    shape = [*others, guess.size] if guess.axes == "last" else [guess.size, *others]
    return array(option.dtype, *shape)
