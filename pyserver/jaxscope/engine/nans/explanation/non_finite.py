"""The finding for a NaN or an infinity: its birth, and the chain of places around it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxscope.engine.ir.places import (
    Location,
    Phase,
    locate,
    order_of_derivative,
    phase_of,
    stack_of,
)
from jaxscope.engine.ir.program import CONSTRAINT, Op, is_inexact
from jaxscope.engine.ir.rewrite import lanes_first
from jaxscope.engine.ir.structure import Kernel, Opaque
from jaxscope.engine.ir.upstream import upstream
from jaxscope.engine.jax_internals import primitives
from jaxscope.engine.jax_internals.marks import CustomRule
from jaxscope.engine.nans import propagation
from jaxscope.engine.nans.explanation.diagnoses import (
    Diagnosis,
    Facts,
    diagnose,
    help_for_discarded,
    operation_name,
    spell,
    spell_operation,
)
from jaxscope.engine.nans.explanation.library_inputs import library_input_of
from jaxscope.engine.nans.explanation.lost_epsilons import lost_epsilon
from jaxscope.engine.nans.explanation.moments import (
    counting_note,
    lanes_note,
    moment_of,
    spell_moment,
)
from jaxscope.engine.nans.origins import Birth, CallInfo, Trail, TrailStep
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Pass, Related, Span
from jaxscope.source import fixes

_RESHAPES = {"reshape", "transpose", "squeeze", "broadcast_in_dim", CONSTRAINT}
_MAX_SPELT_ARGUMENTS = 6
_SOLVERS = {"diffrax", "optimistix", "jaxopt", "ode.py"}
_DRIFTED = "the loop rounded differently when it was run again, so your run's iteration may differ"


@dataclass(frozen=True)
class Arrival:
    """Where a fault came out."""

    span: Span | None
    function: str | None
    path: str | None
    like: str | None
    """The argument that has the same path and type, as a parameter has with its gradient."""
    excuse: str | None = None
    """Why it is most likely no mistake."""
    effect: str | None = None
    """What it did there, if it was in no result."""


@dataclass(frozen=True)
class Explanation:
    finding: Finding
    overflow: bool


def explain(
    trail: Trail, element: int, arrival: Arrival | None, project: Project
) -> Explanation | None:
    """None if no line of the user's had a part in it."""
    birth = trail.birth
    assert birth.op
    location = _locate(birth.op, birth.call, project)
    library_input = library_input_of(birth, project) if location.library else None
    span = library_input.stack[-1].span if library_input else location.span or location.library
    if span is None:
        return None
    facts = _facts(birth, element, location)
    diagnosis = _diagnose(birth, facts)
    moment = moment_of(birth, element, arrival.path if arrival else None, project)
    came_from = _came_from(birth, facts, span, project)
    guard = _guarding_where(trail, project)
    pass_ = _pass_of(trail, facts.phase)
    is_discarded = pass_ != "forward" and _is_of_forward_pass(birth)
    lost = lost_epsilon(birth, facts, project) if birth.kind == "computed" else None
    message, cause, advice = diagnosis.message, diagnosis.cause, diagnosis.help
    if lost:
        message, cause, advice = f"{message}: {lost.fact}", lost.cause or cause, lost.help
    elif guard:
        cause = "double-where"
        advice = (
            "one `where` hides the value but not its derivative: put a safe input in with a second"
        )
    elif is_discarded and birth.kind == "computed" and not _is_closed(birth.op):
        advice = help_for_discarded(facts, diagnosis)
    related = [
        None if library_input and came_from and came_from.span == location.span else came_from,
        lost and lost.span.line != span.line and Related(lost.span, lost.fact),
        location.span
        and location.library
        and Related(location.library, f"born here, in `{location.library_function}`"),
        library_input and location.span and Related(location.span, "the library was called here"),
        guard,
        *(_describe_step(step, birth, span, project) for step in trail.steps),
        _describe_arrival(arrival),
    ]
    notes = [
        _inputs_note(birth, facts),
        _inside_note(facts),
        library_input and library_input.note,
        spell_moment(moment, "the library's call" if library_input else "this line"),
        lanes_note(birth),
        counting_note(birth),
        _DRIFTED if birth.has_drifted else None,
        _arguments_note(birth, location, moment.lanes),
        _pass_note(birth, pass_) if is_discarded else None,
    ]
    at = came_from.span if came_from and cause == "masked-softmax" else span
    causes = [c for c in (cause, diagnosis.cause) if c] if birth.kind == "computed" else []
    finding = Finding(
        code="nan" if trail.nan else "inf",
        severity="error",
        span=span,
        message=message,
        pass_=pass_,
        operation=facts.phase.derivative_of or birth.op.name,
        label=_label(birth, diagnosis, facts),
        notes=tuple(note for note in notes if note),
        help=advice,
        cause=cause,
        fix=fixes.suggest(causes, project.text_with_imports(at.file), at)
        if location.span and _is_fixable(facts) and not (library_input or lost)
        else None,
        moment=moment,
        related=tuple(dict.fromkeys(place for place in related if place)),
        stack=library_input.stack
        if library_input
        else stack_of(birth.op.place, birth.call.caller, project),
    )
    return Explanation(finding, diagnosis.overflow)


def _locate(op: Op, call: CallInfo, project: Project) -> Location:
    return locate(op.place, call.caller, project)


def _phase(op: Op, call: CallInfo) -> Phase:
    return phase_of(call.stack + op.place.full_stack, op.name)


def _facts(birth: Birth, element: int, location: Location) -> Facts:
    assert birth.op
    phase = _phase(birth.op, birth.call)
    # Only so many elements are kept, and the last of them stands for any that come later.
    at = min(int(np.searchsorted(birth.elements, element)), len(birth.elements) - 1)
    operands = tuple(values[at] for values in birth.operands)
    nan = bool(np.isnan(birth.results[at]))
    order = order_of_derivative(birth.call.stack + birth.op.place.full_stack, birth.op.name)
    return Facts(birth.op.name, operands, nan, birth.dtype, birth.op.params, phase, location, order)


def _diagnose(birth: Birth, facts: Facts) -> Diagnosis:
    name = operation_name(facts.primitive)
    if birth.kind == "data":
        source = birth.parent.name if birth.parent else None
        return Diagnosis(
            f"`{name}` was given a NaN that "
            + ("came in with the data" if source else "the program wrote"),
            "replace missing values before computing with them, as in `jnp.where(seen, x, 0)`",
            inputs_are="NaN",
        )
    if birth.kind == "fusion":
        return Diagnosis(
            f"`{name}` produced a non-finite value, but only when compiled",
            "XLA fused the operations before it, which rounds differently: clamp its input",
        )
    if birth.op and _is_closed(birth.op):
        return Diagnosis(
            f"{'a NaN' if facts.nan else 'an infinity'} came out of `{name}`, "
            "and jaxscope did not look inside",
            "look for it in the function that is called back"
            if birth.op.is_stand_in
            else "run the code that it was made from in its place, to get the line",
        )
    return diagnose(facts)


def _is_closed(op: Op) -> bool:
    return isinstance(op.structure, Kernel | Opaque) or primitives.is_foreign(op.primitive)


def _is_fixable(facts: Facts) -> bool:
    """An input to `arccos` that is far out of range is a bug, and clamping would hide it."""
    return not (facts.primitive in ("acos", "asin") and abs(facts.x) > 1.001)


def _pass_of(trail: Trail, phase: Phase) -> Pass:
    if trail.pass_ == "forward" and phase.custom_rule == "jvp":
        return "tangent"
    if trail.pass_ == "backward" and phase.pass_of_birth == "forward" and not phase.custom_rule:
        # `grad` throws the function's result away. It was spoilt too, unless this was masked.
        entries = (s for s in trail.steps if _phase(s.op, s.call).pass_ == "backward")
        return "backward" if next((s.meets_only_zeros for s in entries), False) else "forward"
    return trail.pass_


def _label(birth: Birth, diagnosis: Diagnosis, facts: Facts) -> str | None:
    if not birth.count:
        return None
    size = int(np.prod(birth.shape))
    if diagnosis.inputs_are and facts.operands:
        what, noun = diagnosis.inputs_are, "input"
    else:
        what, noun = "NaN" if facts.nan else "infinite", "result"
    if size == 1:
        return f"the {noun} is {what}"
    return f"{birth.count} of {size} {noun}s {'is' if birth.count == 1 else 'are'} {what}"


def _inputs_note(birth: Birth, facts: Facts) -> str | None:
    if facts.operands:
        who = facts.derivative if facts.phase.derivative_of else "it"
        if facts.primitive == "convert_element_type":
            return f"{who} converted {spell(facts.operands[0])} to {np.dtype(facts.dtype).name}"
        return f"{who} computed {spell_operation(facts.primitive, facts.operands, facts.params)}"
    if not birth.ranges or facts.primitive == "select_n":
        return None
    ranges = (f"{kind} from {spell(low)} to {spell(high)}" for kind, low, high in birth.ranges)
    return f"its inputs were {'; '.join(ranges)}"


def _inside_note(facts: Facts) -> str | None:
    location = facts.location
    name = operation_name(facts.phase.derivative_of or facts.primitive)
    inside = location.library_function or location.called
    if (
        not inside
        or inside == name
        or (not location.library and not name.isidentifier() and inside in _OPERATORS)
    ):
        return None
    return f"the `{name}` is inside `{inside}`" if facts.primitive != "select_n" else None


_OPERATORS = {
    *("true_divide", "divide", "div", "multiply", "mul", "add", "subtract", "sub", "power", "pow"),
    *("_power", "integer_pow", "matmul", "dot", "dot_general", "square"),
}


def _arguments_note(birth: Birth, location: Location, lanes: tuple[int, ...]) -> str | None:
    values = birth.arguments.get(location.function or "", {})
    # A few numbers tell the story, as a solver's `t` and `y` do. A model's weights do not.
    if not 0 < len(values) <= _MAX_SPELT_ARGUMENTS:
        return None
    seen = {name: _in_lane(held[0], held[1], lanes) for name, held in values.items() if held}
    small = {name: v for name, v in seen.items() if v is not None and v.size <= 8}
    spelt = [f"{name} = {_spell_array(value)}" for name, value in small.items()]
    return f"`{location.function}` was called with {', '.join(spelt)}" if spelt else None


def _in_lane(value: Any, axes: tuple[int | None, ...], lanes: tuple[int, ...]) -> Any | None:
    """The argument as the function saw it, or None if its lane is not known."""
    if all(axis is None for axis in axes):
        return np.asarray(value)
    if len(axes) != len(lanes):
        return None
    index = tuple(0 if axis is None else lane for axis, lane in zip(reversed(axes), lanes))
    return lanes_first(np.asarray(value), axes, np)[index]


def _spell_array(value: Any) -> str:
    host = np.asarray(value)
    return f"[{', '.join(map(_spell_array, host))}]" if host.ndim else spell(host)


def _is_of_forward_pass(birth: Birth) -> bool:
    """A checkpointed loop's backward rule runs the forward pass again, to differentiate it."""
    assert birth.op
    stack = birth.call.stack + birth.op.place.full_stack
    rules = (
        n for n, e in enumerate(stack) if isinstance(e, CustomRule) and e.rule in ("jvp", "bwd")
    )
    start = max(rules, default=-1) + 1
    phase = phase_of(stack[start:], birth.op.name)
    return phase.pass_of_birth == "forward" and (phase.differentiated or not start)


def _pass_note(birth: Birth, pass_: Pass) -> str:
    assert birth.op
    derivative = "the gradient" if pass_ == "backward" else "the tangent"
    note = f"it is born in the forward pass, but only {derivative} shows it"
    files = (code.co_filename for code, _ in birth.op.place.all_frames())
    if birth.iterations and any(_SOLVERS.intersection(Path(file).parts) for file in files):
        return f"{note}, as when the solver has rejected and discarded this step"
    return note


def _came_from(birth: Birth, facts: Facts, span: Span, project: Project) -> Related | None:
    assert birth.op
    given = birth.parent
    if given:
        kind = "NaN" if birth.kind == "data" else "infinity"
        if given.name is None and given.op:
            written = _locate(given.op, given.call, project).span
            return written and Related(written, f"the {kind} is written here")
        passed = given.call.caller and locate(given.call.caller, None, project).span
        where = (
            f"`{given.name}`"
            if given.name and " " not in given.name
            else given.name or "an argument"
        )
        return Related(passed, f"the {kind} came in here, in {where}") if passed else None
    if facts.phase.pass_ == "backward":
        return None
    operands = (
        birth.op.inputs[1:]
        if facts.primitive == "div" and facts.divides_by_zero
        else birth.op.inputs
    )
    for var in upstream(operands, birth.iterations):
        if (
            var.op
            and var.op.name not in _RESHAPES
            and is_inexact(var.aval)
            and _phase(var.op, birth.call).pass_of_birth == "forward"
        ):
            source = _locate(var.op, birth.call, project).span
            if source and (source.file, source.line) != (span.file, span.line):
                return Related(source, "its input was computed here")
    return None


def _guarding_where(trail: Trail, project: Project) -> Related | None:
    """The `where` whose zero gradient met the fault, if there is one."""
    meetings = [(step.op, step.call, step.operands) for step in trail.steps]
    assert trail.birth.op
    meetings.append((trail.birth.op, trail.birth.call, tuple(v[0] for v in trail.birth.operands)))
    for op, call, operands in meetings:
        if _phase(op, call).pass_ != "backward" or not any(operand == 0 for operand in operands):
            continue
        zero = [atom for atom, operand in zip(op.inputs, operands) if operand == 0]
        for var in upstream(zero):
            if var.op and var.op.name == "select_n" and _phase(var.op, call).pass_ == "backward":
                location = _locate(var.op, call, project)
                if (
                    location.span
                    and not location.library
                    and location.called in ("where", "_where")
                ):
                    return Related(
                        location.span,
                        "this `where` hides the value, and sends a gradient of 0 back",
                    )
    return None


def _describe_step(
    step: TrailStep, birth: Birth, born_at: Span, project: Project
) -> Related | None:
    span = _locate(step.op, step.call, project).span
    if span is None:
        return None
    later = (
        step.call.function
        and step.call.number != birth.call.number
        and step.call.function == birth.call.function
    )
    when = f", in call {step.call.number}" if later else ""
    backward = " in the backward pass" if _phase(step.op, step.call).pass_ == "backward" else ""
    if step.op.name in propagation.ELEMENTWISE:
        operation = spell_operation(step.op.name, step.operands, step.op.params)
    else:
        operation = f"the infinity, in `{operation_name(step.op.name)}`,"
    if step.kind == "became NaN":
        return Related(span, f"{operation} became NaN here{backward}{when}")
    if any(operand == 0 for operand in step.operands):
        return Related(span, f"{operation} let it through here{backward}{when}")
    assert birth.op
    if span.line == born_at.line or _phase(birth.op, birth.call).pass_of_birth != "forward":
        return None
    return Related(span, f"it entered the derivative here{when}")


def _describe_arrival(arrival: Arrival | None) -> Related | None:
    if arrival is None or arrival.span is None:
        return None
    if arrival.effect:
        return Related(arrival.span, f"it {arrival.effect}")
    if not arrival.function:
        return Related(arrival.span, "it came out here")
    path = f" in `{arrival.path}`" if arrival.path and arrival.path != "result" else ""
    like = f", which matches `{arrival.like}`" if arrival.like not in (None, arrival.path) else ""
    return Related(
        arrival.span, f"it came out of `{arrival.function}` here{path and ',' + path}{like}"
    )
