"""What a dry run may import: only what computes. All else is unknown, and so has no effects."""

import builtins
import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
import types
from typing import Any

import jax.core

from jaxscope.engine.hover.dry_run import rewriting
from jaxscope.engine.hover.dry_run.unknown import UNKNOWN, Skip, known
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.source.reach import is_jax_package
from jaxscope.source.traces import Request

_PURE = {
    *("abc", "argparse", "bisect", "cmath", "collections", "contextlib", "copy", "dataclasses"),
    *("enum", "fractions", "functools", "heapq", "itertools", "math", "numbers", "operator"),
    *("random", "re", "statistics", "string", "types", "typing", "typing_extensions"),
    *("einops", "ml_collections", "ml_dtypes", "numpy", "scipy"),
}
_WITH_EFFECTS = ("open", "input", "exit", "quit", "exec", "eval", "breakpoint", "help")


class DryWorkspace(Workspace):
    """The user's files are run from the top, as `rewriting` leaves them."""

    def __init__(self, request: Request, runtime: object, has_devices: bool) -> None:
        super().__init__(request)
        self._has_devices = has_devices
        self._builtins = vars(builtins) | dict.fromkeys(_WITH_EFFECTS, UNKNOWN)
        self._builtins |= {
            rewriting.RUNTIME: runtime,
            "__import__": self._import,
            "print": lambda *args, **kwargs: None,
            "len": lambda value: len(known(value)),
        }

    def run_script(self) -> None:
        self._script = self._create(self._file)
        self.exec_module(self._script)

    def create_module(self, spec: object) -> types.ModuleType:
        return types.ModuleType(spec.name)  # pyright: ignore[reportAttributeAccessIssue]

    def exec_module(self, module: types.ModuleType, is_script: bool = False) -> None:
        file = os.path.realpath(module.__file__ or "")
        text = self._parse(file).text
        vars(module)["__builtins__"] = self._builtins
        exec(
            rewriting.compiled(text, file, module is self._script, self._has_devices), vars(module)
        )

    def _import(self, name: str, *args: Any) -> object:
        package, is_relative = name.partition(".")[0], bool(args[3:] and args[3])
        if package == "sys":
            return types.SimpleNamespace(argv=sys.argv[:], path=sys.path, maxsize=sys.maxsize)
        if is_relative or self._is_ours(package):
            return builtins.__import__(name, *args)
        if not (package in _PURE or is_jax_package(package) or _needs_jax(package)):
            raise Skip
        # A library's constants outlast this trace.
        with jax.core.eval_context():
            return builtins.__import__(name, *args)

    def _is_ours(self, package: str) -> bool:
        if package not in self._names and package not in sys.modules:
            self.find_spec(package, None)
        return package in self._names


_distributions = functools.cache(importlib.metadata.packages_distributions)


@functools.cache
def _needs_jax(package: str) -> bool:
    if package in sys.stdlib_module_names or package == "jaxscope":
        return False
    with contextlib.suppress(ImportError):
        needs = (
            r
            for d in _distributions().get(package, ())
            for r in importlib.metadata.requires(d) or ()
        )
        return any(re.match(r"jax\b(?![-_])", need) and "extra" not in need for need in needs)
    return False
