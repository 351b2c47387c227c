"""Each quick fix is taken from a real finding, cures it, and keeps healthy values and gradients."""

import re
from pathlib import Path

import numpy as np
import pytest

from jaxscope.model.codec import encode
from jaxscope.model.findings import Span
from jaxscope.source.fixes import suggest
from programs import PRELUDE, run

ROOT = Path(__file__).parents[2]

# The body of `f(x)`, an input at which it fails, and the cause.
CASES = {
    "root": ("jnp.sqrt(x - 0.5)", [0.5, 1.0], "norm-at-zero"),
    "norm": ("jnp.linalg.norm(x[None], axis=1) * x", [0.0, 0.0], "norm-at-zero"),
    "distance": ("jnp.sqrt(((x - 1)**2).sum(-1))", [1.0, 1.0], "norm-at-zero"),
    "spread": ("jnp.sqrt(jnp.var(x))", [1.0, 1.0], "norm-at-zero"),
    "deviation": ("(2 * x).std(ddof=1)", [1.0, 1.0], "norm-at-zero"),
    "ordered": ("jnp.linalg.norm(x * 1j, 2, -1)", [0.0, 0.0], "norm-at-zero"),
    "power": ("x ** 0.5", [0.0, 1.0], "norm-at-zero"),
    "listed": ("sum([jnp.power(x * k, 1 / 3) for k in (1, 2)])", [0.0, 1.0], "norm-at-zero"),
    "hidden_root": ("jnp.where(x > 0.1, 2 * jnp.sqrt(x), x)", [-1.0, 1.0], "double-where"),
    "hidden_quotient": ("jnp.where(x == 0, 1.0, jnp.sin(x) / x)", [0.0, 1.0], "double-where"),
    "entropy": ("-x * jnp.log(x)", [0.0, 1.0], "log-of-zero"),
    "log_softmax": ("jnp.log(jax.nn.softmax(x, axis=0))", [0.0, 200.0], "log-of-zero"),
    "softplus": ("jnp.log(1 + jnp.exp(x))", [0.0, 200.0], "exp-overflow"),
    "sigmoid": ("1 / (1 + jnp.exp(-x))", [0.0, -200.0], "exp-overflow"),
    "logsumexp": ("jnp.log(jnp.sum(jnp.exp(x), axis=0)) * x", [0.0, 200.0], "exp-overflow"),
    "softmax": ("jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True) * x", [0.0, 200.0], "exp-overflow"),
    "angle": ("jnp.arccos(x * x)", [0.0, 1.0], "arccos-at-one"),
    "attention": (
        "jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf)) * x",
        [-1.0, -2.0],
        "masked-softmax",
    ),
}
HEALTHY = np.array([0.6, 0.9], np.float32)


def edited(source, edits):
    lines = source.split("\n")
    for edit in reversed(edits):
        line = lines[edit["line"] - 1]
        lines[edit["line"] - 1] = line[: edit["column"]] + edit["text"] + line[edit["end_column"] :]
    return "\n".join(lines)


def value_and_gradient(source, name, x):
    scope = {}
    exec(source.split("\nprint(")[0], scope)
    value, gradient = scope["jax"].value_and_grad(lambda x: scope[name](x).sum())(np.float32(x))
    return np.append(gradient, value)


@pytest.mark.parametrize(
    "names",
    [
        [n for n in CASES if CASES[n][2] != "exp-overflow"],
        *([n] for n in CASES if CASES[n][2] == "exp-overflow"),
    ],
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
        assert finding["fix"], name
        fixed = edited(outcome.source, finding["fix"]["edits"])
        assert np.isfinite(value_and_gradient(fixed, name, faulty)).all(), name
        before = value_and_gradient(outcome.source, name, HEALTHY)
        assert value_and_gradient(fixed, name, HEALTHY) == pytest.approx(
            before, rel=1e-5, abs=1e-6
        ), name


@pytest.mark.parametrize(
    ("body", "fixed"),
    [
        ("return jnp.sqrt(x['a'])", "return ROOT(x['a'])"),
        ("return jnp.sqrt((d**2).sum(-1))", "squared = (d**2).sum(-1)\n\treturn ROOT(squared)"),
        (
            "y = 2 * jnp.std(model(x), 0)",
            "variance = jnp.var(model(x), 0)\n\ty = 2 * ROOT(variance)",
        ),
        ("y = jnp.sqrt(squared**2)", "squared_2 = squared**2\n\ty = ROOT(squared_2)"),
        # Computed on a line before, each of these would be another value, or run when it must not.
        ("y = xs.pop() + jnp.sqrt(xs[0] + 1)", "y = xs.pop() + INLINE(xs[0] + 1)"),
        ("y = x and jnp.sqrt(x + 1)", "y = x and INLINE(x + 1)"),
        ("x = 2; y = jnp.sqrt(x + 1)", "x = 2; y = INLINE(x + 1)"),
        ("while jnp.sqrt(x + 1): pass", "while INLINE(x + 1): pass"),
        ("y = draw() + jnp.sqrt(draw())", None),
        ("y = [a for a in jnp.sqrt(x + 1)]", None),
        ("y = jnp.linalg.norm(x, 2, (0, 1))", None),
    ],
)
def test_what_is_under_a_root_is_written_once(body, fixed):
    head = f"{PRELUDE}def f(x):\n\t"
    fix = suggest(["norm-at-zero"], head + body, Span("main.py", 3))
    root = r"jnp.where({0} == 0, 0.0, jnp.sqrt(jnp.where({1} == 0, 1.0, {1})))"
    if fixed:
        fixed = re.sub(r"ROOT\((.*)\)", root.format(r"\1", r"\1"), head + fixed)
        fixed = re.sub(r"INLINE\((.*)\)", root.format(r"(radicand := \1)", "radicand"), fixed)
    assert (fix and edited(head + body, encode(fix)["edits"])) == fixed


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
    engine = ROOT / "pyserver/jaxscope/engine"
    files = *(engine / "nans/explanation").glob("*.py"), engine / "gradients/explanation.py"
    explanations = "".join(file.read_text() for file in files)
    named = set(re.findall(r'"([a-z0-9]+(?:-[a-z]+)+)"', explanations))
    assert named == {page.stem for page in (ROOT / "docs/causes").glob("*.md")}
