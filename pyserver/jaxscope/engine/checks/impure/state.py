"""Snapshots of the program's state, taken without running any of its code."""

import inspect
import io
import logging
import random
import weakref
import zlib
from collections import namedtuple
from collections.abc import Iterable, Iterator
from enum import Enum
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import jax
import numpy as np
import numpy.random

from jaxscope.engine import objects
from jaxscope.engine.checks.impure.statements import Step
from jaxscope.engine.code_lines import with_inner
from jaxscope.engine.jax_internals import traces
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.objects import CONTAINERS, MISSING, Part, is_a

PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, np.generic, range)
GENERATORS = (
    *(random.Random, np.random.Generator, np.random.RandomState),
    *(np.random.BitGenerator, np.random.SeedSequence),
)

_OPAQUE = (
    *(ModuleType, type, CodeType, FrameType, logging.Logger, io.IOBase, weakref.ref),
    type(jax.tree_util.default_registry),
)
_FIELDS = (MemberDescriptorType, type(vars(namedtuple("Pair", "first"))["first"]))
_MAX_WALKED = 2000
_MAX_ITEMS = 300
_MAX_CHECKSUMMED = 2**16
_MAX_OLDER = 15_000

Snapshot = tuple[Any, ...]


def follow(holder: Any, step: Step) -> Any:
    """An attribute or item that is stored as data. A method or a property is `MISSING`."""
    kind, key = step
    if kind != "attribute":
        if is_a(holder, dict) and is_a(key, PLAIN):
            return dict.get(holder, key, MISSING)
        is_in_range = type(holder) in (list, tuple) and type(key) is int and key < len(holder)
        return holder[key] if is_in_range and key >= -len(holder) else MISSING
    if is_a(holder, ModuleType):
        return read_global(vars(holder), key)
    if is_a(holder, (Tracer, np.ndarray)) or traces.is_array(holder):
        return MISSING
    found = inspect.getattr_static(holder, key, MISSING)
    if is_a(found, _FIELDS) and not is_a(holder, type):
        try:
            return found.__get__(holder)
        except AttributeError:
            return MISSING
    if hasattr(type(found), "__get__") and found is inspect.getattr_static(
        holder if is_a(holder, type) else type(holder), key, MISSING
    ):
        return MISSING
    return found


def read_global(namespace: dict[str, Any], name: str) -> Any:
    value = namespace.get(name, MISSING)
    # The hover's worker computes globals on demand, and keeps them elsewhere.
    computed = getattr(type(namespace.get("__builtins__")), "computed", None)
    if value is MISSING and computed:
        return computed(namespace["__builtins__"], name, MISSING)
    return value


def snapshot(value: Any, through_objects: bool = True, by_identity: bool = False) -> Snapshot:
    """Equal for equal contents. Large values are sampled.

    JAX's arrays are never read, so two of them differ only `by_identity`, as functions do.
    """
    return tuple(_token(item, by_identity) for item in _walk(value, through_objects))


def tracers_in(value: Any) -> set["Identity"]:
    return {Identity(item) for item in _walk(value, True) if is_a(item, Tracer)}


def holds_tracer(value: Any) -> bool:
    return any(is_a(item, Tracer) for item in _walk(value, True))


def contains(value: Any, addresses: set[int], through_objects: bool = False) -> bool:
    inside = (id(item) for item in _walk(value, through_objects) if not is_a(item, PLAIN))
    return bool(addresses) and not addresses.isdisjoint(inside)


def checksum(array: np.ndarray, limit: int) -> int:
    if array.dtype.hasobject:
        return 0
    if array.size > limit:
        array = array.flat[:: array.size // limit | 1]  # type: ignore
    return zlib.crc32(array.tobytes())


class Identity:
    """Equal to another only while both stand for one living object."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        try:
            self._get: Any = weakref.ref(value)
        except TypeError:
            self._get = lambda: True

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, Identity) and self._id == other._id
        return is_same and self._get() is other._get() is not None  # type: ignore

    def __hash__(self) -> int:
        return self._id


def _token(item: Any, by_identity: bool) -> Any:
    kind = type(item)
    if issubclass(kind, float | complex | np.generic):
        return kind, np.asarray(item).tobytes()
    if issubclass(kind, PLAIN):
        return kind, item
    if issubclass(kind, np.ndarray):
        return kind, item.shape, checksum(np.asarray(item), _MAX_CHECKSUMMED)
    if issubclass(kind, Tracer):
        # Held strongly, it would look leaked to `jax.checking_leaks`.
        return Identity(item)
    if issubclass(kind, CONTAINERS):
        return kind, objects.container_type(item).__len__(item)  # type: ignore
    if issubclass(kind, GENERATORS):
        return kind, _generator_state(item)
    is_atom = traces.is_array(item) or (callable(item) and _is_atom(item))
    return Identity(item) if by_identity and is_atom else kind


def _is_atom(item: Any) -> bool:
    """A function, or an object of JAX's such as a `Ref`, whose insides are not Python state."""
    kind = type(item)
    is_of_jax = str(kind.__module__).startswith(("jax.", "jaxlib.")) and kind.__name__ != "Partial"
    return is_of_jax or issubclass(kind, FunctionType | BuiltinFunctionType | type | np.ufunc)


def _generator_state(generator: Any) -> Any:
    if is_a(generator, random.Random):
        return hash(random.Random.getstate(generator))
    if is_a(generator, np.random.SeedSequence):
        return generator.n_children_spawned
    if is_a(generator, np.random.RandomState):
        return snapshot(generator.get_state(legacy=False))
    bits = getattr(generator, "bit_generator", generator)
    return snapshot(bits.state), getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)


def _walk(value: Any, through_objects: bool) -> Iterator[Any]:
    """With the keys of dicts."""

    def parts_of(item: Any) -> list[Part]:
        is_opened = is_a(item, CONTAINERS) or (through_objects and not _is_atom(item))
        return _parts(item) if is_opened else []

    for part in objects.walk([objects.unnamed(value)], parts_of, _MAX_WALKED):
        if part.kind == "item" and part.owner and is_a(part.owner.value, dict):
            yield part.key
        yield part.value


def _is_leaf(item: Any) -> bool:
    return is_a(item, (*PLAIN, *_OPAQUE, *GENERATORS, np.ndarray, Tracer)) or traces.is_array(item)


def _parts(item: Any) -> list[Part]:
    if is_a(item, CONTAINERS):
        return objects.items(item, _MAX_ITEMS)
    return [] if _is_leaf(item) else objects.referents(item)


class OlderObjects:
    """The objects that a trace can reach and that existed before it began."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._objects: dict[int, Any] = {}
        self._newer: set[int] = set()
        self._closures: dict[str, list[FunctionType]] = {}
        self.add(*roots)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._objects

    def __iter__(self) -> Iterator[object]:
        return iter(self._objects.values())

    def exclude(self, value: Any) -> None:
        """The trace has put this where older objects are found."""
        self._newer.add(id(value))

    def add(self, *roots: Any) -> None:
        unopened: set[int] = set()

        def parts_of(item: Any) -> list[Part]:
            if id(item) not in unopened:
                return []
            if is_a(item, FunctionType):
                return [*objects.parts(item), objects.unnamed(item.__dict__)]
            return _parts(item)

        for part in objects.walk(map(objects.unnamed, roots), parts_of, _MAX_OLDER):
            item = part.value
            is_known = id(item) in self._objects or id(item) in self._newer
            if is_known or is_a(item, (*PLAIN, Tracer)):
                continue
            self._objects[id(item)] = item
            unopened.add(id(item))
            for name in item.__code__.co_freevars if is_a(item, FunctionType) else ():
                self._closures.setdefault(name, []).append(item)

    def closure_with(self, name: str, code: CodeType, value: Any) -> FunctionType | None:
        """A function whose cell is the variable `name`, as a frame that runs `code` sees it."""
        for function in self._closures.get(name, ()):
            encloses = any(inner is code for inner in with_inner(function.__code__))
            if encloses and objects.closure(function).get(name, MISSING) is value:
                return function
        return None
