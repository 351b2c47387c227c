"""What keeps a parameter from learning, and the line that does it."""

import ast
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxscope.engine.checks import authors
from jaxscope.engine.gradients import cuts, gates
from jaxscope.engine.history.examined import Examined, Steps
from jaxscope.engine.ir.flow import CASTS, Flow
from jaxscope.engine.ir.places import locate, phase_of, user_span
from jaxscope.engine.ir.program import Atom, Op
from jaxscope.engine.project import Project
from jaxscope.engine.taps import objectives, parameters
from jaxscope.engine.taps.objectives import Objective
from jaxscope.engine.taps.summaries import NORM
from jaxscope.engine.taps.tap import Tap
from jaxscope.engine.watch.records import Sample
from jaxscope.model.findings import Edit, Fix, Span
from jaxscope.source.dropped_results import is_dropped
from jaxscope.source.edits import split_lines
from jaxscope.source.expressions import Expressions

Kind = Literal["flat", "dropped", "unused", "closure", "gate", "zeros", "discarded", "ignored"]

WORDS: dict[Kind, tuple[str, str, str]] = {
    "flat": (
        "it stops at {op}",
        "its derivative is zero",
        "use something smooth, or pass the gradient straight through: `y + (x - stop_gradient(x))`",
    ),
    "dropped": (
        "what this line computes from {them} never reaches the loss",
        "its result is not used",
        "use the result, or take the parameter out of what is differentiated",
    ),
    "unused": (
        "the loss does not use {them}",
        "differentiated here",
        "use the parameter, or take it out of what is differentiated",
    ),
    "closure": (
        "the loss reads an outer variable, and not its own argument",
        "reads the outer array",
        "read the argument here, since `grad` follows only that",
    ),
    "gate": (
        "it stops at {op}, which is flat for every element",
        "lets no gradient through",
        "start inside the range where it has a slope, take smaller steps, or use a leaky form",
    ),
    "zeros": (
        "it stops at a product with weights that are zero, and have no gradient either",
        "both factors stay zero",
        "start one of the two factors at random values",
    ),
    "discarded": (
        "the update is computed here, and never returned",
        "its result is not used",
        "return the new parameters, and pass them to the next step",
    ),
    "ignored": (
        "this call returns the new values, and the loop drops them",
        "its result is not used",
        "assign the result to the variable that the next call is given",
    ),
}
"""For each kind: the end of the message, the label and the help."""


class Cause(NamedTuple):
    kind: Kind
    place: Op | Span
    called: str = ""
    """What stops the gradient, in words."""


def structural(
    objective: Objective, sample: Sample, taps: Sequence[Tap], project: Project
) -> dict[Tap, Cause]:
    """Of these parameters, those that no values could give a gradient, unless that is meant."""
    compiled = sample.function.program.compiled
    if cuts.STOP not in compiled:
        compiled[cuts.STOP] = cuts.with_stops(sample.function.jaxpr)
    flow, found = Flow.of(compiled[cuts.STOP]), {}
    twin = next(o for o in objectives.find(compiled[cuts.STOP]) if o.loss_tap is objective.loss_tap)
    reasons = cuts.Cuts(flow, twin.loss.inputs[0], flow.around[twin.loss])
    learning = {twin.parameters[tap].inputs[0] for tap in twin.gradients}
    is_reverse = bool(twin.gradients) or not twin.loss_tap.has_tangent
    for tap in taps:
        atom = twin.parameters[tap].inputs[0]
        if (cut := reasons.of(atom)) is None:
            reader = reasons.first_reader(atom)
            if reader and is_reverse and atom not in learning:
                found[tap] = Cause("closure", reader)
        elif cut.kind == "unused" and (reader := _namesake(tap, flow, project)):
            found[tap] = Cause("closure", reader)
        elif cut.kind in ("flat", "dropped", "unused"):
            called = cuts.spell(cut.op) if cut.op else ""
            found[tap] = Cause(cut.kind, cut.op or tap.binding.variable.site.span, called)
    return found


def _namesake(tap: Tap, flow: Flow, project: Project) -> Op | None:
    """An op of the model whose line reads the same leaf of an outer variable."""
    pattern = r"(\w+)" + re.escape(tap.path).replace("'", "['\"]") + r"(?!\w)"
    for op in filter(cuts.is_in_model, flow.around) if tap.path else ():
        if (frame := authors.written_at(op, project)) and project.owner(
            frame[0].co_filename
        ) == "user":
            span, outer = project.span(*frame), (*frame[0].co_names, *frame[0].co_freevars)
            line = split_lines(project.text(span.file))[span.line - 1]
            if any(
                name in outer for name in re.findall(pattern, line[span.column : span.end_column])
            ):
                return op
    return None


def numeric(
    objective: Objective,
    examined: Examined,
    steps: Steps,
    since: int,
    taps: Sequence[Tap],
    project: Project,
) -> dict[Tap, Cause]:
    """Those that are stuck, of parameters whose gradients are zero from iteration `since` on.

    A mask from the data, a weight from a schedule and a hinge that is met leave none stuck.
    """
    flow, found = Flow.of(examined.program), {}
    atoms = {tap: op.inputs[0] for tap, op in objective.parameters.items()}
    within, gradients = flow.around[objective.loss], [objective.gradients[tap] for tap in taps]
    stops = gates.find(
        examined.program, gradients, steps.loop, since, examined.sample.arguments, examined.runner
    )
    learnt = flow.forward(atoms.values(), within=within)
    zero = (t for t in taps if (rows := steps.rows(t)) is not None and rows[-1, NORM] == 0)
    zeros = flow.forward((atoms[tap] for tap in zero), lambda op, _: op.name in CASTS, within)
    for tap, own in zip(taps, stops):
        mine = flow.forward([atoms[tap]], within=within)
        shut = [
            op
            for op, cotangent in own.items()
            if gates.is_gate(op) and cotangent in learnt
            if any(x in mine for x in op.inputs if x is not cotangent)
        ]
        products = [op for op in own if not zeros.keys().isdisjoint(op.inputs)]
        if shut and len(shut) == len(own):
            found[tap] = Cause("gate", shut[0], _spell_gate(shut[0], project))
        elif products:
            found[tap] = Cause("zeros", products[0])
    return found


def _spell_gate(op: Op, project: Project) -> str:
    location = locate(op.place, None, project)
    name = _called_at(location.span, project) or location.called
    return f"`{name or phase_of(op.place.full_stack, op.name).derivative_of or 'where'}`"


def _called_at(span: Span | None, project: Project) -> str | None:
    """Before Python 3.11 a span is a whole line, with its operators too."""
    nodes = Expressions(project.text(span.file)).at(span) if span else ()
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    return ast.unparse(calls[0].func).rpartition(".")[2] if len(calls) == 1 else None


def discarded(objective: Objective, flow: Flow) -> dict[Tap, Cause]:
    """One who freezes some weights may put their old values back. So all updates must be unused, or
    all that some variable holds."""
    updates = {
        tap: flow.forward(op.outputs, _is_cast) for tap, op in objective.updates(flow).items()
    }
    used = flow.backward(flow.results)
    is_used = {tap: not used.keys().isdisjoint(new) for tap, new in updates.items()}
    holders = {
        tap: {t.binding.variable for x in new for t in flow.taps.get(x, ())}
        for tap, new in updates.items()
    }
    in_use = {variable for tap in updates if is_used[tap] for variable in holders[tap]}
    return {
        tap: Cause("discarded", op)
        for tap, op in objective.updates(flow).items()
        if not is_used[tap]
        if not any(is_used.values()) or (holders[tap] and in_use.isdisjoint(holders[tap]))
    }


def _is_cast(op: Op, atom: Atom) -> bool:
    return op.name == "convert_element_type"


def frozen(objective: Objective, flow: Flow) -> set[Tap]:
    """Those to which a function that steps the others adds nothing, or a literal zero."""

    def is_outside(op: Op) -> bool:
        return not phase_of(op.place.full_stack, op.name).differentiated

    def scales(op: Op, atom: Atom) -> bool:
        return _is_cast(op, atom) or (op.name == "mul" and is_outside(op))

    def is_stepped(atom: Atom) -> bool:
        users = flow.users_of(flow.forward(parameters.outwards(atom), scales))
        sums = (op for op, _ in users if op.name in ("add", "sub") and is_outside(op))
        return any(0 not in map(flow.constant, op.inputs) for op in sums)

    still = {tap for tap, op in objective.parameters.items() if not is_stepped(op.inputs[0])}
    return still if len(still) < len(objective.parameters) else set()


def is_returned(atom: Atom, flow: Flow) -> bool:
    return not flow.results.isdisjoint(parameters.outwards(atom))


def ignored(objective: Objective, tap: Tap, sample: Sample, project: Project) -> Cause | None:
    """For a parameter whose new value the call returns."""
    program, caller = sample.function.program, sample.info.caller
    flow, span = Flow.of(program), caller and user_span(caller, project)
    if not (span and (update := objective.updates(flow).get(tap))):
        return None
    new = flow.forward(update.outputs, lambda op, _: op.name in (*CASTS, "select_n"))
    for index, result in enumerate(program.outputs):
        if result in new:
            match = re.match(r"result\[(\d+)\]", sample.function.output_path(index) or "")
            is_lost = is_dropped(project.text(span.file), span, match and int(match[1]))
            return Cause("ignored", span) if is_lost else None
    return None


def straight_through(span: Span, text: str) -> Fix | None:
    """It adds an exact zero, whose derivative is one."""
    source = Expressions(text)
    names = ("numpy.round", "numpy.rint", "numpy.floor", "numpy.ceil", "numpy.sign")
    calls = [call for node in source.at(span) if (call := source.calls(node, *names))]
    if len(calls) != 1 or not isinstance(calls[0].args[0], ast.Name) or not source.lax:
        return None
    x = calls[0].args[0].id
    new = f"{source.text(calls[0])} + ({x} - {source.lax}.stop_gradient({x}))"
    is_alone = isinstance(source.parents[calls[0]], ast.Assign | ast.Return)
    edit = Edit(source.span(span.file, calls[0]), new if is_alone else f"({new})")
    return Fix("Pass the gradient straight through", (edit,))
