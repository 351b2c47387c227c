"""A transformer with Adam, at any size. It knows nothing of jaxscope.

python large_model.py unrolled|scanned donating|keeping MILLIONS STEPS none|forward|backward

`scanned` is also checkpointed, and sharded over four devices. A fault comes in step 8. Every layer
has a NaN that is masked, and an infinite mask.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

LAYERS, BATCH, LENGTH, HEAD, FAULTY_STEP = 8, 4, 32, 32, 8


def block(x: Any, layer: Any, weights: Any) -> Any:
    mixed = jax.nn.standardize(x) @ layer["qkv"]
    q, k, v = jnp.split(mixed.reshape(BATCH, LENGTH, -1, 3 * HEAD), 3, axis=-1)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(HEAD)
    attention = jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool), scores, -jnp.inf))
    x = x + jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ layer["out"]
    hidden = jax.nn.standardize(x) @ layer["up"]
    seen = jax.lax.stop_gradient(hidden)
    hidden = jax.nn.gelu(hidden) + 0.01 * jnp.where(seen > 0, jnp.log(seen), 0.0)
    gate = jnp.sqrt(weights * jnp.mean(x**2, axis=-1))
    return x + 0.1 * gate[..., None] * (hidden @ layer["down"])


def loss(params: Any, tokens: Any, weights: Any) -> Any:
    x, layers = params["embed"][tokens[:, :-1]], params["layers"]
    if isinstance(layers, list):
        for layer in layers:
            x = block(x, layer, weights)
    else:
        x, _ = jax.lax.scan(jax.checkpoint(lambda x, p: (block(x, p, weights), None)), x, layers)
    logp = jax.nn.log_softmax(x @ params["embed"].T)
    return -jnp.take_along_axis(logp, tokens[:, 1:, None], axis=-1).mean()


def step(state: Any, tokens: Any, weights: Any) -> Any:
    params, mean, variance, count = state
    value, grads = jax.value_and_grad(loss)(params, tokens, weights)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    variance = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, variance, grads)
    rate = 1e-4 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    params = jax.tree.map(lambda p, m, v: p - rate * m / (v**0.5 + 1e-8), params, mean, variance)
    return (params, mean, variance, count + 1), value


def initial_state(millions: float, is_scanned: bool, put: Callable[..., Any]) -> Any:
    width = round((millions * 1e6 / (12 * LAYERS + 4)) ** 0.5 / HEAD) * HEAD
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    rng = np.random.default_rng(0)

    def tree(make: Callable[[tuple[int, ...]], np.ndarray]) -> Any:
        def layer(*stack: int) -> Any:
            sized = ((n, (*stack, a * width, b * width)) for n, (a, b) in shapes.items())
            return {name: put(make(shape), len(stack)) for name, shape in sized}

        layers = layer(LAYERS) if is_scanned else [layer() for _ in range(LAYERS)]
        return {"embed": put(make((4 * width, width)), 0), "layers": layers}

    params = tree(lambda shape: (rng.random(shape, np.float32) - 0.5) / shape[-2] ** 0.5)
    moments = [tree(lambda shape: np.zeros(shape, np.float32)) for _ in range(2)]
    return params, *moments, put(np.float32(1), None)


def train(form: str, variant: str, millions: str, steps: str, fault: str) -> None:
    if form == "scanned":
        jax.config.update("jax_num_cpu_devices", 4)
    mesh = Mesh(np.array(jax.devices()[: 4 if form == "scanned" else 1]), ("data",))

    def put(array: Any, axis: int | None) -> Any:
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "data")
        return jax.device_put(array, NamedSharding(mesh, spec))

    state = initial_state(float(millions), form == "scanned", put)
    jitted = jax.jit(
        step,
        donate_argnums=0 if variant == "donating" else (),
        out_shardings=(jax.tree.map(lambda x: x.sharding, state), None),
    )
    rng, times = np.random.default_rng(1), []
    for number in range(1, int(steps) + 1):
        start, weights = time.perf_counter(), np.ones((BATCH, LENGTH), np.float32)
        if number == FAULTY_STEP:
            weights[2, 20] = {"none": 1, "forward": -1, "backward": 0}[fault]
        tokens = rng.integers(256, size=(BATCH, LENGTH + 1), dtype=np.int32)
        state, value = jitted(state, put(tokens, 0), put(weights, 0))
        print(float(value))
        times.append(time.perf_counter() - start)
    print(sum(x.nbytes for x in jax.tree.leaves(state)), np.mean(times[1:]))


if __name__ == "__main__":
    train(*sys.argv[1:])
