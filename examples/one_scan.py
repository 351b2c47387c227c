"""A policy trained in one `scan`, over three seeds. Nothing keeps its `std` above zero."""

import jax
import jax.numpy as jnp


def loss(params, noise):
    std = params["std"]
    actions = params["mean"] + std * noise
    return jnp.mean((actions - 1.0) ** 2) + 0.3 * std


def train(key):
    key, rate_key = jax.random.split(key)
    rate = jax.random.uniform(rate_key, minval=4e-4, maxval=6e-4)

    def update(params, key):
        grads = jax.grad(loss)(params, jax.random.normal(key, (32,)))
        params = jax.tree.map(lambda p, g: p - rate * g, params, grads)
        entropy = jnp.log(params["std"])
        return params, entropy

    params = {"mean": jnp.zeros(()), "std": jnp.ones(())}
    return jax.lax.scan(update, params, jax.random.split(key, 3000))


if __name__ == "__main__":
    _, entropy = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 3))
    print(entropy[:, ::1000], entropy[:, -1])
