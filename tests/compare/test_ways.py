"""The same source, made another way."""

import numpy as np
import pytest

from compare.comparing import check, commit


def test_float64_names_each_cause_once_with_both_values(tmp_path):
    source = """
    def loss(w, x, key):
        square, mean = (x * x).mean(0), x.mean(0)
        variance = square - mean * mean  # differs "`variance` is"
        z = (x - mean) / jnp.sqrt(jnp.abs(variance) + 1e-5)
        noise = jax.random.normal(key, (256,))
        half = jnp.tanh(noise.astype(jnp.bfloat16) * 3).astype(jnp.float32)
        table = jnp.zeros(4).at[jnp.argsort(noise)[:8] % 4].add(noise[:8])
        return jnp.mean((z @ w + half) ** 2) + table.sum()

    def add(total, t):
        total = total + jnp.where(t < 3000, 0, 1).astype(jnp.bfloat16)  # differs "`total` is 256 as written"
        return total, None

    def newton(root, _):
        new = root - (root * root - np.float32([1.3, 2.1, 2.9])) / (2 * root)
        gap = jnp.abs(new - root).max()
        return new, gap

    def healthy(key):
        draws = jax.random.gamma(key, 2.0, (7,))
        zero = (draws - draws.mean()).sum()
        return draws, zero, lax.scan(newton, jnp.full(3, 2.7), length=8)

    @jax.jit
    def f(w, x, key, wide):
        rest = (wide + 1e4) ** 2 - 1e8 - 2e4 * wide  # differs "`rest` is"
        return jax.value_and_grad(loss)(w, x, key), lax.scan(add, jnp.bfloat16(0), jnp.arange(5000))[0], rest, healthy(jax.random.key(1))

    x = np.float32(3000 + np.random.default_rng(0).normal(size=(256, 4)))
    f(jnp.ones(4), x, jax.random.key(0), jnp.zeros((70, 70)).at[41, 7].set(0.3))
    """
    outcome = check(tmp_path, source, "float64")
    x = np.float32(3000 + np.random.default_rng(0).normal(size=(256, 4))).astype(float)
    variance = outcome.finding("variance =")
    true = float(variance["message"].split()[-3])
    assert true == pytest.approx(x.var(0)[variance["moment"]["index"][0]], rel=1e-4)
    assert outcome.finding("rest =")["moment"]["index"] == [41, 7]
    assert 3256 <= outcome.finding("total = total")["moment"]["iterations"][0] < 3400
    assert outcome.value("loss", "z")["difference"] > 0.01
    assert outcome.value("loss", "w")["grad_difference"] > 0.01


def test_a_chaotic_system_has_no_line_at_fault(tmp_path):
    source = """
    def step(v, _):
        x, y, z = v
        v = v + 0.01 * jnp.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])
        return v, None

    jax.jit(lambda v: lax.scan(step, v, length=5000)[0])(jnp.array([1.1, 1.2, 20.3]))
    """
    verdict = check(tmp_path, source, "float64").report["comparison"]
    assert "errors grow by 1.01× a step, and no line is at fault" in verdict


def test_a_wrong_custom_rule_is_named(tmp_path):
    source = """
    @jax.custom_vjp
    def cube(x):
        return x**3

    def cube_backward(x, g):  # differs "the rule of `cube` gives"
        return (2 * x**2 * g,)

    cube.defvjp(lambda x: (cube(x), x), cube_backward)

    @jax.custom_jvp
    def softplus(x):
        return jnp.log1p(jnp.exp(x))

    softplus.defjvps(lambda t, _, x: t * jax.nn.sigmoid(x))

    @jax.custom_jvp
    def through(x):
        return jnp.round(x)

    through.defjvps(lambda t, _, x: t)

    def loss(x):
        return lax.scan(lambda h, x: (h + cube(softplus(through(x) + h)), None), 0.0, x)[0]

    jax.jit(jax.vmap(jax.grad(loss)))(jnp.full((2, 3), -0.8))
    """
    check(tmp_path, source, "float64")


def test_what_jit_rewrites_is_explained(tmp_path):
    source = """
    def cancelled(bias, rows):
        h = (rows.astype(jnp.bfloat16) + bias.astype(jnp.bfloat16)).astype(float)
        return jnp.sin(3 * (h - h.mean(0))).sum()

    ROWS = np.float32(np.random.default_rng(0).normal(size=(48, 16)))

    @jax.jit
    def f(x):
        noise = jax.grad(cancelled)(x[0] * ROWS[0] / 7, ROWS)
        row = jnp.floor(x / 41)  # differs "`row` is 0 under `jit`, and 1 op by op"
        smooth = jnp.tanh(x * 3 + x).sum()
        return noise, row, lax.scan(lambda h, t: (jnp.sin(h) + t, None), smooth, x)[0]

    f(jnp.array([7.0, 41.0]))
    """
    (finding,) = check(tmp_path, source, "eager").findings
    assert "XLA may multiply by a constant's reciprocal" in finding["notes"][-1]


SHARDED = """
from jax.sharding import Mesh, PartitionSpec as P

mesh = Mesh(np.array(jax.devices()), ("data",))

def loss(w, x):
    errors = (x @ w - 1) ** 2
    return errors.sum() / 16

def local_step(w, x):
    value, grads = jax.value_and_grad(loss)(w, x)%s
    %s
    value = lax.psum(value, "data")
    w = w - 1e-5 * grads%s
    return w, value

step = jax.jit(jax.shard_map(local_step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=False))
w, x = jnp.ones(3), np.float32(np.random.default_rng(0).normal(size=(16, 3)))
for _ in range(3):
    w, value = step(w, x)
"""
PSUM = 'grads = lax.psum(grads, "data")'


@pytest.mark.parametrize("psum", [PSUM, ""])
def test_one_device_shows_a_missing_psum(tmp_path, psum):
    mark = "" if psum else '  # differs "on 4 devices"'
    check(tmp_path, SHARDED % (mark, psum, ""), "one-device", devices=4)


def test_a_missing_psum_is_found_against_the_revision_before(tmp_path):
    commit(tmp_path, SHARDED % ("", PSUM, ""))
    source = SHARDED % ("", "", '  # differs "the step in `result[0]` is"')
    (finding,) = check(tmp_path, source, "HEAD", devices=4).findings
    assert f"was `{PSUM}`" in finding["notes"][-1]
