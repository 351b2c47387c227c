"""A fault that stays finite is replayed as a NaN is."""

import pytest

from replay.scenarios import Edit, check, replay_all

PROGRAM = """
@jax.jit
def remember(buffer, cursor):
    return buffer.at[cursor].set(2.0 + cursor), cursor + 1

@jax.jit
def count(seen):
    return seen + 2**26

@jax.jit
def error(column, y):
    return jnp.mean((column - y) ** 2)

@jax.jit
def quantised(w):
    return w - 0.1 * jax.grad(lambda v: jnp.sum((jnp.round(v) - 3) ** 2))(w)

@jax.jit
def spread(x):
    return (x * x).mean() - x.mean() ** 2

@jax.jit
def descend(w, t):
    slope = jnp.sign(jax.grad(lambda v: jnp.sum((v - 1) ** 2) + 1e-3)(w))
    change = jnp.where(t == 30, 90.0, 0.1) * slope
    return w - change

state, seen, a, b = (jnp.zeros(9), jnp.int32(0)), jnp.int32(0), jnp.ones(2), jnp.full(2, 0.04, "float32")
for t in range(60):
    state, seen, a, b = remember(*state), count(seen), quantised(a), descend(b, t)
error(jnp.ones((5, 1)), jnp.ones(5)), spread(3000 + jax.random.normal(jax.random.key(0), (99,)))
"""
EDITS = {
    "an index": Edit("buffer.at", {"at[cursor]": "at[cursor % 9]"}, "gone", "call 10"),
    "an index still": Edit(
        "buffer.at", {"2.0 + cursor": "3.0 + cursor"}, "remains", code="out-of-bounds"
    ),
    "a counter": Edit("2**26", {"seen + 2**26": "seen + 2.0**26"}, "gone", "call 32"),
    "a column": Edit("column - y", {"(column - y)": "(column[..., 0] - y)"}, "gone"),
    "a rounding": Edit(
        "jnp.round", {"jnp.round(v)": "jnp.round(v) + (v - lax.stop_gradient(v))"}, "gone"
    ),
    "a rounding still": Edit(
        "jnp.round", {"jnp.round(v)": "jnp.floor(v)"}, "remains", code="no-gradient"
    ),
    "a variance": Edit("x * x", {"(x * x).mean() - x.mean() ** 2": "x.var()"}, "gone"),
    "a leap": Edit("change =", {"90.0": "0.001"}, "gone", "call 31"),
    "a leap still": Edit("change =", {"90.0": "9.0"}, "remains", code="divergence"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    # So that no function goes unexamined on a busy machine.
    patient = "examine-seconds = 120"
    return replay_all(tmp_path_factory.mktemp("silent"), PROGRAM, EDITS, settings=patient)


@pytest.mark.parametrize("name", EDITS)
def test_verdict(results, name):
    check(results[name], EDITS[name])
