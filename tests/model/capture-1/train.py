import jax
import jax.numpy as jnp

TARGET = jnp.array([0.0, 1.0])


@jax.jit
def step(params, key):
    gap = jnp.sqrt(params["w"] - TARGET)
    return {"w": params["w"] - 1, "b": params["b"]}, gap + jax.random.uniform(key)


params = {"w": jnp.array([4.0, 2.5]), "b": jnp.array([1.5, -2.0], jnp.bfloat16)}
for _ in range(4):
    params, loss = step(params, jax.random.key(7))
    print(loss)
