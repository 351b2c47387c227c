"""The gradients that are zero whatever the values. JAX never computes them, so no tap sees one."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from jaxscope.engine.gradients import cuts
from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.places import user_span
from jaxscope.engine.ir.program import OBSERVATION, Atom, Op, Program, is_inexact
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.core import Jaxpr
from jaxscope.engine.project import Project
from jaxscope.engine.taps import objectives, summaries
from jaxscope.engine.taps.measurements import Measurement
from jaxscope.engine.taps.objectives import Objective
from jaxscope.engine.taps.statistics import Statistics
from jaxscope.engine.taps.summaries import FINITE, ZEROS, Rows
from jaxscope.engine.taps.tap import Tap
from jaxscope.model.findings import Related, Span

UNUSED = "the loss does not use it"
CLOSURE = "the loss reads an outer variable, and not its own argument"


def stops(flow: Flow, losses: Iterable[Atom], within: Collection[Op] = ()) -> dict[Atom, Op]:
    """For all that leads to the losses only through ops whose derivative is zero, the first such.

    It takes one pass, where `Cuts.of` takes one for each array, and a frozen model has thousands.
    """
    losses = list(losses)
    feeds = flow.backward(losses, within=within)
    smooth, found = flow.backward(losses, cuts.has_derivative, within), dict[Atom, Op]()

    def is_new(op: Op, atom: Atom) -> bool:
        return atom not in found and atom not in smooth and cuts.has_derivative(op, atom)

    for op, atom in flow.users_of(x for x in feeds if x not in smooth and _is_float(x)):
        is_end = atom not in found and not cuts.has_derivative(op, atom)
        if is_end and any(y in feeds for y in op.outputs):
            found |= {x: op for x in flow.backward([atom], is_new, within) if x not in found}
    return {atom: op for atom, op in found.items() if atom not in smooth}


def spell_stop(op: Op) -> str:
    return f"it stops at {cuts.spell(op)}"


def with_zeros(found: Statistics, program: Program, jaxpr: Jaxpr, project: Project) -> Statistics:
    """For showing. `program` is the one that was measured, and was made from `jaxpr`."""
    if with_zeros not in program.compiled:
        program.compiled[with_zeros] = _of_taps(program, jaxpr, project)
    if not (zero := program.compiled[with_zeros]):
        return found

    def completed(measured: Sequence[Measurement]) -> list[Measurement]:
        return [*measured, *(_zero(m, zero[m.tap]) for m in measured if m.tap in zero)]

    return replace(
        found,
        measurements=completed(found.measurements),
        outside_training=completed(found.outside_training),
        loops=[each._replace(measurements=completed(each.measurements)) for each in found.loops],
    )


def _of_taps(program: Program, jaxpr: Jaxpr, project: Project) -> dict[Tap, Related]:
    observations = (op for op in program.walk() if op.name == OBSERVATION)
    measured = {op.params["tap"] for op in observations if op.params["is_gradient"]}

    def is_missing(tap: Tap) -> bool:
        return tap.is_inexact and tap not in measured and not tap.binding.variable.site.used_at_once

    # Most programs have none, and are spared the second flattening.
    if not any(_has_missing(each, program, is_missing) for each in objectives.find(program)):
        return {}
    if cuts.STOP not in program.compiled:
        program.compiled[cuts.STOP] = cuts.with_stops(jaxpr)
    whole, found = program.compiled[cuts.STOP], {}
    for each in filter(_is_reverse, objectives.find(whole)):
        found |= _of_objective(each, Flow.of(whole), is_missing, project)
    return found


def _is_reverse(objective: Objective) -> bool:
    """In forward mode nothing has a gradient, nor has it if the backward pass is another call."""
    return bool(objective.gradients) or not objective.loss_tap.has_tangent


def _has_missing(objective: Objective, program: Program, is_missing: Callable[[Tap], bool]) -> bool:
    if any(map(is_missing, objective.parameters)):
        return True
    flow = Flow.of(program)
    feeds = flow.backward(objective.loss.inputs, within=flow.around[objective.loss])
    taps = (tap for x in _varied(objective, flow) if x in feeds for tap in flow.taps.get(x, ()))
    return any(tap.binding.differentiated and is_missing(tap) for tap in taps)


def _varied(objective: Objective, flow: Flow) -> dict[Atom, None]:
    """What the differentiation reaches, as against data."""

    def passes(op: Op, atom: Atom) -> bool:
        return cuts.is_in_model(op) and cuts.has_derivative(op, atom)

    atoms = (op.inputs[0] for op in objective.parameters.values())
    return flow.forward(atoms, passes, flow.around[objective.loss])


def _of_objective(
    objective: Objective, flow: Flow, is_missing: Callable[[Tap], bool], project: Project
) -> dict[Tap, Related]:
    loss, within = objective.loss.inputs[0], flow.around[objective.loss]
    ends, found = stops(flow, [loss], within), {}
    first = min(tap.binding.serial for tap in objective.parameters)
    last = objective.loss_tap.binding

    def is_inside(tap: Tap) -> bool:
        """The caller's own name for a parameter is not differentiated."""
        if tap.binding.trace_number != last.trace_number:
            return tap.binding.differentiated
        return first <= tap.binding.serial <= last.serial

    def at(op: Op | None, tap: Tap, reason: str) -> Related:
        span: Span | None = op and user_span(op.place, project)
        return Related(span or tap.binding.variable.site.span, reason)

    for atom in _varied(objective, flow).keys() & ends.keys():
        for tap in flow.taps.get(atom, ()):
            if is_missing(tap) and is_inside(tap):
                found[tap] = at(ends[atom], tap, spell_stop(ends[atom]))
    rest = [tap for tap in objective.parameters if is_missing(tap) and tap not in found]
    if not rest:
        return found
    feeds, reasons = flow.backward([loss], within=within), cuts.Cuts(flow, loss, within)
    learning = {objective.parameters[tap].inputs[0] for tap in objective.gradients}
    # Such a rule may give no gradient on purpose, and its function then looks like a closure.
    stacks = (op.place.full_stack for op in flow.around)
    has_rule = any(isinstance(e, marks.CustomRule) and e.rule == "fwd" for s in stacks for e in s)
    for tap in rest:
        if (atom := objective.parameters[tap].inputs[0]) not in feeds:
            found[tap] = at(None, tap, UNUSED)
        elif not (has_rule or atom in learning) and (reader := reasons.first_reader(atom)):
            found[tap] = at(reader, tap, CLOSURE)
    return found


def _zero(value: Measurement, stop: Related) -> Measurement:
    more = value.parameter
    return value._replace(
        is_gradient=True,
        total=_zeroed(value.total),
        rows=_zeroed(value.rows),
        parameter=more and more._replace(layers=_zeroed(more.layers), updates=None),
        stop=stop,
    )


def _zeroed(rows: Rows) -> Rows:
    counts, zeros = summaries.counts(rows), np.zeros_like(rows)
    zeros[..., FINITE] = zeros[..., ZEROS] = counts
    return np.where((counts > 0)[..., None], zeros, rows)


def _is_float(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and is_inexact(atom.aval)
