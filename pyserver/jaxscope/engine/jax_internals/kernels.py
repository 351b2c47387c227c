"""A Pallas kernel as ordinary equations, which is what Pallas's interpret mode runs."""

from typing import Any

import jax
from jax._src import source_info_util


def interpreted(eqn: Any) -> Any:
    # Only a program that has a kernel pays for importing Pallas.
    from jax._src.pallas import hlo_interpreter

    interpret: Any = hlo_interpreter.pallas_call_hlo_interpret
    params = {key: value for key, value in eqn.params.items() if key != "interpret"}
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars]
    with source_info_util.reset_name_stack():
        return jax.make_jaxpr(lambda *args: interpret(*args, **params))(*shapes)
