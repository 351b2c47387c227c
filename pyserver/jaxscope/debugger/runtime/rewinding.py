"""At a NaN: where each step leads within the faulty call, and what is to be seen there."""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterable

from jaxscope.debugger.runtime import editor_breakpoints, expressions
from jaxscope.debugger.runtime.births import Fault, Reruns, view_of
from jaxscope.debugger.runtime.course import Choices, Course, Instant, Iterations
from jaxscope.debugger.runtime.stopping import Step
from jaxscope.debugger.runtime.view import View
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Call

_SECONDS_FOR_CONDITIONS = 20


class Rewinder:
    def __init__(
        self, fault: Fault, relatives: set[Call], reruns: Reruns, project: Project
    ) -> None:
        self._fault, self._relatives, self._reruns, self._project = (
            fault,
            relatives,
            reruns,
            project,
        )
        self._choices, self._run_through = Choices(), set[Iterations]()
        held = (call for call, _ in fault.held if call.serial == fault.birth.call.serial)
        course = next((Course(call.function.program, self._choices_at) for call in held), None)
        can_step = course and course.has(fault.instant.op) and fault.instant.statements
        self._course = course if can_step else None

    def view(self, instant: Instant) -> View:
        found = self._reruns.values(self._fault, instant, self._relatives, self._choices)
        self._run_through.update(instant.iterations[:n] for n in range(len(instant.iterations) + 1))
        view = view_of(self._fault, instant, found, self._project)
        view.can_step_back = self._course is not None
        return view

    def follow(self, now: Instant, step: Step | None, is_back: bool) -> Instant | None:
        """No step means to go on to a breakpoint. None if that leads out of the call."""
        if (course := self._course) is None:
            return None
        birth, search = self._fault.instant, course.before if is_back else course.after
        is_derivative = self._fault.finding.pass_ == "backward"
        anchor = course.in_backward_pass(birth) if is_derivative else birth
        shown, now = now, anchor if now is birth else now
        if step:
            depth = len(now.statements)
            deepest = {Step.OVER: depth, Step.OUT: depth - 1, Step.INTO: math.inf}[step]
            found = search(now, lambda each: len(each.statements) <= deepest)
            return next(found, shown if is_back else None)
        if is_back:
            firsts = list(course.before(now, lambda each: len(each.statements) == 1))[-1:]
            return self._first_hit(course.before(now, _has_breakpoint)) or next(iter(firsts), shown)
        end = course.order_of(anchor)
        if now is anchor or course.order_of(now) > end:
            return None
        ahead = course.after(now, _has_breakpoint)
        return (
            self._first_hit(itertools.takewhile(lambda i: course.order_of(i) <= end, ahead))
            or birth
        )

    def _first_hit(self, instants: Iterable[Instant]) -> Instant | None:
        deadline = time.monotonic() + _SECONDS_FOR_CONDITIONS
        for instant in itertools.takewhile(lambda _: time.monotonic() < deadline, instants):
            (found,) = _breakpoints_at(instant)
            if not found.condition or found.holds(
                expressions.namespace_of(self.view(instant).frames[0])
            ):
                return instant
        return None

    def _choices_at(self, instant: Instant) -> Choices:
        if instant.iterations not in self._run_through:
            self._reruns.values(
                self._fault, dataclasses.replace(instant, depth=0), (), self._choices
            )
            self._run_through.add(instant.iterations)
        return self._choices


def _breakpoints_at(instant: Instant) -> list[editor_breakpoints.Breakpoint]:
    run = instant.statements[-1]
    found = editor_breakpoints.in_file(run.code.co_filename).get(run.line)
    is_stop = (
        found
        and not (found.log_expression or found.hit_condition)
        and found.applies(run.code, instant.is_backward)
    )
    return [found] if found and is_stop else []


def _has_breakpoint(instant: Instant) -> bool:
    return bool(_breakpoints_at(instant))
