"""A copy of a function and of all that it can reach, for another process to trace.

It is made without running the user's code, and changes nothing. Unlike a capture, it holds the
user's functions and classes as they are in memory, and is one pickle: the source may be a notebook
or edited since, and two names for one object must stay so. `restoring.py` has the other half.
"""

import copyreg
import dataclasses
import functools
import gc
import io
import os
import pickle
import random
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from enum import Enum
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

import jax
import numpy as np

from jaxscope.engine import guard, objects
from jaxscope.engine.capture import pickles
from jaxscope.engine.checks.impure import restoring
from jaxscope.engine.checks.impure.libraries import is_users_module
from jaxscope.engine.checks.impure.restoring import Unavailable
from jaxscope.engine.code_lines import with_inner
from jaxscope.engine.jax_internals import isolation, jaxprs, retracing, traces
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.objects import MISSING, is_a
from jaxscope.engine.watch.arrays import to_host
from jaxscope.source.quiet import ignoring_warnings

_MAX_ARRAY_BYTES = 2**22
_MAX_BYTES_OF_ARRAYS = 2**25
_MAX_BYTES = 2**26
_MAX_ITEMS = 100_000
_MAX_OBJECTS = 500_000
_SAMPLE_ELEMENTS = 4096

_SIZED = frozenset(map(id, (list, tuple, dict, set, frozenset)))
_TEXTS = frozenset(map(id, (str, bytes, bytearray)))
_LRU_CACHE = type(functools.lru_cache(abs))
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
# A copy of theirs would wait for a thread, reach the program's memory, or take all of their data.
_NEVER_COPIED = ("threading", "concurrent", "multiprocessing", "torch", "tensorflow", "pyarrow")
_HOOKS = (*pickles.HOOKS, "__getnewargs__", "__getnewargs_ex__", "__getattribute__", "__getattr__")
_ABOUT_DEVICES = {"default_backend", "devices", "local_devices", "platform", "device_kind"}
_OF_FUNCTION = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_OF_MODULE = ("__name__", "__package__", "__file__")

Reduced = Any
"""As `__reduce__` returns it."""


class CannotCopy(Exception):
    """The message says why."""


@dataclasses.dataclass(frozen=True)
class Copy:
    data: bytes
    files: frozenset[str]
    """Those of the user's code in it."""
    is_exact: bool
    """Whether tracing it should give the jaxpr that the original would."""
    copied: set[int]
    """The identities of the originals. A library's module is only named, so it is not here."""
    abridged: set[int]
    """Those of the arrays whose contents it lacks."""


def copy_of(value: object, is_users: Callable[[str], bool]) -> Copy:
    """Raises `CannotCopy`."""
    try:
        # Pickling an iterator of `itertools` warns, from Python 3.12.
        with isolation.ours(), ignoring_warnings("Pickle, copy"):
            return _Copier(is_users).copy(value)
    except CannotCopy:
        raise
    except Exception as error:
        raise CannotCopy(f"its state cannot be copied ({guard.describe_error(error)})") from None


class _Copier:
    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._stream = io.BytesIO()
        self._namespaces: set[int] = set()
        """The globals of the user's functions and modules, of which only what is named is sent."""
        self._modules: dict[int, ModuleType] = {}
        self._names: set[str] = set()
        """All that the user's code so far could ask of a module."""
        self._files: set[str] = set()
        self._copied: set[int] = set()
        self._abridged: set[int] = set()
        self._room = _MAX_BYTES_OF_ARRAYS

    def copy(self, value: object) -> Copy:
        copier = self

        class Pickler(pickles.cloudpickle().Pickler):
            def persistent_id(self, value: object) -> object:
                return copier._reference(value)

            def reducer_override(self, value: object) -> Reduced:
                return copier._reduce(value) or super().reducer_override(value)

        pickler = Pickler(self._stream, protocol=4)
        pickler.dump(value)
        for variables in self._variables_of_modules():
            pickler.dump(variables)
        pickler.dump(None)
        is_elsewhere = bool(traces.accelerator() and self._names & _ABOUT_DEVICES)
        is_exact = not (self._abridged or is_elsewhere)
        files = frozenset(self._files)
        return Copy(self._stream.getvalue(), files, is_exact, self._copied, self._abridged)

    def _variables_of_modules(self) -> Iterator[tuple[ModuleType, dict[str, Any]]]:
        """For `config.RATE`, and for an import in a function. Each may bring more code."""
        sent: dict[int, set[str]] = {}
        known = None
        while known != (known := (len(self._names), len(self._modules))):
            for name, module in list(sys.modules.items()):
                if name.rpartition(".")[2] in self._names and self._is_users_module(module):
                    self._modules[id(module)] = module
            for key, module in list(self._modules.items()):
                variables = objects.attributes(module)
                names = (variables.keys() & self._names) - sent.setdefault(key, set())
                sent[key] |= names
                yield module, {n: variables[n] for n in sorted(names) if not n.startswith("__")}

    def _reference(self, value: Any) -> object:
        """For what pickle would not ask `_reduce` about."""
        kind = id(type(value))
        if kind in _TEXTS or kind in _SIZED:
            if len(value) > (_MAX_ITEMS if kind in _SIZED else _MAX_ARRAY_BYTES):
                return "unavailable", f"a `{type(value).__name__}` that is too large to copy"
            if id(value) in self._namespaces or (type(value) is dict and "__builtins__" in value):
                return "namespace", id(value)
        if len(self._copied) > _MAX_OBJECTS or self._stream.tell() > _MAX_BYTES:
            raise CannotCopy("its state is too large to copy")
        if not is_a(value, ModuleType | type):
            self._copied.add(id(value))
        return None

    def _reduce(self, value: Any) -> Reduced:
        """None leaves it to cloudpickle."""
        cls = type(value)
        if cls is FunctionType:
            return self._function(value)
        if cls is CellType:
            content = objects.cell_value(value)
            state = None if content is MISSING else (content,)
            return restoring.cell, (), state, None, None, restoring.fill_cell
        if is_a(value, type):
            return self._class(value) if self._is_users_class(value) else None
        if is_a(value, ModuleType):
            return self._module(value) if self._is_users_module(value) else None
        if is_a(value, np.ndarray):
            return self._numpy_array(value)
        if is_a(value, Tracer) or traces.is_array(value) or retracing.is_ref(value):
            return self._jax_array(value)
        if is_a(value, Enum):
            return cls, (value._value_,)
        try:
            if self._is_users_class(cls):
                return self._instance(value)
            return self._of_library(value)
        except Exception:
            return _unavailable(value)

    def _function(self, function: FunctionType) -> Reduced:
        namespace, code = function.__globals__, function.__code__
        module = sys.modules.get(namespace.get("__name__", ""))
        is_modules = is_a(module, ModuleType) and vars(module) is namespace
        if is_modules and not self._is_users_module(module):
            return pickles.reduce(function, self._is_library)
        if self._is_users(code.co_filename):
            self._files.add(code.co_filename)
        for inner in with_inner(code):
            texts = (text for text in inner.co_consts if type(text) is str)
            self._names.update(texts, *(name.split(".") for name in inner.co_names))
        self._add_namespace(namespace)
        variables = objects.globals_read(function) | _about_module(namespace)
        state = variables, {name: getattr(function, name) for name in _OF_FUNCTION}
        # Libraries look a class's module up by its name.
        arguments = code, namespace, function.__closure__, module if is_modules else None
        return restoring.function, arguments, state, None, None, restoring.fill_function

    def _module(self, module: ModuleType) -> Reduced:
        namespace = object.__getattribute__(module, "__dict__")
        self._modules[id(module)] = module
        self._add_namespace(namespace)
        self._copied.add(id(module))
        return restoring.module, (namespace, _about_module(namespace), "__path__" in namespace)

    def _add_namespace(self, namespace: dict[str, Any]) -> None:
        self._namespaces.add(id(namespace))
        self._copied.add(id(namespace))

    def _class(self, cls: type) -> Reduced:
        self._copied.add(id(cls))
        members = dict(objects.class_dict(cls))
        if issubclass(cls, Enum):
            return pickles.cloudpickle()._dynamic_class_reduce(cls)
        start = {"__module__": objects.class_module(cls), "__qualname__": objects.class_name(cls)}
        start |= {n: members.pop(n) for n in ("__slots__", "__orig_bases__") if n in members}
        pytree = retracing.pytree_registration(cls)
        # Equinox and Flax register a class as they make it, by its fields.
        fields = members.get("__dataclass_fields__", {}) if pytree else {}
        metadata = {name: dict(field.metadata) for name, field in fields.items()}
        own = {
            name: member
            for name, member in members.items()
            if name != "_abc_impl" and not is_a(member, MemberDescriptorType | GetSetDescriptorType)
        }
        home = sys.modules.get(start["__module__"])
        arguments = type(cls), cls.__name__, cls.__bases__, start, metadata, home
        return restoring.empty_class, arguments, (own, pytree), None, None, restoring.fill_class

    def _instance(self, value: Any) -> Reduced:
        """The user's `__getstate__` may print, or close a file, so it is never run."""
        cls = type(value)
        *derived, base = objects.bases(cls)[:-1]
        is_container = (base is dict or base is list) and all(map(self._is_users_class, derived))
        if is_container or not objects.has_native_state(cls):
            return _by_attributes(value, base.copy(value) if is_container else None)  # type: ignore
        names = (*_HOOKS, *("items", "__iter__") * is_a(value, objects.CONTAINERS))
        hooks = (objects.class_attribute(cls, name) for name in names)
        if any(is_a(h, FunctionType) and self._is_users(h.__code__.co_filename) for h in hooks):
            return _unavailable(value)
        return value.__reduce_ex__(4)

    def _of_library(self, value: Any) -> Reduced:
        cls = type(value)
        if value is random.random.__self__ or value is np.random.get_state.__self__:  # type: ignore
            return restoring.global_generator, (is_a(value, random.Random),)
        if cls in _LOCKS:
            return restoring.lock, (_LOCKS[cls] is threading.RLock,)
        if objects.class_package(cls) in _NEVER_COPIED:
            return _unavailable(value)
        if is_a(value, io.IOBase) and not is_a(value, io.BytesIO | io.StringIO):
            return _file(value)
        if cls is weakref.ref:
            return _unavailable(value) if (target := value()) is None else (cls, (target,))
        if cls is jax.Device:
            return restoring.device, (jax.devices(value.platform).index(value),)
        if cls is _LRU_CACHE and self._is_users_module(sys.modules.get(value.__module__)):
            state = _cached_results(value), value.__dict__
            arguments = value.__wrapped__, value.cache_parameters()
            return restoring.lru_cache, arguments, state, None, None, restoring.fill_lru_cache
        if (reduced := retracing.reduce_jit(value)) and not self._is_by_name(value):
            return reduced
        if reduced := pickles.reduce(value, self._is_library):
            return reduced
        if cls in pickles.cloudpickle().Pickler.dispatch_table or cls in copyreg.dispatch_table:
            return None
        return _as_it_asks(value)

    def _is_by_name(self, value: object) -> bool:
        module = sys.modules.get(getattr(value, "__module__", ""))
        name = getattr(value, "__name__", "")
        return bool(module and self._is_library(module) and vars(module).get(name) is value)

    def _numpy_array(self, array: np.ndarray) -> Reduced:
        plain = np.ndarray.view(array, np.ndarray)
        if self._takes(array, plain.nbytes):
            if self._is_users_class(type(array)):
                return self._instance(array)
            return (plain if is_a(array, np.memmap) else array).__reduce_ex__(4)
        if plain.dtype.hasobject:
            return _unavailable(array)
        return restoring.repeating, (plain.flat[:_SAMPLE_ELEMENTS], plain.shape)

    def _jax_array(self, array: Any) -> Reduced:
        host = sharding = None
        if traces.is_array(array):
            buffer = jaxprs.buffers(array)[0]
            if not buffer.is_deleted() and self._takes(array, buffer.nbytes):
                host = to_host(buffer)
            if is_a(buffer.sharding, jax.sharding.NamedSharding):
                sharding = buffer.sharding
        if not isinstance(host, np.ndarray):
            self._abridged.add(id(array))
            host = sharding = None
        return retracing.array_like, (retracing.type_of(array), host, sharding, id(array))

    def _takes(self, array: object, size: int) -> bool:
        if size > min(_MAX_ARRAY_BYTES, self._room):
            self._abridged.add(id(array))
            return False
        self._room -= size
        return True

    def _is_users_class(self, cls: type) -> bool:
        return self._is_users_module(sys.modules.get(objects.class_module(cls)))

    def _is_users_module(self, module: object) -> bool:
        return is_users_module(module, self._is_users)

    def _is_library(self, module: ModuleType) -> bool:
        return not self._is_users_module(module)


def _as_it_asks(value: object) -> Reduced:
    """For an object of a library's."""
    cls = type(value)
    try:
        reduced = value.__reduce_ex__(4)
        if type(reduced) is str:
            pickle.dumps(value)  # It is known by a name, which may lead nowhere.
            return reduced
    except Exception:
        # As with Abseil's flags, which refuse because a copy would not follow the original.
        return _unavailable(value) if objects.has_native_state(cls) else _by_attributes(value)
    # Given no arguments, such a `__new__` may hand out a shared instance, as JAX's do.
    has_own_new = is_a(objects.class_attribute(cls, "__new__"), staticmethod)
    if (
        has_own_new
        and len(reduced[1]) == 1
        and reduced[1][0] is cls
        and not objects.has_native_state(cls)
    ):
        return _by_attributes(value)
    return reduced


def _by_attributes(value: object, items: object = None) -> Reduced:
    state = objects.attributes(value), items
    return restoring.instance, (type(value),), state, None, None, restoring.fill_instance


def _unavailable(value: object) -> Reduced:
    return Unavailable, (f"a `{objects.class_name(type(value))}`, which cannot be copied",)


def _about_module(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in _OF_MODULE if name in namespace}


def _file(file: Any) -> Reduced:
    """What is written is dropped. What is read comes from the same file, at the same offset."""
    encoding = file.encoding if is_a(file, io.TextIOBase) else None
    if file.writable() and not file.readable():
        return restoring.file, (os.devnull, "w", encoding, 0)
    binary = file.buffer if encoding else file
    if file.writable() or not is_a(getattr(binary, "raw", binary), io.FileIO):
        return _unavailable(file)
    status, path = os.fstat(file.fileno()), os.path.abspath(file.name)
    if not (stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(path))):
        return _unavailable(file)
    return restoring.file, (path, "r", encoding, file.tell())


def _cached_results(cached: Any) -> list[tuple[Any, Any]]:
    """Each key of an `lru_cache` with its result. Only the garbage collector is shown them."""
    held = gc.get_referents(cached)
    table = [part for part in held if type(part) is dict and part is not cached.__dict__][-1]
    if cached.cache_parameters()["maxsize"] is None:
        return list(table.items())
    # A bounded one shows its entries in order, each as its key and then its result.
    keys, pairs, parts = set(map(id, table)), [], iter(held)
    for part in parts:
        if id(part) in keys:
            keys.remove(id(part))
            pairs.append((part, next(parts)))
    return pairs
