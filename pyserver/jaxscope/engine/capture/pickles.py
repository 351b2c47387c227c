"""Pickling the objects of libraries: their closures, their decorated functions, and JAX's own.

This module's path is part of the stored format. A capture names `Gap`, `jit` and the functions that
reducers return, and calls them when it is loaded. So those never move, and keep their names and
parameters, as does `_CLOUDPICKLE`. `tests/replay/stored_names.py` has the list.
"""

import copy
import copyreg
import importlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import jax

from jaxscope import bundle
from jaxscope.engine import objects
from jaxscope.engine.capture.copies import PlacedArray
from jaxscope.engine.jax_internals import rebuilding
from jaxscope.engine.jax_internals.core import Device, PyTreeDef
from jaxscope.model.captures import CaptureError

_CLOUDPICKLE = "jaxscope._cloudpickle"
_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
_MAX_DECORATORS = 8
_NNX_TAG = "jaxscope"
HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")

Reduced = tuple[Any, ...]
"""What `__reduce__` returns."""
_Call = tuple[Callable[..., object], tuple[object, ...], dict[str, object]]


@cache
def cloudpickle() -> Any:
    """A copy under a name of ours. The program's own import, and its registry, stay its own."""
    for folder in (str(bundle.LIBS), *sys.path):
        file = os.path.join(folder, "cloudpickle", "cloudpickle.py")
        if os.path.isfile(file):
            spec = importlib.util.spec_from_file_location(_CLOUDPICKLE, file)
            assert spec and spec.loader
            module = sys.modules[_CLOUDPICKLE] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise CaptureError(f"cloudpickle is missing from {sys.executable}. Install it there.")


class Gap:
    """Stands in for an attribute that could not be captured, and says so if it is used."""

    class Used(CaptureError, AttributeError):
        pass

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __reduce__(self) -> Reduced:
        return Gap, (self._reason,)

    def __getattr__(self, *_: object, **__: object) -> NoReturn:
        raise Gap.Used(self._reason)

    __call__ = __getitem__ = __iter__ = __len__ = __enter__ = __exit__ = __getattr__


@dataclass
class CompiledCall:
    """Unpickles as `(function, args, kwargs)`. The user's pytrees are built only then."""

    function: Any
    is_compiled: bool
    tree: PyTreeDef
    leaves: list[PlacedArray]
    static: dict[int | str, object]

    def live(self, leaves: list[jax.Array]) -> _Call:
        return _compiled_call(self._callable(), self.is_compiled, self.tree, leaves, self.static)

    def __reduce__(self) -> Reduced:
        parts = self._callable(), self.is_compiled, self.tree, self.leaves, self.static
        return _compiled_call, parts

    def _callable(self) -> Any:
        function = self.function
        if _is_inside_nnx_jit(function):
            function = copy.copy(function)
            function.ctxtag = _NNX_TAG
        return function


def _compiled_call(
    function: Any,
    is_compiled: bool,
    tree: PyTreeDef,
    leaves: list[jax.Array],
    static: dict[int | str, object],
) -> _Call:
    args, kwargs = tree.unflatten(leaves)
    numbers = tuple(key for key in static if isinstance(key, int))
    names = tuple(key for key in static if isinstance(key, str))
    for key, value in static.items():
        (args if key in numbers else kwargs)[key] = value
    callee = function if is_compiled else jit(function, numbers, names)
    if _is_inside_nnx_jit(function):
        in_context = sys.modules["flax.nnx"].update_context(_NNX_TAG)
        callee = wraps(function.f, updated=())(in_context(callee))
    return callee, tuple(args), kwargs


def _is_inside_nnx_jit(function: object) -> bool:
    """What `nnx.jit` hands to `jax.jit` works only in a context that is keyed on its wrapper."""
    return type(function).__module__.startswith("flax.nnx") and hasattr(function, "ctxtag")


def reduce(value: Any, is_library: Callable[[ModuleType], bool]) -> Reduced | None:
    """As `Pickler.reducer_override` does it, or None for an object that needs no help."""
    kind = type(value)
    if kind is Device:
        return _device, (value.platform, value.id)
    if kind is CodeType:
        # cloudpickle drops its file's name, and a fault inside it could not be placed.
        return marshal.loads, (marshal.dumps(value),)
    if value is _member or isinstance(value, type):
        return None
    if not callable(value):
        return _singleton(value, is_library) or past_getattr(value)
    if address := _address(value, is_library):
        return _member, address
    if parts := rebuilding.parts_of_jit(value):
        return jit, parts
    if kind is FunctionType:
        module = sys.modules.get(value.__globals__.get("__name__", ""))
        if module and vars(module) is value.__globals__ and is_library(module):
            cells = enumerate(map(objects.cell_value, value.__closure__ or ()))
            attributes = {name: getattr(value, name) for name in _ATTRIBUTES} | vars(value)
            state = (
                {n: content for n, content in cells if content is not objects.MISSING},
                attributes,
            )
            return _function, (value.__code__, module.__name__), state, None, None, _fill
    return past_getattr(value)


def by_attributes(value: object) -> Reduced:
    """As `reduce`, for a plain object whose class has no say in how it is saved and restored."""
    return _blank, (type(value),), objects.attributes(value), None, None, _set_attributes


def past_getattr(value: object) -> Reduced | None:
    """As `reduce`, for a wrapper that passes attributes on to what it holds.

    Pickle would ask it for `__setstate__` while it is still empty, which recurses without end.
    """
    kind = type(value)
    if not (hasattr(kind, "__getattr__") and is_only_attributes(kind)):
        return None
    names = (*HOOKS, "__setstate__")
    has_hooks = any(getattr(kind, n, None) is not getattr(object, n, None) for n in names)
    return None if has_hooks or kind in copyreg.dispatch_table else by_attributes(value)


def is_only_attributes(kind: type) -> bool:
    has_slots = any(objects.class_dict(base).get("__slots__") for base in objects.bases(kind))
    return kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not has_slots


def own_attribute(value: object, name: str) -> object:
    """None if only `__getattr__` could give it, which may do anything."""
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return None


def _blank(kind: type) -> object:
    return object.__new__(kind)


def _set_attributes(value: object, attributes: dict[str, object]) -> None:
    vars(value).update(attributes)


def _address(value: Any, is_library: Callable[[ModuleType], bool]) -> tuple[str, str, int] | None:
    """Its module, its name there, and how many decorators lie between that name and it."""
    try:
        if not is_library(sys.modules[module := value.__module__]):
            return None
        name = getattr(value, "__qualname__", None) or value.__name__
        found = _member(module, name, 0)
        for depth in range(_MAX_DECORATORS):
            if found is value:
                return module, name, depth
            found = found.__wrapped__
    except Exception:
        pass
    return None


def _singleton(value: object, is_library: Callable[[ModuleType], bool]) -> Reduced | None:
    """A sentinel, which its library knows by identity."""
    kind = type(value)
    if kind is not object and (kind.__module__ == "builtins" or own_attribute(value, "__dict__")):
        return None
    homes = list(sys.modules.values()) if kind is object else [sys.modules.get(kind.__module__)]
    for module in homes:
        for name, member in list(vars(module).items()) if type(module) is ModuleType else ():
            if member is value and module and is_library(module):
                return _member, (module.__name__, name, 0)
    return None


def _member(module: str, name: str, depth: int) -> Any:
    found: Any = sys.modules.get(module) or importlib.import_module(module)
    for part in (*name.split("."), *["__wrapped__"] * depth):
        found = getattr(found, part)
    return found


def _function(code: CodeType, module: str) -> FunctionType:
    """Unlike cloudpickle's, it has its module's own globals and not copies of them."""
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill(function: FunctionType, state: tuple[dict[int, object], dict[str, object]]) -> None:
    for position, content in state[0].items():
        (function.__closure__ or ())[position].cell_contents = content
    for name, value in state[1].items():
        setattr(function, name, value)


def jit(
    function: Callable[..., object], numbers: tuple[int, ...], names: tuple[str, ...]
) -> Callable[..., object]:
    return jax.jit(function, static_argnums=numbers, static_argnames=names)


def _device(platform: str, number: int) -> Device:
    for device in jax.local_devices(backend=platform):
        if device.id == number:
            return device
    raise CaptureError(
        f"the call ran on {platform} device {number}, which is not here. "
        "Replay it on a machine that has the same devices."
    )
