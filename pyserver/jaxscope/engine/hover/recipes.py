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
    """A second mention of the recipe with this number."""

    number: int


@jax.tree_util.register_pytree_with_keys_class
@dataclass(eq=False)
class Recipe:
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
    def tree_unflatten(cls, static: Any, children: Iterable[object]) -> "Recipe":
        kind, number, maker, names = static
        return cls(kind, number, maker.value, dict(zip(names, children)))


@dataclass(eq=False)
class _ByIdentity:
    value: object


def build(value: object) -> Any:
    """`value` with each recipe replaced by the object that it describes."""
    recipes = {recipe.number: recipe for recipe in _recipes_in(value)}
    return _Builder(recipes).build(value) if recipes else value


def _is_recipe(value: object) -> bool:
    return type(value) is Recipe


def _recipes_in(value: object) -> Iterator[Recipe]:
    for leaf in filter(_is_recipe, jax.tree.leaves(value, is_leaf=_is_recipe)):
        yield leaf
        yield from _recipes_in(list(leaf.parts.values()))


class _Builder:
    def __init__(self, recipes: dict[int, Recipe]) -> None:
        self._recipes = recipes
        self._built: dict[int, object] = {}

    def build(self, value: object) -> Any:
        return jax.tree.map(self._leaf, value, is_leaf=_is_recipe)

    def _leaf(self, leaf: Any) -> object:
        if type(leaf) not in (Recipe, Reference):
            return leaf
        if leaf.number not in self._recipes:
            return Unrecorded("shared object")
        if leaf.number not in self._built:
            self._make(self._recipes[leaf.number])
        return self._built[leaf.number]

    def _make(self, recipe: Recipe) -> None:
        # Objects and closures exist before their parts do, since a part may lead back to them.
        if recipe.kind == "object":
            made = self._built[recipe.number] = object.__new__(recipe.maker)
            for name, part in recipe.parts.items():
                _set(made, name, self.build(part))
        elif recipe.kind == "closure":
            code, names = recipe.maker
            cells = tuple(types.CellType() for _ in code.co_freevars)
            made = self._built[recipe.number] = types.FunctionType(code, names, closure=cells)
            for name, cell in zip(code.co_freevars, cells):
                cell.cell_contents = self.build(recipe.parts[name])
            made.__defaults__ = self.build(recipe.parts["__defaults__"])
            made.__kwdefaults__ = self.build(recipe.parts["__kwdefaults__"])
        else:
            self._built[recipe.number] = Unrecorded("cycle")
            parts = {name: self.build(part) for name, part in recipe.parts.items()}
            self._built[recipe.number] = _construct(recipe, parts)


def _construct(recipe: Recipe, parts: dict[str, Any]) -> object:
    if recipe.kind == "method":
        return types.MethodType(parts["function"], parts["self"])
    if recipe.kind == "partial":
        maker: type[functools.partial[Any]] = recipe.maker
        return maker(parts["func"], *parts["args"], **parts["keywords"])
    return recipe.maker(**parts)


def _set(made: object, name: str, value: object) -> None:
    """Past any `__setattr__` and any property, as the state was read."""
    slot = objects.class_attribute(type(made), name)
    if isinstance(slot, types.MemberDescriptorType):
        slot.__set__(made, value)
    else:
        object.__getattribute__(made, "__dict__")[name] = value
