"""One argument of a user's function as plain data for the store. A hover makes it again.

Every description is an object with a `kind`. JAX is loaded only when a value calls for it.
"""

import collections
import enum
import functools
import gc
import math
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from jaxscope.engine import objects

Description = dict[str, Any]

MAX_NODES = 10_000
MAX_DEPTH = 40
MAX_TEXT = 200

_JAX = ("jax", "jaxlib")
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_PLAIN_RECORDS = ("SimpleNamespace", "Namespace")
"""The only objects of the standard library that are looked into."""


def describe(value: object) -> Description:
    """Spell `value` as bounded JSON data. Keeps no reference, runs no user code, never raises."""
    try:
        return _Describer().visit(value, depth=0)
    except Exception:
        return _opaque(value)


def arrays_in(data: object) -> Iterator[Description]:
    """The descriptions of arrays within a description."""
    if isinstance(data, dict) and data.get("kind") in ("array", "key"):
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from arrays_in(part)


def axes_of(spec: Iterable[object]) -> list[list[str]]:
    """The mesh axes along which a `PartitionSpec` splits each dimension."""
    parts = (part if isinstance(part, tuple) else (part,) for part in spec)
    return [[axis for axis in part if isinstance(axis, str)] for part in parts]


class _Describer:
    def __init__(self) -> None:
        self.nodes_left = MAX_NODES
        self._numbers: dict[int, tuple[int, object]] = {}

    def visit(self, value: Any, depth: int) -> Description:
        self.nodes_left -= 1
        if self.nodes_left < 0 or depth > MAX_DEPTH:
            raise OverflowError
        cls = type(value)
        if cls is list or cls is tuple or cls is set or cls is frozenset:
            return {"kind": cls.__name__, "items": [self.visit(v, depth + 1) for v in value]}
        if cls is dict or cls is collections.OrderedDict:
            pairs = [[self.visit(part, depth + 1) for part in pair] for pair in value.items()]
            return {"kind": "dict", "items": pairs, "ordered": cls is not dict}
        if (fields := objects.tuple_fields(cls)) is not None:
            items = [self.visit(v, depth + 1) for v in tuple.__iter__(value)]
            return {"kind": "namedtuple", **_name_of(cls), "fields": list(fields), "items": items}
        if cls is types.MappingProxyType and type(mapping := gc.get_referents(value)[0]) is dict:
            return {"kind": "mappingproxy", "mapping": self.visit(mapping, depth + 1)}
        plain = _scalar(value) or _array(value) or _named(value)
        return plain or self._composite(value, depth) or _opaque(value)

    def _composite(self, value: Any, depth: int) -> Description | None:
        if id(value) in self._numbers:
            return {"kind": "reference", "number": self._numbers[id(value)][0]}
        if (taken_apart := _take_apart(value)) is None:
            return None
        head, parts = taken_apart
        number = len(self._numbers)
        self._numbers[id(value)] = number, value
        described = {name: self.visit(part, depth + 1) for name, part in parts.items()}
        return {**head, "number": number, "parts": described}


def _take_apart(value: Any) -> tuple[Description, dict[str, object]] | None:
    """How to make such an object again, and from what."""
    cls = type(value)
    if cls is types.MethodType:
        return {"kind": "method"}, {"function": value.__func__, "self": value.__self__}
    if cls is types.FunctionType:
        return _take_closure_apart(value)
    name, package = _name_of(cls), objects.class_package(cls)
    if cls is functools.partial or (package, name["name"]) == ("jax", "Partial"):
        function, args, keywords = objects.partial_parts(value)
        return {"kind": "partial", **name}, {"func": function, "args": args, "keywords": keywords}
    if package in sys.stdlib_module_names:
        is_record = name["name"] in _PLAIN_RECORDS
        return ({"kind": "constructed", **name}, objects.attributes(value)) if is_record else None
    if package in (*_JAX, "numpy") or "<locals>" in name["name"]:
        return None
    if (package, name["name"]) == ("flax", "TraceState"):
        # It names the trace that may change an NNX module, so it must be made afresh.
        return {"kind": "constructed", **name}, {}
    if objects.has_native_state(cls):
        return None
    state = objects.attributes(value)
    if {"module": "flax.linen.module", "name": "Module"} in map(_name_of, objects.bases(cls)):
        # The rest ties it to one `apply`.
        fields = objects.class_dict(cls).get("__dataclass_fields__", {})
        given = {n: state[n] for n, f in fields.items() if f.init and n in state and n != "parent"}
        return {"kind": "constructed", **name}, {**given, "parent": None}
    return {"kind": "object", **name}, state


def _take_closure_apart(
    function: types.FunctionType,
) -> tuple[Description, dict[str, object]] | None:
    code, module = function.__code__, function.__globals__.get("__name__")
    if type(module) is not str:
        return None
    parts: dict[str, object] = {
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
    }
    parts |= dict.fromkeys(code.co_freevars) | objects.closure(function)
    head = {"module": _spell_module(module), "name": code.co_name, "line": code.co_firstlineno}
    return {"kind": "closure", **head}, parts


def _scalar(value: Any) -> Description | None:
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


def _array(value: Any) -> Description | None:
    cls = type(value)
    if objects.class_package(cls) not in (*_JAX, "numpy") and not _is_dtype(cls):
        return None
    import jax
    import jax.core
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
    described = {"kind": "array", "dtype": dtype, "shape": shape, "weak": weak}
    if not issubclass(cls, jax.core.Tracer):
        described["concrete"] = True
    if spec := getattr(getattr(aval, "sharding", None), "spec", None):
        described |= {"axes": axes} if any(axes := axes_of(spec)) else {}
    return described


def _named(value: Any) -> Description | None:
    """A function or class that can be found again by name, such as `jax.nn.relu`."""
    cls = type(value)
    if cls is types.ModuleType:
        return {"kind": "named", "module": _spell_module(value.__name__), "name": ""}
    if issubclass(cls, enum.Enum):
        owner = _name_of(cls)
        member = object.__getattribute__(value, "_name_")
        return {"kind": "named", **owner, "name": f"{owner['name']}.{member}"}
    if issubclass(cls, type):
        module, name = _name_of(value).values()
    elif issubclass(cls, _FUNCTIONS) or objects.class_package(cls) in _JAX:
        module = getattr(value, "__module__", None)
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    else:
        return None
    if type(module) is not str or type(name) is not str:
        return None
    # `jax.grad(f)` bears the name of `f`, so the name must lead back to this very object.
    found: Any = sys.modules.get(module.partition(":")[0])
    for part in name.split("."):
        if issubclass(type(found), type):
            found = objects.class_dict(found).get(part)
        else:
            found = vars(found).get(part) if type(found) is types.ModuleType else None
    if found is not value:
        return None
    return {"kind": "named", "module": _spell_module(module), "name": name}


def _opaque(value: object) -> Description:
    return {"kind": "opaque", "type": _name_of(type(value))["name"]}


def _name_of(cls: type) -> dict[str, str]:
    module = _spell_module(objects.class_module(cls)[:MAX_TEXT])
    return {"module": module, "name": objects.class_name(cls)[:MAX_TEXT]}


def _spell_module(module: str) -> str:
    """The script is `__main__:train`, so that a trace of another file can import it."""
    if module != "__main__":
        return module
    script = vars(sys.modules["__main__"])
    name = getattr(script.get("__spec__"), "name", None)
    return f"__main__:{name or os.path.splitext(os.path.basename(script.get('__file__') or ''))[0]}"


def _is_dtype(cls: type) -> bool:
    """`bfloat16` and its kin are dtypes whose classes do not belong to NumPy."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(cls, numpy.dtype)
