"""The checks of a running program. A trace's findings wait until its jaxpr is run."""

import itertools
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import jax

from jaxscope.engine import guard
from jaxscope.engine.checks.call_sites import call_under_way, function_at, live_stack
from jaxscope.engine.checks.impure import child, wording
from jaxscope.engine.checks.impure.evidence import Evidence
from jaxscope.engine.checks.impure.observer import BRANCHES, Observer, Trace
from jaxscope.engine.checks.impure.stale import Staleness
from jaxscope.engine.checks.impure.statements import Statement
from jaxscope.engine.checks.impure.verdict import Retracer, Verdict, judge_by_sight
from jaxscope.engine.jax_internals import jaxprs, traces
from jaxscope.engine.jax_internals.traces import FEATURE, Request, Traced
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Function
from jaxscope.model.findings import Finding, Frame, Span

MAX_REPEATS = 8
"""A function whose traces keep running the same lines, as in an eager loop, is then left alone."""
_MIN_SECONDS = 60


@dataclass(eq=False)
class _Record:
    """It lives as long as JAX keeps the trace."""

    marks: list[Any]
    findings: list[Finding] = field(default_factory=list)
    needs_reuse: bool = False
    """An eager `cond` of new lambdas is traced at each call, and then nothing is frozen."""
    staleness: Staleness | None = None
    inner: list["_Record"] = field(default_factory=list)


class Purity:
    def __init__(
        self, project: Project, report: Callable[[Finding], None], is_thorough: Callable[[], bool]
    ) -> None:
        """`is_thorough` says whether to trace twice. Without it, only what is free is checked."""
        self._project, self._report, self._is_thorough = project, report, is_thorough
        self.observer = Observer(self, self._new_trace, self._check)
        project.on_reload.append(lambda _: self.observer.forget_files())
        self._kept: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._marked: weakref.WeakValueDictionary[int, _Record] = weakref.WeakValueDictionary()
        self._latest: _Record | None = None
        """JAX may drop a jaxpr as soon as it has made another of it."""
        self._repeats: Counter[CodeType] = Counter()
        self._statements: set[Statement] = set()
        self._said: set[str] = set()

    def is_users(self, filename: str) -> bool:
        return self._project.owner(filename) == "user"

    def read(self, filename: str) -> tuple[str, str]:
        file = self._project.display(filename)
        return file, self._project.text(file)

    def forget(self) -> None:
        """A new test or cell gets its own findings."""
        self._repeats.clear()
        self._said.clear()

    def adopt(self, function: Function) -> None:
        """Hear of its calls, if a checked trace went into it."""
        with guard.guarded(FEATURE):
            if self._marked and (records := self._records_in(function.jaxpr)):
                runs = itertools.count()
                function.on_call += (lambda *_: self._ran(records, function, next(runs) > 0),)

    def _records_in(self, jaxpr: Any) -> list[_Record]:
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
                while record.findings and (is_reused or not record.needs_reuse):
                    self._report(self._in_call(record.findings.pop(0), function))
                if record.staleness and (finding := record.staleness.check(self._caller)):
                    self._report(self._in_call(finding, function))
        except Exception as error:
            records.clear()
            guard.fail(FEATURE, error)

    def _in_call(self, finding: Finding, function: Function | None) -> Finding:
        """So far it knows only of the calls inside its trace."""
        span = finding.span
        inside = finding.stack or (Frame(span, function_at(span, self._project)),)
        stack = (*live_stack(self._project), *inside)
        return replace(finding, stack=stack, moment=function and call_under_way(function))

    def _new_trace(self, request: Request) -> Trace | None:
        if guard.thread.ours:
            return None
        if not self._is_thorough():
            return Trace(request, None)
        if sys.version_info < (3, 12) and _is_hook_taken() and (call := self._caller()):
            reason = "another tool follows this thread's lines, which needs Python 3.12 to share"
            self._say_once(
                Finding("unchecked", "info", call, f"nothing was traced twice: {reason}")
            )
        return Trace(request, lambda code: self._repeats[code] < MAX_REPEATS)

    def _check(self, trace: Trace, traced: Traced) -> None:
        observation = trace.observation
        if not (observation or trace.prints):
            return
        record = self._latest = self._keep(traced)
        record.needs_reuse = trace.request.kind in BRANCHES
        if observation and trace.code:
            evidence, repeat = observation.evidence, trace.request.repeater()
            is_new = not self._statements.issuperset(observation.passes)
            self._statements.update(observation.passes)
            self._repeats[trace.code] = 1 if is_new else self._repeats[trace.code] + 1
            seconds = _MIN_SECONDS + 20 * (time.monotonic() - trace.started)
            retracer = Retracer(self.observer, trace.request)
            verdict = self._judge(retracer, evidence, traced, seconds)
            record.findings += verdict.findings
            all_reads = list(observation.reads.values())
            record.staleness = Staleness(
                all_reads, evidence.function, verdict.baseline, repeat, seconds
            )
            for inner, reads in trace.inner:
                record.inner.append(self._keep(inner))
                name = inner.jaxpr.debug_info.func_name
                record.inner[-1].staleness = Staleness(reads, name)
        record.findings += [wording.finding(suspect, None) for suspect in trace.prints.values()]
        if not record.marks:
            self._ran([record])

    def _judge(
        self, retracer: Retracer, evidence: Evidence, traced: Traced, seconds: float
    ) -> Verdict:
        if obstacle := child.obstacle():
            self._say_once(wording.not_traced_twice(None, evidence.definition, obstacle))
            return Verdict(judge_by_sight(evidence))
        for constant in filter(traces.is_array, traced.constants):
            if not constant.is_deleted():
                jax.block_until_ready(constant)
        try:
            return child.in_child(lambda: retracer.judge(evidence, traced), seconds)
        except child.NoAnswer as reason:
            notice = wording.not_traced_twice(evidence.function, evidence.definition, str(reason))
            return Verdict([*judge_by_sight(evidence), notice])

    def _say_once(self, notice: Finding) -> None:
        if notice.message not in self._said:
            self._said.add(notice.message)
            self._report(notice)

    def _keep(self, traced: Traced) -> _Record:
        record = self._kept[traced.jaxpr] = _Record(traces.fingerprints(traced.jaxpr))
        self._marked.update((id(mark), record) for mark in record.marks)
        return record

    def locate(self, code: CodeType, offset: int) -> Span | None:
        return self._project.span(code, offset) if self.is_users(code.co_filename) else None

    def _caller(self) -> Span | None:
        frame: Any = sys._getframe(1)
        while frame and not self.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return frame and self._project.span(frame.f_code, frame.f_lasti)


def _is_hook_taken() -> bool:
    hook = sys.gettrace()
    return hook is not None and not str(getattr(hook, "__module__", "")).startswith("jaxscope.")
