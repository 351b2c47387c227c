"""Tracing twice in the hover's worker, which is a throwaway copy of the program already."""

from collections.abc import Callable
from functools import cache
from types import CodeType

from jaxscope.engine.checks.impure import wording
from jaxscope.engine.checks.impure.jaxpr_diff import summarize
from jaxscope.engine.checks.impure.observer import BRANCHES, ObservedTrace, Observer
from jaxscope.engine.checks.impure.retracer import Attempt, Retracer, without_second_trace
from jaxscope.engine.code_lines import line_at
from jaxscope.engine.jax_internals import traces
from jaxscope.engine.jax_internals.retracing import RepeatedTrace
from jaxscope.engine.jax_internals.traces import Traced, TraceRequest
from jaxscope.engine.loading import frames
from jaxscope.engine.taps import frame_events
from jaxscope.model.findings import Finding, Span
from jaxscope.source.owners import is_users

_UNUSED_ATTEMPT = 0


def side_effects(
    trace_again: Callable[[], object], is_compiled: bool, text_of: Callable[[str], str]
) -> tuple[Finding, ...]:
    """Unless the function `is_compiled`, only the compiled functions and loops inside it count.

    It has been traced once already, which loaded all that it needs.
    """
    return _checker().check(trace_again, is_compiled, text_of)


class _Checker:
    def __init__(self) -> None:
        self._text_of: Callable[[str], str] | None = None
        self._skips_next = False
        self._findings: dict[Span, Finding] = {}
        self._checked: set[CodeType] = set()
        self._observer = Observer(self, self._new_trace, self._judge)
        self._observer.install()
        self._follow = frame_events.follow(self._observer)

    def check(
        self, trace_again: Callable[[], object], is_compiled: bool, text_of: Callable[[str], str]
    ) -> tuple[Finding, ...]:
        self._text_of, self._skips_next = text_of, not is_compiled
        try:
            self._follow()
            with traces.past_the_caches(_UNUSED_ATTEMPT):
                trace_again()
            return tuple(self._findings.values())
        finally:
            self._text_of, self._findings, self._checked = None, {}, set()
            self._observer.forget_files()

    def is_users(self, filename: str) -> bool:
        return is_users(filename)

    def read(self, filename: str) -> tuple[str, str]:
        is_loaded = self._text_of and filename in frames.sliced_files
        return filename, self._text_of(filename) if self._text_of and is_loaded else ""

    def locate(self, code: CodeType, offset: int) -> Span | None:
        is_users = code.co_filename in frames.sliced_files
        return Span(code.co_filename, line_at(code, offset)) if is_users else None

    def _new_trace(self, request: TraceRequest) -> ObservedTrace | None:
        is_skipped, self._skips_next = self._skips_next, False
        if is_skipped or self._text_of is None or request.kind in BRANCHES:
            return None
        return ObservedTrace(request, lambda code: code not in self._checked)

    def _judge(self, trace: ObservedTrace, traced: Traced) -> None:
        found = [wording.finding(suspect, None) for suspect in trace.prints.values()]
        if trace.observation and trace.code:
            self._checked.add(trace.code)
            evidence = trace.observation.evidence
            retracer = Retracer(self._observer, RepeatedTrace(trace.request))
            try:
                found += retracer.judge(Attempt(evidence, summarize(traced))).findings
            except Exception:
                found += without_second_trace(evidence)
        self._findings.update((finding.span, finding) for finding in found)


_checker = cache(_Checker)
