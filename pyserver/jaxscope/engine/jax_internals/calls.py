"""Seeing every compiled call and eager operation, with the C++ dispatcher left on.

The dispatcher's post-hook hands over a call's arguments, but not its jaxpr. So each cache entry's
output tree is wrapped in a node whose unflattening tells us which entry ran. Asking JAX for the
jaxpr afterwards could trace the user's function a second time.
"""

import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import jax
from jax._src import api, array, config, core, dispatch, source_info_util, stages, tree_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxscope.engine import guard
from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.jax_internals import isolation, jaxprs, patches, pmaps, refs
from jaxscope.engine.jax_internals.core import Jaxpr, PyTreeDef

ArrayImpl: Any = array.ArrayImpl
_flatten = tree_util.dispatch_registry.flatten


@dataclass(eq=False)
class Executable:
    """One compiled form of a function."""

    function: Any
    """What `CallListener.new_function` made of its jaxpr."""
    rerun: Callable[..., Sequence[Any]] | None = None
    """Runs it again, to the same bits. None if that would fire a callback."""
    is_on_host: bool = False
    """Whether each of its results lies whole in the CPU's memory."""
    compiled: Any = None
    shardings: Sequence[Sharding | None] = ()
    """Of its arguments, where they are known."""
    all_shardings: Sequence[Sharding] = ()
    """With those of its results."""
    is_spread: bool = False
    """Whether it runs on several devices."""
    spans_processes: bool = False

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return scratch_bytes(self.compiled)

    def note_shardings(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        known = dict(enumerate(self.shardings))
        self.shardings = [_wider(_sharding_of(x), known.get(i)) for i, x in enumerate(arguments)]
        found = (*self.shardings, *map(_sharding_of, results))
        self.all_shardings = list({sharding: None for sharding in found if sharding is not None})
        self.is_spread = any(len(sharding.device_set) > 1 for sharding in self.all_shardings)
        self.spans_processes = not all(s.is_fully_addressable for s in self.all_shardings)


def scratch_bytes(compiled: Any) -> int:
    """What it needs on each device beside its arguments."""
    if (sizes := compiled and compiled.memory_analysis()) is None:
        return 0
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def _sharding_of(array: Any) -> Sharding | None:
    sharding = array.sharding if type(array) is ArrayImpl else None
    if type(sharding).__name__ != "PmapSharding":
        return sharding
    devices = sharding.devices.ravel()  # type: ignore
    spec = PartitionSpec(*["devices"] * (array.shape[:1] == devices.shape))
    return NamedSharding(Mesh(devices, ("devices",)), spec)


def _wider(own: Sharding | None, declared: Sharding | None) -> Sharding | None:
    """An argument from the host, or from one device, is sharded as `jit` was told to."""
    return own if own is not None and (declared is None or len(own.device_set) > 1) else declared


class CallListener(Protocol):
    def new_function(self, jaxpr: Jaxpr, name: str, donated: Sequence[bool]) -> Any: ...

    def renamed(self, array: jax.Array, twin: jax.Array) -> None:
        """`array` has become a ref's buffer, and `twin` has what it held."""

    def before_call(self, function: Any, arguments: list[Any]) -> Any:
        """Called only on the slow path, where donated arguments still exist."""

    def first_call(self, function: Any, seconds: float) -> None:
        """It took so long to compile and dispatch an executable, which may be an old one."""

    def after_call(
        self,
        executable: Executable,
        arguments: list[Any],
        results: Sequence[Any],
        saved: Any,
        caller: FrameType | None,
    ) -> None:
        """`caller` is the frame that made the call, if that is known."""

    def call_raised(self, function: Any, arguments: list[Any], error: Exception) -> None: ...

    def may_raise(self, function: Any) -> bool: ...


class _ThreadState(threading.local):
    slow_call: tuple[Any, Executable] | None = None
    """XLA's executable and ours, from a slow call to the caching that follows it."""
    fast_call: tuple[Executable, Sequence[Any]] | None = None
    """From the unflattening of a fast call's results to its post-hook."""


_thread = _ThreadState()
_functions: weakref.WeakKeyDictionary[Jaxpr, dict[Sequence[bool], object]] = (
    weakref.WeakKeyDictionary()
)
_WATCHING = "watching compiled calls"


@dataclass(eq=False)
class _Announcer:
    """The root of a cached output tree. It exists only to be unflattened."""

    executable: Executable
    tree: PyTreeDef


def _announce(announcer: _Announcer, results: Sequence[Any]) -> Any:
    outputs = announcer.tree.unflatten(results)
    _thread.fast_call = announcer.executable, results
    return outputs


def install(listener: CallListener) -> None:
    jax.tree_util.register_pytree_node(
        _Announcer, lambda node: ([0] * node.tree.num_leaves, node), _announce
    )
    patches.SLOW_CALL.apply(functools.partial(_watching_slow_calls, listener))
    patches.FAST_PATH_DATA.apply(functools.partial(_announcing_fast_calls, listener))
    _keep_post_hook(_post_hook(listener))
    with guard.guarded("watching ahead-of-time executables"):
        _hook_ahead_of_time(listener)
    if patches.OLD_PMAP_CALL.exists():
        with guard.guarded("watching pmap"):
            _hook_old_pmap(listener)


def _function_of(listener: CallListener, jaxpr: Jaxpr, name: str, donated: Sequence[bool]) -> Any:
    variants = _functions.setdefault(jaxpr, {})
    if donated not in variants:
        twin = _without_borrowed_source(jaxprs.twin(jaxpr), name)
        variants[donated] = _new_function(listener, twin, name, donated)
    return variants[donated]


def _new_function(listener: CallListener, jaxpr: Jaxpr, name: str, donated: Sequence[bool]) -> Any:
    body, _ = jaxprs.opened(jaxpr)
    if not any(refs.is_ref(var.aval) for var in (*body.constvars, *body.invars)):
        return listener.new_function(jaxpr, name, donated)
    with isolation.ours():
        pure, closed_over, positions = refs.purified(jaxpr)
    gone = [i in positions or donated[i] for i in range(len(donated) + len(closed_over))]
    function = listener.new_function(pure, name, gone)
    function.closed_refs, function.ref_positions = closed_over, positions
    return function


def _swap_refs(listener: CallListener, function: Any, arguments: list[Any]) -> list[Any]:
    """Put each ref's contents in its place. Returns their buffers."""
    arguments += function.closed_refs
    buffers = [refs.buffer_of(arguments[position]) for position in function.ref_positions]
    for position, buffer in zip(function.ref_positions, buffers):
        if (contents := refs.contents_of(buffer)) is None:
            listener.renamed(buffer, contents := refs.renew([buffer])[0])
        arguments[position] = contents
    return buffers


def _without_borrowed_source(jaxpr: Jaxpr, name: str) -> Jaxpr:
    """On JAX 0.7 to 0.11, an operation that an eager backward pass compiled keeps that line."""
    body, _ = jaxprs.opened(jaxpr)
    if [eqn.primitive.name for eqn in body.eqns] != [name]:
        return jaxpr
    if defined_at(body.debug_info)[0] != dispatch.__file__:
        return jaxpr
    (eqn,) = body.eqns
    bare = source_info_util.SourceInfo(None, eqn.source_info.name_stack)
    return jaxprs.with_body(jaxpr, [eqn.replace(source_info=bare)], body.outvars)


def _watch(
    listener: CallListener,
    function: Any,
    args: object,
    call: Callable[[], Any],
    describe: Callable[[Any], tuple[Executable, Any]],
) -> Any:
    """Make a call from Python. `describe` takes its result to its executable and its outputs."""
    if guard.thread.ours:
        result = call()
        # The program may call what we have compiled, by the fast path.
        executable, outputs = describe(result)
        executable.note_shardings(_flatten(args)[0], _flatten(outputs)[0])
        return result
    arguments, buffers, saved = [], [], None
    with guard.guarded(_WATCHING):
        arguments = _flatten(args)[0]
        buffers = _swap_refs(listener, function, arguments) if function.ref_positions else []
        saved = listener.before_call(function, arguments)
    start = time.monotonic()
    try:
        result = call()
    except Exception as error:
        with guard.guarded(_WATCHING):
            listener.call_raised(function, arguments, error)
        raise
    with guard.guarded(_WATCHING):
        executable, outputs = describe(result)
        results = _flatten(outputs)[0] + refs.renew(buffers)
        if not executable.all_shardings:
            executable.note_shardings(arguments, results)
            listener.first_call(function, time.monotonic() - start)
        listener.after_call(executable, arguments, results, saved, None)
    return result


def _executable_of(function: Any, compiled: Any, constants: Sequence[Any] | None) -> Executable:
    call, devices = compiled.unsafe_call, compiled.xla_executable.local_devices()
    is_alone = len(devices) == 1 and all(s.is_fully_addressable for s in compiled._out_shardings)
    effects = call.ordered_effects or call.has_unordered_effects or call.has_host_callbacks
    can_rerun = not effects and not call.mut and constants is not None
    rerun = functools.partial(call, *constants or ()) if can_rerun else None
    declared = dict(zip(sorted(call.kept_var_idx), compiled._in_shardings))
    positions = range(len(constants or ()), max(declared, default=-1) + 1)
    shardings = [declared.get(position) for position in positions] if can_rerun else []
    return Executable(
        function, rerun, is_alone and devices[0].platform == "cpu", compiled, shardings
    )


def _watching_slow_calls(
    listener: CallListener, call_impl: Callable[..., Any]
) -> Callable[..., Any]:
    def call_and_watch(*args: object, **params: Any) -> object:
        function = _thread.slow_call = None
        with guard.guarded(_WATCHING):
            donated = tuple(params["donated_invars"])
            function = _function_of(listener, params["jaxpr"], params["name"], donated)
        if function is None:
            return call_impl(*args, **params)

        described: list[tuple[Any, Executable]] = []

        def describe(result: Any) -> tuple[Executable, Any]:
            outputs, compiled, _, *constants = result
            executable = function.with_effects
            if executable is None or executable.compiled is not compiled:
                executable = _executable_of(function, compiled, constants[0] if constants else ())
                function.with_effects = None if executable.rerun else executable
            described.append((compiled.xla_executable, executable))
            return executable, outputs

        result = _watch(listener, function, args, lambda: call_impl(*args, **params), describe)
        # Only now, since the listener may have made slow calls of its own.
        _thread.slow_call = described[0] if described else None
        return result

    return call_and_watch


def _announcing_fast_calls(
    listener: CallListener, get_fastpath_data: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(get_fastpath_data)
    def cache_entry(*args: object, **kwargs: object) -> object:
        data = get_fastpath_data(*args, **kwargs)
        slow_call, _thread.slow_call = _thread.slow_call, None
        if data is None or slow_call is None or slow_call[0] is not data.xla_executable:
            # An entry that did not announce itself would never be watched again.
            return None
        # The post-hook is not called for a call that raises, and its arguments would be lost.
        if not listener.may_raise(slow_call[1].function):
            with guard.guarded(_WATCHING):
                tree = _flatten(_Announcer(slow_call[1], data.out_pytree_def))[1]
                return data._replace(out_pytree_def=tree)
        return None

    return cache_entry


def _post_hook(listener: CallListener) -> Callable[..., None]:
    def post_hook(
        jitted: object, args: Sequence[object], kwargs: dict[str, object], _: object
    ) -> None:
        fast_call = _thread.fast_call
        if fast_call is None:
            return
        _thread.fast_call = None
        if guard.thread.ours:
            return
        try:
            info = getattr(jitted, "_jit_info", None)
            if info is not None and (info.static_argnums or info.static_argnames):
                static = {
                    position % len(args)
                    for position in info.static_argnums
                    if -len(args) <= position < len(args)
                }
                args = [value for position, value in enumerate(args) if position not in static]
                kwargs = {k: value for k, value in kwargs.items() if k not in info.static_argnames}
            arguments = _flatten((args, kwargs) if kwargs else args)[0]
            listener.after_call(fast_call[0], arguments, fast_call[1], None, sys._getframe().f_back)
        except Exception as error:
            guard.fail(_WATCHING, error)

    return post_hook


def _keep_post_hook(hook: Callable[..., None]) -> None:
    """JAX replaces the post-hook whenever `debug_nans` is set, as even `jnp.var` does."""
    state = patches.POST_HOOK.current() if patches.POST_HOOK.exists() else None
    old_global: Any = None if state else patches.OLD_POST_HOOK.current()
    old_local: Any = None if state else patches.OLD_LOCAL_POST_HOOK.current()

    def after_nan_check(*call: object) -> None:
        fast_call, _thread.fast_call = _thread.fast_call, None
        api._nan_check_posthook(*call)
        _thread.fast_call = fast_call
        hook(*call)

    def update_global(_: object) -> None:
        checking = config._read("jax_debug_nans") or config._read("jax_debug_infs")
        chosen = after_nan_check if checking else hook
        if state:
            state.set_global(chosen)
        else:
            old_global().post_hook = chosen

    def update_local(_: object) -> None:
        local = (config.debug_nans.get_local(), config.debug_infs.get_local())
        checking = any(value is True for value in local)
        if state:
            state.set_local(after_nan_check if checking else hook)
        else:
            old_local().post_hook = after_nan_check if checking else None

    for add_hooks in (patches.DEBUG_NANS_HOOKS, patches.DEBUG_INFS_HOOKS):
        add_hooks.current()(update_global, update_local)
    # It may have been set before watching began.
    if state and state.get_local() is not config.config_ext.unset:
        update_local(None)


def _hook_ahead_of_time(listener: CallListener) -> None:
    lower, compile_, call = stages.Traced.lower, stages.Lowered.compile, stages.Compiled.__call__

    @functools.wraps(lower)
    def lower_and_remember(traced: Any, *args: object, **kwargs: object) -> object:
        lowered: Any = lower(traced, *args, **kwargs)
        if guard.thread.ours:
            return lowered
        with guard.guarded(_WATCHING):
            donated = tuple(leaf.donated for leaf in jax.tree.leaves(lowered.args_info))
            # What is compiled has JAX's high-level primitives, such as `custom_root`'s, expanded.
            jaxpr = getattr(traced, "lojax", traced).jaxpr
            lowered._jaxscope = _function_of(listener, jaxpr, traced.fun_name, donated)
        return lowered

    @functools.wraps(compile_)
    def compile_and_remember(lowered: Any, *args: Any, **kwargs: Any) -> object:
        start = time.monotonic()
        compiled: Any = compile_(lowered, *args, **kwargs)
        if hasattr(lowered, "_jaxscope"):
            with guard.guarded(_WATCHING):
                listener.first_call(lowered._jaxscope, time.monotonic() - start)
                constants = getattr(compiled._params, "const_args", ())
                # Its constants are not yet on the device, as running it again would need.
                known = None if constants else ()
                compiled._jaxscope = _executable_of(lowered._jaxscope, compiled._executable, known)
        return compiled

    @functools.wraps(call)
    def call_and_watch(compiled: Any, /, *args: object, **kwargs: object) -> object:
        executable = getattr(compiled, "_jaxscope", None)
        if executable is None:
            return call(compiled, *args, **kwargs)
        run = functools.partial(call, compiled, *args, **kwargs)
        return _watch(listener, executable.function, (args, kwargs), run, lambda r: (executable, r))

    patches.LOWER_AHEAD.apply(lambda _: lower_and_remember)
    patches.COMPILE_AHEAD.apply(lambda _: compile_and_remember)
    patches.CALL_AHEAD.apply(lambda _: call_and_watch)


def _hook_old_pmap(listener: CallListener) -> None:
    """Before `pmap` became `jit` of `shard_map`, it had a dispatcher with no post-hook."""
    traced = threading.local()
    executables: weakref.WeakKeyDictionary[Any, Executable] = weakref.WeakKeyDictionary()

    @patches.OLD_PMAP_JAXPR.apply
    def _(get_jaxpr: Callable[..., Any]) -> Callable[..., object]:
        def remember_jaxpr(*args: object, **kwargs: object) -> object:
            result = get_jaxpr(*args, **kwargs)
            traced.jaxpr = result[0]
            return result

        return remember_jaxpr

    def watched_callable(get_callable: Any, fun: object, /, *args: object, **params: Any) -> object:
        traced.jaxpr = None
        found = get_callable(fun, *args, **params)
        call, constants = pmaps.old_parts(found)
        executable = None
        with guard.guarded(_WATCHING):
            if traced.jaxpr is not None:
                jaxpr = _as_one_equation(traced.jaxpr, args, params)
                function = listener.new_function(jaxpr, params["name"], params["donated_invars"])
                executables[call] = Executable(function)
            executable = executables.get(call)
        if executable is None:
            return found

        # JAX does not cache a plain function, so every call comes this way.
        def call_and_watch(*given: object) -> object:
            own, run = given[constants:], functools.partial(call, *given)
            return _watch(listener, executable.function, own, run, lambda r: (executable, r))

        return pmaps.old_with_call(found, call_and_watch)

    patches.OLD_PMAP_CALL.apply(lambda original: functools.partial(watched_callable, original))


def _as_one_equation(body: Any, args: Sequence[object], params: dict[str, Any]) -> Jaxpr:
    """A jaxpr that holds the `pmap`, as if it had been called under `jit`."""
    old: Any = core
    size, out_axes = params["axis_size"], params["out_axes_thunk"]()
    invars = [old.Var(old.shaped_abstractify(x)) for x in args]
    # Its body keeps each mapped axis, with a length of 1.
    shapes = [
        [size if d == axis else n for d, n in enumerate(aval.shape)]
        for aval, axis in zip(body.out_avals, out_axes)
    ]
    outvars = [old.Var(old.ShapedArray(tuple(s), a.dtype)) for s, a in zip(shapes, body.out_avals)]
    settings = {key: params[key] for key in ("axis_name", "axis_size", "in_axes", "name")}
    settings.update(keeps_axes=True, call_jaxpr=body, out_axes=out_axes)
    eqn = old.new_jaxpr_eqn(invars, outvars, old.Primitive("xla_pmap"), settings, old.no_effects)
    info = body.jaxpr.debug_info
    return old.ClosedJaxpr(old.Jaxpr((), invars, outvars, [eqn], debug_info=info), ())
