"""Whether taps leave this JAX's jaxprs whole. If they did not, the user's program would crash."""

import jax
import numpy as np
from jax import lax

from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.jax_internals.self_tests import expect
from jaxscope.engine.taps import removal, tapping


class _Tap:
    is_essential = False


def run() -> None:
    """Raises if they do not. It only traces, and so starts no backend."""

    def gradient(taps: list[_Tap]) -> str:
        def example(x: Tracer) -> jax.Array:
            product = lax.mul(x, x)
            for tap in taps:
                tapping.observe(x, tap)
                tapping.probe(x, tap, 1)
            return lax.mul(product, x)

        def step(x: Tracer) -> jax.Array:
            return example(jax.grad(example)(x))

        traced = jax.jit(step).trace(jax.ShapeDtypeStruct((), np.float32))
        return str(removal.strip(traced.jaxpr))

    with isolation.ours():
        expect(gradient([_Tap()]) == gradient([]))
