"""What stands for a value that only the real program could compute."""

from typing import Any, NoReturn

from jaxscope.engine import objects
from jaxscope.engine.loading.frames import is_users_class


class Skip(BaseException):
    """An unknown value was used. Not an `Exception`, so that no library takes it for a refusal."""


def _make() -> Any:
    def skip(*args: object, **kwargs: object) -> NoReturn:
        raise Skip

    # Being local, it has no name by which a description could make one again.
    class Unknown:
        # A failing `isinstance` reads `__class__`, so even that stops here.
        __getattribute__ = __setattr__ = __call__ = __repr__ = __format__ = skip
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


def spoil(value: Any) -> Any:
    """Code that was not run may have changed it in place. Returns what to call it from now on."""
    kind = type(value)
    if kind is list:
        value[:] = [UNKNOWN]
    elif issubclass(kind, dict):
        dict.update(value, dict.fromkeys([*dict.keys(value), _MORE], UNKNOWN))
    elif kind is set:
        value.add(_MORE)
    elif is_users_class(kind) or objects.class_name(kind).endswith("Namespace"):
        attributes = objects.attributes(value)
        # A module's own methods change its arrays, and not their types.
        if objects.class_package(objects.bases(kind)[-2]) not in ("flax", "equinox"):
            for name in attributes:
                object.__setattr__(value, name, UNKNOWN)
        return value
    elif objects.class_package(kind) not in ("numpy", "collections"):
        return value
    return UNKNOWN
