"""The programs that `watching.py` measures. They know nothing of jaxscope."""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import large_model
from jax.experimental import checkify
from workloads import MODELS, training_step


def steps(model: str, variant: str) -> None:
    """Train for as many seconds as each line of input says, and print the time of a step."""
    if model == "large":
        step, params, batch = large_step()
    else:
        loss, params, batch = MODELS[model]()
        step: Callable[..., Any] = training_step(loss)
    if variant == "checkify":
        checked = jax.jit(checkify.checkify(step, checkify.nan_checks))
        step = lambda *args: checked(*args)[1]  # noqa: E731
    else:
        step = jax.jit(step, donate_argnums=0 if variant == "donating" else ())
    for line in sys.stdin:
        count, start = 0, time.perf_counter()
        while time.perf_counter() - start < float(line):
            params, value = step(params, batch)
            value.block_until_ready()
            count += 1
        print((time.perf_counter() - start) / count, flush=True)


def large_step() -> tuple[Callable[..., Any], Any, Any]:
    state = large_model.initial_state(100, False, lambda array, _: jax.device_put(array))
    shape = large_model.BATCH, large_model.LENGTH
    batch = jnp.arange(shape[0] * (shape[1] + 1)).reshape(shape[0], -1), jnp.ones(shape)
    return lambda state, batch: large_model.step(state, *batch), state, batch


def training(model: str, count: str) -> None:
    loss, params, batch = MODELS[model]()
    step = jax.jit(training_step(loss))
    for _ in range(int(count)):
        params, value = step(params, batch)
        float(value)


def late_nan(model: str, at: str) -> None:
    loss, params, batch = MODELS[model]()

    def scheduled(params: Any, batch: Any) -> Any:
        return loss(params, batch[0]) * jnp.sqrt(1 - batch[1] / (int(at) - 0.5))

    step = jax.jit(training_step(scheduled))
    for number in range(1, int(at) + 1):
        params, value = step(params, (batch, number))
        if not jnp.isfinite(value):
            break


def long_loop(length: str) -> None:
    def body(state: Any, t: Any) -> Any:
        return jnp.sin(state) + jnp.sqrt(int(length) - 1.5 - t), None

    print(jax.jit(lambda x: jax.lax.scan(body, x, jnp.arange(int(length)))[0])(jnp.ones(16))[0])


def many_equations(count: str) -> None:
    def chain(x: Any) -> Any:
        for _ in range(int(count) // 2):
            x = jnp.sin(x) + 0.5
        return jnp.log(-x)

    print(jax.jit(chain)(jnp.ones(16))[0])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
