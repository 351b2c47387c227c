"""Tying JAX's traces to the user's frames that run inside them."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Protocol

from jaxscope.engine import guard
from jaxscope.engine.checks.impure.evidence import Evidence, Read, Suspect
from jaxscope.engine.checks.impure.libraries import SUSPENDS
from jaxscope.engine.checks.impure.observation import Observation
from jaxscope.engine.checks.impure.statements import ParsedFile, ParsedStatement
from jaxscope.engine.jax_internals import traces
from jaxscope.engine.jax_internals.traces import FEATURE, Traced, TraceRequest
from jaxscope.model.findings import Frame, Span

_LOOPS = ("scan", "fori_loop", "while_body", "while_cond")
BRANCHES = ("cond", "switch")
_KEPT = ("jit", "pmap", *_LOOPS, *BRANCHES)
_TO_TEXT = ("__repr__", "__str__", "__format__")


class UserFiles(Protocol):
    def is_users(self, filename: str) -> bool: ...

    def read(self, filename: str) -> tuple[str, str]:
        """The file's name as findings spell it, and its text."""
        ...

    def locate(self, code: CodeType, offset: int) -> Span | None:
        """None if the code is not the user's."""
        ...


@dataclass(eq=False)
class ObservedTrace:
    """The outermost trace whose jaxpr JAX keeps, or runs more than once."""

    request: TraceRequest
    may_observe: Callable[[CodeType], bool] | None
    callers: int = 0
    """How many of the user's frames are outside it."""
    started: float = field(default_factory=time.monotonic)
    code: CodeType | None = None
    """Of the first of the user's functions that ran."""
    observation: Observation | None = None
    prints: dict[Span, Suspect] = field(default_factory=dict)
    inner: list[tuple[Traced, list[Read]]] = field(default_factory=list)
    """The compiled functions that it called, which JAX keeps too."""
    open: list[tuple[TraceRequest, int]] = field(default_factory=list)
    """The traces under way inside it, each with the number of reads before it."""

    @property
    def in_loop(self) -> bool:
        return self.request.kind in _LOOPS or any(inner.kind in _LOOPS for inner, _ in self.open)


class _Thread(threading.local):
    trace: ObservedTrace | None = None


class Observer:
    """A `traces.TraceListener` and a `frame_events.Follower`."""

    def __init__(
        self,
        files: UserFiles,
        new_trace: Callable[[TraceRequest], ObservedTrace | None],
        on_end: Callable[[ObservedTrace, Traced], None],
    ) -> None:
        self.files, self._new_trace, self._on_end = files, new_trace, on_end
        self._parsed: dict[str, ParsedFile | None] = {}
        self._thread = _Thread()

    def install(self) -> None:
        traces.install(self)
        traces.on_tracer_spelt(self._tracer_printed)

    def forget_files(self) -> None:
        self._parsed.clear()

    @contextmanager
    def observing(self, request: TraceRequest) -> Iterator[ObservedTrace]:
        """For a trace that we make ourselves, past JAX's entry point."""
        interrupted = self._thread.trace
        trace = self._thread.trace = ObservedTrace(request, lambda _: True, self._depth())
        try:
            yield trace
        finally:
            self._thread.trace = interrupted
        if trace.observation:
            trace.observation.finish()

    def begin(self, request: TraceRequest) -> bool:
        if request.kind not in _KEPT:
            return False
        trace = self._thread.trace
        if trace is None:
            trace = self._thread.trace = self._new_trace(request)
            if trace:
                trace.callers = self._depth()
            return trace is not None
        observation = trace.observation
        trace.open.append((request, len(observation.read_log) if observation else 0))
        if observation and request.kind in _LOOPS:
            observation.begin_loop([request.function])
        return True

    def end(self, traced: Traced | None) -> None:
        trace = self._thread.trace
        assert trace
        observation = trace.observation
        if trace.open:
            request, start = trace.open.pop()
            if observation and request.kind in _LOOPS:
                observation.end_loop()
            elif observation and traced and (reads := observation.read_log[start:]):
                trace.inner.append((traced, list(dict.fromkeys(reads))))
            return
        self._thread.trace = None
        if traced and FEATURE not in guard.failures:
            if observation:
                observation.finish()
            self._on_end(trace, traced)

    def wants(self, filename: str) -> bool:
        return self.files.is_users(filename)

    def enter(self, frame: FrameType) -> bool:
        trace, code = self._thread.trace, frame.f_code
        if trace is None or trace.may_observe is None or FEATURE in guard.failures:
            return False
        with guard.guarded(FEATURE):
            if not _is_followable(code) or (body := self._body_of(code)) is None:
                # The text of a comprehension is read with its statement.
                if trace.observation and not code.co_name.endswith(("comp>", "expr>")):
                    trace.observation.may_hide_state = True
                return False
            if trace.code is None:
                trace.code = code
                trace.observation = self._observe(trace, code) if trace.may_observe(code) else None
            if trace.observation:
                trace.observation.enter(frame, body, _runs_once(frame, body))
                return True
        return False

    def line(self, frame: FrameType, line: int) -> None:
        with guard.guarded(FEATURE):
            if observation := self._observation_of(frame):
                observation.line(line)

    def leave(self, frame: FrameType, returned: bool, result: object) -> None:
        with guard.guarded(FEATURE):
            if observation := self._observation_of(frame):
                observation.leave(result)

    def _observation_of(self, frame: FrameType) -> Observation | None:
        observation = self._thread.trace and self._thread.trace.observation
        activations = observation.activations if observation else ()
        return observation if activations and activations[-1].frame is frame else None

    def _observe(self, trace: ObservedTrace, code: CodeType) -> Observation:
        request, file = trace.request, self.files.read(code.co_filename)[0]
        evidence = Evidence(code.co_name, Span(file, code.co_firstlineno))
        roots, stack_of = [request.function, request.arguments], partial(self._stack, trace.callers)
        observation = Observation(evidence, roots, stack_of, self.files.is_users)
        if request.kind in _LOOPS:
            observation.begin_loop(None)
        for inner, _ in trace.open:
            if inner.kind in _LOOPS:
                observation.begin_loop([inner.function])
        return observation

    def _depth(self) -> int:
        return len(self._users_frames(sys._getframe(1)))

    def _users_frames(self, frame: FrameType | None) -> list[tuple[CodeType, int]]:
        """Outermost first."""
        frames = []
        while frame:
            if self.wants(frame.f_code.co_filename):
                frames.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return frames[::-1]

    def _stack(self, callers: int, frame: FrameType) -> tuple[Frame, ...]:
        """Inside the trace only, as later calls from elsewhere use it too."""
        return tuple(
            Frame(span, code.co_name)
            for code, offset in self._users_frames(frame)[callers:]
            if (span := self.files.locate(code, max(offset, 0)))
        )

    def _body_of(self, code: CodeType) -> dict[int, ParsedStatement] | None:
        if code.co_filename not in self._parsed:
            try:
                self._parsed[code.co_filename] = ParsedFile(*self.files.read(code.co_filename))
            except (SyntaxError, ValueError, RecursionError):
                self._parsed[code.co_filename] = None
        file = self._parsed[code.co_filename]
        return file and file.body_of(code)

    def _tracer_printed(self, frame: FrameType | None) -> None:
        trace = self._thread.trace
        while trace and frame:
            code = frame.f_code
            makes_text = code.co_name in _TO_TEXT
            if not makes_text and str(frame.f_globals.get("__name__")).startswith(
                ("jax.", "logging")
            ):
                return
            if not makes_text and self.wants(code.co_filename) and (body := self._body_of(code)):
                if statement := _printing(body, frame.f_lineno):
                    span = statement.file.span(statement.node)
                    stack = self._stack(trace.callers, frame)
                    suspect = Suspect("print", span, "", in_loop=trace.in_loop, stack=stack)
                    trace.prints.setdefault(span, suspect)
                return
            frame = frame.f_back


def _is_followable(code: CodeType) -> bool:
    # Before Python 3.13, reading a frame's variables refills the dict that `locals` hands out.
    shares_locals = sys.version_info < (3, 13) and {"locals", "exec", "eval"} & set(code.co_names)
    return not (code.co_flags & SUSPENDS or shares_locals)


def _printing(body: dict[int, ParsedStatement], line: int) -> ParsedStatement | None:
    """The statement on this line if it prints, or else a later one that prints what it binds."""
    statement = body.get(line)
    if statement is None or statement.prints:
        return statement
    bound = {path.root for path in statement.writes if not path.steps}
    later = (other for number, other in body.items() if number > line and other.prints)
    return next((s for s in later if any(path.root in bound for path in s.reads)), None)


def _runs_once(frame: FrameType, body: dict[int, ParsedStatement]) -> bool:
    """Whether it is behind a cache, or is being run by an import."""
    statement = next(iter(body.values()), None)
    is_cached = bool(statement and statement.file.is_cached(frame.f_code))
    return is_cached or bool(frame.f_back and frame.f_back.f_code.co_name == "<module>")
