"""Each quick fix is taken from a real finding, cures it, and keeps healthy values and gradients."""

import re
from pathlib import Path

import numpy as np
import pytest

from programs import PRELUDE, run

ROOT = Path(__file__).parents[2]

# The body of `f(x)`, an input at which it fails, and the cause.
CASES = {
    "root": ("jnp.sqrt(x - 0.5)", [0.5, 1.0], "norm-at-zero"),
    "norm": ("jnp.linalg.norm(x[None], axis=1) * x", [0.0, 0.0], "norm-at-zero"),
    "hidden_root": ("jnp.where(x > 0.1, 2 * jnp.sqrt(x), x)", [-1.0, 1.0], "double-where"),
    "hidden_quotient": ("jnp.where(x == 0, 1.0, jnp.sin(x) / x)", [0.0, 1.0], "double-where"),
    "entropy": ("-x * jnp.log(x)", [0.0, 1.0], "log-of-zero"),
    "log_softmax": ("jnp.log(jax.nn.softmax(x, axis=0))", [0.0, 200.0], "log-of-zero"),
    "softplus": ("jnp.log(1 + jnp.exp(x))", [0.0, 200.0], "exp-overflow"),
    "sigmoid": ("1 / (1 + jnp.exp(-x))", [0.0, -200.0], "exp-overflow"),
    "logsumexp": ("jnp.log(jnp.sum(jnp.exp(x), axis=0)) * x", [0.0, 200.0], "exp-overflow"),
    "angle": ("jnp.arccos(x)", [0.0, 1.0], "arccos-at-one"),
    "attention": (
        "jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf)) * x",
        [-1.0, -2.0],
        "masked-softmax",
    ),
}
HEALTHY = np.array([0.6, 0.9], np.float32)


def value_and_gradient(source, name, x):
    scope = {}
    exec(source.split("\nprint(")[0], scope)
    value, gradient = scope["jax"].value_and_grad(lambda x: scope[name](x).sum())(np.float32(x))
    return np.append(gradient, value)


@pytest.mark.parametrize(
    "names",
    [[n for n in CASES if CASES[n][2] != "exp-overflow"], ["softplus"], ["sigmoid"], ["logsumexp"]],
    ids=lambda names: names[0],
)
def test_fix_cures_the_fault_and_keeps_healthy_values(tmp_path, names):
    definitions = [f"def {name}(x):\n    return {CASES[name][0]}\n" for name in names]
    calls = [
        f"print(jax.jit(jax.value_and_grad(lambda x: {name}(x).sum()))(jnp.array({CASES[name][1]})))\n"
        for name in names
    ]
    outcome = run(tmp_path, "".join(definitions + calls), prelude=PRELUDE)
    for name in names:
        body, faulty, cause = CASES[name]
        finding = outcome.finding(f"return {body}")
        assert finding["cause"] == cause, name
        (edit,) = finding["fix"]["edits"]
        lines = outcome.source.split("\n")
        line = lines[edit["line"] - 1]
        lines[edit["line"] - 1] = line[: edit["column"]] + edit["text"] + line[edit["end_column"] :]
        fixed = "\n".join(lines)
        assert np.isfinite(value_and_gradient(fixed, name, faulty)).all(), name
        before = value_and_gradient(outcome.source, name, HEALTHY)
        assert value_and_gradient(fixed, name, HEALTHY) == pytest.approx(
            before, rel=1e-5, abs=1e-6
        ), name


def test_no_fix_where_the_rewrite_is_not_safe(tmp_path):
    outcome = run(
        tmp_path,
        """
        draws = iter([0.0])
        print(jax.grad(lambda x: jnp.sqrt(x * next(draws)))(1.0))
        print(jax.grad(lambda x: jnp.linalg.norm(x, ord=3))(jnp.zeros(2)))
        print(jnp.arccos(7.0))
        """,
    )
    assert [finding["fix"] for finding in outcome.findings] == [None] * 3


def test_every_cause_has_its_page():
    explanations = "".join(
        p.read_text() for p in (ROOT / "pyserver/jaxscope/engine/explain").glob("*.py")
    )
    named = set(re.findall(r'"([a-z0-9]+(?:-[a-z]+)+)"', explanations))
    assert named == {page.stem for page in (ROOT / "docs/causes").glob("*.md")}
