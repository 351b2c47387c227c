"""Act on a module once the user's program has imported it, and no sooner.

Programs set `XLA_FLAGS` and the like before `import jax`, so we may not import it for them.
"""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from jaxscope.engine import guard

Action = Callable[[ModuleType], None]

_waiting: dict[str, list[Action]] = {}
_executing: set[str] = set()


def when_imported(module_name: str, action: Action) -> None:
    """Run `action(module)` right after the module has been imported, or now if it has been."""
    if sys.modules.get(module_name) is not None and module_name not in _executing:
        # `import_module` waits if another thread is still in the middle of that import.
        _run(action, module_name, importlib.import_module(module_name))
        return
    _waiting.setdefault(module_name, []).append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path = [_Finder, *sys.meta_path]


class _Finder:
    """Lets the other finders find an awaited module, and wraps the loader that they chose."""

    _searching: set[str] = set()  # noqa: RUF012

    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other import hooks delegate as this one does, and would bring the search back here.
        if fullname not in _waiting or fullname in cls._searching:
            return None
        cls._searching.add(fullname)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            found = (finder.find_spec(fullname, path, target) for finder in finders)
            spec = next((spec for spec in found if spec is not None), None)
        finally:
            cls._searching.discard(fullname)
        if spec is not None:
            spec.loader = _NotifyingLoader(fullname, spec.loader)  # pyright: ignore[reportAttributeAccessIssue]
        return spec


class _NotifyingLoader:
    """Stands in for the real loader until the module's code starts."""

    def __init__(self, module_name: str, loader: Any) -> None:
        self._module_name = module_name
        self._loader: Any = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        if self._loader is not None:
            return self._loader.create_module(spec)
        # A namespace package gets its loader only when the module is made.
        stand_in, spec.loader = spec.loader, None
        module = importlib.util.module_from_spec(spec)
        self._loader, spec.loader = spec.loader, stand_in
        return module

    def exec_module(self, module: ModuleType) -> None:
        name = self._module_name
        if module.__spec__ is not None and module.__spec__.loader is self:
            module.__spec__.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        _executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _executing.discard(name)
        actions = _waiting.pop(name, [])
        if not _waiting:
            # A new list, because another thread's import may be walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not _Finder]
        for action in actions:
            _run(action, name, sys.modules.get(name, module))


def _run(action: Action, module_name: str, module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        if guard.is_silent:
            return
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        with contextlib.suppress(OSError, ValueError):  # the program may have closed stderr
            print(f"jaxscope: warning: cannot hook into `{module_name}`: {reason}", file=sys.stderr)
