"""Flax linen's modules, whose methods work only inside `init` or `apply`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxscope.engine.hover.abstract import array
from jaxscope.engine.hover.deferred import Deferred
from jaxscope.engine.hover.from_description import key_dtype

Module = Any
"""A `flax.linen.Module`. Flax need not be installed."""


def is_module(value: object) -> bool:
    cls = value.maker if type(value) is Deferred else type(value)
    linen = sys.modules.get("flax.linen")
    return linen is not None and isinstance(cls, type) and issubclass(cls, linen.Module)


def is_unbound_error(error: BaseException) -> bool:
    return type(error).__name__ == "CallCompactUnboundModuleError" or ".apply" in str(error)


def with_variables(module: Module, variables: dict[str, object]) -> Deferred:
    parts = {**variables, "module": module, "rng": array(key_dtype())}
    return Deferred("constructed", -1, _bind, parts)


def variables_of(module: Module, body: Callable[[Module], object]) -> object:
    """From the source as it is now, so that a layer added since the run has parameters too."""
    return module.init(jax.random.key(0), method=body)


def inside_compact(body: Callable[[Module], object]) -> Callable[[Module], object]:
    """A helper may make layers only because a compact method is what calls it."""
    linen = sys.modules["flax.linen"]

    def __call__(module: Module) -> object:
        return body(module)

    return linen.module.wrap_method_once(linen.compact(__call__))


@dataclass
class Bound:
    module: Module
    rng: jax.Array
    variables: dict[str, object]

    def apply(self, body: Callable[[Module], object]) -> object:
        # A stream of random numbers that is not given falls back on `params`.
        mutable = [name for name in self.variables if name != "params"]
        rngs = {"params": self.rng}
        return self.module.apply(self.variables, method=body, rngs=rngs, mutable=mutable)[0]


def _bind(module: Module, rng: jax.Array, **variables: object) -> Bound:
    return Bound(module, rng, variables)
