"""The buffers of a program that XLA could not compile, reckoned from its equations."""

import numpy as np

from jaxscope.engine.ir.flow import RESHAPES, Flow
from jaxscope.engine.ir.program import OBSERVATION, Atom, Op, Program
from jaxscope.engine.memory.hlo import Shape
from jaxscope.engine.memory.peaks import Buffer, at_peak
from jaxscope.model.spelling import spell_type

_STORING = ("dot_general", "conv_general_dilated", "sort", "cumsum", "concatenate", "fft")


def of_program(program: Program) -> list[Buffer[Op]]:
    """Without its arguments. What only one cheap op reads is taken to be fused into it."""
    flow, buffers = Flow.of(program), dict[Atom, Buffer[Op]]()
    for now, op in enumerate(each for each in program.walk() if each.name != OBSERVATION):
        for buffer in filter(None, map(buffers.get, op.inputs)):
            buffer.dies, buffer.last_reader = now, op
        for var in op.outputs:
            users = flow.users.get(var, [])
            is_fused = (
                len(users) == 1 and not {op.name, users[0].name} & {*_STORING} and not op.bodies
            )
            is_view = op.name in RESHAPES and var not in flow.results
            if isinstance(getattr(var.aval, "dtype", None), np.dtype) and not (is_fused or is_view):
                dtype = (
                    spell_type(var.aval.dtype.name, ()).removesuffix("[]").replace("bool", "pred")
                )
                buffers[var] = Buffer(Shape(dtype, var.aval.shape), op, now, now)
    end = max((buffer.dies for buffer in buffers.values()), default=0)
    for buffer in filter(None, map(buffers.get, program.outputs)):
        buffer.dies, buffer.use = end, "result"
    return at_peak(list(buffers.values()), lambda buffer: buffer.writer.name not in _STORING)
