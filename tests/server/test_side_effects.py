"""`impure` warnings in files that never ran."""

import re

import pytest

pytestmark = pytest.mark.asyncio(loop_scope="module")

SOURCE = """\
import datetime, functools, logging, random
from time import time
import jax, jax.numpy as jnp, numpy as np
rng, history, tables, calls = np.random.default_rng(0), [], {}, 0
stream = iter(range(100))

@jax.jit
def jitter(points):
    seed = int(time())  # warned
    return points + jax.random.normal(jax.random.PRNGKey(seed), points.shape)

@jax.jit
def dated():
    return jnp.ones(2) * datetime.datetime.now().day  # warned

def augment(x):
    return x[::-1] if random.random() < 0.5 else x  # warned

def step(x):
    global calls
    calls += 1  # warned
    history.append(x.sum())  # warned
    print(x)  # warned
    return augment(x) + rng.normal()  # warned

def total(xs):
    return jax.lax.scan(lambda c, x: (c + next(stream), x), 0.0, xs)  # warned

@jax.jit
def columns(x):
    return jnp.stack([x * len(name) for name in {"a", "bb", "ccc"}])  # warned

@jax.jit
def memo(x):
    if x.shape not in tables:
        tables[x.shape] = np.random.rand(*x.shape)
    logging.info("tracing %s at %s", x, time())
    jax.debug.print("{}", x)
    return x * tables[x.shape]

def batch(x):
    print(x)
    return jnp.asarray(np.random.rand(3)) + x

x = jnp.ones(3)
jax.pmap(step)(x[None]), total(x), memo(x), batch(x)
"""
WARNED = {n for n, line in enumerate(SOURCE.split("\n")) if line.endswith("# warned")}


def lines(diagnostics):
    return {d.range.start.line for d in diagnostics}


async def test_warnings_come_and_go_as_the_user_types(editor, project):
    path = project / "model.py"
    editor.open(path, SOURCE)
    found = await editor.diagnostics(path, lambda found: lines(found) == WARNED)
    assert {(d.code, d.severity) for d in found} == {("impure", 2)}
    (clock,) = [d for d in found if d.range.start.line == 8]
    assert (clock.range.start.character, clock.range.end.character) == (15, 21)
    assert len(set(re.findall(r"random_seed (\d+)", clock.message))) == 2
    assert "help: read the clock outside" in clock.message

    editor.type(path, (8, 15), (8, 21), "7")
    editor.type(path, (20, 14), (20, 14), "  # jaxscope: ignore[impure]")
    await editor.diagnostics(path, lambda found: lines(found) == WARNED - {8, 20})

    (project / "pyproject.toml").write_text('[tool.jaxscope]\nignore = ["impure"]\n')
    editor.type(path, (0, 0), (0, 0), "\n")
    await editor.diagnostics(path, lambda found: not found)
