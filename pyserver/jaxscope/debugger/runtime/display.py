"""Teaches debugpy's Variables view about JAX arrays, through pydevd's extension points."""

from typing import Any

import jax
import jax.core
from _pydevd_bundle import (  # pyright: ignore[reportMissingImports]
    pydevd_extension_api,
    pydevd_extension_utils,
)

from jaxscope.debugger.runtime import array_text
from jaxscope.debugger.runtime.snapshot import Unavailable


def install() -> None:
    providers = pydevd_extension_utils.extensions_of_type
    providers(pydevd_extension_api.StrPresentationProvider).insert(0, _Text())
    providers(pydevd_extension_api.TypeResolveProvider).insert(0, _Children())


def _is_array_type(kind: type) -> bool:
    if issubclass(kind, jax.core.Tracer):
        return False
    return issubclass(kind, (jax.Array, array_text.Part)) or kind.__name__ == "ArrayImpl"


class _Text:
    def can_provide(self, kind: type, _name: str) -> bool:
        return _is_array_type(kind) or issubclass(kind, (dict, list, tuple))

    def get_str(self, value: Any) -> str | None:
        return self.get_str_in_context(value, "variables")

    def get_str_in_context(self, value: Any, context: str) -> str | None:
        """None leaves the value to debugpy."""
        try:
            if not _is_array_type(type(value)):
                return None if context in ("repl", "clipboard") else array_text.outline(value)
            if context in ("repl", "clipboard"):
                return array_text.in_full(value, abridged=context == "repl")
            return array_text.in_one_line(value)
        except Exception:  # such as an array whose shards are on other hosts
            return None


class _Children:
    def can_provide(self, kind: type, _name: str) -> bool:
        return _is_array_type(kind) or kind is Unavailable

    def get_contents_debug_adapter_protocol(
        self, value: Any, fmt: Any = None
    ) -> list[tuple[str, Any, str | None]]:
        """(name, value, the text that selects it from its parent)."""
        return [] if type(value) is Unavailable else array_text.children(value)

    def get_dictionary(self, value: Any) -> dict[str, Any]:
        return {name: child for name, child, _ in self.get_contents_debug_adapter_protocol(value)}

    def resolve(self, value: Any, name: str) -> Any:
        return self.get_dictionary(value).get(name)
