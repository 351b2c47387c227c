"""What a parameter may be, going by its name, its annotation and what the body does with it."""

import collections
import re
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxscope.engine.hover.abstract import array
from jaxscope.engine.hover.deferred import Deferred
from jaxscope.engine.hover.from_description import key_dtype
from jaxscope.source.usage import Usage

SIZE = 4
"""One size for every dimension, so that most shapes agree."""

_KEY = re.compile(r"(\w+_)?((sub|prng_?|rng_?)?key|p?rng)")
_INTEGERS = re.compile(r"(\w+_)?(labels?|targets?|tokens?|ids?|idx|index|indices|classes)")
_COUNT = re.compile(
    r"n|k|(n|num|d)_\w+|\w*(size|steps|dims?|depth|width|length|len|order|degree|seed|features"
    r"|channels|heads|layers|hidden|vocab|classes)|d(in|out|mid)|n[a-z]+s"
)
_FEW = re.compile(
    r"\w*(heads?|layers?|depth|blocks|groups|spatial_dims|ndim|stride|window|kernel)\w*"
)
_SCALAR = re.compile(r"lr|\w*(rate|eps|epsilon|alpha|beta|gamma|temperature|decay|scale)|dt|t")
_FRACTION = re.compile(r"p|\w*(dropout|drop|prob|momentum)\w*")
_MATRIX = re.compile(r"[wW]\d?|[wW]_\w+|weights?\d?|kernel|matrix|[A-Z]")
_BIAS = re.compile(r"b\d?|b_\w+|bias")
_FUNCTION = re.compile(r"(\w+_)?(fn|fun|func)|activation|act")
_FLAG = re.compile(r"train|training|deterministic|inference|decode|(is|use|has)_\w+")
_SEQUENCE = re.compile(r"([Ss]equence|[Tt]uple|[Ll]ist|Iterable)\[(.*)\]")
_SHAPE = re.compile(r"(\w+_)?(shape|sizes|strides|widths)")


@dataclass(eq=False)
class Slot:
    """A leaf to be guessed, with its candidates from the likeliest down."""

    options: list[object]
    is_sure: bool = False
    """Whether its name or its use tells its rank."""
    is_width: bool = False
    """Whether it is a constructor's number, which an error may ask to be another."""


def template(usage: Usage, annotation: str = "", is_setting: bool = False) -> object:
    """A pytree of slots."""
    annotation = re.sub(r"\b(typing|tp|collections\.abc)\.", "", annotation)
    if usage.name == "rngs" and "flax.nnx" in sys.modules:
        rngs = sys.modules["flax.nnx"].Rngs
        return Deferred("constructed", -(10**9), rngs, {"default": Slot([array(key_dtype())])})
    if annotation in ("str", "int", "bool") and (plain := _settings(usage, annotation, is_setting)):
        return Slot(plain, is_sure=True, is_width=is_setting)
    if usage.keys:
        return {key: template(part, "", is_setting) for key, part in usage.keys.items()}
    sequence = _SEQUENCE.search(annotation)
    is_called = "called" in usage.uses or _FUNCTION.fullmatch(usage.name)
    if is_called or re.match(r"(Optional\[)?Callable", annotation):
        return Slot([identity, last_argument, make_identity])
    if sequence and re.search("Callable|Module", sequence[2]):
        return [Slot([identity]), Slot([identity])]
    fields = {name: part for name, part in usage.attributes.items() if not name.startswith("_")}
    if fields:
        record: type = collections.namedtuple("Guess", list(fields))  # pyright: ignore
        return record(*(template(part, "", is_setting) for part in fields.values()))
    if usage.items and "shape" not in usage.uses:
        return tuple(template(item, "", is_setting) for item in usage.items)
    element = usage.element
    if element and (
        element.keys or element.items or element.attributes or "called" in element.uses
    ):
        return [template(element, "", is_setting), template(element, "", is_setting)]
    if plain := _settings(usage, annotation, is_setting):
        return Slot(plain, is_sure=True, is_width=is_setting)
    return _arrays_for(usage)


def _settings(usage: Usage, annotation: str, is_setting: bool) -> list[object] | None:
    name, uses = usage.name, usage.uses
    kinds = set(re.findall(r"\w+", re.sub(r"\[.*\]", "", annotation)))
    kinds |= set(re.findall(r"\w+", annotation)) if kinds & {"Union", "Optional"} else set()
    is_array = any(kind.endswith(("Array", "ArrayLike", "ndarray")) for kind in kinds)
    counts: list[object] = [2, SIZE, 1] if _FEW.fullmatch(name) else [SIZE, 2, 1]
    shapes: list[object] = [(SIZE,), (SIZE, SIZE)]
    if _FEW.fullmatch(name):
        shapes = [(SIZE, SIZE), *shapes] if name == "kernel_shape" else [(2,), (2, 2)]
    if "key" in uses or _KEY.fullmatch(name):
        return None
    if "dtype" in name or kinds & {"Dtype", "DTypeLike"}:
        return [jnp.float32]
    if ("axis" in uses and not name.endswith("_name")) or name == "axis":
        return [-1, 0]
    if choices := re.findall(r"Literal\[['\"]([^'\"]*)", annotation) or usage.words:
        return [*choices, *(counts if "int" in kinds else ())]
    if "shape" in uses or _SHAPE.fullmatch(name) or "Shape" in kinds:
        is_count = _COUNT.fullmatch(name) and not _SHAPE.fullmatch(name)
        return [*counts, *shapes] if is_count else [*shapes, *counts]
    if "bool" in kinds or "flag" in uses or _FLAG.fullmatch(name):
        return [True, False]
    if "size" in uses or ("int" in kinds and not is_array):
        return [*counts, *(shapes if "[int" in annotation else ())]
    if _SEQUENCE.search(annotation) and "int" in annotation and not is_array:
        return [*shapes, ((0, 0),)]
    if "str" in kinds or name.endswith("_name"):
        return [name.removesuffix("_name"), "", "VALID"] if "einsum" not in name else ["ij,jk->ik"]
    if "float" in kinds or (is_setting and (_SCALAR.fullmatch(name) or _FRACTION.fullmatch(name))):
        return [0.1, *_arrays(float, 0)] if is_setting else [*_arrays(float, 0), 0.5]
    if is_setting and not is_array:
        return [
            *(shapes[::-1] if usage.element else ()),
            *counts,
            *shapes,
            0.1,
            *_arrays(float, 1, 2),
        ]
    if _COUNT.fullmatch(name) and not is_array:
        return [SIZE, *_arrays(float, 1, 2, 0), 1]
    return None


def _arrays_for(usage: Usage) -> Slot:
    name, uses = usage.name, usage.uses
    if "key" in uses or _KEY.fullmatch(name):
        return Slot([array(key_dtype()), *_arrays(float, 1, 2, 3)], is_sure="key" in uses)
    if "index" in uses or _INTEGERS.fullmatch(name):
        return Slot(
            [*_arrays(int, 1), *_arrays(float, 1, 2), *_arrays(int, 2, 0), *_arrays(float, 3)]
        )
    if "mask" in name:
        return Slot([*_arrays(bool, 1, 2, 3, 4), *_arrays(float, 1, 2)])
    if _SCALAR.fullmatch(name):
        return Slot([*_arrays(float, 0, 1, 2), 0.5])
    is_matrix = _MATRIX.fullmatch(name) or ("matrix" in uses and not _BIAS.fullmatch(name))
    ranks = (2, 1, 0, 3) if is_matrix else (1, 2, 0, 3)
    return Slot([*_arrays(float, *ranks), *_arrays(int, 1, 2, 0), *_arrays(float, 4)])


def _arrays(kind: type, *ranks: int) -> list[jax.ShapeDtypeStruct]:
    return [array(jnp.result_type(kind), *[SIZE] * rank) for rank in ranks]


def identity(value: object = None, /, *args: object, **kwargs: object) -> object:
    return value


def last_argument(*args: object, **kwargs: object) -> object:
    return args[-1]


def make_identity(*args: object, **kwargs: object) -> object:
    """For a layer's class, as in `norm()(x)`."""
    return identity
