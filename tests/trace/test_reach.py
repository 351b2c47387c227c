"""Which functions a hover may call at all."""

import pytest

from jaxscope.source.functions import parse
from jaxscope.source.reach import reaches_jax

SCRIPT = """
import shutil
import jax
import helpers
from helpers import tidy, xp

W = xp.ones(3)

def direct(x): return jax.nn.relu(x)
def through_a_function(x): return direct(x)
def through_a_constant(x): return x @ W
def through_a_module(x): return helpers.act(x)
def local_import(x):
    from jax import numpy
    return numpy.sin(x)
def called_by_a_traced_function(x): return x * x
def differentiated(x): return called_by_a_traced_function(x)
jax.grad(differentiated)
def given_arrays(x, w): return x @ w
def main():
    x = 2 * W
    given_arrays(x, x), plain_given_numbers(len(sys.argv))
def plain_given_numbers(n): return n + 1

def plain(): shutil.rmtree("checkpoints")
def plain_through_a_module(): helpers.tidy(); tidy()
def plain_with_a_shadow(jax): return jax
def plain_callback(x): print(x)
def plain_recursive(n): return plain_recursive(n)
jax.debug.callback(plain_callback, 1)
"""
HELPERS = (
    "import os\nimport jax.numpy as xp\ndef act(x): return xp.tanh(x)\ndef tidy(): os.sync()\n"
)


MODULE = parse(SCRIPT)


@pytest.mark.parametrize("function", MODULE.functions, ids=lambda f: f.node.name)
def test_reach(function, tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS)
    reached = reaches_jax(function, MODULE, tmp_path / "main.py", tmp_path, {})
    assert reached != function.node.name.startswith("plain")
