"""How numbers and array types are written, in every front end."""

import math
import re
import time
from collections.abc import Iterable

_DTYPE_PREFIXES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_MAX_TYPES = 3


def spell_number(number: float, digits: int = 2) -> str:
    """As short as it can be: `0.02`, `3.1e-4`, `250`, `NaN`."""
    if math.isnan(number):
        return "NaN"
    if 10**digits <= abs(number) < 10_000:
        return f"{number:.0f}"
    is_small = 0 < abs(number) < 0.01
    text = f"{number:#.{digits - 1}e}" if is_small else f"{number:.{digits}g}"
    mantissa, _, exponent = text.partition("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}" if exponent else text


def spell_type(dtype: str, shape: Iterable[object]) -> str:
    """As a jaxpr has it: `f32[64,10]`."""
    short = re.sub(r"^(bfloat|float|uint|int|complex)", lambda m: _DTYPE_PREFIXES[m[1]], dtype)
    return f"{short}[{','.join(map(str, shape))}]"


def spell_container(value: object) -> str:
    """`dict[4]` for one of four items, however many arrays those hold. Others go by their class."""
    kind = next((kind for kind in (dict, list, tuple) if issubclass(type(value), kind)), None)
    length = f"[{kind.__len__(value)}]" if kind and not hasattr(type(value), "_fields") else ""  # type: ignore
    return type(value).__name__ + length


def spell_types(types: Iterable[str]) -> str:
    """Of a variable that had each of these, as a function under `jax.tree.map` has."""
    kinds = list(dict.fromkeys(types))
    if len(kinds) > _MAX_TYPES:
        kinds = list(dict.fromkeys(kind.partition("[")[0] + "[…]" for kind in kinds))
    return " | ".join(kinds)


def spell_share(share: float) -> str:
    """Only none is `0%`, and only all `100%`."""
    percent = round(100 * share)
    return (
        "<1%" if share > 0 == percent else ">99%" if percent == 100 and share < 1 else f"{percent}%"
    )


def spell_bytes(count: int) -> str:
    return _with_prefix(count, "B")


def spell_flops(count: int, is_partial: bool = False) -> str:
    """A count that leaves an op out is only a bound, and a bound of 0 says nothing."""
    if is_partial:
        return f"≥ {_with_prefix(count, 'FLOP')}" if count else "? FLOP"
    return _with_prefix(count, "FLOP")


def spell_seconds(seconds: float) -> str:
    unit, scale = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 9.995e-4 else ("µs", 1e6)
    )
    return (
        f"{seconds * scale:,.0f} {unit}"
        if seconds * scale >= 99.5
        else f"{seconds * scale:.3g} {unit}"
    )


def spell_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _with_prefix(count: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if count < 999.5:
            return f"{count:.3g} {prefix}{unit}"
        count /= 1000
    return f"{count:.3g} E{unit}"


def spell_time(seconds: float) -> str:
    try:
        then = time.localtime(seconds)
        is_today = then[:3] == time.localtime()[:3]
        return time.strftime("%H:%M:%S" if is_today else "%Y-%m-%d %H:%M", then)
    except (OverflowError, OSError, ValueError):
        return "an unknown time"
