"""The cotangent of a function that the call itself does not differentiate."""

import jax
import numpy as np

from jaxscope.engine.graph.activity import Cotangents
from jaxscope.engine.graph.random_values import random_values
from jaxscope.engine.ir.program import CannotExamine, Program, is_inexact
from jaxscope.model.spelling import spell_count, spell_type


def seed(program: Program, cotangent: object) -> tuple[Cotangents, str, bool]:
    """Each output's cotangent, what to say of them, and whether they are made up."""
    floats = [i for i, atom in enumerate(program.outputs) if is_inexact(atom.aval)]
    if not floats:
        raise CannotExamine("it has no floating-point result to differentiate")
    given = [1] if cotangent is None else jax.tree.leaves(cotangent)
    if len(given) not in (1, len(floats)):
        raise CannotExamine(
            f"it has {spell_count(len(floats), 'floating-point result')}, "
            f"and the cotangent has {spell_count(len(given), 'array')}"
        )
    cotangents: Cotangents = [None] * len(program.outputs)
    for position, leaf in zip(floats, given):
        aval = program.outputs[position].aval
        leaf = random_values([leaf])[0] if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
        if np.ndim(leaf) and np.shape(leaf) != aval.shape:
            raise CannotExamine(
                f"its result is {spell_type(aval.dtype.name, aval.shape)}, "
                f"and the cotangent has the shape {list(np.shape(leaf))}"
            )
        cotangents[position] = np.broadcast_to(np.asarray(leaf, aval.dtype), aval.shape)
    subject = "its first floating-point result" if len(given) < len(floats) else "its result"
    if cotangent is not None:
        is_invented = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in given)
        origin = "invented: random numbers" if is_invented else "as you gave it"
        return cotangents, f"The cotangent of {subject} is {origin}.", is_invented
    if program.outputs[floats[0]].aval.shape:
        return cotangents, f"The cotangent is invented: ones, for the sum of {subject}.", True
    return cotangents, f"The gradients are those of {subject}.", False
