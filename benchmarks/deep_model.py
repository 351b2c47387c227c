"""Trainings that are deep or long. They know nothing of jaxscope.

python deep_model.py unrolled|scanned LAYERS
python deep_model.py loop ITERATIONS
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp

WIDTH, STEPS = 16, 500
FORM, SIZE = sys.argv[1], int(sys.argv[2])


def block(x: Any, weights: Any) -> Any:
    normal = jax.nn.standardize(x) * weights["scale"]
    inner = normal @ weights["up"] + weights["bias"]
    hidden = jax.nn.relu(inner)
    return x + 0.1 * hidden @ weights["down"], None


def loss(params: Any, x: Any) -> Any:
    if FORM == "unrolled":
        for weights in params["blocks"]:
            x, _ = block(x, weights)
    else:
        x, _ = jax.lax.scan(block, x, params["blocks"])
    return jnp.mean((x - 1) ** 2)


def step(params: Any, x: Any) -> Any:
    grads = jax.grad(loss)(params, x)
    return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads)


def new_params(layers: int) -> Any:
    up, down = jax.random.normal(jax.random.key(0), (2, layers, WIDTH, WIDTH)) / WIDTH**0.5
    scale, bias = jnp.ones((layers, WIDTH)), jnp.zeros((layers, WIDTH))
    stacked = {"scale": scale, "up": up, "bias": bias, "down": down}
    if FORM != "unrolled":
        return {"blocks": stacked}
    return {"blocks": [dict(zip(stacked, each)) for each in zip(*stacked.values())]}


def train(params: Any, x: Any) -> Any:
    def update(params: Any, _: None) -> Any:
        return step(params, x), None

    return jax.lax.scan(update, params, length=SIZE)[0]


if __name__ == "__main__":
    data = jnp.sin(jnp.arange(8.0 * WIDTH)).reshape(8, WIDTH)
    if FORM == "loop":
        model = jax.jit(train)(new_params(2), data)
    else:
        model, compiled = new_params(SIZE), jax.jit(step)
        for _ in range(STEPS):
            model = compiled(model, data)
    print(jax.tree.leaves(model)[0].sum())
