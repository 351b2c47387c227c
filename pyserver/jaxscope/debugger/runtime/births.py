"""The call stack and the variables at a place in a faulty call, found by running it once more."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from types import CodeType

import jax.numpy as jnp

from jaxscope.debugger.runtime import frames, gradients, lanes
from jaxscope.debugger.runtime.course import Choices, Instant
from jaxscope.debugger.runtime.frames import Frame
from jaxscope.debugger.runtime.options import options
from jaxscope.debugger.runtime.snapshot import Unavailable
from jaxscope.debugger.runtime.view import View
from jaxscope.engine import guard
from jaxscope.engine.ir import op_names, rewrite
from jaxscope.engine.ir.program import CannotExamine, Op, Program
from jaxscope.engine.ir.runner import Deadline
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.core import NameStackEntry
from jaxscope.engine.nans.origins import Birth
from jaxscope.engine.project import Project
from jaxscope.engine.taps.eager import Lanes
from jaxscope.engine.taps.labels import label_of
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

    @cached_property
    def instant(self) -> Instant:
        assert self.birth.op
        caller = self.birth.call.caller
        return Instant(self.birth.op, self.birth.iterations, caller.stack if caller else ())

    def pass_at(self, instant: Instant) -> str | None:
        if instant is self.instant:
            return self.finding.pass_
        return "backward" if instant.is_backward else "forward"

    @property
    def lane(self) -> tuple[int, ...]:
        moment = self.finding.moment
        return (*([] if moment.shard is None else [moment.shard]), *moment.lanes) if moment else ()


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
    """How many of its callers are those of the place."""
    is_earlier: bool


class Reruns:
    def __init__(self, project: Project, seconds: float) -> None:
        self._project, self._seconds = project, seconds

    def values(
        self, fault: Fault, instant: Instant, relatives: Iterable[Call], choices: Choices
    ) -> dict[Key, Value]:
        """What the taps in its frames held. One that is in doubt is left out. Adds to `choices`."""
        limits = Limits(Deadline(self._seconds))
        collector = _Collector(instant, choices, limits.deadline)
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
        is_forward = fault.pass_at(instant) == "forward"
        chosen = {key: _choose(each, is_forward) for key, each in collector.sightings.items()}
        return {key: value for key, value in chosen.items() if value is not None}


def _choose(sightings: list[_Sighting], is_forward: bool) -> list[Term] | None:
    """A function that JAX traced once has the same taps in each of its calls."""
    best = max(each.likeness for each in sightings)
    alike = [each for each in sightings if each.likeness == best]
    if len(alike) > 1 and is_forward:
        alike = [each for each in alike if each.is_earlier][-1:]
    return alike[0].terms if len(alike) == 1 else None


class _Collector(rewrite.EagerRule):
    def __init__(self, instant: Instant, choices: Choices, deadline: Deadline) -> None:
        super().__init__(deadline.check)
        self._instant, self._choices, self._statements = instant, choices, instant.statements
        self._wanted = {tap for s in self._statements for tap in s.before.taps | s.after.taps}
        self._outer: tuple[NameStackEntry, ...] = ()
        self._has_passed = False
        self.sightings: dict[Key, list[_Sighting]] = {}

    def collect(self, call: Call, arguments: list[Value]) -> None:
        self._outer = call.source.name_stack.stack
        rewrite.rewrite(call.function.program, reruns.off_devices(call, arguments), self)

    def is_on_the_way(self) -> bool:
        return tuple(self.iterations) == self._instant.iterations[: len(self.iterations)]

    def ran(self, op: Op, inputs: list[Value], outputs: list[Value]) -> None:
        self._has_passed |= op is self._instant.op and self.is_on_the_way()

    def iterate(self, op: Op, iteration: rewrite.LoopState) -> list[Value]:
        """Every iteration but the instant's runs compiled."""
        self._choices.lengths[op, tuple(self.iterations[:-1])] = iteration.number + 1
        if not self.is_on_the_way():
            outputs = rewrite.run_compiled(op.bodies[-1], iteration.inputs)
            if outputs is not None:
                return outputs
        return super().iterate(op, iteration)

    def branch(self, op: Op, taken: Program, inputs: list[Value]) -> list[Value]:
        self._choices.branches[op, tuple(self.iterations)] = taken
        return super().branch(op, taken, inputs)

    def observe(self, op: Op, inputs: list[Value]) -> None:
        tap = op.params["tap"]
        if tap in self._wanted and self.is_on_the_way():
            pairs = zip(Instant(op, (), self._outer).statements, self._statements)
            likeness = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], pairs))
            lanes = op.params.get("lanes") or [()]
            terms: list[Term] = list(zip(inputs, lanes))
            sighting = _Sighting(terms, likeness, not self._has_passed)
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


def view_of(fault: Fault, instant: Instant, found: dict[Key, Value], project: Project) -> View:
    values: Value = _Values(found, fault.lane)
    finding, statements, pass_ = fault.finding, instant.statements, fault.pass_at(instant)
    is_forward = pass_ == "forward"
    stack = []
    for statement in reversed(statements):
        # In a derivative, the statement's own result is there to see.
        variables = statement.before if is_forward else statement.after
        rebuilt = {name: each.rebuild(values) for name, each in variables.values.items()}
        stack.append(Frame(statement.code, statement.line, statement.globals, rebuilt))
    code = _code_at_birth(fault, project) if instant is fault.instant else None
    if stack and code in (stack[0].f_code, None):
        stack[0].f_lineno = finding.span.line if code else stack[0].f_lineno
        if pass_ == "backward":
            layouts = statements[-1].after.layouts
            stack[0].show_gradients(gradients.assemble(layouts, values.gradient))
    elif code:
        stack.insert(0, frames.call_site(code, finding.span.line, "the line ran earlier"))
    else:
        raise LookupError("the birth is on none of the program's lines")
    moment, name = finding.moment, fault.birth.call.function or ""
    is_compiled = any(call.function.is_named for call, _ in fault.held)
    facts: dict[str, object] = {
        "name stack": op_names.of_place(instant.op.place, name)
        if is_compiled
        else marks.spell(instant.names),
        "pass": pass_,
        "call": fault.birth.call.number,
        "layer": label_of(instant.names).at(instant.iterations),
        "iteration": lanes.spell(instant.iterations),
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
