"""What JAX keys its cache of compilations on, argument by argument, and how two calls differ."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxscope.engine import objects
from jaxscope.engine.checks.call_sites import UserCall
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.jax_internals.entries import DispatchEntry
from jaxscope.model.spelling import spell_type

ChangeKind = Literal["function", "shape", "value", "structure", "object", "type", "sharding"]

_MAX_TEXT = 60
_MAX_DEPTH = 4
_SPELT = (int, float, complex, str, bytes, type(None), enum.Enum, np.generic, np.dtype, type)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_next_serial = itertools.count(1)


class ArrayKey(NamedTuple):
    dtype: str
    shape: tuple[Any, ...]
    is_weak: bool
    sharding: str

    @property
    def text(self) -> str:
        return "weak " * self.is_weak + spell_type(self.dtype, self.shape)


class StaticKey(NamedTuple):
    kind: ChangeKind
    text: str
    identity: int = 0
    """What tells apart two that are spelt alike. The object itself is not kept alive."""


@dataclass(frozen=True)
class Change:
    name: str
    kind: ChangeKind
    before: ArrayKey | StaticKey
    after: ArrayKey | StaticKey

    @property
    def texts(self) -> tuple[str, str]:
        before, after = self.before, self.after
        if self.kind == "sharding" and isinstance(before, ArrayKey) and isinstance(after, ArrayKey):
            return before.sharding, after.sharding
        return before.text, after.text


@dataclass
class CacheKey:
    leaves: dict[str, ArrayKey | StaticKey]
    structures: dict[str, Any]
    arrays: dict[str, int] = dataclasses.field(default_factory=dict)
    """The identity of each array, which is good only while the call lasts."""
    default_float: Any = dataclasses.field(default_factory=lambda: jax.dtypes.result_type(float))
    """A program that switches `jax_enable_x64` changes types on purpose."""

    @classmethod
    def of(
        cls, arguments: Iterable[tuple[str, Any]], is_traced: Callable[[Any], bool]
    ) -> "CacheKey":
        """`is_traced` is asked of each leaf that is not an array, such as a Python number."""
        key = cls({}, {})
        for name, argument in arguments:
            try:
                leaves, key.structures[name] = objects.flatten(argument)
            except (TypeError, ValueError):
                leaves = [((), argument)]  # What a wrapper is given need not be a valid pytree.
            for path, leaf in leaves:
                where = name + jax.tree_util.keystr(path)
                if isinstance(leaf, jax.Array | np.ndarray) or is_traced(leaf):
                    key.leaves[where], key.arrays[where] = _array(leaf), id(leaf)
                else:
                    key.leaves.update(_statics(where, leaf))
        return key

    @classmethod
    def of_call(cls, call: UserCall, entry: DispatchEntry) -> "CacheKey":
        numbers, names = entry.static_argnums, entry.static_argnames
        is_static = [n in numbers for n in range(len(entry.args))]
        is_static += [name in names for name in entry.kwargs]
        arguments = list(call.arguments())
        if call.args is not entry.args:
            # A wrapper has sorted the leaves itself: Equinox holds a Python number static.
            given = zip((*entry.args, *entry.kwargs.values()), is_static)
            traced = set(map(id, jax.tree.leaves([value for value, static in given if not static])))
            return cls.of(arguments, lambda leaf: id(leaf) in traced)
        key = cls.of((a for a, static in zip(arguments, is_static) if not static), lambda _: True)
        for name, value in itertools.compress(arguments, is_static):
            key.leaves.update(_statics(name, value))
            if isinstance(value, tuple):
                key.leaves[f"len({name})"] = StaticKey("value", str(len(value)))
        return key

    def changes_since(self, earlier: "CacheKey") -> list[Change]:
        changes = [
            Change(name, _kind(before, after), before, after)
            for name, after in self.leaves.items()
            if (before := earlier.leaves.get(name, after)) != after
        ]
        for name, structure in self.structures.items():
            changes += _structural(name, earlier.structures.get(name, structure), structure)
        return changes


def _array(leaf: Any) -> ArrayKey:
    aval = jax.typeof(leaf)
    sharding = None if isinstance(leaf, Tracer) else getattr(leaf, "sharding", None)
    if isinstance(sharding, jax.sharding.NamedSharding):
        where = f"{sharding.spec} on {dict(sharding.mesh.shape)}"
    else:
        # The sharding is asked, since an array that was donated no longer answers.
        devices = sharding.device_set if sharding and getattr(leaf, "committed", False) else ()
        where = ", ".join(sorted(map(str, devices))) or "any device"
    dtype, shape = getattr(aval, "dtype", "?"), getattr(aval, "shape", ())
    return ArrayKey(str(dtype), shape, getattr(aval, "weak_type", False), where[:_MAX_TEXT])


def _statics(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, StaticKey]]:
    """Only the `repr` of plain values is called: a user's own may be slow, or do something."""
    kind = type(value)
    if isinstance(value, _SPELT):
        text = str(value) if isinstance(value, np.generic | np.dtype) else repr(value)
        yield name, StaticKey("value", text[:_MAX_TEXT], hash(text))
    elif isinstance(value, _FUNCTIONS):
        yield name, StaticKey("function", "<function>", _hash(value))
    elif depth < _MAX_DEPTH and isinstance(value, tuple | list):
        for part in objects.items(value, len(value)):
            yield from _statics(name + part.step, part.value, depth + 1)
    elif (
        depth < _MAX_DEPTH and dataclasses.is_dataclass(value) and kind.__eq__ is not object.__eq__
    ):
        held = objects.attributes(value)
        for field in dataclasses.fields(value):
            if field.compare:
                yield from _statics(f"{name}.{field.name}", held.get(field.name), depth + 1)
    else:
        how = "object" if kind.__hash__ is object.__hash__ else "value"
        yield name, StaticKey(how, f"<{kind.__name__}>", _hash(value))


def _hash(value: Any) -> int:
    # A new lambda often has the address of the one before it.
    with contextlib.suppress(TypeError):
        if type(value).__hash__ is object.__hash__:
            return _serials.setdefault(value, next(_next_serial))
    with contextlib.suppress(TypeError):
        return hash(value)
    return 0


def _kind(before: ArrayKey | StaticKey, after: ArrayKey | StaticKey) -> ChangeKind:
    if not (isinstance(before, ArrayKey) and isinstance(after, ArrayKey)):
        return after.kind if isinstance(after, StaticKey) else "value"
    if before.shape != after.shape:
        return "shape"
    return "sharding" if before.text == after.text else "type"


def _structural(name: str, before: Any, after: Any) -> list[Change]:
    """The first node that differs: in its children, or in the static data that it carries."""
    if before == after:
        return []
    old, new = before.node_data(), after.node_data()
    if old and new and old[0] is new[0] and len(before.children()) == len(after.children()):
        if old[1] == new[1]:
            pairs = zip(before.children(), after.children())
            return next(filter(None, (_structural(name, *pair) for pair in pairs)), [])
        was, now = dict(_statics("", old[1])), dict(_statics("", new[1]))
        for path, static in now.items() if old[0] is not dict else ():
            if was.get(path, static) != static:
                return [Change(f"{name}.<static field>", static.kind, was[path], static)]
    return [Change(name, "structure", _outline(before), _outline(after))]


def _outline(structure: Any) -> StaticKey:
    node = structure.node_data()
    if node is None:
        return StaticKey("structure", "a leaf")
    if node[0] is dict:
        text = "{" + ", ".join(str(key) for key in node[1] if isinstance(key, _SPELT)) + "}"
    else:
        text = f"{node[0].__name__}[{len(structure.children())}]"
    return StaticKey("structure", text[:_MAX_TEXT], hash((text, _hash(node[1]), hash(structure))))
