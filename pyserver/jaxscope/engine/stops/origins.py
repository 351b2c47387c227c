"""How a callback in a compiled program was reached: from which lines, and in whose call.

A breakpoint that is given a token has a result, so it is a callback and not a stop.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from types import CodeType

import jax

from jaxscope.engine.ir import rebuild
from jaxscope.engine.jax_internals import executions, jax_frames, jaxprs
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn
from jaxscope.engine.jax_internals.executions import Execution
from jaxscope.engine.jax_internals.self_tests import expect, holds, report
from jaxscope.engine.stops import routing

_CALLBACK_PRIMITIVES = ("debug_callback", "pure_callback")


@dataclasses.dataclass(frozen=True)
class Origin:
    """How a running callback was reached."""

    call_sites: tuple[tuple[CodeType, int], ...]
    """The calls that lead to the callback's jaxpr, innermost first, each with its line."""
    executions: tuple[Execution, ...]
    """Several, when threads are running the same program at once."""


_followed: set[CodeType] = set()
_running = threading.local()


def follow_callbacks_staged_by(function: Callable[..., object]) -> None:
    """Give an `origin()` to the callbacks that are staged while `function` is on the stack.

    From the first call on, the stops of each program that is compiled are routed too.
    """
    if holds(_test_origins):
        _followed.add(function.__code__)


def origin() -> Origin | None:
    """Inside a followed callback of a compiled program, how it was reached."""
    return getattr(_running, "origin", None)


def _change(jaxpr: Jaxpr, name: str, in_progress: Sequence[Execution]) -> Jaxpr:
    return routing.route(_Copier(in_progress).copy(jaxpr, ()), name, in_progress)


class _Copier:
    """Copies a jaxpr so that each path to a followed callback has a callback of its own.

    JAX traces an inner `jit` or a loop body once, and reuses it from other lines and functions.
    Only the equations on the way down know which use this is.
    """

    def __init__(self, in_progress: Sequence[Execution]) -> None:
        self._in_progress = in_progress
        self._without_callbacks: set[int] = set()

    def copy(self, jaxpr: Jaxpr, sites: tuple[JaxprEqn, ...]) -> Jaxpr:
        """`sites` are the enclosing equations. Returns `jaxpr` itself if nothing in it changes."""
        body, _ = jaxprs.opened(jaxpr)
        if id(body) not in self._without_callbacks:
            eqns = [self._copy_equation(eqn, sites) for eqn in body.eqns]
            if any(new is not old for new, old in zip(eqns, body.eqns)):
                return jaxprs.with_body(jaxpr, eqns, body.outvars)
            self._without_callbacks.add(id(body))
        return jaxpr

    def _copy_equation(self, eqn: JaxprEqn, sites: tuple[JaxprEqn, ...]) -> JaxprEqn:
        if eqn.primitive.name not in _CALLBACK_PRIMITIVES:
            return rebuild.map_jaxprs(eqn, lambda inner: self.copy(inner, (eqn, *sites)))
        if not _is_followed(eqn):
            return eqn
        callback, in_progress = eqn.params["callback"], self._in_progress
        # Under `vmap`, a loop around the callback has the callback's own traceback.
        callers = (site for site in sites if not _is_followed(site))
        lines = tuple(line for site in callers for line in jax_frames.lines_of(site))

        def callback_with_origin(*args: object) -> object:
            outer, _running.origin = origin(), Origin(lines, tuple(in_progress))
            try:
                return callback(*args)
            finally:
                _running.origin = outer

        return eqn.replace(params={**eqn.params, "callback": callback_with_origin})


def _is_followed(eqn: JaxprEqn) -> bool:
    return any(code in _followed for code, _ in jax_frames.all_frames(eqn.source_info.traceback))


def _test_origins() -> None:
    """the call stack at a breakpoint may lack the callers of the compiled function"""
    seen: list[Origin | None] = []

    def stage() -> None:
        jax.debug.callback(lambda: seen.append(origin()))

    def outer() -> None:
        inner = jax.jit(stage)
        inner()
        inner()

    try:
        executions.install(_change, on_failure=lambda error: report(_test_origins, error))
        _followed.add(stage.__code__)
        program = jax.jit(outer)
        program()
        program()  # JAX may take a faster route the second time
        origins = [each for each in seen if each and len(each.executions) == 1]
        lines = {n for each in origins for code, n in each.call_sites if code is outer.__code__}
        expect(len(origins) == 4 and len(lines) == 2)
    except Exception:
        executions.uninstall()
        raise


SELF_TESTS = (_test_origins,)
