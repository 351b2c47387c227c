"""One function with one set of arguments, as a jaxpr, StableHLO or HLO."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.trace.abstract import abstract, is_traced, spell
from jaxscope.source.functions import Function
from jaxscope.source.traces import IR


class NothingToShow(Exception):
    """The function ran, and there is no IR in it. The message says why."""


class Staged:
    def __init__(
        self, target: Callable[..., Any], function: Function, values: dict[str, Any], grad: bool
    ) -> None:
        self.notes: list[str] = []
        self.result = ""
        self._target, self._function, self._grad = target, function, grad
        self._names = list(values)
        self._leaves, self._structure = jax.tree.flatten(list(values.values()))
        self._inputs = list(filter(is_traced, self._leaves))
        self._jaxpr = jax.make_jaxpr(self._flat_function())(*self._inputs)
        if not self._jaxpr.eqns and not self._jaxpr.out_avals:
            raise NothingToShow("it returns no array and computes nothing with JAX")

    @property
    def equations(self) -> int:
        return _count_equations(self._jaxpr)

    def text(self, ir: IR) -> str:
        if ir == "jaxpr":
            return str(self._jaxpr)
        lowered = jax.jit(self._flat_function(), keep_unused=True).lower(*self._inputs)
        if ir == "stablehlo":
            return lowered.as_text()
        self.notes.append("Compiled for the CPU.")
        return lowered.compile().as_text() or ""

    def _flat_function(self) -> Callable[..., Any]:
        def flat(*inputs: Any) -> list[Any]:
            tracers = iter(inputs)
            leaves = [next(tracers) if is_traced(leaf) else leaf for leaf in self._leaves]
            values = dict(zip(self._names, self._structure.unflatten(leaves)))
            result = self._gradient(values) if self._grad else self._call(values)
            self.result = spell(abstract(result, ()))
            return list(filter(_is_numeric, jax.tree.leaves(result)))

        flat.__name__ = flat.__qualname__ = self._function.node.name
        return flat

    def _call(self, values: dict[str, Any]) -> Any:
        spec, kwargs, args = self._function.node.args, dict(values), []
        for name in self._function.positional:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        args += kwargs.pop(spec.vararg.arg, ()) if spec.vararg else ()
        kwargs |= kwargs.pop(spec.kwarg.arg, {}) if spec.kwarg else {}
        return self._target(*args, **kwargs)

    def _gradient(self, values: dict[str, Any]) -> Any:
        """With respect to the first argument that has floats, as `jax.grad` would by default."""
        order = [*(p.arg for p in self._function.parameters if p.arg in values), *values]
        name = next((n for n in order if any(map(_is_float, jax.tree.leaves(values[n])))), None)
        if name is None:
            raise NothingToShow("it has no floating-point argument to differentiate")
        leaves, structure = jax.tree.flatten(values[name])
        subject = "its result"

        def scalar(floats: list[Any]) -> Any:
            nonlocal subject
            merged = [leaf if new is None else new for leaf, new in zip(leaves, floats)]
            outputs = jax.tree.leaves(self._call(values | {name: structure.unflatten(merged)}))
            if (output := next(filter(_is_float, outputs), None)) is None:
                raise NothingToShow("it has no floating-point result to differentiate")
            subject = "its first floating-point result" if len(outputs) > 1 else subject
            subject = f"the sum of {subject}" if output.ndim else subject
            return output.sum() if output.ndim else output

        gradients = jax.grad(scalar)([leaf if _is_float(leaf) else None for leaf in leaves])
        self.notes[:1] = [f"The gradient of {subject}, with respect to `{name}`."]
        return structure.unflatten(gradients)


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | bool | int | float | complex)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _count_equations(jaxpr: Any) -> int:
    """Through nested `jit`, loops and branches, with a shared body counted at each use."""
    counts: dict[int, int] = {}

    def count(item: Any) -> int:
        if isinstance(item, tuple | list):
            return sum(map(count, item))
        if not hasattr(item, "eqns"):
            return 0
        if id(item) not in counts:
            counts[id(item)] = sum(1 + count(list(eqn.params.values())) for eqn in item.eqns)
        return counts[id(item)]

    return count(jaxpr)
