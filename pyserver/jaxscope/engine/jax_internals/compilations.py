"""Hearing of each function that the program compiles. Nothing here runs on a cached call."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import pjit, source_info_util
from jax._src.interpreters import pxla

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jaxprs

FEATURE = "recording name stacks and HLO"


@dataclass
class Compilation:
    name: str
    jaxpr: Any
    shardings: list[Any]
    """Of its arguments."""
    ambient_mesh: Any
    caller_stack: tuple[Any, ...]
    executable: Any = None

    @property
    def platform(self) -> str:
        return self.executable.xla_executable.local_devices()[0].platform

    def hlo(self) -> str | None:
        return self.executable.as_text()


def install(listener: Callable[[Compilation], None]) -> None:
    """Call this before taps are hooked, so that it sees jaxprs without them."""
    lower, compile_ = pjit._resolve_and_lower, pxla.MeshComputation.compile
    lowered: weakref.WeakKeyDictionary[Any, Compilation | None] = weakref.WeakKeyDictionary()

    def lower_and_remember(args: Any, jaxpr: Any, *rest: Any, **params: Any) -> Any:
        computation = lower(args, jaxpr, *rest, **params)
        if not guard.thread.ours and FEATURE not in guard.failures:
            with guard.guarded(FEATURE):
                if computation not in lowered:
                    lowered[computation] = _describe(args, jaxpr, params)
        return computation

    def compile_and_tell(computation: Any, *args: Any, **kwargs: Any) -> Any:
        executable = compile_(computation, *args, **kwargs)
        with guard.guarded(FEATURE):
            if compilation := lowered.get(computation):
                lowered[computation], compilation.executable = None, executable
                listener(compilation)
        return executable

    pjit._resolve_and_lower = lower_and_remember
    pxla.MeshComputation.compile = compile_and_tell  # type: ignore


def _describe(args: Any, jaxpr: Any, params: dict[str, Any]) -> Compilation:
    declared = params.get("in_shardings") or [None] * len(args)
    shardings = [
        given if isinstance(given, jax.sharding.NamedSharding) else getattr(arg, "sharding", None)
        for given, arg in zip(declared, args)
    ]
    stack = source_info_util.current_name_stack().stack
    return Compilation(
        params["name"], jaxprs.twin(jaxpr), shardings, params.get("ctx_mesh"), tuple(stack)
    )
