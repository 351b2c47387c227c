"""A check is one file: dropped into a copy of the package, it works as the others do."""

import json
import shutil
from pathlib import Path

import pytest

import jaxscope as package
from programs import PRELUDE, jaxscope

CHECK = '''\
"""`big-cast`: A large value is cast to float16."""

import jax.numpy as jnp

from jaxscope.engine.checks.base import Check


class BigCast(Check):
    def applies_to(self, op):
        return op.name == "convert_element_type" and op.params["new_dtype"] == jnp.float16

    def measure(self, op, inputs, outputs):
        return jnp.abs(inputs[0]).max()

    def on_reading(self, op, reading, call):
        if reading > 30_000:
            self.warn_at(op, call, f"{reading:g} is close to float16's limit", help="Scale it down.")
'''
PROGRAM = """\
def step(x, _):
    small = (x / 1000).astype(jnp.float16)
    large = x.astype(jnp.float16)
    return 2 * x, (small, large)

@jax.jit
def run(x):
    never = lax.cond(x < 0, lambda: (x * 8).astype(jnp.float16), lambda: jnp.float16(0))
    return lax.scan(step, x, length=4), never

print(run(5000.0))
"""


@pytest.fixture
def run_with(tmp_path):
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "lib" / "jaxscope")
    (folder := tmp_path / "project").mkdir()
    (folder / "main.py").write_text(PRELUDE + PROGRAM)

    def run(check, settings=""):
        (copy / "engine" / "checks" / "big_cast.py").write_text(check)
        (folder / "pyproject.toml").write_text(f"[tool.jaxscope]\n{settings}")
        arguments = "run", "--json", "out.json", "--sarif", "out.sarif", "main.py"
        process = jaxscope(folder, *arguments, env={"PYTHONPATH": str(copy.parent)})
        assert process.returncode == 0, process.stderr
        reports = [json.loads((folder / name).read_text()) for name in ("out.json", "out.sarif")]
        return process.stderr, *reports

    return run


def test_it_reports_the_largest_reading_of_an_op_that_ran(run_with):
    terminal, report, sarif = run_with(CHECK)
    (finding,) = report["findings"]
    assert (finding["code"], finding["line"]) == ("big-cast", 4)
    assert [frame["function"] for frame in finding["stack"]] == ["<module>", "run", "step"]
    assert "warning[big-cast]: 40000 is close to float16's limit" in terminal
    (rule,) = sarif["runs"][0]["tool"]["driver"]["rules"]
    assert rule["shortDescription"]["text"] == "A large value is cast to float16"


def test_a_check_of_traces_reports_on_the_def(run_with):
    method = """
    def on_trace(self, function, jaxpr):
        names = {eqn.primitive.name for eqn in walk(jaxpr)}
        self.warn_at_function(function, f"{function.__name__}: {'scan' in names} {[n for n in names if 'tap' in n]}")
from jaxscope.engine.jax_internals.jaxprs import walk
"""
    _, report, _ = run_with(CHECK[: CHECK.index("    def applies_to")] + method)
    assert [(f["line"], f["message"]) for f in report["findings"]] == [(8, "run: True []")]


def test_one_that_does_not_load_is_named_and_costs_nothing_else(run_with):
    _, report, _ = run_with(CHECK.replace("`big-cast`: ", ""))
    (finding,) = report["findings"]
    assert finding["message"].startswith(
        "loading checks/big_cast.py failed (ValueError: its docstring"
    )
    assert "large" in [value["name"] for value in report["values"]]


def test_its_code_can_be_ignored(run_with):
    terminal, report, _ = run_with(CHECK, 'ignore = ["big-cast"]')
    assert report["findings"] == []
    assert "warning" not in terminal


def test_one_that_fails_is_said_to_and_costs_no_statistics(run_with):
    _, report, _ = run_with(CHECK.replace("inputs[0]).max()", "inputs[7])"))
    (finding,) = report["findings"]
    assert finding["message"].startswith("the `big-cast` check failed (IndexError")
    assert "large" in [value["name"] for value in report["values"]]
