"""Watching the program's calls, on the two threads behind the ledger.

The checker's thread is quick, and frees what the ledger holds. The examiner's may take seconds.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from jaxscope.engine import guard
from jaxscope.engine.ir.runner import OutOfTime
from jaxscope.engine.jax_internals import (
    isolation,
)
from jaxscope.engine.jax_internals.distributed import Peers
from jaxscope.engine.project import Project
from jaxscope.engine.watch.alerts import Alerts
from jaxscope.engine.watch.check_queue import CheckQueue
from jaxscope.engine.watch.checker import Checker
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.examinations import Examinations
from jaxscope.engine.watch.examiner import TICK_SECONDS, USUAL_SECONDS, Examiner, Task
from jaxscope.engine.watch.faults import Faults
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.leaving import exit_safely_beside
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.meetings import Meetings
from jaxscope.engine.watch.numbering import Numbering
from jaxscope.engine.watch.reads import Reads
from jaxscope.engine.watch.records import Function, Held, Slot, Window
from jaxscope.engine.watch.resources import Budget, is_exhaustion, progress
from jaxscope.engine.watch.sinks import Sinks
from jaxscope.model.findings import Finding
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
    """It finds the NaNs and infinities that come out of calls. All else listens to `events`."""

    def __init__(
        self,
        project: Project,
        settings: Settings,
        latest_eager_call: Callable[[], tuple[str | None, int | None]],
        invocation_of: Callable[[Function], object],
    ) -> None:
        """`latest_eager_call` names and numbers the user's function that is running op by op.
        What `invocation_of` gives at a call is kept as its `invocation`."""
        self.events = events = Events()
        self.waits_for_origins = False
        """Whether the program stands still while a NaN that it has met is examined."""
        self.is_settling = False
        """Whether results that are merely held count, as they do when the program ends."""
        self._gaps: list[str] = []
        self._cut_short: str | None = None
        """Why the listeners to `settling` were not waited for."""
        self._pausing = Budget(allowance=10.0, share=0.02)
        self._meetings: Meetings | None = None
        self._told: tuple[Finding, ...] = ()
        self._stopped = self._has_raised = self._is_out_of_memory = self._is_pause_due = False
        self._threads: list[threading.Thread] = []
        max_bytes = settings.hold_bytes
        self._to_check = CheckQueue(max_bytes)
        self.findings = Findings(project, settings)
        self.alerts = Alerts(project, events)
        self.examiner = examiner = Examiner(settings.examine_seconds, self._use_idle_time)
        self._numbering = Numbering(project, latest_eager_call)
        self.ledger = Ledger(
            project, self._numbering, max_bytes, events, examiner, self._to_check, invocation_of
        )
        self.reads = Reads(self.ledger, project, events)
        self._checker = Checker(self.ledger, max_bytes, events, self._queue_examination)
        self.faults = Faults(project, self.findings, examiner, events)
        self.sinks = Sinks(project, self.faults, examiner, self.ledger.callbacks)
        self._examinations = Examinations(
            examiner, self.faults, self.sinks, self.alerts, max_bytes // 4
        )
        events.nan_read.append(self._hurry)
        events.nan_in_callback.append(self._note_handed)
        events.alert_raised.append(self._ask_to_pause)
        events.between_calls.append(self._pause_if_due)
        events.examination_ended.append(self._after_examination)

    def start_threads(self) -> None:
        """A forked child, which has none of them, calls this again."""
        loops = {"checker": self._check_forever, "examiner": self.examiner.run_forever}
        self._threads = [guard.start_thread(name, loop) for name, loop in loops.items()]

    def on_checker(self, task: Task) -> None:
        """It runs once the windows that have closed so far are checked."""
        self._to_check.put(task)

    def on_both_threads(self, task: Task) -> None:
        self._to_check.put(task)
        self.examiner.tasks.put(task)

    def join(self, peers: Peers) -> None:
        """This process has become one of a `jax.distributed` job."""
        events, check_all = self.events, partial(self.check_all, seconds=_SECONDS_FOR_STEPS)
        if earlier := self._meetings:
            events.joint_call.remove(earlier.note_call)
            events.non_finite_found.remove(earlier.note_tainted)
        self._meetings = Meetings(peers, self.ledger, self.examiner, self.faults, events, check_all)
        events.joint_call.append(self._meetings.note_call)
        events.non_finite_found.append(self._meetings.note_tainted)

    def note_uncaught(self, error: Exception) -> None:
        self._has_raised = True
        self._is_out_of_memory = is_exhaustion(error)
        # A comparison most often makes a mask, but not in `assert jnp.allclose(x, y)`.
        for array in self.ledger.compared if isinstance(error, AssertionError) else ():
            self.reads.take_as_read(array)
        self.events.uncaught_error.emit(error)

    def gaps(self) -> list[str]:
        """What was left unchecked."""
        if not self.ledger.has_left_out_calls:
            return list(self._gaps)
        return [*self._gaps, "some calls are unchecked: an earlier one took too long to finish"]

    def notices(self) -> list[str]:
        """What was passed over to save time."""
        notices = [
            f"`{name}` may have a NaN that no result shows: {why}"
            for name, why in self.sinks.skipped.items()
        ]
        if reason := self._cut_short:
            notices.append(
                "the last calls have no statistics, "
                f"and their gradients' sizes are unchecked: {reason}"
            )
        if count := self.faults.presumed_benign:
            notices.append(
                f"{count} non-finite results were taken for masks, "
                "as earlier ones from the same places were"
            )
        return notices

    def finish(self, on_findings: Callable[[], None] = lambda: None) -> None:
        """Check and examine all that is pending, then stop. The program is not watched again.

        `on_findings` is called if the statistics keep the report waiting.
        """
        self.alerts.has_ended = True
        self.events.program_ended.emit()
        if self._examinations.from_callback and self.ledger.under_way:
            # A callback that saw a NaN is ending the program.
            self.ledger.call_raised(*self.ledger.under_way, RuntimeError())
            self._has_raised = True
        try:
            with self.examiner.device_lock.waiting():
                if self._finish_faults(0, is_last=True):
                    self._finish_statistics(on_findings)
        except KeyboardInterrupt:
            self.examiner.abandon()
            self._give_up("Ctrl+C was pressed")
            self._gaps.append("examining was interrupted, so the last calls are unchecked")
        self.report_alerts()
        self.ledger.is_stopped = self._stopped = self.examiner.is_stopped = True
        self._to_check.put(lambda: None)
        self.examiner.tasks.put(lambda: None)
        for thread in self._threads:
            # Only what was given up may still be under way.
            thread.join(TICK_SECONDS if self.examiner.is_abandoned or self._gaps else USUAL_SECONDS)
            if thread.is_alive():
                exit_safely_beside(thread)

    def report_alerts(self) -> None:
        """What will not be examined any more is reported as it stands."""
        self._examinations.from_callback = None
        for finding in self.alerts.take_open():
            if not _count_errors(self.findings.listed()):
                self.findings.add(finding, (self.ledger.serial, 0))

    def _finish_faults(self, survivors_since: int, is_last: bool) -> bool:
        if not self.check_all(lambda: self._reconsider_survivors(survivors_since)):
            self._gaps.append("the last calls had not finished, so they are unchecked")
            return False
        if self._meetings:
            patience = _SECONDS_FOR_PEERS_AFTER_ERROR if self._has_raised else None
            self._meetings.meet(is_last, patience)
            self.examiner.end = (
                time.monotonic() + _SECONDS_TO_END_JOB if is_last else self.examiner.end
            )
        # The examiner may be busy with statistics, for which the findings need not wait.
        is_pending = self._examinations.pending or self.faults.has_deferred or self._has_raised
        if is_pending and not self.examiner.wait_for(self._examine_last_faults):
            if is_last:
                self.examiner.abandon()
            self._give_up(str(OutOfTime()))
            return False
        return True

    def _give_up(self, reason: str) -> None:
        waiting = [slot for slots in list(self._examinations.pending) for slot in slots]
        self.faults.give_up(
            [*waiting, *(self._meetings.unexamined() if self._meetings else ())], reason
        )
        if not all(self._examinations.pending):
            self._gaps.append(f"a NaN that is in no result was not examined: {reason}")

    def _finish_statistics(self, on_findings: Callable[[], None]) -> None:
        waiting = [on_findings]

        def meanwhile(seconds: float) -> None:
            if waiting and seconds > _STATISTICS_PATIENCE_SECONDS:
                waiting.pop()()

        try:
            reason = (
                None
                if self.examiner.wait_for(self._settle_listeners, meanwhile)
                else "time ran out"
            )
        except KeyboardInterrupt:
            reason = "Ctrl+C was pressed"
        if reason:
            self.examiner.abandon()
            self._cut_short = reason

    def catch_up(self) -> None:
        """Wait until every call so far has been checked, and examined if need be."""
        with self.examiner.device_lock.waiting():
            self.check_all()
            self.examiner.wait_for(self.faults.examine_deferred)

    def _hurry(self, slot: Slot) -> None:
        """The program has read a NaN, as it does at each step in a metric that is not due."""
        self.ledger.large.hurry()
        self.ledger.close_soon |= not self.faults.lookalikes.has_seen(slot)
        self._pause()

    def _ask_to_pause(self) -> None:
        self._is_pause_due = self.waits_for_origins
        if self._is_pause_due:
            self.ledger.ask_to_wait()

    def _pause_if_due(self) -> None:
        if self._is_pause_due:
            self._pause()
        if self._is_pause_due:
            self._ask_to_pause()

    def _pause(self) -> None:
        """So that a program that is to stop at a fault does not go on to save a checkpoint."""
        if self.waits_for_origins and self.ledger.may_wait():
            self._is_pause_due = False
            if self._pausing.allows() and not self._meetings and not self.ledger.is_stopped:
                with self._pausing.spending(), self.examiner.device_lock.waiting():
                    if self.check_all() and self._examinations.pending:
                        self.examiner.wait_for(lambda: None)

    def settle(self, survivors_since: int) -> None:
        """Examine all that is pending, as `finish` does, and go on watching.

        Results that are merely held count only if they were made after that many calls.
        """
        try:
            with self.examiner.device_lock.waiting():
                if self._finish_faults(survivors_since, is_last=False):
                    self.examiner.wait_for(lambda: self._settle_listeners(is_last=False))
        finally:
            self.report_alerts()
            self.is_settling = self._has_raised = False
            self.ledger.failed_call = None

    def restart(self) -> None:
        """Take what comes next for a program of its own. Call this once settled."""
        self._gaps, self.ledger.has_left_out_calls = [], False
        with self.examiner.device_lock.waiting():
            self.examiner.wait_for(self._restart)

    def _restart(self) -> None:
        self.findings.clear()
        self._told = ()
        for part in (self.faults, self._numbering, self.sinks, self.alerts, self.ledger.callbacks):
            part.restart()
        self.events.restart.emit()

    def check_all(self, then: Task = lambda: None, seconds: float = USUAL_SECONDS) -> bool:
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
        item = self._to_check.get()
        if isinstance(item, Window):
            self._check_window(item)
        elif isinstance(item, Slot):
            self._checker.reconsider([item])
        elif item:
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

    def _check_window(self, window: Window) -> None:
        try:
            self.events.window_closed.emit(window)
            tainted = self._checker.check(window)
        finally:
            self._to_check.note_checked()
        self._checker.queue_if_due(tainted)
        if window.with_sinks:
            self._examinations.add_suspects(self.sinks.suspects(window))

    def _reconsider_survivors(self, since: int = 0) -> None:
        self.is_settling = True
        held = list(self.ledger.tainted.values())
        self._checker.reconsider([s for s in held if s.taint and s.taint.call.serial > since], True)

    def _queue_examination(self, slots: list[Slot]) -> list[Slot]:
        self.events.examination_queued.emit()
        stand_ins = self._examinations.stand_ins_among(slots)
        own = [slot for slot in slots if not (self._meetings and self._meetings.is_awaited(slot))]
        self._examinations.add_results(own, self.is_settling)
        return stand_ins

    def _note_handed(self, is_number: bool) -> None:
        self._examinations.note_handed(self.ledger.calling_back, is_number)

    def _after_examination(self, births: list[Held]) -> None:
        before, self._told = self._told, self.findings.listed()
        is_fault = _count_errors(self._told) > _count_errors(before)
        is_clear = not self.faults.has_deferred and (is_fault or not _count_errors(before))
        self.alerts.close(self._examinations.under_way, is_fault if is_clear else None)
        if _uncounted(self._told) == _uncounted(before):
            return
        self.events.changed.emit()
        is_first = not any(finding.severity == "error" and finding.operation for finding in before)
        has_call = is_first and births and not births[0][0].executable.spans_processes
        self.events.faults_changed.emit(self._told, births[0] if has_call else None)

    def _examine_last_faults(self) -> None:
        with progress("looking for the origin of a non-finite result"):
            self.faults.examine_deferred()
            # No NaN is to blame for a want of memory, and a search for one would fare no better.
            if self._has_raised and self.ledger.failed_call and not self._is_out_of_memory:
                self.faults.examine_failure(self.ledger.failed_call)

    def _settle_listeners(self, is_last: bool = True) -> None:
        with progress("computing the last calls' statistics, which Ctrl+C skips"):
            self.events.settling.emit(is_last)

    def _use_idle_time(self) -> None:
        for listener in self.events.idle:
            if listener():
                self.events.changed.emit()


def _count_errors(findings: tuple[Finding, ...]) -> int:
    return sum(finding.severity == "error" for finding in findings)


def _uncounted(findings: tuple[Finding, ...]) -> list[Finding]:
    """A repeat is not worth writing the store for."""
    return [replace(finding, count=1) for finding in findings]
