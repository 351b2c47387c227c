"""One function with one set of arguments, traced."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.hover import linen
from jaxscope.engine.hover.abstract import abstract, arrays_by_path, is_traced, spell
from jaxscope.engine.hover.deferred import build
from jaxscope.source.functions import Function

_Arguments = dict[str, Any]
"""By the name of the parameter."""


class NothingToShow(Exception):
    """The function ran, and there is no IR in it. The message says why."""


class Staged:
    def __init__(
        self,
        target: Callable[..., object],
        function: Function,
        values: _Arguments,
        grad: bool,
        axes: Mapping[str, int] = MappingProxyType({}),
    ) -> None:
        """`axes` are those that its caller would have named, with their sizes."""
        values, self._axes = in_order(values, function), list(axes.items())
        self.made: list[tuple[str, jax.ShapeDtypeStruct]] = []
        """The arrays that a constructor made, or a linen module's variables, by path."""
        self.name = function.node.name
        self.notes: list[str] = []
        self.result = ""
        self._target, self._function, self._given, self._grad = target, function, values, grad
        modules = [name for name, value in values.items() if linen.is_module(value)]
        receiver = function.positional[0] if function.is_method and function.positional else "self"
        try:
            self._stage(receiver if receiver in modules else None)
        except Exception as error:
            if not modules or receiver in modules or not linen.is_unbound_error(error):
                raise
            self._stage(modules[0])
        if not (self.jaxpr.eqns or self.jaxpr.out_avals or isinstance(target, type)):
            raise NothingToShow("it returns no array and computes nothing with JAX")

    @property
    def input_names(self) -> list[str]:
        return [
            name + jax.tree_util.keystr(path)
            for name, value in self._values.items()
            for path, leaf in jax.tree_util.tree_flatten_with_path(value)[0]
            if is_traced(leaf)
        ]

    def differentiated(self) -> "Staged":
        return Staged(self._target, self._function, self._given, True, dict(self._axes))

    def trace_again(self) -> None:
        function, inputs = self._flattened(self._outputs)
        jax.make_jaxpr(function, axis_env=self._axes)(*inputs)

    def lower(self) -> jax.stages.Lowered:
        if self._axes:
            raise NothingToShow("it uses its caller's axis, so it compiles only as part of that")
        function, inputs = self._flattened(self._outputs)
        return jax.jit(function, keep_unused=True).lower(*inputs)

    def _stage(self, module: str | None) -> None:
        """`module` names an argument that is a linen module, to be called inside `apply`."""
        self._values, self._module = self._given, module
        if module is not None:

            def initialise(values: _Arguments) -> object:
                built = {name: build(value) for name, value in values.items()}
                return linen.variables_of(built[module], self._body(built, module))

            function, inputs = self._flattened(initialise)
            variables = jax.make_jaxpr(function, axis_env=self._axes, return_shape=True)(*inputs)[1]
            self._values = self._given | {
                module: linen.with_variables(self._given[module], variables)
            }
            self.made = arrays_by_path(variables)
        function, inputs = self._flattened(self._outputs)
        self.jaxpr = jax.make_jaxpr(function, axis_env=self._axes)(*inputs)

    def _flattened(
        self, body: Callable[[_Arguments], object]
    ) -> tuple[Callable[..., object], list[jax.ShapeDtypeStruct]]:
        return flattened(body, self._values, self.name)

    def _outputs(self, values: _Arguments) -> list[ArrayLike]:
        result = self._gradient(values) if self._grad else self._call(values)
        self.result = spell(abstract(result, ()))
        self.made = arrays_by_path(result) if isinstance(self._target, type) else self.made
        return list(filter(_is_numeric, jax.tree.leaves(result)))

    def _call(self, values: _Arguments) -> object:
        built = {name: build(value) for name, value in values.items()}
        if self._module is None:
            return self._invoke(built)
        return built[self._module].apply(self._body(built, self._module))

    def _body(self, built: _Arguments, name: str) -> Callable[[linen.Module], object]:
        def body(module: linen.Module) -> object:
            return self._invoke(built | {name: module})

        is_entry = self.name == "__call__" or "compact" in self._function.decorators
        return body if is_entry else linen.inside_compact(body)

    def _invoke(self, values: _Arguments) -> object:
        spec, kwargs, args = self._function.node.args, dict(values), []
        for name in self._function.positional:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        args += kwargs.pop(spec.vararg.arg, ()) if spec.vararg else ()
        kwargs |= kwargs.pop(spec.kwarg.arg, {}) if spec.kwarg else {}
        return self._target(*args, **kwargs)

    def _gradient(self, values: _Arguments) -> object:
        """With respect to the first argument that has floats, as `jax.grad` would by default."""
        order = [*(p.arg for p in self._function.parameters if p.arg in values), *values]
        name = next((n for n in order if any(map(_is_float, jax.tree.leaves(values[n])))), None)
        if name is None:
            raise NothingToShow("it has no floating-point argument to differentiate")
        leaves, structure = jax.tree.flatten(values[name])
        subject = "its result"

        def scalar(floats: list[jax.Array | None]) -> jax.Array:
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


def flattened(
    body: Callable[[_Arguments], object], values: _Arguments, name: str
) -> tuple[Callable[..., object], list[jax.ShapeDtypeStruct]]:
    """`body` as a function of the arrays among the values, and those arrays."""
    names = list(values)
    leaves, structure = jax.tree.flatten(list(values.values()))

    def flat(*inputs: jax.Array) -> object:
        tracers = iter(inputs)
        filled = [next(tracers) if is_traced(leaf) else leaf for leaf in leaves]
        return body(dict(zip(names, structure.unflatten(filled))))

    flat.__name__ = flat.__qualname__ = name
    return flat, list(filter(is_traced, leaves))


def in_order(values: Mapping[str, Any], function: Function) -> dict[str, Any]:
    """That of the signature."""
    spec = function.node.args
    order = [*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg]
    return {p.arg: values[p.arg] for p in order if p and p.arg in values} | dict(values)


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | bool | int | float | complex)


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
