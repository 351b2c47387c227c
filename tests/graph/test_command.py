"""`jaxscope graph`, as a user runs it."""

import json
import math
from xml.etree import ElementTree

import pytest

from programs import jaxscope, python

MODEL = """\
import jax
import jax.numpy as jnp

def f(x):
    return jnp.sin(x) * jnp.exp(x / 2)

def scaled(w, x):
    y = jnp.log(w) * x
    return y

def tidy(x):
    open("checkpoint", "w")
    return jnp.sin(x)

@jax.custom_vjp
def rounded(x):
    return jnp.floor(x)

rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (3 * g,))

1 / 0
"""
TRAINING = """\
import jax
import jax.numpy as jnp

def distance(a, b):
    squared = jnp.sum((a - b) ** 2)
    return jnp.sqrt(squared)

def main():
    target = jnp.full(2, 3.0)

    @jax.jit
    def step(w):
        return w + 1 + 0 * jax.grad(lambda w: 8 * distance(w, target))(w)

    w = jnp.zeros(2)
    for _ in range(6):
        w = step(w)
    print(w)

main()
"""


@pytest.fixture
def graph(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "model.py").write_text(MODEL)

    def run(*arguments, status=0):
        process = jaxscope(tmp_path, "graph", *arguments, env={"JAXSCOPE_DEBUG": ""})
        assert (process.returncode, process.stdout) == (status, ""), process.stderr
        assert "Traceback" not in process.stderr
        if status or arguments[-1] != "g.json":
            return process.stderr
        return json.loads((tmp_path / "g.json").read_text(), parse_constant=pytest.fail)

    return run


def named(data, name):
    (found,) = [node for node in data["nodes"] if name in (node["name"], node["primitive"])]
    return found


def test_sin_times_exp(graph):
    data, x = graph("model.py:f", "--args", "1.3", "-o", "g.json"), 1.3
    names = [node["primitive"] or node["name"] for node in data["nodes"]]
    partials = {
        (names[e["source"]], names[e["target"]]): e["partial"]["mean"] for e in data["edges"]
    }
    assert partials == pytest.approx(
        {
            ("x", "sin"): math.cos(x),
            ("x", "div"): 0.5,
            ("div", "exp"): math.exp(x / 2),
            ("sin", "mul"): math.exp(x / 2),
            ("exp", "mul"): math.sin(x),
        }
    )
    gradient = (math.cos(x) + math.sin(x) / 2) * math.exp(x / 2)
    assert named(data, "x")["grad"]["mean"] == pytest.approx(gradient)
    assert named(data, "mul")["value"]["mean"] == pytest.approx(math.sin(x) * math.exp(x / 2))
    assert (named(data, "sin")["file"], named(data, "sin")["line"]) == ("model.py", 5)
    assert data["invented"] == []


def test_a_cotangent_and_invented_values(graph):
    arguments = ("--args", "f32[2,3], [1.0, 2.0, 4.0]", "--cotangent", "-2")
    data = graph("model.py:scaled", *arguments, "-o", "g.json")
    assert data["invented"] == ["w"]
    assert "The values of `w` are invented" in data["notes"][1]
    assert named(data, "y")["value"]["nan"] == 0
    assert (named(data, "log")["grad"]["min"], named(data, "log")["grad"]["max"]) == (-8, -2)


def test_the_recorded_call_is_the_default(graph, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    assert "error[nan]" in jaxscope(tmp_path, "run", "train.py").stderr
    data = graph("train.py:distance", "-o", "g.json")
    assert data["notes"] == ["The real data of call 4 of `step`, as recorded."]
    assert (named(data, "w")["value"]["mean"], named(data, "w")["grad"]["nan"]) == (3, 2)
    assert named(data, "sqrt")["grad"]["mean"] == 8
    assert data["path"]["node"] == named(data, "sqrt")["id"]


def test_a_function_with_its_own_rule_is_differentiated_by_it(graph):
    data = graph("model.py:rounded", "--args", "1.3", "-o", "g.json")
    assert named(data, "x")["grad"]["mean"] == 3
    assert (named(data, "floor")["value"]["mean"], named(data, "floor")["grad"]) == (1, None)


def test_a_process_that_stands_by_draws_with_the_devices_of_its_call(tmp_path):
    (tmp_path / "devices.py").write_text(
        "import jax\njax.config.update('jax_num_cpu_devices', 3)\n"
        "def f(x):\n    return x * jax.device_count()\n"
    )
    order = json.dumps(["devices.py:f", "--args", "1.0", "-o", "g.json"])
    process = jaxscope(tmp_path, "graph", "--stand-by", input=order)
    assert process.returncode == 0, process.stderr
    assert named(json.loads((tmp_path / "g.json").read_text()), "x")["grad"]["mean"] == 3
    dismissed = jaxscope(tmp_path, "graph", "--stand-by", input="")
    assert (dismissed.returncode, dismissed.stderr) == (0, "")


def test_an_svg_says_that_its_cotangent_is_invented(graph, tmp_path):
    graph("model.py:f", "--args", "[1.0, 2.0]", "-o", "g.svg")
    text = " ".join(ElementTree.parse(tmp_path / "g.svg").getroot().itertext())
    assert "The cotangent is invented" in text and "∂ 0.5" in text


def test_what_cannot_be_drawn_says_why(graph, tmp_path):
    assert "must end in .json, .svg or .html" in graph("model.py:f", "-o", "g.png", status=2)
    assert "defines no function `g`" in graph("model.py:g", "-o", "g.json", status=2)
    wrong = ("--args", "[1.0, 2.0]", "--cotangent", "[1.0, 2.0, 3.0]")
    said = graph("model.py:f", *wrong, "-o", "g.json", status=1)
    assert "its result is f32[2], and the cotangent has the shape [3]" in said
    for text in ("[1,", "'a'"):
        said = graph("model.py:f", "--args", "1.0", "--cotangent", text, "-o", "g.json", status=1)
        assert "as in --cotangent" in said and "--args" not in said
    assert "write `checkpoint`" in graph("model.py:tidy", "--args", "1.0", "-o", "g.json", status=1)
    assert not {"checkpoint", "g.json"} & {path.name for path in tmp_path.iterdir()}


def test_it_needs_none_of_the_libraries_that_the_extension_bundles(tmp_path):
    script = "import sys, jaxscope.cli.graph; print(*{'lsprotocol', 'pygls'} & set(sys.modules))"
    process = python(tmp_path, "-c", script)
    assert (process.returncode, process.stdout.strip()) == (0, "")
