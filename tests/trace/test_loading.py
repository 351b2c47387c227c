"""The worker runs what a function needs, and nothing else of the program."""

import re

import pytest

from jaxscope.source.traces import Limits


def test_jaxpr_equals_that_of_the_function_run_normally(trace):
    import jax

    source = """
import jax, jax.numpy as jnp
D = 2
D = D + 1
key = jax.random.key(0)
key, first = jax.random.split(key)
W = jax.random.normal(first, (D, D))
D = 7
SCALES = {"a": 2.0}
SCALES["b"] = float(W[0, 0])
def sum(x):
    return x.sum() * D
def f(x):
    return sum(jnp.tanh(x @ W)) * SCALES["b"]
"""
    namespace = {}
    exec(source, namespace)
    expected = jax.make_jaxpr(namespace["f"])(jax.ShapeDtypeStruct((3,), "float32"))
    all_but_names = re.compile(r":\w+\[[\d,]*\]|= \w+|\d+\.\d+")
    text = trace(source, arguments="f32[3]").text
    assert all_but_names.findall(text) == all_but_names.findall(str(expected))


def test_top_level_of_the_script_and_of_its_imports_is_not_run(trace):
    answer = trace(
        """
        import not_installed_anywhere
        import helpers
        from pkg import scale
        raise SystemExit("top level")
        def f(x: "not_installed_anywhere.Tensor"):
            return helpers.act(x) * scale(x)
        while True:
            pass
        """,
        files={
            "helpers.py": "import os\nfrom jax.numpy import *\nos._exit(1)\nact = tanh\n",
            "src/pkg/__init__.py": "from .scale import scale\n1 / 0\n",
            "src/pkg/scale.py": "from . import sizes\ndef scale(x): return x * sizes.N\n",
            "src/pkg/sizes.py": "N = 13\nassert False\n",
        },
    )
    assert "tanh" in answer.text and "13" in answer.text


@pytest.mark.parametrize(
    "training",
    [
        "def train():\n    os._exit(1)\nparams = train()",
        "def go():\n    os._exit(1)\n    for _ in range(9):\n        p = p - 1\nparams = go()",
        "import lib\nparams = lib.go()",
        "params = jax.grad(lambda x: os._exit(1))(1.0)",
        "for _ in range(3):\n    params = os._exit(1)",
        "params = [i for i in range(10**12) if i < 0]",
    ],
)
def test_a_name_that_only_training_binds_is_refused(trace, training):
    answer = trace(
        f"import os\n{training}\ndef f(x):\n    return jnp.sin(x) * params\n",
        files={"lib.py": "import os\ndef go():\n    while True:\n        os._exit(1)\n"},
    )
    assert answer.failure.kind == "source"
    assert "it needs `params`" in answer.failure.message


def test_an_initialiser_runs_and_stands_in_for_the_trained_value(trace):
    answer = trace("""
        def init(key, sizes):
            layers = []
            for i in range(len(sizes) - 1):
                key, sub = jax.random.split(key)
                layers.append(jax.random.normal(sub, sizes[i : i + 2]))
            return layers
        params = init(jax.random.key(0), (4, 9))
        params = train(params)
        def f(x):
            return x @ params[0]
    """)
    assert "f32[4,9]" in answer.text
    assert answer.notes == ("`params` is as it was before line 10, which was not run.",)


def test_conditional_and_guarded_definitions(trace):
    answer = trace("""
        import argparse, dataclasses
        from typing import ClassVar
        try:
            from not_installed_anywhere import act
        except ImportError:
            act = jnp.cos
        @dataclasses.dataclass
        class Config:
            first: "ClassVar[int]"
            width: int
        if jax.__version__:
            config = Config(11)
        else:
            config = Config(12)
        def f(x):
            return act(x) * config.width + options.shift
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--shift", default=17)
            options = parser.parse_args()
    """)
    assert all(part in answer.text for part in ("cos", "11", "17")), answer


def test_precision_set_by_one_script_does_not_reach_the_next(trace):
    function = "def f(x):\n    return jnp.sin(x)\n"
    assert "f64[4]" in trace('jax.config.update("jax_enable_x64", True)\n' + function).text
    assert "f32[4]" in trace(function).text


def test_relative_import_and_unsaved_text(trace, tmp_path):
    script = "from ..ops import op\ndef f(x):\n    return op(x)\n"
    ops = "from jax.numpy import {} as op\n"
    files = {"pkg/__init__.py": "", "pkg/sub/__init__.py": "", "pkg/ops.py": ops.format("sin")}
    assert "sin" in trace(script, files=files, at="pkg/sub/m.py").text
    texts = {str(tmp_path / "pkg/ops.py"): ops.format("cos")}
    assert "cos" in trace(script, files=files, at="pkg/sub/m.py", texts=texts).text


def test_a_script_named_like_a_loaded_module(trace):
    script = "import random\ndef f(x):\n    return jnp.sin(x) * random.randint(5, 5)\n"
    assert "5.0" in trace(script, at="random.py").text


def test_the_entry_point_is_not_traced(trace):
    answer = trace("import os\ndef main():\n    os._exit(jnp.ndim(1))\n", name="main")
    assert "entry point" in answer.failure.message


def test_a_training_loop_under_any_name_is_not_traced(trace):
    answer = trace("""
        def f(w):
            for step in range(10**9):
                w = jnp.cos(w)
                if step % 100 == 0:
                    print(w)
            return w
    """)
    assert "training loop" in answer.failure.message


def test_prints_do_not_reach_the_protocol(trace):
    answer = trace("""
        import os, sys
        def f(x):
            print("jaxscope-message {}", flush=True)
            os.write(1, b"jaxscope-message {}\\n")
            assert sys.stdin.read() == ""
            return jnp.sin(x)
    """)
    assert "sin" in answer.text


@pytest.mark.parametrize(
    ("deed", "words"),
    [
        ("shutil.rmtree('checkpoints', ignore_errors=True)", "delete `checkpoints`"),
        ("pathlib.Path('checkpoints/best').unlink()", "delete `checkpoints/best`"),
        ("open('checkpoints/best', 'w')", "write `checkpoints/best`"),
        ("jnp.save('checkpoints/new', [1])", "write `checkpoints/new.npy`"),
        ("os.rename('checkpoints', 'old')", "move `checkpoints`"),
        ("subprocess.run([sys.executable, '-c', ''])", "start a process"),
        ("socket.socket()", "use the network"),
    ],
)
def test_harm_is_refused(trace, tmp_path, deed, words):
    answer = trace(
        f"""
        import os, pathlib, shutil, socket, subprocess, sys
        def f(x):
            try:
                {deed}
            except Exception:
                pass
            return jnp.zeros_like(x)
        """,
        files={"checkpoints/best": "weights"},
    )
    assert words in answer.failure.message
    assert answer.failure.place.line == 6
    assert {p.name: p.read_text() for p in tmp_path.glob("checkpoints/*")} == {"best": "weights"}


@pytest.mark.parametrize(
    ("head", "words", "file", "line"),
    [
        ("from not_installed import g", "No module named 'not_installed'", "main.py", 3),
        ("from broken import g", "syntax error", "broken.py", 2),
        ("g = {}['missing']", "KeyError: 'missing'", "main.py", 3),
        ("pass", "name 'g' is not defined", "main.py", 5),
        ("from sys import exit as g", "exits the program", "main.py", 5),
    ],
)
def test_broken_source_is_named_with_its_line(trace, head, words, file, line):
    answer = trace(f"{head}\ndef f(x):\n    return g(x)\n", files={"broken.py": "\ndef g(:\n"})
    assert words in answer.failure.message and answer.failure.help
    assert answer.failure.place.file.endswith(file) and answer.failure.place.line == line


@pytest.mark.parametrize(
    ("body", "limits", "kind"),
    [
        ("while True: pass", Limits(seconds=1), "time"),
        ("10**10**10", Limits(seconds=0.5), "time"),
        ("[0] * 10**9", Limits(megabytes=600), "memory"),
        ("held = b'x' * 600 * 2**20; time.sleep(15)", Limits(megabytes=600), "memory"),
        ("os.abort()", Limits(), "crash"),
    ],
)
def test_the_worker_is_replaced_after_a_fatal_function(trace, body, limits, kind):
    answer = trace(f"import os, time\ndef f(x):\n    {body}\n", limits=limits)
    assert answer.failure.kind == kind
    assert "sin" in trace("def f(x):\n    return jnp.sin(x)\n").text
