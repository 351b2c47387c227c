"""A Pallas kernel as ordinary equations, which is what Pallas's interpret mode runs."""

from typing import Any

import jax
from jax._src import source_info_util

from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn


def interpreted(eqn: JaxprEqn) -> Jaxpr:
    # Only a program that has a kernel pays for importing Pallas.
    from jax._src.pallas import hlo_interpreter

    interpret: Any = hlo_interpreter.pallas_call_hlo_interpret
    params = {key: value for key, value in eqn.params.items() if key != "interpret"}
    avals: list[Any] = [v.aval for v in eqn.invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    with source_info_util.reset_name_stack():
        return jax.make_jaxpr(lambda *args: interpret(*args, **params))(*shapes)
