"""A blind search for arguments, led by names and by what the body does with each parameter."""

import collections
import heapq
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxscope.engine.hover.abstract import array, is_traced
from jaxscope.engine.hover.from_description import key_dtype
from jaxscope.source.functions import Function, Module, last_name
from jaxscope.source.usage import Usage, usage_of

SIZE = 4
"""One size for every dimension, so that most shapes agree."""

_KEY = re.compile(r"(\w+_)?(sub|prng_?|rng_?)?key|p?rng")
_INTEGERS = re.compile(r"(\w+_)?(labels?|targets?|tokens?|ids?|idx|index|indices|classes)")
_COUNT = re.compile(r"n|k|(n|num)_\w+|\w*(size|steps|dim|depth|width|length|order|degree|seed)")
_SCALAR = re.compile(r"lr|\w*(rate|eps|epsilon|alpha|beta|gamma|temperature|decay|scale)|dt|t")
_MATRIX = re.compile(r"[wW]\d?|[wW]_\w+|weights?\d?|kernel|matrix|[A-Z]")
_BIAS = re.compile(r"b\d?|b_\w+|bias")
_FUNCTION = re.compile(r"(\w+_)?(fn|fun|func)|activation")
_FLAG = re.compile(r"train|training|deterministic|(is|use|has)_\w+")


@dataclass(eq=False)
class _Slot:
    """A leaf to be guessed, with its candidates from the likeliest down."""

    options: list[object]


@dataclass
class LastFailure:
    """How the latest guess failed. Whoever tries it fills this in before asking for the next."""

    progress: list[int] = field(default_factory=list)
    """The user's lines that the trace had reached, outermost first."""
    message: str = ""


_Guess = tuple[tuple[int, ...], int]
"""An option for each slot, and the size of every dimension."""


def guesses(
    module: Module, function: Function, names: list[str], sizes: list[int], feedback: LastFailure
) -> Iterator[dict[str, object]]:
    """Values for the named parameters. `sizes` are those of the arguments that are known.

    Each guess differs in one respect from an earlier one, and those that got furthest go first.
    """
    annotations = {p.arg: last_name(p.annotation) for p in function.parameters if p.annotation}
    template = {
        name: _template(
            usage_of(module, function, name), annotations.get(name, ""), name in function.static
        )
        for name in names
    }
    slots, structure = jax.tree.flatten(template)
    first_size = sizes[0] if sizes else SIZE
    seeds = [(0,) * len(slots), *(_all_of_rank(slots, rank) for rank in (1, 2, 0, 3))]
    queue: list[tuple[list[float], int, _Guess]] = [
        ([-math.inf], order, (choice, first_size)) for order, choice in enumerate(seeds)
    ]
    tried: set[_Guess] = set()
    while queue:
        *_, guess = heapq.heappop(queue)
        if guess in tried:
            continue
        tried.add(guess)
        choice, size = guess
        yield structure.unflatten([_sized(s.options[i], size) for s, i in zip(slots, choice)])
        furthest_first: list[float] = [*(-line for line in feedback.progress), 0]
        # An error about shapes names the sizes that the function's constants have.
        shapes = " ".join(re.findall(r"[(\[][\d, ]+[)\]]", feedback.message))
        wanted = [n for n in map(int, re.findall(r"\d+", shapes)) if n > 1]
        for other in {*wanted, *sizes} if slots else ():
            heapq.heappush(queue, (furthest_first, sum(choice), (choice, other)))
        for at, slot in enumerate(slots):
            for option in range(len(slot.options)):
                changed = (*choice[:at], option, *choice[at + 1 :])
                heapq.heappush(queue, (furthest_first, sum(changed), (changed, size)))


def _all_of_rank(slots: list[_Slot], rank: int) -> tuple[int, ...]:
    """All arrays alike, which is what elementwise code wants."""
    return tuple(
        next((i for i, o in enumerate(slot.options) if getattr(o, "ndim", None) == rank), 0)
        for slot in slots
    )


def _sized(option: object, size: int) -> object:
    return array(option.dtype, *[size] * option.ndim) if is_traced(option) else option


def _template(usage: Usage, annotation: str = "", static: bool = False) -> object:
    if usage.keys:
        return {key: _template(part) for key, part in usage.keys.items()}
    if "called" in usage.uses or _FUNCTION.fullmatch(usage.name):
        return _Slot(list(_FUNCTIONS))
    fields = {name: part for name, part in usage.attributes.items() if not name.startswith("_")}
    if fields:
        record: type = collections.namedtuple("Guess", list(fields))  # pyright: ignore
        return record(*map(_template, fields.values()))
    if usage.items and "shape" not in usage.uses:
        return tuple(map(_template, usage.items))
    if (element := usage.element) and (element.keys or element.items or element.attributes):
        return [_template(element), _template(element)]
    return _Slot(_options(usage, annotation, static))


def _options(usage: Usage, annotation: str, static: bool) -> list[object]:
    name, uses = usage.name, usage.uses
    if "key" in uses or _KEY.fullmatch(name):
        return [array(key_dtype()), *_arrays(float, 1, 2)]
    if "axis" in uses or name == "axis":
        return [-1, 0]
    if "shape" in uses or name == "shape":
        return [(SIZE,), (SIZE, SIZE)]
    if annotation == "bool" or "flag" in uses or _FLAG.fullmatch(name):
        return [True, False]
    if annotation == "str":
        return [""]
    if annotation == "int" or "size" in uses or static:
        return [SIZE, 2, 1]
    if annotation == "float":
        return [*_arrays(float, 0), 0.5]
    if _COUNT.fullmatch(name):
        return [SIZE, *_arrays(float, 1, 2, 0), 1]
    if "index" in uses or _INTEGERS.fullmatch(name):
        return [*_arrays(int, 1), *_arrays(float, 1, 2), *_arrays(int, 2, 0), *_arrays(float, 3)]
    if "mask" in name:
        return [*_arrays(bool, 1, 2), *_arrays(float, 1, 2)]
    if _SCALAR.fullmatch(name):
        return [*_arrays(float, 0, 1, 2), 0.5]
    is_matrix = _MATRIX.fullmatch(name) or ("matrix" in uses and not _BIAS.fullmatch(name))
    ranks = (2, 1, 0, 3) if is_matrix else (1, 2, 0, 3)
    return [*_arrays(float, *ranks), *_arrays(int, 1, 2, 0), *_arrays(float, 4)]


def _arrays(kind: type, *ranks: int) -> list[jax.ShapeDtypeStruct]:
    return [array(jnp.result_type(kind), *itertools.repeat(SIZE, rank)) for rank in ranks]


def _first_argument(value: object, /, *args: object, **kwargs: object) -> object:
    return value


def _last_argument(*args: object, **kwargs: object) -> object:
    return args[-1]


_FUNCTIONS: tuple[Callable[..., object], ...] = (_first_argument, _last_argument)
