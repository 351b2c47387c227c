"""Fit a linear network with a learning rate that warms up too far. Open the timeline."""

import jax
import jax.numpy as jnp
import numpy as np

FEATURES, HIDDEN, ROWS = 8, 16, 128


def loss(params, inputs, targets):
    hidden = inputs @ params["encode"]
    prediction = hidden @ params["decode"] + params["bias"]
    error = prediction - targets
    return jnp.mean(error**2)


@jax.jit
def train_step(params, inputs, targets, rate):
    value, grads = jax.value_and_grad(loss)(params, inputs, targets)
    return jax.tree.map(lambda p, g: p - rate * g, params, grads), value


def main():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(ROWS, FEATURES))
    targets = inputs @ rng.normal(size=FEATURES) / 3 + rng.normal(0, 0.01, ROWS)
    params = {
        "encode": jnp.asarray(rng.normal(0, 0.1, (FEATURES, HIDDEN))),
        "decode": jnp.asarray(rng.normal(0, 0.1, HIDDEN)),
        "bias": jnp.zeros(()),
    }
    for step in range(1, 1001):
        params, value = train_step(params, inputs, targets, step / 250)
        if step % 100 == 0:
            print(f"step {step}  loss {value:.4f}")


if __name__ == "__main__":
    main()
