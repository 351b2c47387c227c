"""The errors of tracing that are mistakes in the code, in plain words."""

import re
from dataclasses import dataclass

import jax

from jaxscope.model.spelling import spell_type

_SHAPE = r"(\([\d, ]*\))"
_TYPE = r"(\w+)\[([\d,]*)\]"
_ABOUT_SHAPES = re.compile(
    r"cannot reshape|cannot concatenate|incompatible shapes|out of bounds for|too many indices"
    r"|must have the same shape|does not match previous terms|inconsistent sizes"
    r"|different leading axis sizes|must have (the )?same (pytree|type) structure"
    r"|equal output types",
    re.IGNORECASE,
)
NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@dataclass(frozen=True)
class Mistake:
    message: str
    help: str | None = None
    only_if_compiled: bool = False
    """The same code is right when it is called with plain arrays."""


def recognise(error: BaseException) -> Mistake | None:
    text = " ".join(str(error).split())
    if isinstance(error, NEEDS_A_VALUE):
        return _needs_a_value(error)
    if not isinstance(error, TypeError | ValueError | IndexError):
        return None
    if found := re.search(
        rf"shapes for broadcasting: (?:shapes=\[)?{_SHAPE}, {_SHAPE}\]?\.?$", text
    ):
        return Mistake(
            f"incompatible shapes: `{found[1]}` and `{found[2]}` do not broadcast together",
            "Counting from the last axis, sizes must be equal or 1.",
        )
    if found := re.search(r"contracting dimensions.* got \((\d+),\) and \((\d+),\)", text):
        return Mistake(
            f"incompatible shapes in a matrix product: "
            f"the inner sizes are {found[1]} and {found[2]}",
            "One operand may need transposing.",
        )
    if found := re.match(r"(\w+) body function carry input and carry output must have", text):
        return _carry_changes(found[1], text)
    if _ABOUT_SHAPES.search(text):
        return Mistake(headline(error))
    return None


def headline(error: BaseException) -> str:
    """The first paragraph of JAX's own words."""
    first = " ".join(re.split(r"\n\s*\n", str(error).strip())[0].split())[:300].rstrip(".:")
    return first if first[:2].isupper() else first[:1].lower() + first[1:]


def _needs_a_value(error: BaseException) -> Mistake:
    if isinstance(error, jax.errors.TracerBoolConversionError):
        advice = "Use `jnp.where` or `lax.cond`, or make that argument static."
        return Mistake("Python branches on a traced value, which is not known yet", advice)
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        advice = "Use `jnp.where(mask, x, 0)`, which keeps the shape."
        return Mistake("a traced mask would give a shape that is not known yet", advice)
    advice = "Keep it in `jax.numpy`, or make that argument static."
    return Mistake("Python needs the concrete value of a traced array", advice)


def _carry_changes(loop: str, text: str) -> Mistake:
    pattern = rf"input carry (?:component )?(\S+) has type {_TYPE}.*? has type {_TYPE}"
    if found := re.search(pattern, text):
        before, after = (spell_type(found[i], found[i + 1].split(",")) for i in (2, 4))
        change = f"changes type: `{found[1]}` goes in as `{before}` and comes out as `{after}`"
    else:
        change = "comes out with another structure or type than it went in with"
    advice = "Give the initial value the type that the body returns, or cast the result."
    return Mistake(f"the carry of `{loop}` {change}", advice)
