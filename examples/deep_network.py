"""Twelve residual blocks, of which one does not learn: its bias saturates its `tanh`."""

import jax
import jax.numpy as jnp

WIDTH = 16


def block(weights, x):
    inner = x @ weights["up"] + weights["bias"]
    hidden = jnp.tanh(inner)
    return x + 0.1 * hidden @ weights["down"]


def loss(params, x, targets):
    for weights in params["blocks"]:
        x = block(weights, x)
    prediction = x @ params["head"]
    return jnp.mean((prediction - targets) ** 2)


@jax.jit
def train_step(params, x, targets):
    error, grads = jax.value_and_grad(loss)(params, x, targets)
    return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), error


def new_block(key):
    up, down = jax.random.normal(key, (2, WIDTH, WIDTH)) / WIDTH**0.5
    return {"up": up / 2, "bias": jnp.zeros(WIDTH), "down": down}


def main():
    data, *keys = jax.random.split(jax.random.key(0), 13)
    params = {"blocks": [new_block(key) for key in keys], "head": jnp.ones(WIDTH) / 10}
    params["blocks"][7]["bias"] += 7.0
    x = jax.random.normal(data, (64, WIDTH))
    targets = jnp.sin(x[:, 0]) * x[:, 1]
    for _ in range(300):
        params, error = train_step(params, x, targets)
    print(f"loss {error:.4f}")


if __name__ == "__main__":
    main()
