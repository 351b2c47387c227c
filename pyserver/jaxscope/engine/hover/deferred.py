"""Recorded objects, such as modules and closures, as pytrees that are built inside a trace.

An object need not be a pytree, may share its parts, and in NNX belongs to the trace that made it.
"""

import functools
import types
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import jax

from jaxscope.engine import objects


class Unrecorded:
    """Stands for an attribute that the run could not describe. Any use of it fails."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"the run could not record a `{self._kind}` that this needs")

    __call__ = __bool__ = __iter__ = __getitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


@dataclass(frozen=True, eq=False)
class Reference:
    """A second mention of the `Deferred` with this number."""

    number: int


@jax.tree_util.register_pytree_with_keys_class
@dataclass(eq=False)
class Deferred:
    """An object that is yet to be built from its `parts`."""

    kind: str
    number: int
    maker: Any
    """A class, or a function's code and globals."""
    parts: dict[str, Any]

    @property
    def title(self) -> str:
        return self.maker[0].co_name if self.kind == "closure" else self.maker.__name__

    def tree_flatten_with_keys(
        self,
    ) -> tuple[list[tuple[Hashable, object]], Hashable]:
        children: list[tuple[Hashable, object]] = [
            (jax.tree_util.GetAttrKey(name), part) for name, part in self.parts.items()
        ]
        return children, (self.kind, self.number, _ByIdentity(self.maker), tuple(self.parts))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[object]) -> "Deferred":
        kind, number, maker, names = static
        return cls(kind, number, maker.value, dict(zip(names, children)))


@dataclass(eq=False)
class _ByIdentity:
    value: object


def build(value: object) -> Any:
    """`value` with each `Deferred` replaced by the object that it describes."""
    by_number = {deferred.number: deferred for deferred in _deferred_in(value)}
    return _Builder(by_number).build(value) if by_number else value


def _is_deferred(value: object) -> bool:
    return type(value) is Deferred


def _deferred_in(value: object) -> Iterator[Deferred]:
    for leaf in filter(_is_deferred, jax.tree.leaves(value, is_leaf=_is_deferred)):
        yield leaf
        yield from _deferred_in(list(leaf.parts.values()))


class _Builder:
    def __init__(self, by_number: dict[int, Deferred]) -> None:
        self._by_number = by_number
        self._built: dict[int, object] = {}

    def build(self, value: object) -> Any:
        return jax.tree.map(self._leaf, value, is_leaf=_is_deferred)

    def _leaf(self, leaf: Any) -> object:
        if type(leaf) not in (Deferred, Reference):
            return leaf
        if leaf.number not in self._by_number:
            return Unrecorded("shared object")
        if leaf.number not in self._built:
            self._make(self._by_number[leaf.number])
        return self._built[leaf.number]

    def _make(self, deferred: Deferred) -> None:
        # Objects and closures exist before their parts do, since a part may lead back to them.
        if deferred.kind == "object":
            made = self._built[deferred.number] = object.__new__(deferred.maker)
            for name, part in deferred.parts.items():
                _set(made, name, self.build(part))
        elif deferred.kind == "closure":
            code, names = deferred.maker
            cells = tuple(types.CellType() for _ in code.co_freevars)
            made = self._built[deferred.number] = types.FunctionType(code, names, closure=cells)
            for name, cell in zip(code.co_freevars, cells):
                cell.cell_contents = self.build(deferred.parts[name])
            made.__defaults__ = self.build(deferred.parts["__defaults__"])
            made.__kwdefaults__ = self.build(deferred.parts["__kwdefaults__"])
        else:
            self._built[deferred.number] = Unrecorded("cycle")
            parts = {name: self.build(part) for name, part in deferred.parts.items()}
            self._built[deferred.number] = _construct(deferred, parts)


def _construct(deferred: Deferred, parts: dict[str, Any]) -> object:
    if deferred.kind == "method":
        return types.MethodType(parts["function"], parts["self"])
    if deferred.kind == "partial":
        maker: type[functools.partial[Any]] = deferred.maker
        return maker(parts["func"], *parts["args"], **parts["keywords"])
    return deferred.maker(**parts)


def _set(made: object, name: str, value: object) -> None:
    """Past any `__setattr__` and any property, as the state was read."""
    slot = objects.class_attribute(type(made), name)
    if isinstance(slot, types.MemberDescriptorType):
        slot.__set__(made, value)
    else:
        object.__getattribute__(made, "__dict__")[name] = value
