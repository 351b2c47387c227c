"""One dry run: the script under a trace, and what its rewritten statements call."""

import contextlib
import itertools
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any, NoReturn

import jax

from jaxscope.engine.hover.dry_run import effects, stand_ins, unknown
from jaxscope.engine.hover.dry_run.findings import finding_of
from jaxscope.engine.hover.dry_run.imports import DryWorkspace
from jaxscope.engine.hover.dry_run.loops import Loop
from jaxscope.engine.hover.dry_run.unknown import UNKNOWN, Skip
from jaxscope.engine.hover.refusals import refusal
from jaxscope.engine.jax_internals import trace_stack
from jaxscope.engine.loading import frames
from jaxscope.engine.loading.descriptions import Description, describe
from jaxscope.model.findings import Finding
from jaxscope.source.compiled import parameters_of
from jaxscope.source.owners import owner_of
from jaxscope.source.traces import Request

_SHARE_OF_TIME = 0.5
_MAX_FINDINGS = 100
_MANY_ITEMS, _SECONDS_FOR_DATA = 4096, 0.5
"""A comprehension of so many is given up after so long."""

FunctionKey = tuple[int, int | None]
"""Its line in the script, and a lambda's column."""


@dataclass(frozen=True)
class Call:
    """The first of a function whose arguments are all known, or else the first."""

    arguments: dict[str, Description]
    """With what it closes over."""
    is_whole: bool
    line: int | None
    """Of the statement that led to it."""
    axes: dict[str, int]


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    calls: dict[FunctionKey, Call] = field(default_factory=dict)
    files: tuple[str, ...] = ()


class End(BaseException):
    """Time is up, or the function that was wanted has been reached."""


def dry_run(request: Request, until: FunctionKey | None, has_devices: bool) -> Outcome:
    runtime = DryRun(request, until)
    workspace = DryWorkspace(request, runtime, has_devices)
    runtime.text_of = workspace.text_of
    with workspace.entered(), contextlib.suppress(End, SyntaxError, RecursionError):
        jax.eval_shape(lambda: runtime.start(workspace))
    runtime.outcome.files = tuple(frames.sliced_files)
    return runtime.outcome


class DryRun:
    UNKNOWN = UNKNOWN
    known, spoil = staticmethod(unknown.known), staticmethod(unknown.spoil)
    unpacked = staticmethod(unknown.unpacked)
    endlessly, in_place_of = staticmethod(itertools.count), staticmethod(stand_ins.in_place_of)

    def __init__(self, request: Request, until: FunctionKey | None) -> None:
        self.outcome = Outcome()
        self.failures = 0
        self.text_of: Callable[[str], str] = str
        self._file, self._until = request.file, until
        self._deadline = time.monotonic() + request.limits.seconds * _SHARE_OF_TIME
        self._quiet = 0
        """How many blocks that expect errors are under way."""

    def start(self, workspace: DryWorkspace) -> None:
        workspace.run_script()
        # Nothing is wanted of the jaxpr, which JAX would now check and tidy.
        raise End

    def enter(self, line: int, column: int | None) -> dict[str, object]:
        """At the start of a function. Returns its arguments."""
        self._check_time()
        frame = sys._getframe(1)
        variables = frame.f_locals
        given = {name: variables[name] for name in parameters_of(frame.f_code) if name in variables}
        self.note_call(frame, (line, column), given)
        return given

    def note_call(self, frame: FrameType, key: FunctionKey, given: dict[str, object]) -> None:
        code = frame.f_code
        known = self.outcome.calls.get(key)
        is_called = code.co_filename == self._file and code.co_name != "_jaxscope_f"
        if is_called and not (known and known.is_whole):
            is_whole = all(value is not UNKNOWN for value in given.values())
            outer = (
                each for each in self._stack(frame.f_back) if each.f_code.co_filename == self._file
            )
            self.outcome.calls[key] = Call(
                {name: describe(value) for name, value in dict(frame.f_locals).items()},
                is_whole,
                next((each.f_lineno for each in outer), None),
                trace_stack.named_axes(),
            )
            if is_whole and key == self._until:
                raise End

    def failed(self) -> None:
        """In the handler of whatever a statement raised."""
        self.failed_quietly()
        self.failures += 1
        error = sys.exc_info()[1]
        if self._quiet or not isinstance(error, Exception):
            return
        if (mistake := refusal(error)) is None or mistake.only_if_compiled:
            return
        entries = traceback.walk_tb(error.__traceback__)
        callers = list(self._stack(next(entries)[0].f_back))
        if any(owner_of(each.f_code.co_filename) in ("jax", "library") for each in callers):
            # The library may only be trying, and would catch it.
            raise error
        finding = finding_of(error, mistake, callers[::-1], self._file, self.text_of)
        places = ((each.span, each.related) for each in self.outcome.findings)
        if (finding.span, finding.related) not in places:
            self.outcome.findings.append(finding)
        if len(self.outcome.findings) == _MAX_FINDINGS:
            raise End

    def failed_quietly(self) -> None:
        if isinstance(error := sys.exc_info()[1], End | KeyboardInterrupt | GeneratorExit):
            raise error
        self._check_time()

    def skip(self) -> NoReturn:
        raise Skip

    def unknown(self) -> object:
        return UNKNOWN

    def truth(self, value: object) -> bool:
        return bool(unknown.known(value))

    def loop(self, items: Iterable[object], repeats: bool, counts: bool) -> Loop:
        self._check_time()
        return Loop(items, repeats, counts, self.failed)

    def whole_loop(self, items: Iterable[object], repeats: bool, counts: bool) -> Loop:
        """In a generator, whose consumer decides how far it goes."""
        return Loop(items, repeats, counts, self.failed, is_whole=True)

    @contextlib.contextmanager
    def entering(self, manager: Any, is_quiet: bool) -> Iterator[object]:
        stack, value = contextlib.ExitStack(), UNKNOWN
        with self._ignoring_failure():
            value = UNKNOWN if is_quiet else stack.enter_context(unknown.known(manager))
        self._quiet += is_quiet
        try:
            yield value
        finally:
            self._quiet -= is_quiet
            with self._ignoring_failure():
                stack.close()

    def assume_called(self, calls: list[effects.CallPaths]) -> None:
        frame = sys._getframe(1)
        own = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
        effects.assume_called(calls, effects.Scope(own, frame.f_globals), self.text_of)

    def spoil_if_foreign(self, value: object) -> object:
        """What the user's own method would have changed is known better."""
        return value if frames.is_users_class(type(value)) else unknown.spoil(value)

    def paced(self, items: Iterable[object]) -> Iterator[object]:
        end = time.monotonic() + _SECONDS_FOR_DATA
        for number, item in enumerate(unknown.known(items), 1):
            if number % _MANY_ITEMS == 0 and time.monotonic() > end:
                raise Skip
            yield item

    def insist(self, value: object) -> None:
        self.failures += not self.truth(value)

    def hush(self) -> None:
        """The program has ended, or JAX would from now on refuse other things than it does here."""
        self._quiet += 1

    def set_option(self, update: Callable[[], None]) -> None:
        try:
            update()
        except (Exception, Skip):
            self.hush()

    def call_if_new(self, function: FunctionType, unsure: list[str]) -> None:
        if (function.__code__.co_firstlineno, None) not in self.outcome.calls:
            function.__globals__.update(dict.fromkeys(unsure, UNKNOWN))
            quiet = self._quiet
            with self._ignoring_failure():
                function()
            self._quiet = quiet

    @contextlib.contextmanager
    def _ignoring_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.failed_quietly()

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise End

    def _stack(self, frame: FrameType | None) -> Iterator[FrameType]:
        """From that frame out to the script's own."""
        while frame is not None and frame.f_code is not DryRun.start.__code__:
            yield frame
            frame = frame.f_back
