"""Break on NaN: has the watcher look at a NaN as soon as it comes out, and stops at its birth."""

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Sequence
from types import FrameType

import jax

from jaxscope.debugger.runtime import (
    console,
    editor_breakpoints,
    frames,
    statement_marks,
    stepping,
    stopping,
)
from jaxscope.debugger.runtime.arrival import leave_traced_code
from jaxscope.debugger.runtime.births import Fault, Reruns, note_eager_value
from jaxscope.debugger.runtime.course import Instant
from jaxscope.debugger.runtime.frames import Frame
from jaxscope.debugger.runtime.options import options
from jaxscope.debugger.runtime.rewinding import Rewinder
from jaxscope.debugger.runtime.stopping import Step
from jaxscope.debugger.runtime.view import View
from jaxscope.engine import guard
from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import is_inexact
from jaxscope.engine.jax_internals import isolation, jax_frames, marks, tap_primitives
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.nans.origins import Birth
from jaxscope.engine.project import Project
from jaxscope.engine.stops import gradient_stops
from jaxscope.engine.taps import tapping
from jaxscope.engine.watch.arrays import count_non_finite
from jaxscope.engine.watch.examiner import USUAL_SECONDS
from jaxscope.engine.watch.records import Call, Function, Held, Value
from jaxscope.engine.watch.watcher import Watcher
from jaxscope.model.findings import Finding
from jaxscope.source.settings import Settings

_BREAKING = "cannot break on NaN"
_MAX_EAGER_STACKS = 32


def install(watcher: Watcher, project: Project, settings: Settings) -> None:
    _NanBreakpoint(watcher, project, settings.examine_seconds or USUAL_SECONDS).install()
    tapping.on_observe.append(statement_marks.note_tap)
    tap_primitives.on_concrete.append(note_eager_value)


class _NanBreakpoint:
    """Runs on the program's own threads."""

    def __init__(self, watcher: Watcher, project: Project, seconds: float) -> None:
        self._watcher, self._project = watcher, project
        self._waiting: collections.deque[Fault] = collections.deque()
        self._replays = Reruns(project, seconds)
        self._printed = 0
        self._stopped_at: set[tuple[str, int]] = set()
        self._eager_stacks: dict[int, list[Frame]] = {}
        """By the serial of an eager operation that made a NaN or an infinity."""
        self._eager_cotangents: list[weakref.ref[jax.Array]] = []
        self._residuals: dict[int, tuple[weakref.ref[jax.Array], Call]] = {}
        self._families: list[set[Call]] = []
        """In this backward pass, each call with the forward calls that fed it."""

    def install(self) -> None:
        events = self._watcher.events
        events.call_returned.append(self._on_return)
        events.array_read.append(lambda array: self._check([array], are_results=False))
        events.new_nan.append(self._on_new_nan)
        gradient_stops.on_pass_end.append(self._after_backward_pass)

    def _on_new_nan(self, birth: Birth, element: int, finding: Finding, held: list[Held]) -> None:
        """On the examiner's thread. The program's own will stop for it."""
        if options.nan:
            self._waiting.append(Fault(birth, element, finding, held))

    def _on_return(
        self, function: Function, arguments: list[Value], results: Sequence[jax.Array]
    ) -> None:
        editor_breakpoints.trace_again_if_due()
        if self._is_on():
            with warning_on_failure(_BREAKING):
                self._after_call(function, arguments, results)

    def _is_on(self) -> bool:
        is_watching = not self._watcher.ledger.is_stopped and not guard.thread.ours
        return options.nan and is_watching and console.editor_is_connected()

    def _after_call(
        self, function: Function, arguments: list[Value], results: Sequence[jax.Array]
    ) -> None:
        phase = phase_of(marks.current_source().name_stack.stack, "")
        if phase.pass_ == "backward":
            fed_by = {entry[1] for x in arguments if (entry := self._residuals.get(id(x)))}
            if fed_by and (call := self._call_with_variables(function, results)):
                self._families.append({call, *fed_by})
            # A later step of an eager backward pass may yet mask it.
            self._eager_cotangents += [weakref.ref(x) for x in results if type(x) is ArrayImpl]
        elif phase.differentiated:
            if call := self._call_with_variables(function, results):
                self._remember_residuals(call, results)
        else:
            # The result of a single eager operation has come out only once the program reads it.
            if not function.is_named:
                self._note_eager_birth(arguments, results)
            self._check(results if function.is_named else ())

    def _call_with_variables(self, function: Function, results: Sequence[jax.Array]) -> Call | None:
        calls = map(self._watcher.ledger.producer_of, results if function.sites else ())
        return next(filter(None, calls), None)

    def _after_backward_pass(self) -> None:
        results, self._eager_cotangents = self._eager_cotangents, []
        self._check([ref() for ref in results])
        self._families = []

    def _remember_residuals(self, call: Call, results: Sequence[jax.Array]) -> None:
        for result in results:
            if type(result) is ArrayImpl:
                forget = functools.partial(self._residuals.pop, id(result))
                self._residuals[id(result)] = weakref.ref(result, forget), call

    def _relatives(self, serial: int) -> set[Call]:
        """Under `grad` of `jit`, values are in one call and their gradients in another."""
        families = (f for f in self._families if any(call.serial == serial for call in f))
        return {call for family in families for call in family if call.serial != serial}

    def _check(self, arrays: Sequence[Value], are_results: bool = True) -> None:
        if not self._is_on():
            return
        with warning_on_failure(_BREAKING):
            with isolation.ours():
                tainted = [x for x in arrays if _count([x])[0]]
            printed = self._watcher.ledger.callbacks.sightings
            is_due = tainted or self._waiting or printed > self._printed
            if not is_due or not _may_wait(sys._getframe()):
                return
            self._printed = printed
            for array in tainted if are_results else ():
                self._watcher.reads.take_as_read(array)
            self._watcher.catch_up()
            while self._waiting:
                self._stop(self._waiting.popleft())

    def _stop(self, fault: Fault) -> None:
        span = fault.finding.span
        if (span.file, span.line) in self._stopped_at:
            return
        self._stopped_at.add((span.file, span.line))
        here, step = sys._getframe(), None
        with isolation.ours():
            relatives = self._relatives(fault.birth.call.serial)
            rewinder = Rewinder(fault, relatives, self._replays, self._project)
            instant: Instant | None = fault.instant
            while instant:
                step = self._show(fault, instant, rewinder.view(instant), here)
                is_back, stepping.is_back = stepping.is_back, False
                instant = (
                    rewinder.follow(instant, step, is_back)
                    if console.editor_is_connected()
                    else None
                )
        if step:
            leave_traced_code(here)

    def _show(self, fault: Fault, instant: Instant, view: View, here: FrameType) -> Step | None:
        shown = {frame.f_code for frame in view.frames}
        live = list(frames.stack(here))
        traced = len(frames.under_transformations(live))
        live = [f for n, f in enumerate(live) if n >= traced or f.f_code not in shown]
        frames.name_layers(view.frames, instant.names, instant.iterations)
        stack = [*view.frames, *frames.live(live, filter_frames=True)]
        if not instant.statements and (then := self._eager_stacks.get(fault.birth.call.serial)):
            stack = [*then]
        if instant is fault.instant:
            return stopping.stop(
                frames.link(stack, None), view, explanation=_explain(fault.finding)
            )
        return stopping.stop(frames.link(stack, None), view, "step")

    def _note_eager_birth(self, arguments: list[Value], results: Sequence[jax.Array]) -> None:
        """By the time that the program reads it, these frames may be gone."""
        with isolation.ours():
            nans, infs = _count(results)
            given = _count(arguments) if nans or infs else (0, 0)
        call = next(filter(None, map(self._watcher.ledger.producer_of, results)), None)
        if call and ((nans and not given[0]) or (infs and not any(given))):
            live = (f for f in frames.stack(sys._getframe()) if frames.is_shown(f.f_code, True))
            self._eager_stacks[call.serial] = list(map(frames.copy, live))
            if len(self._eager_stacks) > _MAX_EAGER_STACKS:
                del self._eager_stacks[next(iter(self._eager_stacks))]


def _may_wait(top: FrameType) -> bool:
    """In a callback, the watcher would be waiting for the very call that waits for us."""
    in_callback = any(frame.f_code in jax_frames.CALLBACKS for frame in frames.stack(top))
    return not in_callback and not stopping.is_evaluating(top)


def _count(arrays: Sequence[Value]) -> tuple[int, int]:
    """NaNs and infinities."""
    counts = [(0, 0)]
    for array in arrays:
        if type(array) is ArrayImpl and not array.is_deleted() and is_inexact(array):
            # If the call failed, the program learns that when it reads the result.
            with contextlib.suppress(RuntimeError):
                counts.append(count_non_finite(array))
    return sum(nans for nans, _ in counts), sum(infs for _, infs in counts)


def _explain(finding: Finding) -> str:
    related = (f"{r.span.file}:{r.span.line}: {r.message}" for r in finding.related)
    notes = (f"note: {note}" for note in (finding.label, *finding.notes, *related) if note)
    return "\n".join(
        [finding.message, *notes, *([f"help: {finding.help}"] if finding.help else [])]
    )
