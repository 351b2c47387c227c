"""Turns a recorded description back into an argument for a trace."""

import collections
import contextlib
import functools
import types
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxscope.engine.code_lines import with_inner
from jaxscope.engine.hover import meshes
from jaxscope.engine.hover.deferred import Deferred, Reference, Unrecorded
from jaxscope.engine.loading.descriptions import Description


class NotRecorded(Exception):
    """The description is too vague to stand in for the value. The message names its type."""


class Modules(Protocol):
    def find(self, module: str, name: str) -> Any:
        """The function or class of that name, or the module itself for no name, or None."""

    def source_of(self, module: Any) -> tuple[str, str]:
        """Its file and its text."""
        ...


def rebuild(data: Description, modules: Modules, mesh: Mesh | None = None) -> Any:
    """Undo `describe`, with a `ShapeDtypeStruct` for an array and a `Deferred` for an object."""
    try:
        return _Rebuilder(modules, mesh).visit(data)
    except (KeyError, TypeError, ValueError, AttributeError, OSError, SyntaxError):
        raise NotRecorded("value that this version cannot read") from None


class _Rebuilder:
    def __init__(self, modules: Modules, mesh: Mesh | None) -> None:
        self._modules, self._mesh = modules, mesh

    def visit(self, data: Description) -> Any:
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
                shape, dtype = tuple(data["shape"]), jnp.dtype(data["dtype"])
                leaf = jax.ShapeDtypeStruct(shape, dtype, weak_type=data["weak"])
                return meshes.sharded(leaf, data.get("axes"), self._mesh)
            case "key":
                return jax.ShapeDtypeStruct(tuple(data["shape"]), key_dtype(data["dtype"]))
            case "list" | "tuple" | "set" | "frozenset":
                makers = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
                return makers[data["kind"]](map(self.visit, data["items"]))
            case "dict":
                pairs = [(self.visit(key), self.visit(item)) for key, item in data["items"]]
                return collections.OrderedDict(pairs) if data["ordered"] else dict(pairs)
            case "mappingproxy":
                return types.MappingProxyType(self.visit(data["mapping"]))
            case "namedtuple":
                cls: Any = self._modules.find(data["module"], data["name"])
                if list(getattr(cls, "_fields", [None])) != data["fields"]:
                    name = data["name"].rpartition(".")[2]
                    cls = collections.namedtuple(name, data["fields"], rename=True)  # pyright: ignore
                return cls._make(map(self.visit, data["items"]))
            case "named":
                return self._find(data["module"], data["name"])
            case "reference":
                return Reference(data["number"])
            case "object" | "constructed" | "partial" | "method" | "closure":
                maker = self._maker(data)
                parts = {name: self._part(part) for name, part in data["parts"].items()}
                return Deferred(data["kind"], data["number"], maker, parts)
            case _:
                raise NotRecorded(data["type"])

    def _part(self, data: Description) -> object:
        """A method may well not need the logger that its object holds."""
        try:
            return self.visit(data)
        except NotRecorded as error:
            return Unrecorded(str(error))

    def _find(self, module: str, name: str) -> Any:
        if (found := self._modules.find(module, name)) is None:
            raise NotRecorded(name or module)
        return found

    def _maker(self, data: Description) -> Any:
        if data["kind"] == "method":
            return types.MethodType
        if data["kind"] != "closure":
            return self._find(data["module"], data["name"])
        module = self._find(data["module"], "")
        # The file may have been edited, so its line only tells namesakes apart.
        matches = [
            code
            for code in _functions_in(*self._modules.source_of(module))
            if code.co_name == data["name"] and set(code.co_freevars) <= set(data["parts"])
        ]
        if not matches:
            raise NotRecorded(data["name"])
        return min(matches, key=lambda c: abs(c.co_firstlineno - data["line"])), vars(module)


@functools.lru_cache(maxsize=64)
def _functions_in(file: str, text: str) -> list[types.CodeType]:
    with contextlib.suppress(SyntaxError, ValueError):
        return list(with_inner(compile(text, file, "exec", dont_inherit=True)))[1:]
    return []


def key_dtype(spelling: str = "key<fry>") -> DTypeLike:
    """The dtype of typed PRNG keys that prints as `spelling`."""
    return _key_dtype({"key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}.get(spelling, "threefry2x32"))


@functools.cache
def _key_dtype(impl: str) -> DTypeLike:
    return jax.eval_shape(lambda: jax.random.key(0, impl=impl)).dtype
