"""Hearing of each function that the program compiles. Nothing here runs on a cached call."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import source_info_util
from jax._src.interpreters import pxla

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jaxprs, patches
from jaxscope.engine.jax_internals.core import Jaxpr, NameStackEntry, Params

FEATURE = "recording name stacks and HLO"


@dataclass
class Compilation:
    name: str
    jaxpr: Jaxpr
    shardings: list[jax.sharding.Sharding | None]
    """Of its arguments."""
    ambient_mesh: jax.sharding.Mesh | None
    caller_stack: tuple[NameStackEntry, ...]
    executable: Any = None

    @property
    def platform(self) -> str:
        return self.executable.xla_executable.local_devices()[0].platform

    def hlo(self) -> str | None:
        return self.executable.as_text()


def install(listener: Callable[[Compilation], None]) -> None:
    """It is given jaxprs without taps."""
    lowered: weakref.WeakKeyDictionary[pxla.MeshComputation, Compilation | None]
    lowered = weakref.WeakKeyDictionary()

    @patches.NOTE_LOWERING.apply
    def _(lower: Callable[..., pxla.MeshComputation]) -> Callable[..., object]:
        def lower_and_remember(
            args: Sequence[object], jaxpr: Jaxpr, *rest: object, **params: object
        ) -> object:
            computation = lower(args, jaxpr, *rest, **params)
            if not guard.thread.ours and FEATURE not in guard.failures:
                with guard.guarded(FEATURE):
                    if computation not in lowered:
                        lowered[computation] = _describe(args, jaxpr, params)
            return computation

        return lower_and_remember

    @patches.NOTE_COMPILATION.apply
    def _(compile_: Callable[..., object]) -> Callable[..., object]:
        def compile_and_notify(
            computation: pxla.MeshComputation, *args: object, **kwargs: object
        ) -> object:
            executable = compile_(computation, *args, **kwargs)
            with guard.guarded(FEATURE):
                if compilation := lowered.get(computation):
                    lowered[computation], compilation.executable = None, executable
                    listener(compilation)
            return executable

        return compile_and_notify


def _describe(args: Sequence[object], jaxpr: Jaxpr, params: Params) -> Compilation:
    declared = params.get("in_shardings") or [None] * len(args)
    shardings = [
        given if isinstance(given, jax.sharding.NamedSharding) else getattr(arg, "sharding", None)
        for given, arg in zip(declared, args)
    ]
    stack = source_info_util.current_name_stack().stack
    return Compilation(
        params["name"], jaxprs.twin(jaxpr), shardings, params.get("ctx_mesh"), tuple(stack)
    )
