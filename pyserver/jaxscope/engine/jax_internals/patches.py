"""Everything of JAX's that jaxscope replaces. `jaxscope doctor` checks that each target exists.

Where two patches have one target, the earlier one here is nearer to JAX.
"""

from functools import partial

from jaxscope.engine.jax_internals.patching import REGISTRY, Patch

_AD = "jax._src.interpreters.ad"
_PE = "jax._src.interpreters.partial_eval"
_PXLA = "jax._src.interpreters.pxla"
_PRNG = "jax._src.random.prng|jax._src.prng"
_PROCESS_BATCHED = "jax._src.interpreters.batching:BatchTrace.process_primitive"

_calls = partial(
    Patch,
    feature="watching calls",
    retired_by="a public hook that gives each call's jaxpr, arguments and results",
)
SLOW_CALL = _calls(
    "jax._src.pjit:_pjit_call_impl_python", "Every call that misses the C++ cache comes here"
)
FAST_PATH_DATA = _calls(
    "jax._src.pjit:_get_fastpath_data", "A cached output tree is made to say which jaxpr ran"
)
DEBUG_NANS_HOOKS = _calls(
    "jax._src.config:debug_nans._add_hooks",
    "JAX's own hooks on this setting would erase the dispatcher's post-hook",
)
DEBUG_INFS_HOOKS = _calls("jax._src.config:debug_infs._add_hooks", "As for `debug_nans`")
POST_HOOK = _calls(
    "jax._src.api:_post_hook_state", "The C++ dispatcher calls it after each call", since="0.8.3"
)
OLD_POST_HOOK = _calls(
    "jax._src.lib:jax_jit.global_state", "Where the post-hook was kept before", until="0.7.2"
)
OLD_LOCAL_POST_HOOK = _calls(
    "jax._src.lib:jax_jit.thread_local_state", "And where a thread's own was", until="0.7.2"
)
LOWER_AHEAD = _calls("jax._src.stages:Traced.lower", "A lowering forgets its jaxpr")
COMPILE_AHEAD = _calls("jax._src.stages:Lowered.compile", "So does an executable")
CALL_AHEAD = _calls("jax._src.stages:Compiled.__call__", "Its dispatcher has no post-hook")

_old_pmap = partial(
    Patch,
    feature="watching `pmap`",
    retired_by="requiring JAX 0.10, where `pmap` is always `jit` of `shard_map`",
    until="0.9.2",
)
OLD_PMAP_JAXPR = _old_pmap(f"{_PXLA}:get_pmap_jaxpr", "The only place where its jaxpr shows")
OLD_PMAP_CALL = _old_pmap(f"{_PXLA}:xla_pmap_impl_lazy", "Its dispatcher has no post-hook")

_transfers = partial(
    Patch,
    feature="seeing a NaN reach the host or another device",
    retired_by="a public hook on transfers",
)
HOST_VALUE = _transfers("jax._src.array:ArrayImpl._value", "`float`, `print` and the like read it")
HOST_BUFFER = _transfers(
    "jax._src.array:ArrayImpl.__buffer__",
    "NumPy reads a CPU's array through it",
    python=(3, 12),
)
HOST_ITEM = _transfers(
    "jax._src.array:ArrayImpl.item", "It reads through a buffer, unseen before Python 3.12"
)
DEVICE_PUT = _transfers(
    "jax._src.dispatch:_batched_device_put_impl", "A copy inherits its source's history"
)
DEVICE_PUT_RULE = _transfers(
    "jax._src.dispatch:device_put_p.impl", "The primitive holds the function as it was"
)

_callbacks = partial(
    Patch,
    feature="following callbacks",
    retired_by="a public hook on what a callback is given and returns",
)
PURE_CALLBACK = _callbacks("jax._src.callback:pure_callback_impl", "Its results are recorded")
IO_CALLBACK = _callbacks("jax._src.callback:io_callback_impl", "It must never run twice")
DEBUG_CALLBACK = _callbacks(
    "jax._src.debugging:debug_callback_p.impl", "A NaN may leave the program through it"
)

_entries = partial(
    Patch,
    feature="`retrace`, `large-constant` and captures",
    retired_by="a public event for each cache miss, with the function and its arguments",
)
MAKE_JIT = _entries("jax._src.pjit:_cpp_pjit", "To know the line that called `jit`")
INFER_PARAMS = _entries("jax._src.pjit:_infer_params", "It traces, or finds the cached trace")
RUN_JIT = _entries("jax._src.pjit:_run_python_pjit", "It runs what was traced", since="0.9.2")
OLD_RUN_JIT = _entries(
    "jax._src.pjit:_python_pjit_helper", "It traces and then runs", until="0.8.3"
)
START_STAGING = _entries(
    f"{_PE}:DynamicJaxprTrace.__init__", "It tells a new trace from a cached one"
)
STOP_TIMER = _entries(
    "jax._src.dispatch:LogElapsedTimeContextManager.__exit__",
    "It times lowering and compiling, and the program cannot clear it as it can a listener",
)
EAGER_SHARD_MAP = _entries(
    "jax._src.core:EvalTrace.process_shard_map", "One call of it compiles many operations"
)
MAKE_PMAP = _entries("jax._src.pmap:pmap", "To know the line that called `pmap`", since="0.8.3")
PUBLIC_PMAP = _entries("jax:pmap", "From JAX 0.10 it is that same function")
MAKE_OLD_PMAP = _old_pmap("jax._src.api:_cpp_pmap", "To know the line that called `pmap`")
PREPARE_OLD_PMAP = _old_pmap("jax._src.api:_prepare_pmap", "It has the arguments, unflattened")
OLD_PMAP_TRACED = _old_pmap(f"{_PXLA}:get_pmap_jaxpr", "The end of an entry's trace")
OLD_PMAP_ENTRY = _old_pmap(
    f"{_PXLA}:xla_pmap_impl_lazy", "An entry lasts for the whole of the watched call"
)

_compilations = partial(
    Patch,
    feature="name stacks and HLO from a run",
    retired_by="a public event for each compilation, with its jaxpr and its executable",
)
NOTE_LOWERING = _compilations(
    "jax._src.pjit:_resolve_and_lower", "It has the jaxpr, by now without taps, and the shardings"
)
NOTE_COMPILATION = _compilations(f"{_PXLA}:MeshComputation.compile", "It gives the executable")

_marks = partial(
    Patch,
    feature="telling passes and lanes apart",
    retired_by="source information that says which rule of which transformation made an equation",
)
JVP_RULES = _marks(f"{_AD}:primitive_jvps", "A derivative's work looks like forward work")
LINEARIZATION_RULES = _marks(f"{_AD}:primitive_linearizations", "`sin` bypasses its JVP rule")
_profiling = partial(
    Patch, feature="`jaxscope profile`", retired_by="a profiler that names the line of each wait"
)
WAIT_FOR_ARRAY = _profiling("jax._src.array:ArrayImpl.block_until_ready", "Its wait is timed")
WAIT_FOR_TREE = _profiling("jax:block_until_ready", "As for an array's method")
PROFILER_SESSION = _profiling(
    "jax._src.lib:_profiler.ProfilerSession",
    "Only one can run, so ours gives way to the program's, whose trace is then read",
)
_custom_call = partial(
    Patch,
    why="Differentiation leaves no trace of the function, or of its arguments",
    feature="checking custom rules in `compare`",
    retired_by="an equation that keeps both the rule and the body",
)
CUSTOM_JVP_CALL = _custom_call("jax:custom_jvp.__call__")
CUSTOM_VJP_CALL = _custom_call("jax:custom_vjp.__call__")
CUSTOM_RULE = _marks(
    "jax._src.linear_util:WrappedFun.call_wrapped",
    "The equations of a custom rule would all get the line that called the function",
)
MARK_LANES = _marks(_PROCESS_BATCHED, "A jaxpr does not say which axis `vmap` added")

_numpyro = partial(
    Patch,
    feature="the line that built a NumPyro distribution",
    retired_by="NumPyro keeping the traceback of each sample site",
)
NEW_DISTRIBUTION = _numpyro(
    "numpyro.distributions.distribution:Distribution.__new__", "The user's line is on the stack"
)
LOG_PROB = _numpyro(
    "numpyro.distributions.distribution:Distribution.log_prob",
    "Each subclass's own runs after the model has returned",
)
KL_DIVERGENCE = _numpyro("numpyro.infer.elbo:kl_divergence", "It bypasses `log_prob`")

_stops = partial(
    Patch,
    feature="stopping in compiled code",
    retired_by="a public pass over each jaxpr before lowering, and a hook around each execution",
)
REWRITE_MODULE = _stops(
    "jax._src.interpreters.mlir:lower_jaxpr_to_module", "Stops are chained in the whole program"
)
EXECUTE = _stops(
    f"{_PXLA}:ExecuteReplicated.__call__", "The caller's frames must wait for a call that may stop"
)
GUARD_LANES = _stops(
    _PROCESS_BATCHED,
    "`vmap` runs branches and iterations for lanes that do not take them",
    retired_by="batching rules that mask the effects of such lanes",
)
STOP_BACKWARD = _stops(
    f"{_AD}:backward_pass3",
    "Gradients are whole only at its end",
    retired_by="a public hook around transposition",
    since="0.7.2",
)
OLD_STOP_BACKWARD = _stops(
    f"{_AD}:backward_pass",
    "Gradients are whole only at its end",
    retired_by="requiring JAX 0.8, where it only calls `backward_pass3`",
    until="0.7.2",
)
BREAKPOINT = _stops(
    "jax:debug.breakpoint",
    "It should stop in the editor",
    retired_by="a debugger backend that is called while JAX traces",
)
CPU_CLIENT = _stops(
    "jax._src.lib:xla_client.make_cpu_client",
    "XLA reads its flags once, and ends a process whose collective has waited for 40 seconds",
    retired_by="a setting for those timeouts",
)

_prints = partial(
    Patch,
    feature="links from `jax.debug.print` to its line",
    retired_by="a print's callback knowing its source",
)
DEBUG_PRINT = _prints("jax:debug.print", "The user's line is on the stack")
SHOW_PRINT = _prints("jax._src.debugging:_format_print_callback", "It writes to `sys.stdout`")

_taps = partial(
    Patch,
    feature="values and gradients of variables",
    retired_by="a way to name a value in a jaxpr that every transformation keeps, and ignores",
)
START_TRACE = _taps(
    "jax._src.core:Trace.__init__", "The user's frames are followed only while a trace lasts"
)
NEW_CONSTANT = _taps(
    f"{_PE}:DynamicJaxprTrace.new_const", "A closed-over tracer is tapped when it is first used"
)
FINISH_JAXPR = _taps(
    f"{_PE}:JaxprStackFrame.to_jaxpr", "Interpreters such as Pallas's have no rules for taps"
)
STRIP_FOR_LOWERING = _taps("jax._src.pjit:_resolve_and_lower", "XLA must get the stock program")
TRACED_JAXPR = _taps("jax._src.stages:Traced.jaxpr", "`make_jaxpr` and `export` read it")
PARTIAL_JAXPR = _taps(f"{_PE}:tracers_to_jaxpr", "A tap must not keep dead code alive")
TAP_BACKWARD = _taps(
    f"{_AD}:backward_pass3", "Cotangents must be added in the stock order", since="0.7.2"
)
OLD_TAP_BACKWARD = _taps(
    f"{_AD}:backward_pass", "Cotangents must be added in the stock order", until="0.7.2"
)

_keys = partial(
    Patch,
    feature="`key-reuse`",
    retired_by="`jax_debug_key_reuse` reporting to a listener, and following raw keys",
)
RANDOM_BITS = _keys(f"{_PRNG}:random_bits_p.impl", "Eagerly, it runs as plain arithmetic")
RANDOM_SPLIT = _keys(f"{_PRNG}:random_split_p.impl", "Eagerly, it runs as plain arithmetic")
RANDOM_FOLD_IN = _keys(f"{_PRNG}:random_fold_in_p.impl", "Eagerly, it runs as plain arithmetic")
BIND_SCAN = _keys("jax:lax.scan_p.bind", "Differentiation moves a reused key out of its loop")

_errors = partial(
    Patch,
    feature="explaining errors while tracing",
    retired_by="errors that keep their tracer and their whole traceback",
)
ESCAPED_TRACER = _errors("jax._src.core:escaped_tracer_error", "The error drops the tracer")
TRACER_ERRORS = tuple(
    _errors(
        f"jax._src.errors:{name}.__init__", "Only now can a leaked tracer be told from a live one"
    )
    for name in (
        "ConcretizationTypeError",
        "TracerArrayConversionError",
        "TracerBoolConversionError",
        "TracerIntegerConversionError",
    )
)
FILTER_TRACEBACK = _errors(
    "jax._src.traceback_util:filter_traceback", "Afterwards JAX's errors look like the user's"
)

_impure = partial(
    Patch,
    feature="`impure`",
    retired_by="a public event for each trace, and a way to trace past the caches",
)
TRACE = _impure(f"{_PE}:trace_to_jaxpr", "`jit` and the loops trace here", since="0.8.3")
TRACE_DYNAMIC = _impure(f"{_PE}:trace_to_jaxpr_dynamic", "All else traces here")
CHECKIFY_CODES = _impure(
    "jax._src.checkify:next_code",
    "Its counter would tell any two traces apart",
    retired_by="requiring a JAX whose checkify has no counter",
    until="0.10.2",
)
TRACER_REPR = _impure("jax._src.core:Tracer.__repr__", "A print of a tracer runs only once")
TRACER_STR = _impure("jax._src.core:Tracer.__str__", "A print of a tracer runs only once")

_isolation = partial(
    Patch,
    feature="keeping our own compilations from the program",
    retired_by="a setting for each thread",
)
PERSISTENT_CACHE = _isolation(
    "jax._src.compilation_cache:is_cache_used", "Ours must not be written to the user's cache"
)
MONITORING = tuple(
    _isolation(f"jax._src.monitoring:record_{name}", "The program's listeners must not hear ours")
    for name in ("event", "event_duration_secs", "event_time_span", "scalar")
)
DISPATCH_MONITORING = tuple(
    _isolation(f"jax._src.dispatch:record_{name}", "It was imported by name")
    for name in ("event_duration_secs", "event_time_span", "scalar")
)

JOIN_JOB = Patch(
    "jax._src.distributed:State.initialize",
    "The processes' records are joined through the job's coordinator",
    feature="jobs of several processes",
    retired_by="a public client of the coordinator, and an event when it connects",
)

_graph = partial(
    Patch, feature="the gradient graph", retired_by="a public hook on reverse-mode differentiation"
)
VJP = _graph("jax._src.api:vjp", "`grad` and `jacrev` call it with the function still whole")
OLD_VJP = _graph("jax._src.api:_vjp", "They called this instead", until="0.9.2")
PUBLIC_VJP = _graph("jax:vjp", "It is that same function")

_branches = partial(
    _graph,
    why="Under `grad` without `jit`, Python may branch on a value",
    retired_by="a trace that can be given concrete answers",
)
TRACER_BOOL = _branches("jax._src.core:Tracer.__bool__")
ARRAY_BOOL = _branches("jax._src.array:ArrayImpl.__bool__")

_printing = partial(
    Patch,
    feature="the jaxpr on hover",
    retired_by="a printer that takes variables' names, and returns a source map",
)
PRINT_CONTEXT = _printing("jax._src.core:JaxprPpContext", "It names the variables")
PRINT_EQUATION = _printing("jax._src.core:pp_eqn", "Each line of text is mapped to its equation")
PRINT_EQUATIONS = _printing("jax._src.core:pp_eqns", "It puts short equations on one line")

ALL = tuple(REGISTRY)
