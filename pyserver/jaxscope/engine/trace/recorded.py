"""One argument of a user's function as plain data for the store, and back again for a trace.

Every description is an object with a `kind`. JAX is loaded only when a value calls for it.
"""

import collections
import math
import sys
import types
from collections.abc import Callable
from typing import Any

MAX_NODES = 2000
MAX_DEPTH = 20
MAX_TEXT = 200


class NotRecorded(Exception):
    """The description is too vague to stand in for the value. The message names its type."""


def describe(value: Any) -> dict[str, Any]:
    """Spell `value` as bounded JSON data. Keeps no reference, runs no user code, never raises."""
    try:
        return _Describer().visit(value, depth=0)
    except Exception:
        return _opaque(value)


def rebuild(data: Any, find: Callable[[str, str], Any]) -> Any:
    """Undo `describe`, with a `jax.ShapeDtypeStruct` for each array.

    `find(module, name)` gives the function or class of that name, or None.
    """
    try:
        return _rebuild(data, find)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise NotRecorded("value that this version cannot read") from None


class _Describer:
    """Asks only about `type(value)`: even `isinstance` can run a user's `__class__` property."""

    def __init__(self) -> None:
        self.nodes_left = MAX_NODES

    def visit(self, value: Any, depth: int) -> dict[str, Any]:
        self.nodes_left -= 1
        if self.nodes_left < 0 or depth > MAX_DEPTH:
            raise OverflowError
        cls = type(value)
        if cls is list or cls is tuple:
            return {"kind": cls.__name__, "items": [self.visit(v, depth + 1) for v in value]}
        if cls is dict or cls is collections.OrderedDict:
            pairs = [[self.visit(part, depth + 1) for part in pair] for pair in value.items()]
            return {"kind": "dict", "items": pairs, "ordered": cls is not dict}
        if issubclass(cls, tuple) and (fields := _fields(cls)) is not None:
            items = [self.visit(v, depth + 1) for v in tuple.__iter__(value)]
            return {"kind": "namedtuple", **_name_of(cls), "fields": fields, "items": items}
        return _scalar(value) or _array(value) or _named(value) or _opaque(value)


def _scalar(value: Any) -> dict[str, Any] | None:
    cls = type(value)
    if cls is float and not math.isfinite(value):
        return {"kind": "float", "text": repr(value)}
    if cls is complex:
        return {"kind": "complex", "text": repr(value)}
    if (
        value is None
        or cls is bool
        or cls is float
        or (cls is int and value.bit_length() <= 64)
        or (cls is str and len(value) <= MAX_TEXT)
    ):
        return {"kind": "literal", "value": value}
    return None


def _array(value: Any) -> dict[str, Any] | None:
    cls = type(value)
    if _package_of(cls) not in ("jax", "jaxlib", "numpy") and not _is_dtype(cls):
        return None
    import jax
    import numpy as np

    if issubclass(cls, np.dtype):
        return {"kind": "dtype", "dtype": value.name}
    if issubclass(cls, np.integer | np.bool_):
        # These are sizes and flags far more often than they are data.
        return _scalar(value.item())
    if issubclass(cls, type):
        return None
    if issubclass(cls, np.ndarray | np.generic | jax.ShapeDtypeStruct):
        aval = value
    else:
        aval = getattr(value, "aval", None)
        if type(aval).__name__ != "ShapedArray":
            return None
    assert aval is not None
    if not all(type(size) is int for size in aval.shape):
        return None
    shape = list(aval.shape)
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return {"kind": "key", "dtype": str(aval.dtype), "shape": shape}
    if not any(jax.numpy.issubdtype(aval.dtype, kind) for kind in (np.number, np.bool_)):
        return None
    weak = bool(getattr(aval, "weak_type", False))
    # As JAX takes it, so that 64 bits in a record mean that the program had enabled them.
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(aval.dtype)).name
    return {"kind": "array", "dtype": dtype, "shape": shape, "weak": weak}


def _named(value: Any) -> dict[str, Any] | None:
    """A function or class that can be found again by name, such as `jax.nn.relu`."""
    cls = type(value)
    if issubclass(cls, type):
        name = _name_of(value)
    elif cls is types.FunctionType or _package_of(cls) in ("jax", "jaxlib"):
        name = {
            "module": getattr(value, "__module__", None),
            "name": getattr(value, "__qualname__", None),
        }
    else:
        return None
    if type(name["module"]) is not str or type(name["name"]) is not str:
        return None
    # `jax.grad(f)` bears the name of `f`, so the name must lead back to this very object.
    module = sys.modules.get(name["module"])
    if type(module) is not types.ModuleType or vars(module).get(name["name"]) is not value:
        return None
    return {"kind": "named", **name}


def _opaque(value: Any) -> dict[str, Any]:
    return {"kind": "opaque", "type": _name_of(type(value))["name"]}


def _name_of(cls: type) -> dict[str, str]:
    # Through `type`'s own descriptors, which a metaclass cannot intercept.
    try:
        module = type.__dict__["__module__"].__get__(cls)
    except AttributeError:
        module = ""
    name = type.__dict__["__qualname__"].__get__(cls)
    return {"module": module[:MAX_TEXT] if type(module) is str else "", "name": name[:MAX_TEXT]}


def _package_of(cls: type) -> str:
    return _name_of(cls)["module"].partition(".")[0]


def _is_dtype(cls: type) -> bool:
    """`bfloat16` and its kin are dtypes whose classes do not belong to NumPy."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(cls, numpy.dtype)


def _fields(cls: type) -> list[str] | None:
    for base in type.__dict__["__mro__"].__get__(cls):
        fields = type.__dict__["__dict__"].__get__(base).get("_fields")
        if type(fields) is tuple and all(type(field) is str for field in fields):
            return list(fields)
    return None


def _rebuild(data: Any, find: Callable[[str, str], Any]) -> Any:
    import jax
    import jax.numpy as jnp

    match data["kind"]:
        case "literal":
            return data["value"]
        case "float":
            return float(data["text"])
        case "complex":
            return complex(data["text"])
        case "dtype":
            return jnp.dtype(data["dtype"])
        case "array":
            dtype = jnp.dtype(data["dtype"])
            return jax.ShapeDtypeStruct(tuple(data["shape"]), dtype, weak_type=data["weak"])
        case "key":
            return jax.ShapeDtypeStruct(tuple(data["shape"]), key_dtype(data["dtype"]))
        case "list":
            return [_rebuild(item, find) for item in data["items"]]
        case "tuple":
            return tuple(_rebuild(item, find) for item in data["items"])
        case "dict":
            pairs = [(_rebuild(key, find), _rebuild(item, find)) for key, item in data["items"]]
            return collections.OrderedDict(pairs) if data["ordered"] else dict(pairs)
        case "namedtuple":
            cls: Any = find(data["module"], data["name"])
            if list(getattr(cls, "_fields", [None])) != data["fields"]:
                name = data["name"].rpartition(".")[2]
                cls = collections.namedtuple(name, data["fields"], rename=True)  # pyright: ignore
            return cls._make(_rebuild(item, find) for item in data["items"])
        case "named":
            if (found := find(data["module"], data["name"])) is None:
                raise NotRecorded(data["name"])
            return found
        case _:
            raise NotRecorded(data["type"])


def key_dtype(spelling: str = "key<fry>") -> Any:
    """The dtype of typed PRNG keys that prints as `spelling`."""
    import jax

    impl = {"key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}.get(spelling, "threefry2x32")
    return jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype
