"""A watched program prints what it would have printed."""

from programs import WAITING, check_unchanged, run


def test_debug_nans_can_be_switched_on_in_the_middle_of_a_run(tmp_path):
    source = """
        step, w = jax.jit(lambda w: jnp.log(w), donate_argnums=0), jnp.full(2, 1e9)
        w = step(w)
        jax.config.update("jax_debug_nans", True)
        for _ in range(9):
            w = step(w)
    """
    assert "FloatingPointError" in run(tmp_path, source, status=1).process.stderr


def test_same_bits_and_same_compiled_code(tmp_path):
    outcome = check_unchanged(
        tmp_path,
        """
        import hashlib, re
        def attention(x, w):
            scores = (x @ w) @ x.T
            unused = scores + 1
            return jax.nn.softmax(scores) @ x
        def loss(w, xs):
            def cell(carry, x):
                h, kept = carry
                skip = h
                noisy = h + 0.1
                grown = jnp.exp(0.1 * h @ kept)
                h = skip + jax.checkpoint(attention)(h, kept) + attention(h, w) * grown + x @ w
                h = h + jnp.sin(noisy) * noisy * skip
                return (jnp.tanh(h), kept), h.sum()
            return jnp.mean(lax.scan(cell, (xs[0], w), xs)[1] ** 2)
        w = jax.random.normal(jax.random.key(0), (8, 8)) / 3
        xs = jax.random.normal(jax.random.key(1), (5, 4, 8))
        for gradient in (jax.jit(jax.grad(loss)), jax.grad(loss)):
            print(hashlib.sha1(np.asarray(gradient(w, xs)).tobytes()).hexdigest())
        lowered = jax.jit(jax.grad(loss)).lower(w, xs)
        print(lowered.as_text())
        print(sorted(set(re.findall(r'op_name="(.*?)"', lowered.compile().as_text()))))
        print(jax.make_jaxpr(jax.grad(loss))(w, xs), jax.jit(loss).trace(w, xs).jaxpr)
        """,
    )
    assert outcome.value("attention", "scores")["grad"]["norm"] > 0


def test_other_interpreters_meet_no_taps(tmp_path):
    check_unchanged(
        tmp_path,
        """
        from jax import export
        from jax.experimental import checkify, pallas, sparse
        from jax.experimental.jet import jet
        @jax.jit
        def double(x):
            twice = x * 2.0
            return twice
        x = jnp.arange(4.0)
        print(double(x), jet(double, (x,), ([x],)))
        print(sparse.sparsify(double)(sparse.BCOO.fromdense(x)).todense())
        def kernel(x_ref, out_ref):
            block = double(x_ref[...])
            out_ref[...] = block
        print(pallas.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct((4,), x.dtype), interpret=True)(x))
        def larger(a, b):
            size = lax.max(a, b)
            return size
        print(jax.jit(lambda x: lax.reduce(x, -jnp.inf, larger, (0,)))(x))
        print(checkify.checkify(jax.grad(lambda x: double(x).sum()), checkify.all_checks)(x)[1])
        print(export.export(double)(x).call(x), jax.linear_transpose(double, x)(x))
        batch = jax.ShapeDtypeStruct(export.symbolic_shape("b"), x.dtype)
        print(export.export(double)(batch).call(x), memoryview(x).nbytes, np.asarray(x.astype(jnp.bfloat16)))
        print(jax.eval_shape(double, x), jax.linearize(double, x)[1](x))
        if hasattr(jax, "new_ref"):
            @jax.jit
            def accumulate(x):
                total = jax.new_ref(x)
                total[...] += double(x)
                return total[...]
            print(accumulate(x))
        """,
    )


def test_python_is_as_it_was(tmp_path):
    check_unchanged(
        tmp_path,
        """
        import cloudpickle, inspect, pickle, sys, weakref
        def model(x, options):
            alias = x
            options["seen"] = pair = (x, x + 1)
            same = lambda v: v
            print(alias is x, same(x) is x, pair[0] is x, options["seen"] is pair)
            try:
                y = x @ jnp.ones((7, 7))
            except TypeError:
                y = x
            return y.sum()
        def snapshot(x):
            before = locals()
            later = x * 2
            print(sorted(before))
            return later
        options = {1: "mixed", "keys": 2}
        print(jax.jit(jax.grad(lambda x: model(x, options)))(jnp.ones(2)), len(options))
        print(jax.jit(snapshot)(1.0), inspect.getsource(model), sys.gettrace())
        print(pickle.loads(cloudpickle.dumps(model)).__code__.co_code == model.__code__.co_code)
        """,
    )


def test_strict_settings_caches_and_listeners(tmp_path):
    check_unchanged(
        tmp_path,
        """
        import atexit, os, tempfile, threading
        cache, events, traces = tempfile.mkdtemp(dir="."), [], []
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
        def step(w):
            traces.append(1)
            loss, grad = jax.value_and_grad(lambda w: jnp.var(w))(w)
            return w - 0.1 * grad, loss
        step = jax.jit(step, donate_argnums=0)
        def recur(w):
            def cell(state, x):
                state = jnp.tanh(w * state + x)
                return state, state
            return lax.scan(cell, w, w)[1].sum()
        with jax.checking_leaks(), jax.transfer_guard("disallow"):
            w = jax.device_put(np.arange(3, dtype=np.float32))
            jax.jit(jax.grad(recur))(w)
            for _ in range(300):
                w, loss = step(w)
        waiting.for_idle_work()
        print(loss, len(traces), len(os.listdir(cache)), sum("backend_compile" in name for name in events))

        log = jax.jit(lambda x: jnp.log(x))
        for x in (1.0, 1.0, -1.0):
            try:
                with jax.debug_nans(True):
                    print(log(x))
            except FloatingPointError:
                print("refused")

        results = {}
        def tenant(n):
            w = jnp.arange(3.0) * n
            for _ in range(200):
                w, results[n] = step(w)
        threads = [threading.Thread(target=tenant, args=(n,)) for n in range(4)]
        [thread.start() for thread in threads]
        atexit.register(lambda: print(sorted(results.items()), log(2.0)))
        """,
        prelude=WAITING,
    )


def test_examining_ends_before_python_runs_its_finalisers(tmp_path):
    """JAX keeps a trace's constants by `weakref.finalize`, all of which Python fires at exit."""
    check_unchanged(
        tmp_path,
        """
        import threading, weakref
        weakref.finalize(np, lambda: print([thread.name for thread in threading.enumerate() if "examiner" in thread.name]))
        print(jax.jit(jnp.sin)(1.0))
        """,
    )


def test_objects_die_on_time_and_their_pickling_hooks_never_run(tmp_path):
    check_unchanged(
        tmp_path,
        """
        import sys, weakref
        def frees(x):
            activations = np.ones(3)
            alive = weakref.ref(activations)
            y = jnp.sin(x)
            del activations
            print(alive() is None)
            # Python writes a frame's variables back after it has called such a function.
            sys.setprofile(lambda *_: None)
            z = jnp.cos(y)
            sys.setprofile(None)
            return x + y + z
        print(frees(jnp.ones(3)))

        class Log:
            scale = 2.0
            def __getstate__(self):
                print("closing the file")
                return {}
        class Options(dict):
            def __reduce__(self):
                print("reducing")
                return dict, ()
        log, options = Log(), Options(shift=1.0)
        def step(x):
            y = x * log.scale + options["shift"]
            return y
        placed = jax.device_put(jnp.ones(3), jax.devices()[0])
        print(jax.jit(step, donate_argnums=0)(placed))
        """,
    )


def test_a_call_that_runs_out_of_memory_fails_as_it_does_plainly(tmp_path):
    source = """
        def loss(w, x):
            h = jnp.tanh(x @ w)
            return jnp.mean((jax.nn.softmax(h @ h.T) @ h) ** 2)
        step = jax.jit(lambda w, x: (w - jax.grad(loss)(w, x), loss(w, x)))
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
        w, x = jnp.asarray(np.full((4, 4), 0.1, np.float32)), jnp.ones((1_000_000, 4))
        for attempt in (lambda: step(step(w, x)[0], x), lambda: jax.grad(loss)(w, x)):
            try:
                results = attempt()
                waiting.for_checker()
                jax.block_until_ready(results)
            except RuntimeError as error:
                print("Out of memory" in str(error))
        print(step(w, x))
    """
    outcome = run(tmp_path, source, prelude=WAITING, status=1)
    assert outcome.process.stdout == "True\nTrue\n"
    assert "the program crashed with" in outcome.process.stderr.splitlines()[-1]


def test_a_module_that_holds_itself_and_a_python_tangent_stay_as_they_are(tmp_path):
    source = """
    from flax import nnx

    class Loop(nnx.Module):
        def __init__(self):
            self.w, self.again = nnx.Param(jnp.ones(2)), getattr(nnx, "data", lambda x: x)(None)

    @nnx.jit
    def close(module):
        module.again = module
        return module.w[...].sum()

    def same(x):
        y = x
        return y

    module = Loop()
    print([close(module) for _ in range(3)], module.again is module)
    print(type(jax.jvp(same, (2.0,), (3.0,))[1]).__name__)
    """
    check_unchanged(tmp_path, source, settings='ignore = ["retrace"]')


def test_a_jitted_helper_may_take_a_primal_and_a_tangent(tmp_path):
    check_unchanged(
        tmp_path,
        """
        @jax.jit
        def scale(a, b):
            return a * b
        @jax.custom_jvp
        def f(x):
            return jnp.exp(x)
        @f.defjvp
        def rule(p, t):
            y = f(p[0])
            return y, scale(y, t[0])
        print(jax.jit(jax.grad(lambda x: f(x).sum()))(jnp.ones(3)))
        def g(x):
            def body(c, _):
                return f(c) * 0.1, None
            return jax.lax.scan(body, x, length=2)[0].sum()
        print(jax.jit(jax.grad(g))(jnp.ones(3)))
        print(jax.grad(lambda x: f(x).sum())(jnp.ones(3)))
        """,
    )
