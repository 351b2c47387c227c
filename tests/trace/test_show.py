import subprocess
import sys

import pytest

from jaxscope.model.runs import Run, Signature
from jaxscope.model.store import Store

MODEL = "import jax.numpy as jnp\ndef loss(x, n=1):\n    return jnp.sin(x).sum() * n\n1 / 0\n"


@pytest.fixture
def show(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "broken.py").write_text("\ndef loss(:\n")
    command = [sys.executable, "-m", "jaxscope", "show"]
    return lambda *argv: subprocess.run(
        [*command, *argv], cwd=tmp_path, capture_output=True, text=True
    )


def test_the_recorded_call_is_the_default(show, tmp_path):
    x = {"kind": "array", "dtype": "float32", "shape": [5, 6], "weak": False}
    signature = Signature("model.py", 2, "loss", {"x": x})
    Store(tmp_path).write(Run("1", signatures=(signature,), sources={"model.py": MODEL}))
    result = show("model.py:loss")
    assert result.stdout.startswith("{ lambda ; x:f32[5,6]")
    assert "from a recorded run" in result.stderr


def test_gradient_as_stablehlo(show):
    result = show("model.py:loss", "--ir", "stablehlo", "--grad", "--args", "-1.5,2")
    assert "stablehlo.cosine" in result.stdout and result.returncode == 0


def test_hlo(trace):
    text = trace(MODEL, name="loss", ir="hlo", arguments="f32[8,3]").text
    assert text.startswith("HloModule jit_loss") and "f32[8,3]" in text


@pytest.mark.parametrize(
    ("argv", "code", "words"),
    [
        (["model.py"], 2, "expected FILE:FUNC"),
        (["missing.py:loss"], 2, "cannot read missing.py"),
        (["model.py:los"], 2, "Try loss."),
        (["broken.py:loss"], 1, "--> broken.py:2"),
        (["model.py:loss", "--args", "'text'"], 1, "Give arguments as in --args"),
    ],
)
def test_bad_input(show, argv, code, words):
    result = show(*argv)
    assert (result.returncode, result.stdout) == (code, "")
    assert words in result.stderr and "Traceback" not in result.stderr
