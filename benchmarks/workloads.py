"""Three ordinary training steps, from about 0.1 ms to tens of milliseconds on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Model = tuple[Callable[[Any, Any], Any], Any, Any]
"""A loss, its parameters and a batch."""

_rng = np.random.default_rng(0)


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(_rng.normal(size=shape) / np.sqrt(shape[0]), jnp.float32)


def mlp() -> Model:
    def loss(params: Any, batch: Any) -> Any:
        hidden, target = batch
        for w, b in params[:-1]:
            hidden = jnp.tanh(hidden @ w + b)
        prediction = hidden @ params[-1][0] + params[-1][1]
        return jnp.mean((prediction - target) ** 2)

    sizes = [32, 64, 64, 8]
    params = [(normal(m, n), normal(n)) for m, n in zip(sizes[:-1], sizes[1:])]  # noqa: RUF007
    return loss, params, (normal(64, 32), normal(64, 8))


def rnn() -> Model:
    def loss(params: Any, batch: Any) -> Any:
        def cell(state: Any, x: Any) -> Any:
            state = jnp.tanh(state @ params["recur"] + x @ params["input"])
            return state, state @ params["output"]

        _, predictions = jax.lax.scan(cell, jnp.zeros((32, 128)), batch)
        return jnp.mean((predictions[:-1] - batch[1:]) ** 2)

    params = {"recur": normal(128, 128), "input": normal(32, 128), "output": normal(128, 32)}
    return loss, params, normal(100, 32, 32)


def transformer() -> Model:
    width, length, heads = 128, 64, 4

    def block(p: Any, x: Any) -> Any:
        mixed = jax.nn.standardize(x) @ p["qkv"]
        q, k, v = jnp.split(mixed.reshape(*x.shape[:2], heads, -1), 3, axis=-1)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -jnp.inf))
        x = x + jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"]

    def loss(params: Any, tokens: Any) -> Any:
        x = params["embed"][tokens[:, :-1]]
        for layer in params["layers"]:
            x = block(layer, x)
        logp = jax.nn.log_softmax(x @ params["embed"].T)
        return -jnp.mean(jnp.sum(logp * jax.nn.one_hot(tokens[:, 1:], 256), axis=-1))

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [{n: normal(a * width, b * width) for n, (a, b) in shapes.items()} for _ in range(2)]
    tokens = jnp.asarray(_rng.integers(256, size=(8, length + 1)))
    return loss, {"embed": normal(256, width), "layers": layers}, tokens


MODELS = {"mlp": mlp, "rnn": rnn, "transformer": transformer}


def training_step(loss: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def step(params: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, batch)
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads), value

    return step
