"""Hearing of each call of a `jit` or `pmap` that enters JAX's Python dispatcher.

That is each top-level cache miss, and each call that JAX cannot cache. Nothing here runs on the
C++ fast path. JAX's own jitted functions, and calls inside another trace, are left out.
"""

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal

import jax
from jax._src import core, dispatch

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import jax_frames, patches, pmaps, trace_stack
from jaxscope.engine.jax_internals.core import Jaxpr, Trace
from jaxscope.engine.jax_internals.patching import Patch

FEATURE = "following calls into JAX"
_PMAP = "jax._src.pmap"


@dataclass(eq=False)
class DispatchEntry:
    """One call. It holds the user's arguments, so it must not be kept."""

    kind: Literal["jit", "pmap"]
    function: Callable[..., Any]
    """What was given to `jit` or `pmap`."""
    jitted: Any
    """What `jit` or `pmap` returned."""
    made_at: tuple[CodeType, int]
    """The code and the offset that called `jit` or `pmap`."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    static_argnums: frozenset[int]
    """Positions in `args`, none negative."""
    static_argnames: frozenset[str]
    is_call: bool = True
    """False for `.lower()`, `.trace()` and `.eval_shape()`."""
    is_transformed: bool = False
    """Whether it is under an eager `grad` or `vmap`, so that its arguments may be tracers."""
    traced: bool = False
    """Whether the function's Python ran."""
    jaxpr: Any = None
    """With its constants and our taps. The old `pmap` has one only when it traced."""
    compiled: bool = False
    trace_seconds: float = 0.0
    compile_seconds: float = 0.0
    """Lowering and compiling."""
    result: Any = None
    """What the call returned. The old `pmap` gives its leaves."""
    error: BaseException | None = None
    notes: dict[Any, Any] = field(default_factory=dict)
    """For a listener to carry something from one event to the next."""


class EntryListener:
    """Each method runs on the program's thread. One that fails switches its listener off."""

    feature: str = FEATURE

    def before(self, entry: DispatchEntry) -> None:
        """JAX has not yet looked in its cache of traces."""

    def before_trace(self, entry: DispatchEntry) -> None:
        """The function's Python is about to run."""

    def after_trace(self, entry: DispatchEntry) -> None:
        """Follows each `before_trace`. Either `jaxpr` or `error` is set."""

    def before_run(self, entry: DispatchEntry) -> None:
        """There is a jaxpr, new or cached, and donated arguments still exist."""

    def after(self, entry: DispatchEntry) -> None:
        """Follows each `before`."""


class _ThreadState(threading.local):
    current: DispatchEntry | None = None
    is_tracing = False
    pending: DispatchEntry | None = None
    """Between the two halves of JAX's dispatcher."""
    is_notifying = False
    trace_began = 0.0
    shard_map_call: object | None = None


_thread = _ThreadState()
_listeners: list[EntryListener] = []
_made: dict[int, tuple[weakref.ref[object], tuple[CodeType, int]]] = {}
"""By the identity of something that the jitted object owns, and that its dispatcher is given."""
on_compile: list[Callable[[float, bool, DispatchEntry | None], None]] = []
"""Each hears of every lowering and compilation for the program, eager ones too: the
seconds, whether it is the compilation, and the entry under way."""


def listen(listener: EntryListener) -> None:
    _listeners.append(listener)


def current() -> DispatchEntry | None:
    """The entry under way on this thread."""
    return _thread.current


def eager_shard_map() -> object | None:
    """A token for the call of `shard_map` outside `jit` that is under way on this thread."""
    return _thread.shard_map_call


@functools.cache
def install() -> None:
    """Call this before the program makes its jitted functions."""
    _hook_jit()
    _hook_stages()
    with guard.guarded("following calls of pmap"):
        _hook_new_pmap()
        if patches.MAKE_OLD_PMAP.exists():
            _hook_old_pmap()
    with guard.guarded("following calls of shard_map"):
        _hook_eager_shard_map()


def _notify(event: str, entry: DispatchEntry) -> None:
    was_notifying, _thread.is_notifying = _thread.is_notifying, True
    try:
        for listener in _listeners:
            if listener.feature not in guard.failures:
                with guard.guarded(listener.feature):
                    getattr(listener, event)(entry)
    finally:
        _thread.is_notifying = was_notifying


def _is_programs_call() -> bool:
    return not (guard.thread.ours or _thread.is_notifying or _thread.is_tracing)


def _replace(patch: Patch) -> Callable[[Callable[..., object]], None]:
    """The replacement takes the original first. It keeps its name, by which it is pickled."""

    def wrap(replacement: Callable[..., object], original: Callable[..., object]) -> object:
        @functools.wraps(original)
        def hooked(*args: object, **kwargs: object) -> object:
            return replacement(original, *args, **kwargs)

        return hooked

    return lambda replacement: patch.apply(functools.partial(wrap, replacement))


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _remember(jitted: object, token: Callable[[], object]) -> object:
    with guard.guarded(FEATURE):
        frame = sys._getframe()
        while frame.f_back and (
            frame.f_globals is globals()
            or frame.f_code in jax_frames.CONSTRUCTORS
            or frame.f_code in jax_frames.API_BOUNDARY
        ):
            frame = frame.f_back
        if not _module(frame).startswith("jax._src"):
            key, forget = id(token()), _made.pop
            reference = weakref.ref(jitted, lambda _: forget(key, None))
            _made[key] = reference, (frame.f_code, frame.f_lasti)
    return jitted


def _entry(
    kind: Literal["jit", "pmap"],
    token: object,
    function: Callable[..., Any],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    numbers: Iterable[int],
    names: Iterable[str] = (),
) -> DispatchEntry | None:
    made = _made.get(id(token))
    if made is None or trace_stack.current_staging() is not None:
        return None
    positions = frozenset(n % len(args) for n in numbers if -len(args) <= n < len(args))
    entry = DispatchEntry(
        kind, function, made[0](), made[1], args, kwargs, positions, frozenset(names)
    )
    entry.is_transformed = trace_stack.is_tracing()
    return entry


def _jit_entry(
    fun: Callable[..., object], info: Any, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> DispatchEntry | None:
    if not _is_programs_call():
        return None
    if id(info) in _made:
        with guard.guarded(FEATURE):
            return _entry("jit", info, fun, args, kwargs, info.static_argnums, info.static_argnames)
    elif getattr(fun, "__module__", None) in (_PMAP, "jax._src.linear_util"):
        with guard.guarded(FEATURE):
            return _new_pmap_entry()
    return None


def _run_part(entry: DispatchEntry, work: Callable[[], Any], is_trace: bool) -> Any:
    """Do part of a call. If that fails, the entry is over."""
    outer = _thread.current, _thread.is_tracing
    _thread.current, _thread.is_tracing = entry, is_trace
    try:
        try:
            return work()
        finally:
            _thread.current, _thread.is_tracing = outer
    except BaseException as error:
        entry.error = error
        if entry.traced and entry.jaxpr is None:
            _notify("after_trace", entry)
        _notify("after", entry)
        # The error's traceback holds this frame, and so the entry.
        entry.error = None
        raise


def _end_trace(entry: DispatchEntry, jaxpr: Jaxpr) -> None:
    entry.jaxpr = jaxpr
    if entry.traced:
        entry.trace_seconds = time.perf_counter() - _thread.trace_began
        _notify("after_trace", entry)


def _hook_jit() -> None:
    # The function that runs a call held the one that traces it, until JAX 0.9 or so.
    is_nested = patches.OLD_RUN_JIT.exists()

    @_replace(patches.MAKE_JIT)
    def _(make: Callable[..., Any], fun: Callable[..., object], info: Any) -> Any:
        return _remember(make(fun, info), lambda: info)

    infer_params = patches.INFER_PARAMS.current()

    @functools.wraps(infer_params)
    def infer(
        fun: Callable[..., object],
        info: Any,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> Any:
        _thread.pending = None
        entry = _jit_entry(fun, info, args, kwargs)
        if entry is None:
            result = infer_params(fun, info, args, kwargs)
            _thread.pending = None
            return result
        entry.is_call = sys._getframe(1).f_code in jax_frames.CACHE_MISSES
        _notify("before", entry)
        result = _run_part(entry, lambda: infer_params(fun, info, args, kwargs), is_trace=True)
        with guard.guarded(FEATURE):
            _end_trace(entry, result[0].params["jaxpr"])
        _notify("before_run" if entry.is_call else "after", entry)
        if entry.is_call and is_nested:
            _thread.current = entry
        elif entry.is_call:
            _thread.pending = entry
        return result

    running = patches.OLD_RUN_JIT if is_nested else patches.RUN_JIT
    run_pjit = running.current()

    @functools.wraps(run_pjit)
    def run(*args: object, **kwargs: object) -> object:
        outer = _thread.current
        if _thread.pending is not None:
            _thread.current, _thread.pending = _thread.pending, None
        try:
            result = run_pjit(*args, **kwargs)
        except BaseException as error:
            _end_run(outer, None, error)
            raise
        if _thread.current is not outer:
            _end_run(outer, result[0], None)
        return result

    patches.INFER_PARAMS.apply(lambda _: infer)
    running.apply(lambda _: run)


def _end_run(outer: DispatchEntry | None, result: object, error: BaseException | None) -> None:
    entry, _thread.current = _thread.current, outer
    if entry is not None and entry is not outer:
        entry.result, entry.error = result, error
        _notify("after", entry)
        entry.error = None


def _hook_stages() -> None:
    start_trace, stop_timer = patches.START_STAGING.current(), patches.STOP_TIMER.current()
    events = (dispatch.JAXPR_TO_MLIR_MODULE_EVENT, dispatch.BACKEND_COMPILE_EVENT)

    @functools.wraps(start_trace)
    def start(trace: Trace, *args: object, **kwargs: object) -> None:
        entry = _thread.current
        if entry is not None and _thread.is_tracing and not entry.traced:
            entry.traced = True
            _notify("before_trace", entry)
            _thread.trace_began = time.perf_counter()
        start_trace(trace, *args, **kwargs)

    def stop(self: Any, kind: object, error: object, traceback: object) -> object:
        if kind is None and self.event in events and _is_programs_call():
            with guard.guarded(FEATURE):
                seconds, entry = time.time() - self.start_time, _thread.current
                is_compilation = self.event == dispatch.BACKEND_COMPILE_EVENT
                if entry is not None:
                    entry.compile_seconds += seconds
                    entry.compiled |= is_compilation
                for listener in on_compile:
                    listener(seconds, is_compilation, entry)
        return stop_timer(self, kind, error, traceback)

    patches.START_STAGING.apply(lambda _: start)
    patches.STOP_TIMER.apply(lambda _: stop)


def _hook_eager_shard_map() -> None:
    @_replace(patches.EAGER_SHARD_MAP)
    def _(evaluate: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
        outer = _thread.shard_map_call
        _thread.shard_map_call = outer or object()
        try:
            return evaluate(*args, **kwargs)
        finally:
            _thread.shard_map_call = outer


def _hook_new_pmap() -> None:
    """From JAX 0.8, `pmap` flattens its arguments and calls a `jit` of its own."""
    if not patches.MAKE_PMAP.exists():
        return
    is_public = jax.pmap is patches.MAKE_PMAP.current()

    @_replace(patches.MAKE_PMAP)
    def _(make: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
        mapped = make(*args, **kwargs)
        return _remember(mapped, lambda: _captured(mapped)["infer_params"])

    if is_public:
        patches.PUBLIC_PMAP.apply(lambda _: patches.MAKE_PMAP.current())


def _captured(function: Any) -> Mapping[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__)
    return {name: cell.cell_contents for name, cell in cells}


def _new_pmap_entry() -> DispatchEntry | None:
    frame: FrameType | None = sys._getframe()
    while frame and _module(frame) != _PMAP:
        frame = frame.f_back
    if frame is None or "infer_params" not in frame.f_locals:
        return None
    call = frame.f_locals
    made = _captured(call["infer_params"])
    function = made["wrapped_fun"].f if "wrapped_fun" in made else made.get("fun", made.get("f"))
    static = made["static_broadcasted_tuple"]
    return _entry("pmap", call["infer_params"], function, call["args"], call["kwargs"], static)


def _hook_old_pmap() -> None:
    @_replace(patches.MAKE_OLD_PMAP)
    def _(make: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
        mapped = make(*args, **kwargs)
        return _remember(mapped, lambda: mapped._prepare_pmap)

    @_replace(patches.PREPARE_OLD_PMAP)
    def _(
        prepare: Callable[..., Any],
        fun: Callable[..., object],
        in_axes: object,
        out_axes: object,
        static: Iterable[int],
        *rest: Any,
    ) -> Any:
        prepared = prepare(fun, in_axes, out_axes, static, *rest)
        _thread.pending = None
        caller = sys._getframe(2)
        if (
            _is_programs_call()
            and core.trace_state_clean()
            and caller.f_code in jax_frames.CACHE_MISSES
        ):
            with guard.guarded(FEATURE):
                token = caller.f_locals["prepare_pmap_fn"]
                _thread.pending = _entry("pmap", token, fun, rest[-2], rest[-1], static)
        return prepared

    @_replace(patches.OLD_PMAP_TRACED)
    def _(get: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
        result, entry = get(*args, **kwargs), _thread.current
        if entry is not None and entry.kind == "pmap" and trace_stack.current_staging() is None:
            _thread.is_tracing = False
            _end_trace(entry, result[0])
        return result

    @_replace(patches.OLD_PMAP_ENTRY)
    def _(get_callable: Callable[..., Any], /, *args: object, **params: object) -> object:
        entry, _thread.pending = _thread.pending, None
        if entry is None:
            return get_callable(*args, **params)
        _notify("before", entry)
        found = _run_part(entry, lambda: get_callable(*args, **params), is_trace=True)
        call, _ = pmaps.old_parts(found)
        _notify("before_run", entry)

        def run(*flat: object) -> object:
            entry.result = _run_part(entry, lambda: call(*flat), is_trace=False)
            _notify("after", entry)
            return entry.result

        return pmaps.old_with_call(found, run)
