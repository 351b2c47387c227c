"""Choosing what to draw: the function that a call differentiates, the focus alone, or all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.graph import regions
from jaxscope.engine.graph.activity import Array, is_whole
from jaxscope.engine.graph.marking import ArrayName, Focus
from jaxscope.engine.graph.region_calls import RegionCall, find_call
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import OBSERVATION, Atom, CannotExamine, Program, is_inexact
from jaxscope.engine.ir.structure import bodies
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn
from jaxscope.model.findings import Span


class NotReached(CannotExamine):
    """The call never runs the function in focus."""


@dataclass(frozen=True)
class Selection:
    program: Program
    arguments: Sequence[Array]
    inputs: Sequence[Atom]
    """Those that are differentiated."""
    names: Mapping[Atom, ArrayName]
    is_seeded: bool
    """Whether its outputs are already multiplied by the call's own cotangent."""
    notes: Sequence[str]


def select(
    jaxpr: Jaxpr,
    arguments: Sequence[ArrayLike],
    focus: Focus | None,
    has_cotangent: bool,
    parameters: Sequence[str] | None,
) -> Selection:
    """`parameters` names the jaxpr's inputs if it is that of the function in focus itself."""
    program = flatten(jaxpr, is_whole=is_whole)
    arrays = [_on_one_device(x, var) for x, var in zip(arguments, program.inputs)]
    names = _names_in(program)
    every_copy = regions.cut_copies(program)
    copies = [copy for copy in every_copy if not focus or regions.has_focus(copy)]
    if focus and parameters is not None:
        # A function with its own rule cannot name its arrays as it runs.
        span = Span(focus.file, focus.line)
        names = {
            var: ArrayName(text, span) for var, text in zip(program.inputs, parameters)
        } | names
        if sum(is_inexact(atom.aval) for atom in program.outputs) == 1:
            # A loss that takes a gradient inside, as against a training step.
            copies = []
    is_seeded = bool(copies) and not has_cotangent
    found, notes = copies if is_seeded else [], []
    if focus and parameters is None and not is_seeded:
        found = regions.cut_focus(program)
        if every_copy and not has_cotangent and regions.is_only_in_rules(program):
            found, is_seeded = every_copy, True
            notes.append(f"`{focus.name}` is inside one node, so this is the graph around it.")
        elif not found:
            program, found = _inside_a_rule(jaxpr, focus)
            names = _names_in(program)
            notes.append(
                f"`{focus.name}` runs inside a function that has its own rule. It is "
                "differentiated alone here, and the rule may treat it otherwise."
            )
    if not found:
        inputs = [var for var in program.inputs if is_inexact(var.aval)]
        return Selection(program, arrays, inputs, names, is_seeded, notes)
    reached = find_call(program, arrays, found)
    region = reached.region
    names |= _names_in(region.program)
    notes += _notes_on(reached, len(found))
    return Selection(region.program, reached.arguments, region.active, names, is_seeded, notes)


def _inside_a_rule(jaxpr: Jaxpr, focus: Focus) -> tuple[Program, list[regions.Region]]:
    """A solver with a derivative of its own calls the user's function inside that one op."""

    def stays_whole(eqn: JaxprEqn) -> bool:
        return is_whole(eqn) and not regions.focus_inside(body.jaxpr for body in bodies(eqn))

    program = flatten(jaxpr, is_whole=stays_whole)
    regions.cut_copies(program)
    if found := regions.cut_focus(program):
        return program, found
    raise NotReached(f"the call does not run `{focus.name}`")


def _notes_on(reached: RegionCall, count: int) -> Iterator[str]:
    if count > 1:
        which = "first that gave a NaN or an infinity" if reached.is_faulty else "first"
        yield f"The call comes to it in {count} places, and this is the {which}."
    if reached.iterations:
        yield f"This is iteration {', '.join(map(str, reached.iterations))} of the loop around it."
    if regions.is_under_vmap(reached.region):
        yield "An array that lanes or shards share has the sum of their gradients."


def _names_in(program: Program) -> dict[Atom, ArrayName]:
    """Each array's first name."""
    observations = (op for op in program.walk() if op.name == OBSERVATION and op.inputs)
    pairs = [(op.inputs[0], op.params["tap"]) for op in observations]
    return {atom: tap for atom, tap in pairs[::-1] if isinstance(tap, ArrayName) and tap.text}


def _on_one_device(value: ArrayLike, var: Atom) -> Array:
    if jnp.issubdtype(var.aval.dtype, jax.dtypes.prng_key):
        return jaxprs.as_argument(np.asarray(jaxprs.buffers(value)[0]), var.aval)
    return np.asarray(value, var.aval.dtype)
