"""Teaches debugpy's Variables view about JAX arrays, through pydevd's extension points."""

from typing import Any

import jax
from _pydevd_bundle import (  # pyright: ignore[reportMissingImports]
    pydevd_extension_api,
    pydevd_extension_utils,
)

from jaxscope.debugger.runtime import array_text
from jaxscope.debugger.runtime.snapshot import Unavailable
from jaxscope.debugger.runtime.view import Rows, Text
from jaxscope.engine.jax_internals.core import Tracer


def install() -> None:
    providers = pydevd_extension_utils.extensions_of_type
    providers(pydevd_extension_api.StrPresentationProvider).insert(0, _Text())
    providers(pydevd_extension_api.TypeResolveProvider).insert(0, _Children())


def _is_array_type(kind: type) -> bool:
    if issubclass(kind, Tracer):
        return False
    return issubclass(kind, (jax.Array, array_text.Part)) or kind.__name__ in (
        "ArrayImpl",
        "PRNGKeyArray",
    )


def _is_module_type(kind: type) -> bool:
    """Flax's and Equinox's classes, whose own text runs to pages."""
    return not issubclass(kind, (type, dict, list, tuple)) and any(
        base.__module__.startswith(("flax.nnx.", "equinox._module")) for base in kind.__mro__
    )


def _parts_of(module: Any) -> list[tuple[str, Any, Any]]:
    public = {name: v for name, v in getattr(module, "__dict__", {}).items() if name[0] != "_"}
    leaves = jax.tree.leaves(module)
    if len(leaves) == 1 and not jax.tree.leaves([v for v in public.values() if not callable(v)]):
        leaf = lambda parent: f"__import__('jax').tree.leaves({parent})[0]"  # noqa: E731
        return [("value", leaves[0], leaf)]
    if not public and hasattr(module, "items"):
        return [(repr(key), part, f"[{key!r}]") for key, part in module.items()]
    return [(n, v, f".{n}" if n.isidentifier() else f"[{n}]") for n, v in public.items()]


def _rows_of(rows: Rows) -> list[tuple[str, Any, Any]]:
    def expression(name: str) -> Any:
        return rows.expression and (lambda _: str(rows.expression).format(name))

    return [(name, value, expression(name)) for name, value in rows.children().items()]


class _Text:
    def can_provide(self, kind: type, _name: str) -> bool:
        is_container = issubclass(kind, (dict, list, tuple)) or _is_module_type(kind)
        return is_container or _is_array_type(kind) or kind is Text

    def get_str(self, value: Any) -> str | None:
        return self.get_str_in_context(value, "variables")

    def get_str_in_context(self, value: Any, context: str) -> str | None:
        """None leaves the value to debugpy."""
        try:
            if type(value) is Text:
                return repr(value)
            if _is_module_type(type(value)):
                return None if context == "clipboard" else array_text.module_in_one_line(value)
            if not _is_array_type(type(value)):
                return None if context in ("repl", "clipboard") else array_text.outline(value)
            if context in ("repl", "clipboard"):
                return array_text.in_full(value, abridged=context == "repl")
            return array_text.in_one_line(value)
        except Exception:  # such as an array whose shards are on other hosts
            return None


class _Children:
    def can_provide(self, kind: type, _name: str) -> bool:
        return _is_array_type(kind) or _is_module_type(kind) or kind in (Unavailable, Text, Rows)

    def get_contents_debug_adapter_protocol(
        self, value: Any, fmt: Any = None
    ) -> list[tuple[str, Any, Any]]:
        """(name, value, the text that selects it from its parent)."""
        if type(value) in (Unavailable, Text):
            return []
        if type(value) is Rows:
            return _rows_of(value)
        return _parts_of(value) if _is_module_type(type(value)) else array_text.children(value)

    def get_dictionary(self, value: Any) -> dict[str, Any]:
        return {name: child for name, child, _ in self.get_contents_debug_adapter_protocol(value)}

    def resolve(self, value: Any, name: str) -> Any:
        return self.get_dictionary(value).get(name)
