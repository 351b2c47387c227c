"""Putting the hooks in place, and running the two threads behind them.

The checker's thread is quick, and frees what the ledger holds. The examiner's may take seconds.
"""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jaxscope.engine import guard
from jaxscope.engine.capture.capturing import Captures
from jaxscope.engine.checks.border import Border
from jaxscope.engine.checks.impure.running import Purity
from jaxscope.engine.history import sampler
from jaxscope.engine.history.eager_gains import EagerGains
from jaxscope.engine.history.samples import Samples
from jaxscope.engine.hover.programs import Programs
from jaxscope.engine.ir.running import OutOfTime
from jaxscope.engine.jax_internals import (
    callbacks,
    calls,
    distributions,
    early_work,
    entries,
    isolation,
    marks,
    tap_primitives,
    tap_removal,
    tapping,
    traces,
    transfers,
)
from jaxscope.engine.jax_internals.distributed import Peers
from jaxscope.engine.project import Project
from jaxscope.engine.taps import frame_events, tap_self_test, tap_transposition
from jaxscope.engine.taps.board import Board
from jaxscope.engine.taps.eager import EagerValues
from jaxscope.engine.taps.tapper import Tapper
from jaxscope.engine.watch import jobs
from jaxscope.engine.watch.alerts import Alerts
from jaxscope.engine.watch.checker import Checker
from jaxscope.engine.watch.examinations import Examinations
from jaxscope.engine.watch.examiner import TICK_SECONDS, USUAL_SECONDS, Examiner, Job
from jaxscope.engine.watch.faults import Faults, Held
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.leaving import exit_safely_beside
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.numbering import Numbering
from jaxscope.engine.watch.reads import Reads
from jaxscope.engine.watch.records import Slot, Window
from jaxscope.engine.watch.resources import Budget, progress
from jaxscope.engine.watch.sinks import Sinks
from jaxscope.model.findings import Finding
from jaxscope.model.runs import Signature
from jaxscope.source.settings import Settings

_WINDOW_SECONDS = 0.6
_STATISTICS_PATIENCE_SECONDS = 1.0
"""If the last statistics take longer, the findings are given out ahead of them."""
_SECONDS_FOR_STEPS = 1800.0
"""At a meeting, for the steps that the program has launched, and would wait for itself."""
_SECONDS_TO_END_JOB = 240.0
"""The first process to end waits 300 s for the others, and then aborts them all."""
_SECONDS_FOR_PEERS_AFTER_ERROR = 10.0


class Watcher:
    def __init__(
        self,
        project: Project,
        settings: Settings,
        on_change: Callable[[], object],
        trace_twice: bool = False,
    ) -> None:
        self.trace_twice = trace_twice
        self._on_change = on_change
        self.waits_for_origins = False
        """Whether the program stands still while a NaN that it has met is examined."""
        self._pausing = Budget(allowance=10.0, share=0.02)
        self.alerts = Alerts(project, on_change, self._ask_to_pause)
        self._to_check: queue.SimpleQueue[Window | Slot | Job] = queue.SimpleQueue()
        self._job: jobs.Job | None = None
        self._told: tuple[Finding, ...] = ()
        self.gaps: list[str] = []
        """What was left unchecked at the end."""
        self._stopped = self._at_exit = self._has_died = self._has_news = False
        self._threads: list[threading.Thread] = []
        max_bytes = settings.hold_bytes
        self._tapper = Tapper(project)
        self._numbering = numbering = Numbering(project, self._tapper.latest_eager_call)
        self.ledger = Ledger(project, numbering, max_bytes, self._to_check.put)
        self._examiner = examiner = Examiner(
            settings.examine_seconds, self.ledger.turns, self._use_idle_time
        )
        self.ledger.large.is_examiner_busy = lambda: examiner.is_busy
        self.reads = Reads(self.ledger, project)
        self.reads.on_nan = self._hurry
        self.ledger.callbacks.on_nan = self._note_handed
        self.board = Board()
        self.programs = Programs(project)
        self.eager_values = EagerValues(self.board)
        self.findings = Findings(project, settings)
        self._checker = Checker(self.ledger, max_bytes, self._queue_examination)
        self.captures = captures = Captures(project, self.ledger.invocations, settings)
        self._eager_gains = EagerGains(
            project, self.board, self.findings, settings, examiner, captures.note_gradient
        )
        self.faults = Faults(project, self.findings, examiner, captures.note_births)
        self.faults.on_conclusion = self._after_examination
        self.sinks = Sinks(project, self.faults, examiner, self.ledger.callbacks)
        self._examinations = Examinations(
            examiner, self.faults, self.sinks, self.alerts, max_bytes // 4
        )
        self.samples = Samples(
            project,
            self.ledger,
            self.board,
            self.findings,
            settings,
            examiner,
            self.sinks,
            on_checker=self._to_check.put,
            on_sample=captures.note_sample,
            on_finding=captures.note_gradient,
        )
        self.border = Border(project, self.ledger, self.findings, lambda: self.trace_twice)
        self._purity = Purity(project, self.report, lambda: self.trace_twice)

    def start(self) -> None:
        marks.hide_our_frames()
        isolation.install()
        self.programs.start()
        with guard.guarded("telling passes and lanes apart"):
            marks.install()
            distributions.install()
        with guard.guarded(tap_primitives.FEATURE):
            tap_removal.install()
            tap_transposition.install()
            tap_primitives.on_concrete.append(self._hold)
            followers = frame_events.Both(self._tapper, self._purity.observer)
            tapping.install(frame_events.follow(followers))
            tap_self_test.run()
        with guard.guarded(traces.FEATURE):
            self._purity.observer.install()
            self.ledger.on_function.append(self._purity.adopt)
        self.start_threads()
        calls.install(self.ledger)
        transfers.install(self.reads)
        with guard.guarded(callbacks.FEATURE):
            callbacks.install(self.ledger.callbacks)
        with guard.guarded(entries.FEATURE):
            entries.install()
            entries.listen(self.ledger.invocations)
        self.border.start()
        with guard.guarded("watching functions that were compiled earlier"):
            early_work.adopt()

    def start_threads(self) -> None:
        """A forked child, which has none of them, calls this again."""
        loops = {"checker": self._check_forever, "examiner": self._examiner.run_forever}
        self._threads = [
            threading.Thread(target=loop, name=f"jaxscope {name}", daemon=True)
            for name, loop in loops.items()
        ]
        for thread in self._threads:
            thread.start()

    def on_both_threads(self, job: Job) -> None:
        self._to_check.put(job)
        self._examiner.jobs.put(job)

    def join(self, peers: Peers) -> None:
        self._job = jobs.Job(
            peers,
            self.ledger,
            self._examiner,
            self.faults,
            self.samples,
            partial(self._check_all, seconds=_SECONDS_FOR_STEPS),
        )
        self.ledger.on_joint_call, self._checker.on_tainted = (
            self._job.note_call,
            self._job.note_tainted,
        )

    def signatures(self) -> tuple[Signature, ...]:
        return tuple(itertools.chain.from_iterable(list(self._tapper.signatures.values())))

    def report(self, finding: Finding) -> None:
        """Add a finding from any thread. The store is written on the examiner's."""
        if self.findings.add(finding, (self.ledger.serial, 0)):
            self._has_news = True

    def died_of(self, error: Exception) -> None:
        self._has_died = True
        # A comparison most often makes a mask, but not in `assert jnp.allclose(x, y)`.
        for array in self.ledger.compared if isinstance(error, AssertionError) else ():
            self.reads.take_as_read(array)
        self.border.died_of(error)

    def finish(self, on_findings: Callable[[], None] = lambda: None) -> None:
        """Check and examine all that is pending, then stop. The program is not watched again.

        `on_findings` is called if the statistics keep the report waiting.
        """
        self.samples.ended, self.alerts.has_ended = time.monotonic(), True
        if self._examinations.from_callback and self.ledger.under_way:
            # A callback that saw a NaN is ending the program.
            self.ledger.call_raised(*self.ledger.under_way, RuntimeError())
            self._has_died = True
        try:
            with self.ledger.turns.waiting():
                if self._finish_faults(0, is_last=True):
                    self._finish_statistics(on_findings)
        except KeyboardInterrupt:
            self._examiner.abandon()
            self._give_up("Ctrl+C was pressed")
            self.gaps.append("examining was interrupted, so the last calls are unchecked")
        self.report_alerts()
        self.ledger.is_stopped = self._stopped = self._examiner.is_stopped = True
        self._to_check.put(lambda: None)
        self._examiner.jobs.put(lambda: None)
        for thread in self._threads:
            # Only what was given up may still be under way.
            thread.join(TICK_SECONDS if self._examiner.is_abandoned or self.gaps else USUAL_SECONDS)
            if thread.is_alive():
                exit_safely_beside(thread)

    def report_alerts(self) -> None:
        """What will not be examined any more is reported as it stands."""
        self._examinations.from_callback = None
        for finding in self.alerts.take_open():
            if not _count_errors(self.findings.listed()):
                self.findings.add(finding, (self.ledger.serial, 0))

    def _finish_faults(self, survivors_since: int, is_last: bool) -> bool:
        if not self._check_all(lambda: self._reconsider_survivors(survivors_since)):
            self.gaps.append("the last calls had not finished, so they are unchecked")
            return False
        if self._job:
            patience = _SECONDS_FOR_PEERS_AFTER_ERROR if self._has_died else None
            self._job.meet(is_last, patience)
            self._examiner.end = (
                time.monotonic() + _SECONDS_TO_END_JOB if is_last else self._examiner.end
            )
        # The examiner may be busy with statistics, for which the findings need not wait.
        is_pending = self._examinations.pending or self.faults.has_deferred or self._has_died
        if is_pending and not self._examiner.wait_for(self._examine_last_faults):
            if is_last:
                self._examiner.abandon()
            self._give_up(str(OutOfTime()))
            return False
        return True

    def _give_up(self, reason: str) -> None:
        waiting = [slot for slots in list(self._examinations.pending) for slot in slots]
        self.faults.give_up([*waiting, *(self._job.unexamined() if self._job else ())], reason)
        if not all(self._examinations.pending):
            self.gaps.append(f"a NaN that is in no result was not examined: {reason}")

    def _finish_statistics(self, on_findings: Callable[[], None]) -> None:
        waiting = [on_findings]

        def meanwhile(seconds: float) -> None:
            if waiting and seconds > _STATISTICS_PATIENCE_SECONDS:
                waiting.pop()()

        try:
            reason = (
                None if self._examiner.wait_for(self._examine_last, meanwhile) else "time ran out"
            )
        except KeyboardInterrupt:
            reason = "Ctrl+C was pressed"
        if reason:
            self._examiner.abandon()
            self.samples.skipped = reason

    def catch_up(self) -> None:
        """Wait until every call so far has been checked, and examined if need be."""
        with self.ledger.turns.waiting():
            self._check_all()
            self._examiner.wait_for(self.faults.examine_deferred)

    def _hurry(self, slot: Slot) -> None:
        """The program has read a NaN, as it does at each step in a metric that is not due."""
        self.ledger.large.hurry()
        self.ledger.close_soon |= not self.faults.has_seen(slot)
        self._pause()

    def _ask_to_pause(self) -> None:
        self.ledger.pause = self._pause if self.waits_for_origins else None

    def _pause(self) -> None:
        """So that a program that is to stop at a fault does not go on to save a checkpoint."""
        is_free = not guard.thread.is_in_callback and not self.ledger.is_locked_by_this_thread()
        if self.waits_for_origins and is_free:
            self.ledger.pause = None
            if self._pausing.allows() and not self._job and not self.ledger.is_stopped:
                with self._pausing.spending(), self.ledger.turns.waiting():
                    if self._check_all() and self._examinations.pending:
                        self._examiner.wait_for(lambda: None)

    def settle(self, survivors_since: int) -> None:
        """Examine all that is pending, as `finish` does, and go on watching.

        Results that are merely held count only if they were made after that many calls.
        """
        try:
            with self.ledger.turns.waiting():
                if self._finish_faults(survivors_since, is_last=False):
                    self._examiner.wait_for(lambda: self._examine_last(is_thrifty=True))
        finally:
            self.report_alerts()
            self._at_exit = self._has_died = False
            self.ledger.failed_call = None

    def restart(self) -> None:
        """Take what comes next for a program of its own. Call this once settled."""
        self.gaps = []
        with self.ledger.turns.waiting():
            self._examiner.wait_for(self._restart)

    def _restart(self) -> None:
        self.findings.clear()
        self._told = ()
        parts = self.faults, self._tapper, self._numbering, self.eager_values, self.samples
        for part in (
            *parts,
            self.captures,
            self.border,
            self.sinks,
            self.alerts,
            self.ledger.callbacks,
        ):
            part.restart()
        self._purity.forget()

    def _hold(self, array: Any, **params: Any) -> None:
        if not guard.thread.ours and not self.ledger.is_stopped:
            with guard.guarded(tap_primitives.FEATURE):
                self.eager_values.hold(array, self.ledger.serial, **params)
                if params["transposition"]:
                    self._eager_gains.note_term(array, params["taps"], params["lanes"])
                    self.ledger.on_record = self._eager_gains.note_call
                else:
                    self._eager_gains.end_recording()

    def _check_all(self, then: Job = lambda: None, seconds: float = USUAL_SECONDS) -> bool:
        """False if the devices do not finish, as when a peer has died in a collective."""
        self.ledger.close()
        done, end = threading.Event(), time.monotonic() + seconds
        self._to_check.put(then)
        self._to_check.put(done.set)
        while not done.wait(TICK_SECONDS):
            if time.monotonic() > end:
                return False
        return True

    def _check_forever(self) -> None:
        with isolation.ours():
            while not self._stopped:
                with guard.guarded("checking results"):
                    self._check_next()

    def _check_next(self) -> None:
        with contextlib.suppress(queue.Empty):
            item = self._to_check.get(timeout=TICK_SECONDS)
            if isinstance(item, Window):
                with guard.guarded(sampler.FEATURE):
                    self.samples.chronicle.note_window(item)
                    self.samples.onsets.note_window(item)
                self._checker.check(item)
                if item.with_sinks:
                    self._examinations.add_suspects(self.sinks.suspects(item))
            elif isinstance(item, Slot):
                self._checker.reconsider([item])
            else:
                item()
        window = self.ledger.window
        if not window.calls:
            window.opened = time.monotonic()
        # Closing is safest on the program's thread, between its calls, so that gets the first turn.
        elif time.monotonic() - window.opened > _WINDOW_SECONDS:
            is_idle = time.monotonic() - window.opened > self.ledger.large.patience()
            if self.ledger.close_soon and self.ledger.may_close() and is_idle:
                self.ledger.close()
            else:
                self.ledger.close_soon = True

    def _reconsider_survivors(self, since: int = 0) -> None:
        self._at_exit = True
        held = list(self.ledger.tainted.values())
        self._checker.reconsider([s for s in held if s.taint and s.taint.call.serial > since], True)

    def _queue_examination(self, slots: list[Slot]) -> None:
        self.samples.chronicle.hold_lead_up()
        self._examinations.note_queued(slots)
        own = [slot for slot in slots if not (self._job and self._job.is_awaited(slot))]
        self._examinations.add_results(own, self._at_exit)

    def _note_handed(self, is_number: bool) -> None:
        self._examinations.note_handed(self.ledger.calling_back, is_number)

    def _after_examination(self, births: list[Held]) -> None:
        before, self._told = self._told, self.findings.listed()
        is_fault = _count_errors(self._told) > _count_errors(before)
        is_clear = not self.faults.has_deferred and (is_fault or not _count_errors(before))
        self.alerts.close(self._examinations.under_way, is_fault if is_clear else None)
        if _uncounted(self._told) == _uncounted(before):
            return
        self._on_change()
        self.eager_values.digest()
        self.eager_values.frozen = any(finding.severity == "error" for finding in self._told)
        if self.faults.first_error:
            self.eager_values.show_call_around(self.faults.first_error)
        is_first = not any(finding.severity == "error" and finding.operation for finding in before)
        for call, arguments in births[:is_first]:
            if not call.executable.spans_processes:
                self.samples.note_faulty(call, arguments)

    def _examine_last_faults(self) -> None:
        with progress("looking for the origin of a non-finite result"):
            self.faults.examine_deferred()
            if self._has_died and self.ledger.failed_call:
                self.faults.examine_failure(self.ledger.failed_call)

    def _examine_last(self, is_thrifty: bool = False) -> None:
        with progress("computing the last calls' statistics, which Ctrl+C skips"):
            self.border.digest(is_last=True)
            self.programs.digest()
            self.eager_values.digest()
            self.samples.finish(is_thrifty)
            self.captures.tend(is_last=not is_thrifty)
            self._eager_gains.end_recording()
            self._eager_gains.digest()

    def _use_idle_time(self) -> None:
        self.captures.tend()
        has_news, self._has_news = self._has_news, False
        if self.programs.digest() | self.border.digest() or has_news:
            self._on_change()
        if not self._at_exit and (self.eager_values.digest() | self.samples.tend()):
            self._eager_gains.digest()
            self._on_change()


def _count_errors(findings: tuple[Finding, ...]) -> int:
    return sum(finding.severity == "error" for finding in findings)


def _uncounted(findings: tuple[Finding, ...]) -> list[Finding]:
    """A repeat is not worth writing the store for."""
    return [replace(finding, count=1) for finding in findings]
