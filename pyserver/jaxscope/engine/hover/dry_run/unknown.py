"""What stands for a value that only the real program could compute."""

import contextlib
import sys
from typing import Any, NoReturn

import jax

from jaxscope.engine import objects
from jaxscope.engine.loading.frames import is_users_class, sliced_files


class Skip(BaseException):
    """An unknown value was used. Not an `Exception`, so that no library takes it for a refusal."""


class Misfit(ValueError):
    """An array or its shape is unpacked into another number of names."""


def _make() -> Any:
    def skip(*args: object, **kwargs: object) -> NoReturn:
        raise Skip

    def pass_on(self: object, *args: object, **kwargs: object) -> object:
        """So that the user's statement goes on to check its other operands."""
        is_special = bool(args) and type(args[0]) is str and args[0].startswith("__")
        if is_special or sys._getframe(1).f_code.co_filename not in sliced_files:
            raise Skip
        return self

    # Being local, it has no name by which a description could make one again.
    class Unknown:
        # A failing `isinstance` reads `__class__`, so even that stops here.
        __getattribute__ = __call__ = pass_on
        __setattr__ = __repr__ = __format__ = skip
        __bool__ = __index__ = __eq__ = __ne__ = __hash__ = skip  # pyright: ignore
        __iter__ = __len__ = __getitem__ = __contains__ = skip

    return Unknown()


UNKNOWN: Any = _make()
_MORE = object()
"""The key or the item by which a container says that it may hold others."""


def known(value: Any) -> Any:
    """For the uses that no method of `UNKNOWN` hears of, such as `is None` and `len`."""
    kind = type(value)
    is_open = (kind in (dict, set) and _MORE in value) or (
        kind is list and bool(value) and value[0] is UNKNOWN
    )
    if value is UNKNOWN or is_open:
        raise Skip
    return value


def spoil(value: Any, attribute: str | None = None) -> Any:
    """Code that was not run may have changed it in place. Returns what to call it from now on."""
    kind = type(value)
    if value is UNKNOWN or value is None:
        return value
    if is_users_class(kind) or objects.class_name(kind).endswith("Namespace"):
        # A module's own methods change its arrays, and not their types.
        is_module = objects.class_package(objects.bases(kind)[-2]) in ("flax", "equinox")
        names = [attribute] if attribute else [] if is_module else objects.attributes(value)
        for name in names:
            with contextlib.suppress(AttributeError):
                object.__setattr__(value, name, UNKNOWN)
        return value
    if kind is list:
        value[:] = [UNKNOWN]
    elif issubclass(kind, dict):
        dict.update(value, dict.fromkeys([*dict.keys(value), _MORE], UNKNOWN))
    elif kind is set:
        value.add(_MORE)
    elif objects.class_package(kind) not in ("numpy", "collections", "argparse"):
        return value
    return UNKNOWN


def unpacked(value: Any, count: int, text: str) -> Any:
    is_array = isinstance(known(value), jax.Array) and value.ndim
    if (is_array or (text.endswith(".shape") and type(value) is tuple)) and len(value) != count:
        raise Misfit(f"`{text}` has {len(value)} values, and is unpacked into {count}")
    return value
