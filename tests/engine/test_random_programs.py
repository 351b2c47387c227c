"""Seeded random programs: one planted fault is found, and healthy ones give JAX's own numbers."""

import json
import os
import random

import numpy as np
import pytest

from programs import check, check_unchanged

SEED = int(os.environ.get("JAXSCOPE_TEST_SEED", "0"))
PROGRAMS = int(os.environ.get("JAXSCOPE_TEST_PROGRAMS", "6"))

# Each keeps `x` an f32[4] of moderate size, with a derivative that is not zero.
STATEMENTS = [
    "x = jnp.tanh(x) + 0.3 * x",
    "x = jnp.sin(x @ M) + 0.5 * x",
    "x = jnp.roll(x, 1) * 0.7 + x[::-1] * 0.2",
    "x = jnp.cumsum(x) / 4",
    "x = jax.nn.softmax(x) + 0.5 * x",
    "x = x.at[jnp.array([0, 0, 2])].add(0.1 * x[1:])",
    "x = jnp.concatenate([x[2:], x[:2]]) - 0.1 * x.max()",
    "x = jnp.sort(x) + 0.1 * x",
    "x = jnp.convolve(x, M[0, :3], 'same') + 0.5 * x",
    "x = x / jnp.linalg.norm(x + 3) + jax.nn.softplus(x)",
    "y = x + 0.25\nx = 0.2 * y * jnp.cos(y) + 0.2 * jnp.sin(x) + 0.3 * x",
    # These make non-finite values and mask them.
    "x = jax.nn.softmax(jnp.where(jnp.arange(4) > 0, x, -jnp.inf)) + 0.5 * x",
    "decoy = jnp.log(lax.stop_gradient(x) - 50)\nx = x + jnp.where(x > 50, decoy, 0.1)",
]
CALLS = [
    "x = {f}(x)",
    "x = jax.jit({f})(x)",
    "x = jax.checkpoint({f})(x)",
    "x = lax.scan(lambda c, s: ({f}(c + s), None), x, M[:3] * 0.1)[0]",
    "x = lax.scan(lambda c, s: (c, {f}(c * s)), x, M[:2], reverse=True)[1].mean(0)",
    "x = lax.cond(x.sum() < 1e3, {f}, lambda v: -v, x)",
    "x = jax.vmap({f})(jnp.stack([x, 0.5 * x])).mean(0)",
    "x = jax.vmap(lambda v, p: lax.cond(p, {f}, jnp.cos, v))(M[:2] + x, jnp.array([False, True])).sum(0)",
    "x = lax.fori_loop(0, 2, lambda i, v: {f}(v), x)",
]
FORWARD_ONLY_CALLS = [
    "x = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, {f}(s[1])), (0, x))[1]"
]
FORWARD_FAULTS = [
    "x = x + jnp.log(x - 100)",
    "x = x * jnp.sqrt(x - 100 * (jnp.arange(4) == 2) + 50)",
]
DERIVATIVE_FAULTS = [
    "x = x + jnp.sqrt(x - lax.stop_gradient(x))",
    "x = x + jnp.where(x > 100, jnp.sqrt(x - 100), 0.0)",
]
TRANSFORMS = {
    "forward": "{f}",
    "backward": "jax.value_and_grad({f})",
    "tangent": "lambda x: jax.jvp({f}, (x,), (x + 1,))",
}
HEADER = """
import json
M = jnp.array(np.random.default_rng(0).normal(size=(4, 4)) / 3, jnp.float32)
X = jnp.array([0.1, -0.4, 0.7, 0.3])
"""


def generate(rng, name, mode, faulty):
    """A chain of functions, each of which calls the next under some transformation."""
    depth = rng.randint(1, 3)
    calls = CALLS + (FORWARD_ONLY_CALLS * 2 if mode != "backward" else [])
    bodies = []
    for level in range(depth + 1):
        body = rng.sample(STATEMENTS, 2)
        if level < depth:
            body.insert(rng.randint(0, 2), rng.choice(calls).format(f=f"{name}_{level + 1}"))
        bodies.append(body)
    if faulty:
        in_derivative = mode != "forward" and rng.random() < 0.7
        # The tangent of a hidden value is hidden with it.
        faults = DERIVATIVE_FAULTS[: 1 + (mode == "backward")] if in_derivative else FORWARD_FAULTS
        body = rng.choice(bodies)
        fault = f"{rng.choice(faults)}  # expect: nonfinite {mode if in_derivative else 'forward'}"
        body.insert(rng.randint(0, len(body)), fault)
    lines = []
    for level, body in enumerate(bodies):
        lines += [
            f"def {name}_{level}(x):",
            *("    " + s.replace("\n", "\n    ") for s in body),
            "    return x",
        ]
    lines += [f"def {name}(start):", f"    return jnp.sum({name}_0(start) * M[1])"]
    call = TRANSFORMS[mode].format(f=name)
    call = f"jax.jit({call})" if rng.random() < 0.75 else f"({call})"
    lines.append(f"print(json.dumps([x.tolist() for x in jax.tree.leaves({call}(X))]))")
    return "\n".join(lines) + "\n"


def test_a_planted_fault_is_named(tmp_path):
    rng = random.Random(SEED)
    modes = [rng.choice(["forward", "backward", "backward", "tangent"]) for _ in range(PROGRAMS)]
    source = HEADER + "".join(generate(rng, f"p{n}", mode, True) for n, mode in enumerate(modes))
    assert len(check(tmp_path, source).findings) == PROGRAMS


def test_examining_a_healthy_program_gives_jaxs_numbers(tmp_path):
    rng = random.Random(SEED + 1)
    source = HEADER + "".join(generate(rng, f"p{n}", "backward", False) for n in range(PROGRAMS))
    outcome = check_unchanged(tmp_path, source)
    printed = [json.loads(line) for line in outcome.process.stdout.splitlines()]
    assert len(printed) == PROGRAMS
    for n, (value, gradient) in enumerate(printed):
        assert outcome.value(f"p{n}", "return")["value"]["mean"] == pytest.approx(
            value, rel=1e-4, abs=1e-6
        )
        found = outcome.value(f"p{n}", "start")["grad"]
        wanted = [min(gradient), max(gradient), np.linalg.norm(gradient)]
        assert [found["min"], found["max"], found["norm"]] == pytest.approx(
            wanted, rel=1e-4, abs=1e-6
        )
