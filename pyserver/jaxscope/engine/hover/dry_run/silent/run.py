"""A second dry run, whose jaxpr is kept. It comes last, so that nothing waits for it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType

import jax

from jaxscope.engine import guard
from jaxscope.engine.checks import broadcast
from jaxscope.engine.hover.dry_run.imports import DryWorkspace
from jaxscope.engine.hover.dry_run.loops import Loop
from jaxscope.engine.hover.dry_run.runtime import Call, DryRun, End, FunctionKey
from jaxscope.engine.hover.dry_run.silent import constant_indices, cut_parameters
from jaxscope.engine.hover.dry_run.silent.differentiations import Differentiations, is_whole
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.places import user_span
from jaxscope.engine.ir.program import Program
from jaxscope.engine.jax_internals import isolation, jaxprs, marks, pullbacks
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn
from jaxscope.engine.loading import frames
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding
from jaxscope.source.owners import Owner
from jaxscope.source.traces import Answer, Request

_CALL = CallInfo(None, None, None)
_LARGE_CALL = 64
"""In equations. Only the first of a script's calls of so large a function is read."""
_MAKES_AN_AXIS = re.compile(r"\[[^\]]*\bNone\b|newaxis|reshape|expand_dims")


def warnings(request: Request) -> Answer:
    runtime = _Run(request)
    workspace = DryWorkspace(request, runtime, has_devices=request.layout.devices > 1)
    runtime.text_of = workspace.text_of

    def script() -> None:
        with contextlib.suppress(End, SyntaxError, RecursionError):
            workspace.run_script()
            runtime.differentiations.has_seen_all = True

    findings: list[Finding] = []
    try:
        with (
            workspace.entered(),
            pullbacks.in_caches_of_its_own("warnings"),
            pullbacks.intercepted(runtime.differentiations.vjp),
        ):
            jaxpr = jax.make_jaxpr(script)()
        with isolation.ours():
            findings += _find(jaxpr, runtime.differentiations, _AsTyped(request, workspace))
    except Exception as error:
        # A script may leak a tracer, or be too long. A run will say what there is to say.
        guard.show_traceback(error)
    by_line = {(each.file, each.line, each.code): each for each in reversed(findings)}
    return Answer(findings=tuple(reversed(by_line.values())), files=tuple(frames.sliced_files))


def _find(jaxpr: Jaxpr, seen: Differentiations, project: Project) -> Iterator[Finding]:
    is_repeat = _repeats_in(jaxpr)
    program = flatten(jaxpr, is_whole=is_repeat)
    yield from _broadcasts(program, project)
    yield from constant_indices.find(program, _CALL, project)
    if seen.listed:
        program = flatten(jaxpr, is_whole=lambda eqn: is_whole(eqn) or is_repeat(eqn))
        yield from cut_parameters.find(program, seen, _CALL, project)


def _repeats_in(jaxpr: Jaxpr) -> Callable[[JaxprEqn], bool]:
    sizes: dict[int, int] = {}
    repeats = set()
    for eqn in jaxprs.opened(jaxpr)[0].eqns:
        if eqn.primitive.name in ("jit", "pjit"):
            if (key := id(body := eqn.params["jaxpr"])) not in sizes:
                sizes[key] = sum(1 for _ in jaxprs.walk(body))
            elif sizes[key] > _LARGE_CALL:
                repeats.add(id(eqn))
    return lambda eqn: id(eqn) in repeats


def _broadcasts(program: Program, project: Project) -> Iterator[Finding]:
    @functools.cache
    def transformed() -> set[object]:
        """Only a run tells the axes of `vmap`, and the work of `jvp`, from the user's own."""
        ops = (op for op in program.walk() if len(op.inputs) == 2)
        return {
            user_span(op.place, project)
            for op in ops
            if any(isinstance(entry, marks.Transform) for entry in op.place.full_stack)
        }

    for finding in broadcast.find(program, _CALL, project):
        span = finding.span
        lines = project.text(span.file).split("\n")[span.line - 1 : span.end_line or span.line]
        # The jaxpr does not show an axis that NumPy was asked for.
        if span not in transformed() and not _MAKES_AN_AXIS.search("\n".join(lines)):
            yield finding


class _Run(DryRun):
    def __init__(self, request: Request) -> None:
        super().__init__(request, None)
        self.differentiations = Differentiations()

    def note_call(self, frame: FrameType, key: FunctionKey, given: dict[str, object]) -> None:
        if frame.f_code.co_filename == self._file:
            # So that it is not tried again, as one that nothing calls.
            self.outcome.calls[key] = Call({}, False, None, {})
        self.differentiations.note_call(frame.f_code, given)

    def failed(self) -> None:
        self.failed_quietly()
        self.failures += 1

    def loop(self, items: Iterable[object], repeats: bool, counts: bool) -> Loop:
        """The program may leave a loop before its last round, whose index would then be a guess."""
        loop = super().loop(items, repeats, counts)
        loop.skips_to_last = False
        return loop

    def call_if_new(self, function: FunctionType, unsure: list[str]) -> None:
        is_new = (function.__code__.co_firstlineno, None) not in self.outcome.calls
        self.differentiations.has_uncalled |= is_new
        super().call_if_new(function, unsure)

    def hush(self) -> None:
        raise End


class _AsTyped(Project):
    """The files as the editor has them, by their absolute paths."""

    def __init__(self, request: Request, workspace: DryWorkspace) -> None:
        super().__init__(Path(request.root))
        self._sources = workspace.sources

    def owner(self, filename: str) -> Owner:
        return "user" if filename in self._sources else super().owner(filename)

    def loaded_files(self) -> set[str]:
        return set(self._sources)

    def display(self, filename: str) -> str:
        return filename

    def notice(self, code: CodeType) -> None:
        pass

    def text(self, file: str) -> str:
        return self._sources[file].text if file in self._sources else super().text(file)
