"""How a callback in a compiled program was reached: from which lines, and in whose call.

Private modules are imported inside functions, so that one that moves fails its self-test only.
"""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import jax

from jaxscope.engine.jax_internals.jax_frames import lines_of, traceback_of
from jaxscope.engine.jax_internals.self_tests import expect, holds, report

_CALLBACK_PRIMITIVES = ("debug_callback", "pure_callback")


@dataclasses.dataclass(eq=False)
class Call:
    """One run of a compiled program. Its Python caller waits until it is over."""

    frame: FrameType
    thread: threading.Thread
    devices: tuple[Any, ...]
    name_stack: tuple[Any, ...]
    on_return: Callable[[], None] | None = None  # runs on the caller's thread


@dataclasses.dataclass(frozen=True)
class Origin:
    """How a running callback was reached."""

    # The calls that lead to the callback's jaxpr, innermost first, as (code, line).
    call_sites: tuple[tuple[CodeType, int], ...]
    # Several, when threads are running the same program at once.
    calls: tuple[Call, ...]


class _Calls(list[Call]):
    """The runs in progress of one compiled program. Its presence marks a program as followed."""


_followed: set[CodeType] = set()
_running = threading.local()

rewrites: list[Callable[[Any, str, list[Call]], Any]] = []
"""Each may replace a program that is about to be compiled. It gets its name and its runs too."""


def follow_callbacks_staged_by(function: Callable[..., Any]) -> None:
    """Give an `origin()` to the callbacks that are staged while `function` is on the stack."""
    if holds(_test_origins):
        _followed.add(function.__code__)


def origin() -> Origin | None:
    """Inside a followed callback of a compiled program, how it was reached."""
    return getattr(_running, "origin", None)


@contextlib.contextmanager
def _hooks_kept_on_success() -> Iterator[None]:
    from jax._src import source_info_util, traceback_util
    from jax._src.interpreters import mlir, pxla

    traceback_util.register_exclusion(__file__)  # the hooks stay out of the program's tracebacks
    lower, execute = mlir.lower_jaxpr_to_module, pxla.ExecuteReplicated.__call__

    @functools.wraps(lower)
    def lower_with_origins(module_name: Any, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        rewriter, failure = _OriginRewriter(), None
        is_exported = getattr(kwargs.get("lowering_parameters"), "for_export", False)
        try:
            rewritten = jaxpr if is_exported else rewriter.rewrite(jaxpr, ())
            for rewrite in () if is_exported else rewrites:
                rewritten = rewrite(rewritten, module_name, rewriter.calls)
            if rewritten is not jaxpr:
                lowered = lower(module_name, rewritten, *args, **kwargs)
                lowered.keepalive.append(rewriter.calls)  # pyright: ignore[reportOptionalMemberAccess]
                return lowered
        except Exception as error:
            failure = error
        # If this raises too, the fault is the program's own.
        lowered = lower(module_name, jaxpr, *args, **kwargs)
        if failure:
            report(_test_origins, failure)
        return lowered

    @functools.wraps(execute)
    def execute_and_wait(self: Any, *args: Any) -> Any:
        kept = getattr(self, "keepalive", None) or ()
        calls = next((each for each in kept if isinstance(each, _Calls)), None)
        if calls is None:
            return execute(self, *args)
        names = source_info_util.current_name_stack().stack
        call = Call(sys._getframe(1), threading.current_thread(), tuple(self._local_devices), names)
        calls.append(call)
        try:
            outputs = execute(self, *args)
            # If Python ran ahead, its frames would no longer be those that made this call.
            # An error comes up again where the program uses the result, as it would without us.
            with contextlib.suppress(Exception):
                jax.block_until_ready(outputs)
                jax.effects_barrier()
        finally:
            calls.remove(call)
        if call.on_return:
            call.on_return()
        return outputs

    mlir.lower_jaxpr_to_module = lower_with_origins
    pxla.ExecuteReplicated.__call__ = execute_and_wait
    try:
        yield
    except Exception:
        mlir.lower_jaxpr_to_module, pxla.ExecuteReplicated.__call__ = lower, execute
        raise


class _OriginRewriter:
    """Copies a jaxpr so that each path to a followed callback has a callback of its own.

    JAX traces an inner `jit` or a loop body once, and reuses it from other lines and functions.
    Only the equations on the way down know which use this is.
    """

    def __init__(self) -> None:
        self.calls = _Calls()
        self._without_callbacks: set[int] = set()

    def rewrite(self, value: Any, sites: tuple[Any, ...]) -> Any:
        """`sites` are the enclosing equations. Returns `value` itself if nothing in it changes."""
        from jax.extend.core import ClosedJaxpr, Jaxpr  # pyright: ignore[reportPrivateImportUsage]

        if isinstance(value, Jaxpr) and id(value) not in self._without_callbacks:
            eqns = [self._rewrite_equation(eqn, sites) for eqn in value.eqns]
            if not _same(eqns, value.eqns):
                return value.replace(eqns=eqns)
            self._without_callbacks.add(id(value))
        elif isinstance(value, ClosedJaxpr) and not isinstance(value, Jaxpr):
            inner = self.rewrite(value.jaxpr, sites)
            return value if inner is value.jaxpr else value.replace(jaxpr=inner)
        elif type(value) is tuple:  # the branches of a `cond`
            items = tuple(self.rewrite(item, sites) for item in value)
            return value if _same(items, value) else items
        return value

    def _rewrite_equation(self, eqn: Any, sites: tuple[Any, ...]) -> Any:
        if eqn.primitive.name not in _CALLBACK_PRIMITIVES:
            values = [self.rewrite(value, (eqn, *sites)) for value in eqn.params.values()]
            if _same(values, eqn.params.values()):
                return eqn
            return eqn.replace(params=dict(zip(eqn.params, values)))
        if not _is_followed(eqn):
            return eqn
        callback, calls = eqn.params["callback"], self.calls
        # Under `vmap`, a loop around the callback has the callback's own traceback.
        lines = tuple(line for site in sites if not _is_followed(site) for line in lines_of(site))

        def callback_with_origin(*args: Any) -> Any:
            outer, _running.origin = origin(), Origin(lines, tuple(calls))
            try:
                return callback(*args)
            finally:
                _running.origin = outer

        return eqn.replace(params={**eqn.params, "callback": callback_with_origin})


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old))


def _is_followed(eqn: Any) -> bool:
    return any(code in _followed for code, _ in traceback_of(eqn))


def _test_origins() -> None:
    """the call stack at a breakpoint may lack the callers of the compiled function"""
    seen: list[Origin | None] = []

    def stage() -> None:
        jax.debug.callback(lambda: seen.append(origin()))

    def outer() -> None:
        inner = jax.jit(stage)
        inner()
        inner()

    with _hooks_kept_on_success():
        _followed.add(stage.__code__)
        program = jax.jit(outer)
        program()
        program()  # JAX may take a faster route the second time
        origins = [each for each in seen if each and len(each.calls) == 1]
        lines = {n for each in origins for code, n in each.call_sites if code is outer.__code__}
        expect(len(origins) == 4 and len(lines) == 2)


SELF_TESTS = (_test_origins,)
