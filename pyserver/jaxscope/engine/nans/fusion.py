"""Finding a NaN that only compiled code has.

XLA may fuse `a * a - b * b` into a multiply-add, whose rounding differs. Op by op there is then no
NaN to follow, so the program is compiled again with a flag on each op.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import Op, Program
from jaxscope.engine.nans import flow
from jaxscope.engine.nans.origins import is_inexact


def ops_that_fail_compiled(program: Program, arguments: Sequence[Any]) -> list[Op]:
    """The ops that make a non-finite element out of finite ones, in the program's order."""
    meter = _BirthMeter(program)
    flags = jax.jit(lambda *args: rewrite.measure(program, args, meter))(*arguments)[1]
    return [op for op, key in meter.key.items() if flags.get(key, False)]


class _BirthMeter:
    def __init__(self, program: Program) -> None:
        ops = (
            op
            for op in program.walk()
            if op.primitive and not op.bodies and op.name not in flow.MOVES
        )
        able = (op for op in ops if op.inputs and op.outputs and is_inexact(op.outputs[0].aval))
        self.key = {op: key for key, op in enumerate(able)}

    def keys(self, program: Program) -> list[int]:
        return [self.key[op] for op in program.walk() if op in self.key]

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        if op not in self.key:
            return {}
        born = ~jnp.isfinite(outputs[0])
        for x in filter(is_inexact, inputs):
            born &= jnp.isfinite(x) if op.name in flow.ELEMENTWISE else jnp.isfinite(x).all()
        return {self.key[op]: born.any()}

    def blank(self) -> Any:
        return jnp.array(False)

    def merge(self, first: Any, second: Any) -> Any:
        return first | second
