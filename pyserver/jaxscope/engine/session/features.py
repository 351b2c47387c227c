"""Putting the features together around the watcher, and patching JAX for them."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from jaxscope.engine import guard
from jaxscope.engine.capture.capturing import Captures
from jaxscope.engine.capture.invocations import Invocations
from jaxscope.engine.checks.impure.check import ImpureCheck
from jaxscope.engine.checks.registry import Checks
from jaxscope.engine.history.eager_gains import EagerGains
from jaxscope.engine.history.samples import Samples
from jaxscope.engine.hover.programs import Programs
from jaxscope.engine.ir import structure
from jaxscope.engine.jax_internals import (
    callbacks,
    calls,
    distributions,
    early_work,
    entries,
    isolation,
    marks,
    tap_primitives,
    traces,
    transfers,
)
from jaxscope.engine.project import Project
from jaxscope.engine.taps import frame_events, hooks
from jaxscope.engine.taps.eager import Concrete, EagerValues, Lanes
from jaxscope.engine.taps.tap import Tap
from jaxscope.engine.taps.tapper import Tapper
from jaxscope.engine.taps.value_table import ValueTable
from jaxscope.engine.watch.records import Function, Held
from jaxscope.engine.watch.watcher import Watcher
from jaxscope.model.findings import Finding
from jaxscope.model.outcomes import no_statistics
from jaxscope.model.runs import Run
from jaxscope.source.settings import Settings

_ON_DEMAND = ". The call is saved, so `jaxscope report --values` can compute them now"


class Features:
    """The only place that knows both the watcher and its listeners."""

    def __init__(
        self, project: Project, settings: Settings, trace_twice: bool, is_replay: bool
    ) -> None:
        self.trace_twice = trace_twice
        self._has_news = False
        self._tapper = Tapper(project)
        self._invocations = Invocations(project)
        self.watcher = watcher = Watcher(
            project, settings, self._tapper.latest_eager_call, self._invocations.of
        )
        self.values = values = ValueTable()
        self.captures = captures = Captures(project, self._invocations, settings)
        self._checks = checks = Checks(
            project, watcher.findings, lambda: self.trace_twice, is_replay, captures.note_finding
        )
        self.samples = Samples(
            project, settings, watcher, values, checks, captures.note_sample, captures.note_finding
        )
        self._eager_values = EagerValues(values, self.samples.recorder.timelines.note_eager)
        self._eager_gains = EagerGains(project, settings, watcher, values, captures.note_finding)
        self._programs = Programs(project)
        self._impure = ImpureCheck(project, self._reporter, lambda: self.trace_twice)
        self._impure.is_urgent = lambda: watcher.waits_for_origins
        self._listen()

    def _listen(self) -> None:
        events, samples = self.watcher.events, self.samples
        events.new_function.append(self._note_template)
        events.sample_due.append(samples.recorder.sampler.offer)
        events.uncaught_error.append(self._checks.on_error)
        events.program_ended.append(samples.note_end)
        events.can_afford_samples.append(samples.can_afford)
        events.window_closed.append(samples.note_window)
        events.examination_queued.append(samples.recorder.hold_lead_up)
        events.births_found.append(self.captures.note_births)
        events.faults_changed.append(self._show_fault)
        events.joint_samples_due.append(samples.examine_jointly)
        events.idle.append(self._use_idle_time)
        events.settling.append(self._settle)
        events.settling.append(lambda _: self._impure.wait())
        events.restart.append(self._restart)

    def start(self) -> None:
        watcher = self.watcher
        marks.hide_our_frames()
        isolation.install()
        self._programs.start()
        with guard.guarded("telling passes and lanes apart"):
            marks.install(structure.runs_jaxprs)
            distributions.install()
        hooks.install(
            frame_events.Both(self._tapper, self._impure.observer), self._hold_eager_value
        )
        with guard.guarded(traces.FEATURE):
            self._impure.observer.install()
            watcher.events.new_function.append(self._impure.adopt)
        watcher.start_threads()
        calls.install(watcher.ledger)
        transfers.install(watcher.reads)
        with guard.guarded(callbacks.FEATURE):
            callbacks.install(watcher.ledger.callbacks)
        with guard.guarded(entries.FEATURE):
            entries.install()
            entries.listen(self._invocations)
        watcher.events.new_function.append(self._checks.on_function)
        self._checks.start()
        with guard.guarded("watching functions that were compiled earlier"):
            early_work.adopt()

    def with_results(self, run: Run) -> Run:
        signatures = list(self._tapper.signatures.values())
        return replace(
            run,
            calls=self.watcher.ledger.serial,
            values=tuple(self.values.listed()),
            signatures=tuple(itertools.chain.from_iterable(signatures)),
            programs=self._programs.listed(),
            compiled=self._checks.compilations.listed(),
            timelines=self.samples.recorder.timelines.listed(),
            deferred=dict(self.samples.deferred),
        )

    def notices(self) -> list[str]:
        """What was left out, though every result was checked."""
        failures, saved = self.samples.failures.items(), self.samples.deferred
        own = [no_statistics(name) + why + _ON_DEMAND * (name in saved) for name, why in failures]
        own += self._impure.notices() if self.watcher.alerts.has_ended else []
        return [*own, *self.watcher.notices()]

    def _note_template(self, function: Function) -> None:
        function.template = self._invocations.template_of(function.jaxpr)

    def _reporter(self) -> Callable[[Finding], None]:
        """For findings about the call under way, from any thread. The examiner's stores them."""
        serial = self.watcher.ledger.serial

        def report(finding: Finding) -> None:
            if self.watcher.findings.add(finding, (serial, 0)):
                self._has_news = True

        return report

    def _hold_eager_value(
        self,
        array: Concrete,
        taps: tuple[Tap, ...],
        transposition: object,
        lanes: Lanes,
    ) -> None:
        ledger = self.watcher.ledger
        if not guard.thread.ours and not ledger.is_stopped:
            with guard.guarded(tap_primitives.FEATURE):
                self._eager_values.hold(array, ledger.serial, taps, transposition, lanes)
                if transposition:
                    self._eager_gains.note_term(array, taps, lanes)
                else:
                    self._eager_gains.end_recording()

    def _show_fault(self, findings: tuple[Finding, ...], faulty: Held | None) -> None:
        """Have the hints come from the call that gave birth to the first fault."""
        self._eager_values.read_pending()
        self._eager_values.frozen = any(finding.severity == "error" for finding in findings)
        if serial := self.watcher.faults.first_error:
            self._eager_values.show_call_around(serial)
        if faulty:
            moments = (f.moment for f in findings if f.moment and f.moment.call == faulty[0].number)
            iterations = next((moment.iterations for moment in moments), ())
            self.samples.note_faulty(*faulty, iterations[0] if iterations else None)

    def _use_idle_time(self) -> bool:
        self.captures.tend()
        has_news, self._has_news = self._has_news, False
        has_news |= self._programs.digest() | self._checks.poll()
        if self.watcher.is_settling:
            return has_news
        if has_news:
            # The statistics may take seconds, for which a finding must not wait.
            self.watcher.events.changed.emit()
        has_values = self._eager_values.read_pending() | self.samples.use_idle_time()
        if has_values:
            self._eager_gains.examine_pending()
        return has_values

    def _settle(self, is_last: bool) -> None:
        self._checks.poll(is_last=True)
        self._programs.digest()
        self._eager_values.read_pending()
        self.samples.finish(is_thrifty=not is_last)
        self.captures.tend(is_last=is_last)
        self._eager_gains.end_recording()
        self._eager_gains.examine_pending()

    def _restart(self) -> None:
        for part in (self._tapper, self._eager_values, self.samples, self.captures, self._checks):
            part.restart()
        self._impure.restart()
