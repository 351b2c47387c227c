"""What reads or cuts source copes with real code, and with generated code."""

import ast
import gc
import re
import weakref
from pathlib import Path

import pytest

from jaxscope.source.calls import callers_of, calls_of
from jaxscope.source.functions import MAX_CHARACTERS, FileTooLarge, parse, read_module
from jaxscope.source.reach import reaches_jax
from jaxscope.source.sites import FileSites
from jaxscope.source.slicing import slice_body, without_nonlocal
from programs import python

ROOT = Path(__file__).parents[2]


def test_a_sample_of_the_standard_library():
    done = python(ROOT, "benchmarks/standard_library.py", "--sample", "8", "--seed", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r" variables, .* statements, .* functions", done.stdout)


def test_a_long_sum_and_a_long_chain_of_elifs():
    branches = "".join(f"    elif x == {n}:\n        z = {n}\n" for n in range(1, 600))
    text = (
        f"def f(x):\n    y = {' + '.join(['x'] * 1200)}\n    if x == 0:\n        pass\n{branches}"
    )
    function = FileSites("m.py", text).find(1, "f", {"x"})
    assert [site.name for site in function.statements[2].binds] == ["y"]
    assert function.statements[1202].binds[0].span.line == 1202
    [function] = parse(text).functions
    assert len(slice_body(function.node)[-1].conditions) == 600


def test_what_leaves_its_function_is_not_run_alone():
    text = "def f():\n try:\n  import a\n except ImportError:\n  return\n b = yield\n"
    statements = slice_body(parse(text).functions[0].node)
    assert [(*s.binds, s.runnable) for s in statements] == [("a", True), ("b", False)]


def test_nonlocal_at_any_depth():
    text = """def outer():
    def f():
        own = 1
        def g():
            if True:
                nonlocal own, shared
            own, shared = own + 1, shared + 1
        g()
        return own
"""
    namespace = {"shared": 5}
    node = without_nonlocal(parse(text).functions[1].node)
    exec(compile(ast.Module([node], []), "m.py", "exec"), namespace)
    assert (namespace["f"](), namespace["shared"]) == (2, 6)


def test_star_imports_of_modules_that_are_missing(tmp_path):
    (tmp_path / "__init__.py").write_text("".join(f"from .gone{n} import *\n" for n in range(9)))
    (tmp_path / "m.py").write_text("from . import a\ndef f(x):\n    return a.g(x)\n")
    module = read_module(tmp_path / "m.py", {})
    assert not reaches_jax(module.functions[0], module, tmp_path / "m.py", tmp_path, {})


def test_earlier_versions_of_a_file_are_let_go(tmp_path):
    path, trees = tmp_path / "m.py", []
    for version in range(20):
        module = read_module(path, {str(path): f"def f(x):\n    return {version}\nf(1)\n"})
        [function] = module.functions
        assert calls_of(module, function) and not callers_of(module, function)
        assert not reaches_jax(function, module, path, tmp_path, {})
        trees += [weakref.ref(module.tree), weakref.ref(function.node)]
    gc.collect()
    assert [tree() for tree in trees[:-10]] == [None] * 30


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "data.py"
    path.write_text("#" * MAX_CHARACTERS)
    assert read_module(path, {}).functions == []
    for size in (MAX_CHARACTERS + 1, 2**36):
        with path.open("ab") as file:
            file.truncate(size)
        with pytest.raises(FileTooLarge, match="more than 2,000,000 characters"):
            read_module(path, {})
    path.unlink()
