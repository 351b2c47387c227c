"""Ordinary Flax, Equinox and Optax code raises no alarm, and faults inside it are still found."""

import pytest

PROGRAM = """
import equinox as eqx, flax.linen as nn, optax, random
from flax import nnx
from flax.training.train_state import TrainState
x, key = jnp.ones((4, 3)), jax.random.key(0)

class Linen(nn.Module):
    def setup(self):
        self.layers = [nn.Dense(3) for _ in range(2)]
    @nn.compact
    def __call__(self, x):
        calls = self.variable("batch_stats", "calls", jnp.zeros, ())
        calls.value += 1
        for layer in self.layers:
            x = nn.Dropout(0.1, deterministic=False)(layer(x))
        self.sow("intermediates", "x", x)
        return nn.RNN(nn.SimpleCell(2))(x[None])
linen = Linen()
variables = jax.jit(linen.init)(key, x)
state = TrainState.create(apply_fn=linen.apply, params=variables["params"], tx=optax.adam(0.1))
@jax.jit
def linen_step(state, stats, key):
    def loss(params):
        given = {"params": params, "batch_stats": stats}
        y, new = state.apply_fn(given, x, rngs=key, mutable=True)
        return y.sum(), new["batch_stats"]
    grads, stats = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), stats
stats = variables["batch_stats"]
for n in range(2):
    state, stats = linen_step(state, stats, jax.random.fold_in(key, n))

class Net(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.drop = nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.seen = nnx.BatchStat(jnp.zeros(()))
    def __call__(self, x):
        self.seen[...] += len(x)
        return self.drop(self.linear(x))
model = Net(nnx.Rngs(0))
@nnx.jit
def nnx_step(model, x):
    grads = nnx.grad(lambda m: m(x).sum())(model)
    nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads))
@nnx.jit
def nnx_noisy(model, x):
    return model(x) + np.random.rand()  # expect: impure "`np.random`"
frozen = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
evaluate = jax.jit(lambda x: frozen(x))  # expect: impure "`frozen` has changed"
for _ in range(2):
    nnx_step(model, x), nnx_noisy(model, x), evaluate(x)
    frozen.bias[...] += 1
    model.eval()

mlp, optimiser = eqx.nn.MLP(3, 1, 4, 1, key=key), optax.sgd(optax.linear_schedule(0.1, 0, 9))
@eqx.filter_jit
def eqx_step(mlp, opt_state):
    grads = eqx.filter_grad(lambda m: jax.vmap(m)(x).sum())(mlp)
    updates, opt_state = optimiser.update(grads, opt_state)
    return eqx.apply_updates(mlp, updates), opt_state
@eqx.filter_jit
def eqx_noisy(mlp, x):
    return mlp(x[0]) * random.random()  # expect: impure "`random`"
opt_state = optimiser.init(eqx.filter(mlp, eqx.is_array))
for _ in range(2):
    mlp, opt_state = eqx_step(mlp, opt_state)
    eqx_noisy(mlp, x)
"""


@pytest.mark.parametrize("worker", [True, False])
def test_libraries(run_program, worker):
    outcome = run_program(PROGRAM, worker=worker)
    outcome.check()
    assert len(outcome.of("unchecked")) == (not worker), outcome.process.stderr
