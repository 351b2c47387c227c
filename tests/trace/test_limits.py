"""Within the limits of `docs/limits.md` things work, and past them the message says why."""

from jaxscope.source.functions import MAX_CHARACTERS
from programs import check, jaxscope


def long_sum(terms):
    return f"def f(x):\n    y = jnp.log(x){' + x' * terms}"


def test_a_sum_of_many_terms_is_traced_or_refused(trace):
    assert trace(f"{long_sum(800)}\n    return y", ir="preview").profile.equations == 801
    failure = trace(f"{long_sum(2500)}\n    return y").failure
    assert "nested too deeply" in failure.message and "split an expression" in failure.help


def test_a_run_has_no_limit_on_a_file_or_an_expression(tmp_path):
    source = f"{long_sum(1500)}  # expect: nan\n    return y\nprint(jax.jit(f)(-1.0))\n"
    outcome = check(tmp_path, source)
    assert outcome.value("f", "y")["value"]["nan"] == 1
    assert "RecursionError" not in outcome.process.stderr

    outcome = check(tmp_path, source + "#" * MAX_CHARACTERS)
    assert outcome.value("f", "y")["value"]["nan"] == 1
    refused = jaxscope(tmp_path, "show", "main.py:f")
    assert refused.returncode == 1 and "more than 2,000,000 characters" in refused.stderr


def test_an_import_that_is_too_large_is_named(trace):
    files = {"data.py": "W = 1\n" + "#" * MAX_CHARACTERS}
    failure = trace("from data import W\ndef f(x):\n    return jnp.sin(x) * W", files=files).failure
    assert "more than 2,000,000" in failure.message and failure.place.file.endswith("data.py")


def test_the_worker_lets_go_of_a_file_that_defines_a_pytree(trace):
    source = """
        import ast, gc
        @jax.tree_util.register_static
        class Kept:
            def count(self):
                gc.collect()
                return sum(type(o) is ast.ClassDef and o.name == "Kept" for o in gc.get_objects())
        def f():
            return jnp.zeros(Kept().count() if {0} == 14 else len(Kept.__name__))
    """
    answers = [trace(source.format(version)) for version in range(15)]
    assert answers[-1].result in [f"f32[{count}]" for count in range(1, 10)]
