"""Print a varied jaxpr as JSON, with what JAX itself says is in it."""

import json

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_vjp
def identity(x):
    return x


identity.defvjp(lambda x: (x, None), lambda _, g: (g,))


def varied(x, key):
    sums = lax.scan(lambda total, row: (total + jnp.tanh(row @ row), total), 0.0, x)[1]
    bound = lax.cond(sums[0] > 0, lambda: jnp.inf, lambda: -1e-7)
    jax.debug.print("it's {bound}", bound=bound)
    count = lax.while_loop(lambda i: i < 3, lambda i: i + 1, 0)
    picked = jax.nn.relu(identity(sums)).at[jnp.array([0, 1])].add(1.0)
    noisy = jax.checkpoint(jnp.sin)(picked) + jax.random.normal(key)
    # The same inner function twice, which JAX prints once and refers to by name.
    masked = jnp.where(x > 0, x, jnp.nan) + jnp.where(x < 0, x, jnp.nan)
    return noisy, count, masked.astype(jnp.bfloat16), x.astype(jnp.float8_e4m3fn), x * 1j


def primitives(value):
    if isinstance(value, tuple | list):
        for item in value:
            yield from primitives(item)
    for equation in getattr(value, "eqns", ()):
        yield equation.primitive.name
        yield from primitives(list(equation.params.values()))


if __name__ == "__main__":
    jaxpr = jax.make_jaxpr(varied)(jnp.ones((3, 2)), jax.random.key(0))
    print(json.dumps({"text": str(jaxpr), "primitives": sorted(set(primitives(jaxpr)))}))
