"""The call stack and the variables at a NaN's birth, found by running its call once more."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Sequence
from types import CodeType

import jax.numpy as jnp

from jaxscope.debugger.runtime import frames, gradients, lanes
from jaxscope.debugger.runtime.frames import Frame
from jaxscope.debugger.runtime.options import options
from jaxscope.debugger.runtime.snapshot import Unavailable
from jaxscope.debugger.runtime.statement_marks import StatementRun
from jaxscope.debugger.runtime.view import View
from jaxscope.engine import guard
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import CannotExamine, Op
from jaxscope.engine.ir.runner import Deadline
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.core import NameStackEntry
from jaxscope.engine.nans.origins import Birth
from jaxscope.engine.project import Project
from jaxscope.engine.taps.eager import Lanes
from jaxscope.engine.taps.tap import Tap
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.records import Call, Held, Value
from jaxscope.engine.watch.reruns import precision_of
from jaxscope.engine.watch.resources import Limits, attempt
from jaxscope.engine.watch.roll_forward import RollForward
from jaxscope.model.findings import Finding

Key = tuple[Tap, bool]
"""A tap, and whether its gradient is meant."""


@dataclasses.dataclass(frozen=True)
class Fault:
    birth: Birth
    element: int
    finding: Finding
    held: Sequence[Held] = ()
    """The call that gave birth, with its arguments, if it has variables."""

    @property
    def name_stack(self) -> tuple[NameStackEntry, ...]:
        assert self.birth.op
        caller = self.birth.call.caller
        return (caller.stack if caller else ()) + self.birth.op.place.full_stack

    @property
    def lane(self) -> tuple[int, ...]:
        moment = self.finding.moment
        return (*([] if moment.shard is None else [moment.shard]), *moment.lanes) if moment else ()


def _statements(name_stack: Sequence[NameStackEntry]) -> list[StatementRun]:
    """Outermost first. JAX repeats parts of a name stack when it transposes."""
    return list({e.owner: e for e in name_stack if isinstance(e, StatementRun)}.values())


Term = tuple[Value, Lanes]
"""An array, and the axis of each `vmap` in it, innermost first."""

_eager: weakref.WeakKeyDictionary[Tap, dict[bool, tuple[object, list[Term]]]]
_eager = weakref.WeakKeyDictionary()


def note_eager_value(
    array: Value, taps: Sequence[Tap], transposition: object, lanes: Lanes
) -> None:
    for tap in taps if options.nan and not guard.thread.ours else ():
        seen, is_gradient = _eager.setdefault(tap, {}), bool(transposition)
        if not is_gradient or seen.get(True, (None,))[0] is not transposition:
            seen[is_gradient] = transposition, []
        seen[is_gradient][1].append((array, lanes))


@dataclasses.dataclass(frozen=True)
class _Sighting:
    terms: list[Term]
    likeness: int
    """How many of its callers are the birth's."""
    is_before_birth: bool


class Reruns:
    def __init__(self, project: Project, seconds: float) -> None:
        self._project, self._seconds = project, seconds

    def values(self, fault: Fault, relatives: Iterable[Call]) -> dict[Key, Value]:
        """What the taps in the birth's frames held. One that is in doubt is left out."""
        limits = Limits(Deadline(self._seconds))
        collector = _Collector(fault, limits.deadline)
        held = list(fault.held)
        for call in relatives:
            with contextlib.suppress(CannotExamine):
                held.append(
                    (
                        call,
                        attempt(
                            lambda call=call: RollForward(self._project, limits).arguments(call)
                        ),
                    )
                )
        try:
            for call, arguments in sorted(held, key=lambda pair: pair[0].serial):
                with precision_of(call.function):
                    attempt(lambda pair=(call, arguments): collector.collect(*pair))
        except CannotExamine:
            return {}
        is_forward = fault.finding.pass_ == "forward"
        chosen = {key: _choose(each, is_forward) for key, each in collector.sightings.items()}
        return {key: value for key, value in chosen.items() if value is not None}


def _choose(sightings: list[_Sighting], is_forward: bool) -> list[Term] | None:
    """A function that JAX traced once has the same taps in each of its calls."""
    best = max(each.likeness for each in sightings)
    alike = [each for each in sightings if each.likeness == best]
    if len(alike) > 1 and is_forward:
        alike = [each for each in alike if each.is_before_birth][-1:]
    return alike[0].terms if len(alike) == 1 else None


class _Collector(rewrite.EagerRule):
    def __init__(self, fault: Fault, deadline: Deadline) -> None:
        super().__init__(deadline.check)
        self._fault, self._statements = fault, _statements(fault.name_stack)
        self._wanted = {tap for s in self._statements for tap in s.before.taps | s.after.taps}
        self._outer: tuple[NameStackEntry, ...] = ()
        self._is_born = False
        self.sightings: dict[Key, list[_Sighting]] = {}

    def collect(self, call: Call, arguments: list[Value]) -> None:
        self._outer = call.source.name_stack.stack
        rewrite.rewrite(call.function.program, reruns.off_devices(call, arguments), self)

    def is_on_the_way(self) -> bool:
        return tuple(self.iterations) == self._fault.birth.iterations[: len(self.iterations)]

    def ran(self, op: Op, inputs: list[Value], outputs: list[Value]) -> None:
        self._is_born |= op is self._fault.birth.op and self.is_on_the_way()

    def iterate(self, op: Op, iteration: rewrite.LoopState) -> list[Value]:
        """Every iteration but the birth's runs compiled."""
        if not self.is_on_the_way():
            outputs = rewrite.run_compiled(op.bodies[-1], iteration.inputs)
            if outputs is not None:
                return outputs
        return super().iterate(op, iteration)

    def observe(self, op: Op, inputs: list[Value]) -> None:
        tap = op.params["tap"]
        if tap in self._wanted and self.is_on_the_way():
            pairs = zip(_statements(self._outer + op.place.full_stack), self._statements)
            likeness = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))
            lanes = op.params.get("lanes") or [()]
            terms: list[Term] = list(zip(inputs, lanes))
            sighting = _Sighting(terms, likeness, not self._is_born)
            self.sightings.setdefault((tap, op.params["is_gradient"]), []).append(sighting)


class _Values:
    """What snapshots are rebuilt from: each tap's array, in the birth's lane if that is known."""

    def __init__(self, found: dict[Key, Value], lane: tuple[int, ...]) -> None:
        self._found, self._lane = found, lane

    def __getitem__(self, tap: Tap | None) -> Value:
        value = self._find(tap, False) if tap else None
        return Unavailable("it was not kept") if value is None else value

    def gradient(self, tap: Tap) -> Value | None:
        return self._find(tap, True)

    def _find(self, tap: Tap, is_gradient: bool) -> Value | None:
        eager = _eager.get(tap, {}).get(is_gradient, (None, None))[1]
        terms = self._found.get((tap, is_gradient)) or eager
        if not terms:
            return None
        arrays = [self._in_lane(array, axes) for array, axes in terms]
        return sum(arrays[1:], arrays[0])

    def _in_lane(self, array: Value, axes: Sequence[int | None]) -> Value:
        array = rewrite.lanes_first(jnp.asarray(array), axes, jnp)
        if len(axes) != len(self._lane):
            return array
        return array[tuple(i if size > 1 else 0 for i, size in zip(self._lane, array.shape))]


def view_of(fault: Fault, found: dict[Key, Value], project: Project) -> View:
    values: Value = _Values(found, fault.lane)
    finding, statements = fault.finding, _statements(fault.name_stack)
    is_forward = finding.pass_ == "forward"
    stack = []
    for statement in reversed(statements):
        # In a derivative, the statement's own result is there to see.
        variables = statement.before if is_forward else statement.after
        rebuilt = {name: each.rebuild(values) for name, each in variables.values.items()}
        stack.append(Frame(statement.code, statement.line, statement.globals, rebuilt))
    code = _code_at_birth(fault, project)
    if stack and code in (stack[0].f_code, None):
        stack[0].f_lineno = finding.span.line if code else stack[0].f_lineno
        if finding.pass_ == "backward":
            layouts = statements[-1].after.layouts
            stack[0].show_gradients(gradients.assemble(layouts, values.gradient))
    elif code:
        stack.insert(0, frames.call_site(code, finding.span.line, "the line ran earlier"))
    else:
        raise LookupError("the birth is on none of the program's lines")
    moment = finding.moment
    facts: dict[str, object] = {
        "name stack": marks.spell(fault.name_stack),
        "pass": finding.pass_,
        "call": fault.birth.call.number,
        "layer": moment and moment.layer,
        "iteration": lanes.spell(fault.birth.iterations),
        "lane of the NaN": lanes.spell(moment.lanes) if moment else None,
        "shard": str(moment.shard) if moment and moment.shard is not None else None,
    }
    return View(lambda _: stack, facts)


def _code_at_birth(fault: Fault, project: Project) -> CodeType | None:
    assert fault.birth.op
    caller, span = fault.birth.call.caller, fault.finding.span
    places = fault.birth.op.place.all_frames(), caller.frames() if caller else ()
    codes = (code for code, _ in itertools.chain(*places))
    return next((c for c in codes if project.display(c.co_filename) == span.file), None)
