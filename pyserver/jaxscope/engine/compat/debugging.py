"""What the debugger assumes about JAX's internals, each assumption with its self-test.

Private modules are imported inside functions, so that one that moves fails its self-test only.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import jax
import jax.core

from jaxscope.engine import guard

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_CALLBACK_PRIMITIVES = ("debug_callback", "pure_callback")


def is_jax_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_JAX_FOLDER)


def is_hidden_by_jax(code: CodeType) -> bool:
    """Whether JAX leaves this code out of tracebacks. Flax and Equinox register theirs too."""
    if is_jax_code(code):
        return True
    if not holds(_test_frame_filter):
        return False
    from jax._src import traceback_util

    return not traceback_util.include_filename(code.co_filename)


def is_staging_code(code: CodeType) -> bool:
    """Whether this is where JAX calls a function to make a jaxpr, which it may cache and reuse."""
    name = code.co_name.lstrip("_")
    # The `nounits` functions do partial evaluation, which runs what it can at once.
    return name.startswith("trace_to_jaxpr") and "nounits" not in name and is_jax_code(code)


def is_callback_code(code: CodeType) -> bool:
    """Whether this is where a compiled program calls back into Python."""
    return code.co_name == "_wrapped_callback" and is_jax_code(code)


def can_find_staging() -> bool:
    return holds(_test_staging_frames)


def is_ref(value: Any) -> bool:
    """Whether this is a mutable array, or a tracer of one."""
    if isinstance(value, jax.core.Tracer):
        return type(value.aval).__name__.endswith("Ref")
    return type(value).__module__.startswith("jax") and type(value).__name__ in (
        "Ref",
        "ArrayRef",
        "MutableArray",
    )


@dataclasses.dataclass(frozen=True)
class Traces:
    """The transformations in progress on this thread."""

    own: tuple[Any, ...]  # up to and including the innermost one that makes a jaxpr
    enclosing: tuple[Any, ...]
    is_staged: bool  # whether one of them makes a jaxpr

    def owns(self, tracer: Any) -> bool:
        return any(tracer._trace is trace for trace in self.own)

    def encloses(self, tracer: Any) -> bool:
        return any(tracer._trace is trace for trace in self.enclosing)

    def can_read_ref(self, ref: Any) -> bool:
        """Reading a frozen mutable array is accepted when tracing, and fails when compiling."""
        if not (self.is_staged and self.owns(ref) and holds(_test_frozen_refs)):
            return False
        return not _has_frozen_refs(self.own[-1])


def current_traces() -> Traces | None:
    """None if this JAX does not let us know."""
    return _current_traces() if holds(_test_trace_chain) else None


def _current_traces() -> Traces:
    from jax._src import core
    from jax._src.interpreters import partial_eval

    stack = reversed(core.unsafe_get_trace_stack(core.trace_ctx.trace))
    chain = [trace for trace in stack if trace is not None and trace is not core.eval_trace]
    staging = (n for n, t in enumerate(chain, 1) if isinstance(t, partial_eval.DynamicJaxprTrace))
    cut = next(staging, None)
    # A partial evaluation's tracers are tangents, and a callback that waits for one never runs.
    own = [trace for trace in chain[:cut] if not isinstance(trace, partial_eval.JaxprTrace)]
    return Traces(tuple(own), tuple(chain[cut:] if cut else ()), is_staged=cut is not None)


def _has_frozen_refs(staging_trace: Any) -> bool:
    frame = staging_trace.frame
    eqns = frame.get_eqns() if hasattr(frame, "get_eqns") else frame.eqns
    return any(eqn.primitive.name in ("freeze", "free_ref") for eqn in eqns)


def outside_traces() -> contextlib.AbstractContextManager[Any]:
    """A context in which `jnp` computes, even on a thread that is in the middle of tracing."""
    if not holds(_test_eval_context):
        return contextlib.nullcontext()
    from jax._src import core

    return core.eval_context()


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
            _report(_test_origins, failure)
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
    return any(code in _followed for code, _ in _traceback(eqn))


def lines_of(eqn: Any) -> list[tuple[CodeType, int]]:
    """The stack that made an equation, within the function that its jaxpr came from."""
    lines = list(itertools.takewhile(lambda line: not is_staging_code(line[0]), _traceback(eqn)))
    # An eager backward pass borrows the whole stack of the forward pass, and caches it.
    is_borrowed = any(code.co_name in ("<module>", "_bootstrap") for code, _ in lines)
    return [] if is_borrowed else lines


def _traceback(eqn: Any) -> Iterator[tuple[CodeType, int]]:
    traceback = eqn.source_info.traceback
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        yield code, traceback.code_addr2line(code, offset)


_verdicts: dict[Callable[[], None], bool] = {}
_reported: set[Callable[[], None]] = set()
_testing = threading.Lock()


def holds(test: Callable[[], None]) -> bool:
    """Run a self-test, once. Its docstring says what the user loses if it fails."""
    with _testing:
        if test not in _verdicts:
            # A new thread is outside the user's traces, meshes and other settings.
            thread = threading.Thread(target=_run_test, args=[test], name="jaxscope self-test")
            thread.start()
            thread.join()
        return _verdicts[test]


def _run_test(test: Callable[[], None]) -> None:
    _verdicts[test] = False
    try:
        guard.thread.ours = True
        with jax.disable_jit(False):
            test()
        _verdicts[test] = True
    except Exception as error:
        _report(test, error)


def _report(test: Callable[[], None], error: Exception) -> None:
    if test not in _reported:
        _reported.add(test)
        guard.show_traceback(error)
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        print(
            f"jaxscope: warning: with JAX {jax.__version__}, {test.__doc__} ({reason}). "
            "A newer jaxscope may support it.",
            file=sys.stderr,
        )


def _expect(condition: object) -> None:
    if not condition:
        raise RuntimeError("JAX's internals have changed")


def _test_frame_filter() -> None:
    """the call stack shows the frames that libraries ask JAX to hide"""
    from jax._src import traceback_util

    _expect(not traceback_util.include_filename(traceback_util.__file__))
    _expect(traceback_util.include_filename("train.py"))


def _test_staging_frames() -> None:
    """a breakpoint shows only the variables of its own function"""

    def body(carry: Any, _: Any = None) -> Any:
        frame = sys._getframe(1)
        while frame and frame.f_code.co_filename != __file__ and not is_staging_code(frame.f_code):
            frame = frame.f_back
        _expect(frame and is_staging_code(frame.f_code))
        return carry, None

    jax.make_jaxpr(lambda x: (jax.jit(body)(x), jax.lax.scan(body, x, length=2)))(1.0)


def _test_trace_chain() -> None:
    """a breakpoint may fail in a reused inner `jit` or a `custom_vjp`"""

    def outer(x: Any) -> None:
        def middle(y: Any) -> None:
            def inner(z: Any) -> None:
                traces = _current_traces()
                _expect(traces.owns(y) and traces.owns(z))
                _expect(traces.encloses(x) and not traces.owns(x))

            jax.vmap(inner)(y[None])

        jax.jit(middle)(x)

    _expect(_current_traces() == Traces((), (), is_staged=False))
    jax.make_jaxpr(outer)(1.0)


def _test_frozen_refs() -> None:
    """a breakpoint does not show mutable arrays"""
    from jax._src import core

    def traced(x: Any) -> None:
        ref = (getattr(core, "new_ref", None) or core.mutable_array)(x)  # pyright: ignore[reportAttributeAccessIssue]
        _expect(is_ref(ref) and not is_ref(x) and not _has_frozen_refs(core.trace_ctx.trace))
        core.freeze(ref)
        _expect(_has_frozen_refs(core.trace_ctx.trace))

    jax.make_jaxpr(traced)(1.0)


def _test_eval_context() -> None:
    """expressions may give tracers at a breakpoint under `grad` or `vmap`"""
    from jax._src import core

    def traced() -> None:
        with core.eval_context():
            _expect(core.trace_ctx.trace is core.eval_trace)

    jax.make_jaxpr(traced)()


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
        _expect(len(origins) == 4 and len(lines) == 2)


SELF_TESTS = (
    _test_frame_filter,
    _test_staging_frames,
    _test_trace_chain,
    _test_frozen_refs,
    _test_eval_context,
    _test_origins,
)
