"""A sparse autoencoder of four blocks. One line takes most of each step."""

import jax
import jax.numpy as jnp

KEPT = 32


def block(weights, x):
    hidden = jax.nn.gelu(x @ weights["up"])
    cutoff = jnp.sort(jax.lax.stop_gradient(hidden))[:, -KEPT, None]
    hidden = jnp.where(hidden >= cutoff, hidden, 0)
    return x + hidden @ weights["down"]


def loss(params, x):
    y = x
    for weights in params["blocks"]:
        y = block(weights, y)
    return jnp.mean((y - jnp.roll(x, 1, axis=1)) ** 2)


@jax.jit
def step(params, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def init(key):
    up, down = 0.05 * jax.random.normal(key, (2, 64, 512))
    return {"up": up, "down": down.T}


def main():
    data, *keys = jax.random.split(jax.random.key(0), 5)
    params, x = {"blocks": [init(key) for key in keys]}, jax.random.normal(data, (256, 64))
    for _ in range(20):
        params, value = step(params, x)
    print(f"loss {value:.3f}")


if __name__ == "__main__":
    main()
