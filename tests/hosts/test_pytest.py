"""`pytest --jaxscope`, on a small project of its own."""

import json
import re
from xml.etree import ElementTree

import pytest

from programs import jaxscope, python

QUIET = ("-p", "no:hypothesispytest", "-p", "no:asyncio", "-p", "no:pytest-lsp")
MODEL = """\
import jax, jax.numpy as jnp

@jax.jit
def entropy(p):
    return -(p * jnp.log(p)).sum()

@jax.jit
def distance(x):
    return jnp.sqrt((x * x).sum())

def root(x):
    return jnp.sqrt(x)
"""
CONFTEST = """\
import jax.numpy as jnp, model
model.entropy(jnp.ones(2))
"""
TESTS = """\
import random, sys, unittest
import jax, jax.numpy as jnp, pytest
import model

@pytest.fixture
def masked_later():
    return model.root(-jnp.ones(2))

@pytest.fixture
def bad_teardown():
    yield
    print(jnp.arccos(jnp.ones(2) * 2))

def test_fails():
    assert model.entropy(-jnp.ones(2)) > 0

def test_healthy():
    assert model.entropy(jnp.ones(2)) == 0

def test_same_line_again():
    print(model.entropy(-jnp.ones(2)))

def test_masks_a_fixture(masked_later):
    assert jnp.where(jnp.zeros(2) > 0, masked_later, 0).sum() == 0

class Gradients(unittest.TestCase):
    def test_shape(self):
        self.assertEqual(jax.grad(model.distance)(jnp.zeros(2)).shape, (2,))

    def test_close(self):
        self.assertTrue(jnp.allclose(jnp.log1p(-2 * jnp.ones(2)), 0))

@pytest.mark.jaxscope_ignore("nan")
def test_on_purpose():
    assert jnp.isnan(model.root(-1.0))

@pytest.mark.xfail(strict=True)
def test_known():
    assert model.entropy(-jnp.ones(2)) > 0

def test_teardown(bad_teardown):
    pass

@pytest.mark.parametrize("n", range(12))
def test_each_test_may_compile_and_use_the_same_key(n):
    assert jax.jit(lambda key: jax.random.uniform(key))(jax.random.key(0)) < 1

def test_frozen():
    assert jax.jit(lambda x: x + random.random())(1.0) > 0

def test_engine_is_loaded_only_on_request(request):
    wanted = any("--jaxscope" in word for word in request.config.invocation_params.args)
    assert ("jaxscope.engine" in sys.modules) == wanted
"""


class Suite:
    def __init__(self, folder, *options):
        files = {
            "model.py": MODEL,
            "conftest.py": CONFTEST,
            "test_it.py": TESTS,
            "pyproject.toml": "",
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        common = ("-q", "--strict-markers", "-W", "error", "--junitxml=junit.xml")
        self.process = python(folder, "-m", "pytest", *common, *QUIET, *options)
        self.output = self.process.stdout
        assert "jaxscope: warning" not in self.output + self.process.stderr, self.output
        self.tally = re.sub(r" in [\d.]+s.*", "", self.output.strip().split("\n")[-1])
        self.runs = [json.loads(path.read_text()) for path in folder.glob(".jaxscope/runs/*")]
        self.places = {
            case.get("name"): [p.get("value").split(": ")[0] for p in case.iter("property")]
            for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
        }

    def section(self, title):
        return re.split(r"\n[=_]{3,} ", re.split(rf"[=_]{{3,}} {title} [=_]+\n", self.output)[1])[0]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return Suite(tmp_path_factory.mktemp("watched"), "--jaxscope", "--jaxscope-trace-twice")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    return Suite(
        tmp_path_factory.mktemp("strict"),
        "--jaxscope-fail-on=error",
        "--jaxscope-trace-twice",
        "-n",
        "2",
    )


def test_without_the_flag_nothing_happens_and_with_it_the_tally_is_the_same(tmp_path, watched):
    plain = Suite(tmp_path)
    assert plain.tally == watched.tally == "2 failed, 20 passed, 1 xfailed"
    assert "jaxscope" not in plain.output
    assert not (tmp_path / ".jaxscope").exists()


@pytest.mark.parametrize("suite", ["watched", "strict"])
def test_each_finding_goes_to_the_tests_that_caused_it(suite, request):
    places = request.getfixturevalue(suite).places
    assert {test: found for test, found in places.items() if found} == {
        "test_fails": ["model.py:5"],
        "test_same_line_again": ["model.py:5"],
        "test_known": ["model.py:5"],
        "test_shape": ["model.py:9"],
        "test_close": ["test_it.py:31"],
        "test_frozen": ["test_it.py:49"],
        "test_teardown": ["test_it.py:12"],
    }


def test_under_jaxscope_run_there_is_one_run_and_no_warning(tmp_path):
    (tmp_path / "test_one.py").write_text(
        "import jax.numpy as jnp\ndef test(): print(jnp.log(-1.0))\n"
    )
    process = jaxscope(tmp_path, "run", "-m", "pytest", "--jaxscope", *QUIET, "-W", "error")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "test_one.py:2" in process.stdout
    assert "test_one.py:2" in process.stderr
    assert len(list(tmp_path.glob(".jaxscope/runs/*"))) == 1


def test_a_failure_shows_its_finding(watched):
    assert "--> model.py:5" in watched.section("test_fails")


def test_the_summary_has_each_mistake_once_with_its_tests(watched):
    first, _, second, _ = watched.section("jaxscope").split("error[")[1:]
    assert re.findall(r"test: test_it.py::(\w+)", first) == [
        "test_fails",
        "test_same_line_again",
        "test_known",
    ]
    assert "the derivative of `sqrt`" in second
    assert "test: test_it.py::Gradients::test_shape" in second


def test_a_finding_can_fail_its_test(strict):
    assert strict.tally == "4 failed, 18 passed, 1 xfailed, 1 error"
    assert "--> model.py:9" in strict.section("Gradients.test_shape")
    assert strict.process.returncode == 1


@pytest.mark.parametrize("suite", ["watched", "strict"])
def test_the_editor_gets_one_run_however_many_workers(suite, request):
    (run,) = request.getfixturevalue(suite).runs
    found = {(f["file"], f["line"]): f["count"] for f in run["findings"]}
    assert found == {
        ("model.py", 5): 3,
        ("model.py", 9): 1,
        ("test_it.py", 12): 1,
        ("test_it.py", 31): 1,
        ("test_it.py", 49): 1,
    }
    assert run["sources"]["model.py"] == MODEL
    assert run["status"] == "finished"
    assert any(v["function"] == "distance" and v["grad"] for v in run["values"])


def test_a_finding_at_import_fails_the_run_and_no_test(tmp_path):
    source = "import jax.numpy as jnp\nprint(jnp.log(-1.0))\ndef test(): pass\n"
    (tmp_path / "test_one.py").write_text(source)
    process = python(tmp_path, "-m", "pytest", "--jaxscope-fail-on", "error", *QUIET)
    assert process.returncode == 1
    assert re.search(r"test_one.py:2.*test: none.* 1 passed in", process.stdout, re.S)
