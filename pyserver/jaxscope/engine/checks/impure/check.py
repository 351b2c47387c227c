"""The check of a running program. What a trace was seen to do waits until its jaxpr is run."""

import itertools
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType

from jaxscope.engine import guard
from jaxscope.engine.checks.call_sites import call_under_way, function_at, live_frames, live_stack
from jaxscope.engine.checks.impure import stale, wording, worker_queue
from jaxscope.engine.checks.impure.copying import CannotCopy
from jaxscope.engine.checks.impure.evidence import Evidence
from jaxscope.engine.checks.impure.jaxpr_diff import summarize
from jaxscope.engine.checks.impure.observation import Observation
from jaxscope.engine.checks.impure.observer import BRANCHES, ObservedTrace, Observer
from jaxscope.engine.checks.impure.retracer import Verdict, without_second_trace
from jaxscope.engine.checks.impure.stale import Changed, Staleness
from jaxscope.engine.checks.impure.statements import ParsedStatement
from jaxscope.engine.checks.impure.worker import Answer, Job
from jaxscope.engine.jax_internals import jaxprs, traces
from jaxscope.engine.jax_internals.core import Jaxpr
from jaxscope.engine.jax_internals.retracing import RepeatedTrace
from jaxscope.engine.jax_internals.traces import FEATURE, Traced, TraceRequest
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Function
from jaxscope.model.findings import Finding, Frame, Span

MAX_REPEATS = 8
"""A function whose traces keep running the same lines, as in an eager loop, is then left alone."""
_MIN_SECONDS = 60

Report = Callable[[Finding], None]


@dataclass(eq=False)
class _Record:
    """It lives as long as JAX keeps the trace."""

    marks: list[object]
    on_first_run: list[Callable[[Report], None]] = field(default_factory=list)
    needs_reuse: bool = False
    """An eager `cond` of new lambdas is traced at each call, and then nothing is frozen."""
    staleness: Staleness | None = None
    repeat: RepeatedTrace | None = None
    seconds: float = _MIN_SECONDS
    """How long the worker may take over it."""
    inner: list["_Record"] = field(default_factory=list)


class ImpureCheck:
    def __init__(
        self, project: Project, reporter: Callable[[], Report], traces_twice: Callable[[], bool]
    ) -> None:
        """`reporter` gives a way to report, later and from any thread, about the call of now.

        Unless it `traces_twice`, only what is free is checked.
        """
        self._project, self._reporter, self._traces_twice = project, reporter, traces_twice
        self.observer = Observer(self, self._new_trace, self._check)
        project.on_reload.append(lambda _: self.observer.forget_files())
        self.is_urgent: Callable[[], bool] = lambda: False
        """Whether a finding is to stop the program, which must then wait for the worker."""
        self._worker = worker_queue.WorkerQueue()
        self._kept: weakref.WeakKeyDictionary[Jaxpr, _Record] = weakref.WeakKeyDictionary()
        self._marked: weakref.WeakValueDictionary[int, _Record] = weakref.WeakValueDictionary()
        self._latest: _Record | None = None
        """JAX may drop a jaxpr as soon as it has made another of it."""
        self._repeats: Counter[CodeType] = Counter()
        self._statements: set[ParsedStatement] = set()
        self._said: set[str] = set()

    def is_users(self, filename: str) -> bool:
        return self._project.owner(filename) == "user"

    def read(self, filename: str) -> tuple[str, str]:
        file = self._project.display(filename)
        return file, self._project.text(file)

    def locate(self, code: CodeType, offset: int) -> Span | None:
        return self._project.span(code, offset) if self.is_users(code.co_filename) else None

    def wait(self) -> None:
        """Until every second trace so far has been reported on."""
        self._worker.wait()

    def notices(self) -> list[str]:
        """For a report that was given without waiting."""
        notice = "some functions were not traced twice: the run ended first"
        return [notice] if self._worker.is_busy() else []

    def restart(self) -> None:
        """A new test or cell gets its own findings."""
        self._repeats.clear()
        self._said.clear()

    def adopt(self, function: Function) -> None:
        """Hear of its calls, if a checked trace went into it."""
        with guard.guarded(FEATURE):
            if self._marked and (records := self._records_in(function.jaxpr)):
                runs = itertools.count()
                function.on_call += (lambda *_: self._ran(records, function, next(runs) > 0),)

    def _new_trace(self, request: TraceRequest) -> ObservedTrace | None:
        if guard.thread.ours:
            return None
        if not self._traces_twice():
            return ObservedTrace(request, None)
        if sys.version_info < (3, 12) and _is_hook_taken() and (call := self._caller()):
            reason = "another tool follows this thread's lines, which needs Python 3.12 to share"
            self._say_once(
                Finding("unchecked", "info", call, f"nothing was traced twice: {reason}")
            )
        return ObservedTrace(request, lambda code: self._repeats[code] < MAX_REPEATS)

    def _check(self, trace: ObservedTrace, traced: Traced) -> None:
        observation = trace.observation
        if not (observation or trace.prints):
            return
        record = self._latest = self._keep(traced)
        record.needs_reuse = trace.request.kind in BRANCHES
        if observation and trace.code:
            is_new = not self._statements.issuperset(observation.passes)
            self._statements.update(observation.passes)
            self._repeats[trace.code] = 1 if is_new else self._repeats[trace.code] + 1
            record.repeat = RepeatedTrace(trace.request)
            record.seconds += 20 * (time.monotonic() - trace.started)
            self._prepare_second_trace(record, observation, traced)
            for inner, reads in trace.inner:
                record.inner.append(self._keep(inner))
                record.inner[-1].staleness = Staleness(reads, inner.jaxpr.debug_info.func_name)
        for suspect in trace.prints.values():
            record.on_first_run.append(partial(_report_all, [wording.finding(suspect, None)]))
        if not record.marks:
            self._ran([record])

    def _prepare_second_trace(
        self, record: _Record, observation: Observation, traced: Traced
    ) -> None:
        evidence, reads = observation.evidence, list(observation.reads.values())
        staleness = record.staleness = Staleness(reads, evidence.function)
        if worker_queue.is_switched_off():
            reason = "JAXSCOPE_NO_FORK is set"
            self._say_once(wording.not_traced_twice(None, evidence.definition, reason))
            record.on_first_run.append(partial(_report_all, without_second_trace(evidence)))
            return
        is_suspect = evidence.suspects or observation.may_hide_state or staleness.has_changed_itself
        if not (reads or is_suspect):
            return
        staleness.baseline = summarize(traced).as_data()
        if is_suspect:
            assert record.repeat
            evidence = replace(evidence, values=[])
            try:
                first = evidence, staleness.baseline
                job = worker_queue.new_job(record.repeat, self, record.seconds, first)[0]
            except CannotCopy as reason:
                job = str(reason)
            record.on_first_run.append(partial(self._trace_again, job, evidence, staleness))

    def _trace_again(
        self, job: Job | str, evidence: Evidence, staleness: Staleness, report: Report
    ) -> None:
        def on_answer(answer: Answer) -> None:
            if not isinstance(answer, Verdict):
                notice = wording.not_traced_twice(
                    evidence.function, evidence.definition, str(answer)
                )
                answer = Verdict([*without_second_trace(evidence), notice])
            staleness.baseline = staleness.baseline and answer.baseline
            _report_all(answer.findings, report)

        self._worker.submit(job, on_answer)
        self._wait_if_urgent()

    def _test_change(self, record: _Record, changed: Changed, report: Report) -> None:
        staleness, call = record.staleness, self._caller()
        assert staleness
        job: Job | str = ""
        if staleness.baseline and record.repeat:
            try:
                job, copy = worker_queue.new_job(record.repeat, self, record.seconds)
                job = job if stale.is_in(copy, changed) else wording.NOT_COPIED
            except CannotCopy as reason:
                job = str(reason)
        is_exact = isinstance(job, Job) and job.is_exact

        def on_answer(answer: Answer) -> None:
            if finding := staleness.judge(changed, answer, is_exact, call):
                report(finding)

        self._worker.submit(job, on_answer, is_wanted=lambda: staleness.baseline is not None)
        self._wait_if_urgent()

    def _wait_if_urgent(self) -> None:
        if self.is_urgent():
            self.wait()

    def _keep(self, traced: Traced) -> _Record:
        record = self._kept[traced.jaxpr] = _Record(traces.fingerprints(traced.jaxpr))
        self._marked.update((id(mark), record) for mark in record.marks)
        return record

    def _records_in(self, jaxpr: Jaxpr) -> list[_Record]:
        held = (self._marked.get(id(eqn.source_info.traceback)) for eqn in jaxprs.walk(jaxpr))
        records = [record for record in dict.fromkeys(held) if record]
        covered = {inner for record in records for inner in record.inner}
        self._latest = None
        return [record for record in records if record not in covered]

    def _ran(
        self, records: list[_Record], function: Function | None = None, is_reused: bool = False
    ) -> None:
        try:
            for record in records:
                while record.on_first_run and (is_reused or not record.needs_reuse):
                    record.on_first_run.pop(0)(self._report_in_call(function))
                if record.staleness and (changed := record.staleness.changes()):
                    self._test_change(record, changed, self._report_in_call(function))
        except Exception as error:
            records.clear()
            guard.fail(FEATURE, error)

    def _report_in_call(self, function: Function | None) -> Report:
        """A finding knows only of the calls inside its trace. This adds the call under way."""
        report, callers = self._reporter(), live_stack(self._project)
        moment = function and call_under_way(function)

        def report_in_call(finding: Finding) -> None:
            span = finding.span
            inside = finding.stack or (Frame(span, function_at(span, self._project)),)
            report(replace(finding, stack=(*callers, *inside), moment=moment))

        return report_in_call

    def _say_once(self, notice: Finding) -> None:
        if notice.message not in self._said:
            self._said.add(notice.message)
            self._reporter()(notice)

    def _caller(self) -> Span | None:
        spans = (self.locate(frame.f_code, frame.f_lasti) for frame in live_frames())
        return next(filter(None, spans), None)


def _report_all(findings: list[Finding], report: Report) -> None:
    for finding in findings:
        report(finding)


def _is_hook_taken() -> bool:
    hook = sys.gettrace()
    return hook is not None and not str(getattr(hook, "__module__", "")).startswith("jaxscope.")
