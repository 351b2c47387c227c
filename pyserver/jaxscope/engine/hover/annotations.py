"""Arguments from jaxtyping's annotations, such as `Float[Array, "batch 3"]`.

They are read from the text, so jaxtyping need not be installed.
"""

import ast
import itertools
import re

import jax
import jax.numpy as jnp

from jaxscope.engine.hover.abstract import array
from jaxscope.engine.hover.from_description import key_dtype
from jaxscope.source.functions import Function, Module, last_name

_KINDS = {"Bool": bool, "Complex": complex, "Int": int, "Integer": int, "UInt": "uint32"}
_KINDS |= dict.fromkeys(("Float", "Inexact", "Num", "Real", "Shaped"), float)
_SIZED = re.compile(r"(B?Float|U?Int|Complex)\d+")


class Annotations:
    """Gives each named dimension a size of its own, so that a reader can tell them apart."""

    def __init__(self, module: Module, function: Function, step: int = 1) -> None:
        self.sizes: dict[str, int] = {}
        self._unused = itertools.count(max(step, 4), step)
        self._aliases = {
            last_name(node.targets[0] if isinstance(node, ast.Assign) else node.target): node.value
            for node in module.tree.body
            if isinstance(node, ast.Assign | ast.AnnAssign)
        }
        found = {p.arg: self._read(p.annotation, depth=0) for p in function.parameters}
        self.values = {
            name: value
            for name, value in found.items()
            if value is not None and name not in function.defaults
        }

    def _read(self, node: ast.expr | None, depth: int) -> object:
        if node is None or depth > 5:
            return None
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            try:
                return self._read(ast.parse(node.value, mode="eval").body, depth + 1)
            except SyntaxError:
                return None
        if last_name(node) == "PRNGKeyArray":
            return array(key_dtype())
        if isinstance(node, ast.Name):
            return self._read(self._aliases.get(node.id), depth + 1)
        if not (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple)):
            return None
        kind, parts = last_name(node.value), node.slice.elts
        if kind in ("tuple", "Tuple"):
            items = tuple(self._read(part, depth + 1) for part in parts)
            return None if any(item is None for item in items) else items
        dimensions = getattr(parts[-1], "value", None) if parts else None
        if not isinstance(dimensions, str):
            return None
        if kind == "Key":
            dtype = key_dtype()
        elif kind in _KINDS or _SIZED.fullmatch(kind):
            dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(_KINDS.get(kind, kind.lower())))
        else:
            return None
        return array(dtype, *map(self._size, dimensions.split()))

    def _size(self, dimension: str) -> int:
        name = dimension.rpartition("=")[2].lstrip("*#?")
        if name.isdigit():
            return int(name)
        if match := re.fullmatch(r"(\w+)([-+*])(\w+)", name):
            left, right = self._size(match[1]), self._size(match[3])
            return {"+": left + right, "-": max(left - right, 0), "*": left * right}[match[2]]
        if name not in self.sizes:
            self.sizes[name] = next(self._unused)
        return self.sizes[name]
