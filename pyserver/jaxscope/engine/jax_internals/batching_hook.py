"""Changing an equation just before `vmap` applies its rule to it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.interpreters import batching

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import building, patches
from jaxscope.engine.jax_internals.core import JaxprEqn, Params, Primitive, Var

Batch = Callable[[JaxprEqn], object]
"""Applies the rule to an equation, whose operands are among those of the one that was given."""


def install(
    is_wanted: Callable[[Params], bool],
    intercept: Callable[[JaxprEqn, set[Var], Batch], object],
    consequence: str,
) -> None:
    """`intercept` gets the equation and its mapped operands, and returns what `Batch` does.

    The user is warned of `consequence` if no equation can be made.
    """

    @patches.GUARD_LANES.apply
    def _(process_primitive: Callable[..., object]) -> Callable[..., object]:
        def process(
            trace: batching.BatchTrace,
            primitive: Primitive,
            operands: Sequence[Any],
            params: Params,
        ) -> object:
            eqn = None
            if is_wanted(params):
                with guard.warning_on_failure(consequence):
                    eqn = _equation(primitive, operands, params)
            if eqn is None:
                return process_primitive(trace, primitive, operands, params)
            values: dict[Any, Any] = dict(zip(eqn.invars, operands))
            mapped = {var for var, x in values.items() if trace.to_batch_info(x)[1] is not None}

            def batch(new: JaxprEqn) -> object:
                return process_primitive(
                    trace, new.primitive, [values[var] for var in new.invars], new.params
                )

            return intercept(eqn, mapped, batch)

        return process


def _equation(primitive: Primitive, operands: Sequence[object], params: Params) -> JaxprEqn:
    avals = [jax.typeof(x) for x in operands]
    results, _ = primitive.abstract_eval(*avals, **params)
    outvars = map(Var, results if primitive.multiple_results else [results])
    return building.equation(primitive, [*map(Var, avals)], [*outvars], params)
