"""When JAX's internals change, or our own code fails, the program goes on."""

import subprocess
import sys


def test_every_assumption_holds_on_this_jax():
    # In another process, because one of the tests leaves its hooks in JAX.
    check = (
        "from jaxscope.engine.jax_internals import jax_frames, self_tests, trace_stack\n"
        "from jaxscope.engine.stops import origins, self_test\n"
        "tests = [t for m in (jax_frames, trace_stack, origins, self_test) for t in m.SELF_TESTS]\n"
        "print([test.__name__ for test in tests if not self_tests.holds(test)])"
    )
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_a_changed_jax_and_a_failing_breakpoint_each_warn_once(client, write):
    program = write("""
        import types, jax._src.core
        from jax._src.interpreters import pxla
        del jax._src.core.unsafe_get_trace_stack
        pxla.mlir = types.SimpleNamespace(**vars(pxla.mlir))  # it no longer looks where we patch

        def double(x):
            jax.debug.breakpoint()  # @double
            return x * 2

        def broken(x):
            jax.debug.breakpoint(num_frames="all")  # @broken
            return x + 1

        for x in (1.0, 2):
            print(jax.jit(double)(x), jax.jit(broken)(x))
    """)
    client.launch(program)
    for x in (1.0, 2):
        stop = client.stop()
        assert stop.stack[0] == ("double", program.line("double"))
        assert stop.array("x") == x
        stop.go()

    assert client.finish() == 0
    assert client.output() == "2.0 2.0\n4 3\n"
    skipped, chain, callers = sorted(client.output("stderr").splitlines())
    assert "a breakpoint may fail in a reused inner `jit`" in chain
    assert "may lack the callers of the compiled function" in callers
    assert f"warning: skipped the breakpoint at {program.path}:{program.line('broken')}" in skipped
