"""Blow-up and vanishing in a backward pass that runs eagerly, as one small call after another."""

import contextlib
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxscope.engine.gradients import explanation, gains, slopes
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.ir.rewrite import lanes_first
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.core import AbstractValue
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.taps.eager import Concrete, Lanes
from jaxscope.engine.taps.summaries import PartialSummary
from jaxscope.engine.taps.tap import Tap, Variable
from jaxscope.engine.taps.value_table import ValueTable
from jaxscope.engine.watch.arrays import HostShards, to_host
from jaxscope.engine.watch.jaxpr_facts import type_of
from jaxscope.engine.watch.records import Call, Sample, Value
from jaxscope.engine.watch.reruns import precision_of
from jaxscope.engine.watch.resources import attempt
from jaxscope.engine.watch.watcher import Watcher
from jaxscope.model.findings import Finding
from jaxscope.source.settings import Settings

_MAX_WAITING_PASSES = 4


@dataclass
class _BackwardPass:
    thread: int
    calls: list[tuple[Call, list[Value], Sequence[jax.Array]]] = field(default_factory=list)
    terms: dict[Tap, list[tuple[Concrete, Lanes]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """Each term of each gradient, with the axes of its lanes."""
    held_bytes: int = 0


class EagerGains:
    def __init__(
        self,
        project: Project,
        settings: Settings,
        watcher: Watcher,
        values: ValueTable,
        on_finding: Callable[[Sample, Finding], None],
    ) -> None:
        self._project, self._values, self._findings = project, values, watcher.findings
        self._max_bytes = settings.hold_bytes // _MAX_WAITING_PASSES
        self._examiner, self._on_finding = watcher.examiner, on_finding
        self._call_recorded = watcher.events.call_recorded
        self.recording: _BackwardPass | None = None
        self._recorded: deque[_BackwardPass] = deque()
        self._followed: set[tuple[Variable, str, str]] = set()
        """Of the suspects that are not extreme, which are followed only once."""

    def note_term(self, array: Concrete, taps: tuple[Tap, ...], lanes: Lanes) -> None:
        """Only a tapped pass has terms, so the first of them starts the recording."""
        # A program with no eager gradient pays nothing for each call.
        if self._note_call not in self._call_recorded:
            self._call_recorded.append(self._note_call)
        backward = self.recording = self.recording or _BackwardPass(threading.get_ident())
        if backward.thread == threading.get_ident() and backward.held_bytes <= self._max_bytes:
            for tap in taps:
                backward.terms[tap].append((array, lanes))

    def _note_call(self, call: Call, arguments: list[Value], results: Sequence[jax.Array]) -> None:
        backward = self.recording
        if backward is None or backward.thread != threading.get_ident():
            return
        if phase_of(call.source.name_stack.stack, "").pass_ != "backward":
            self.end_recording()
        elif backward.held_bytes <= self._max_bytes:
            backward.held_bytes += sum(getattr(x, "nbytes", 0) for x in (*arguments, *results))
            backward.calls.append((call, arguments, results))

    def end_recording(self) -> None:
        backward, self.recording = self.recording, None
        is_whole = backward and backward.calls and backward.held_bytes <= self._max_bytes
        if backward and is_whole and len(self._recorded) < _MAX_WAITING_PASSES:
            self._recorded.append(backward)

    def examine_pending(self) -> None:
        """Call this once the table has the values of the same passes."""
        while self._recorded:
            backward = self._recorded.popleft()
            with contextlib.suppress(CannotExamine):
                attempt(lambda backward=backward: self._examine(backward))

    def _examine(self, backward: _BackwardPass) -> None:
        observations = []
        for tap, terms in backward.terms.items():
            hosts = [(to_host(array), lanes) for array, lanes in terms]
            if any(host is None or type(host) is HostShards for host, _ in hosts):
                return
            with np.errstate(all="ignore"):
                total = sum(lanes_first(np.asarray(host), lanes, np) for host, lanes in hosts)
            observations.append((tap, True, PartialSummary.of(total)))
        for suspect in gains.find_suspects(observations, self._values.magnitude):
            if not (suspect.is_extreme or self._may_be_one_op(backward, suspect)):
                continue
            last = backward.calls[-1][0]
            info = CallInfo(None, last.name, last.number, last.serial)
            paths = self._paths(backward, suspect.sizes)
            finding = explanation.explain(suspect, paths, info, self._project)
            if finding and self._findings.add(finding, (info.serial, 0), follows="its function"):
                self._on_finding(Sample(last, info, []), finding)

    def _may_be_one_op(self, backward: _BackwardPass, suspect: gains.Suspect) -> bool:
        key = suspect.tap.binding.variable, suspect.tap.path, suspect.code
        if key in self._followed:
            return False
        self._followed.add(key)
        test = slopes.may_have_pole if suspect.code == "blowup" else slopes.unit_of
        for call, _, _ in backward.calls:
            with precision_of(call.function):
                if any(test(op, call.info()) for op in call.function.program.walk()):
                    return True
        return False

    def _paths(self, backward: _BackwardPass, taps: Collection[Tap]) -> dict[Tap, gains.Path]:
        runner = Runner(self._examiner.limits().deadline)
        seed = next(iter(backward.terms.values()))[0][0]
        size = gains.largest(seed if isinstance(seed, jax.Array) else np.asarray(seed))
        paths = {id(seed): gains.Path(size)}
        for call, arguments, results in backward.calls:
            function = call.function
            with precision_of(function):
                arrays = [
                    jaxprs.as_argument(_as_array(x, aval), aval)
                    for x, aval in zip(arguments, function.in_avals)
                ]
                given = [paths.get(id(x)) for x in arguments]
                found = gains.paths_through(function.program, arrays, given, call.info(), runner)
            paths.update((id(y), path) for y, path in zip(results, found) if path)
        return {
            tap: path
            for tap in taps
            if (path := gains.strongest(paths.get(id(x)) for x, _ in backward.terms[tap]))
        }


def _as_array(value: Value, aval: AbstractValue) -> Value:
    is_number = isinstance(value, int | float | complex)
    return np.asarray(value, type_of(aval)[1]) if is_number else value
