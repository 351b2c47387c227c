import jax
import jax.numpy as jnp


def loss(params, x):
    square = (params["w"] * x) ** 2
    return jnp.sqrt(square).sum() + params["b"]


gradient = jax.jit(jax.grad(loss))
for first in (2.0, 1.0, 0.0):
    print(gradient({"w": jnp.ones(2), "b": 0.0}, jnp.array([first, 1.0])))
