"""Traces the open files' functions as the user types, where their arguments are known."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lsprotocol import types

from jaxscope.model.findings import Span
from jaxscope.server.documents import Document
from jaxscope.server.tracing import side_effects
from jaxscope.server.tracing.explorer import Explorer
from jaxscope.server.tracing.subjects import Subject
from jaxscope.server.tracing.tracer import stamps_of
from jaxscope.source.calls import calls_of
from jaxscope.source.edits import follow
from jaxscope.source.reach import may_use_jax
from jaxscope.source.settings import read_settings
from jaxscope.source.traces import Answer, spell_origins, spell_signature

_PAUSE_SECONDS = 0.4
_MAX_FUNCTIONS_PER_FILE = 60
_FATAL = ("time", "memory", "crash")

_log = logging.getLogger("jaxscope")


@dataclass(frozen=True)
class Check:
    subject: Subject
    answer: Answer
    stamps: list[object]

    def locate(self, file: str, line: int, document: Document) -> int | None:
        """Where a line that the trace saw now is in `document`, unless it has been edited."""
        if file != str(document.path):
            return None
        followed = follow(
            Span(file, line), self.subject.texts.get(file, document.text), document.text
        )
        return None if followed.stale else followed.span.line


class Checks:
    def __init__(self, explorer: Explorer, on_change: Callable[[], None]) -> None:
        self._explorer, self._on_change = explorer, on_change
        self._latest: dict[Path, dict[str, Check]] = {}
        self._fatal: set[tuple[Path, str]] = set()
        """Functions that cost a worker its life, and are not worth another at each keystroke."""
        self._side_effects: dict[Path, list[Check]] = {}
        self._looked_at: set[Path] = set()
        self._task: asyncio.Task[None] | None = None

    def __iter__(self) -> Iterator[Check]:
        return (check for checks in self._latest.values() for check in checks.values())

    def of(self, path: Path) -> dict[str, Check]:
        """By the function's key."""
        return self._latest.get(path, {})

    def note(self, subject: Subject, answer: Answer) -> None:
        """A function that the user has pointed at is followed from now on, even on guesses."""
        if answer.failure is None:
            self._fatal.discard((subject.path, subject.key))
            checks = self._latest.setdefault(subject.path, {})
            checks.setdefault(subject.key, Check(subject, answer, stamps_of(answer)))

    def schedule(self, first: Path | None = None) -> None:
        self.cancel()
        self._task = asyncio.create_task(self._check_all(first))

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def notice_changes_on_disk(self) -> None:
        is_idle = self._task is None or self._task.done()
        checks = itertools.chain(self, *self._side_effects.values())
        if is_idle and any(check.stamps != stamps_of(check.answer) for check in checks):
            self.schedule()

    async def settled(self) -> None:
        while self._task is not None and not self._task.done():
            await asyncio.wait([self._task])

    def diagnostics(self) -> dict[str, list[types.Diagnostic]]:
        """By URI. A mistake in a helper is reported once, however many callers meet it."""
        found: dict[str, dict[int, types.Diagnostic]] = {}
        for check in self:
            failure = check.answer.failure
            if not (failure and failure.is_mistake and failure.place):
                continue
            document = self._explorer.view.documents.at(Path(failure.place.file))
            if document and (
                line := check.locate(failure.place.file, failure.place.line, document)
            ):
                diagnostic = self._diagnostic(
                    check, document.range(replace(failure.place, line=line))
                )
                found.setdefault(document.uri, {}).setdefault(line, diagnostic)
        for check in itertools.chain.from_iterable(self._side_effects.values()):
            for finding in check.answer.findings:
                file = finding.span.file
                if document := self._explorer.view.documents.at(Path(file)):
                    traced = check.subject.texts.get(file, document.text)
                    if warning := side_effects.diagnostic(finding, traced, document):
                        lines = found.setdefault(document.uri, {})
                        lines.setdefault(warning.range.start.line + 1, warning)
        return {uri: list(by_line.values()) for uri, by_line in found.items()}

    def _diagnostic(self, check: Check, where: types.Range) -> types.Diagnostic:
        subject, answer = check.subject, check.answer
        assert answer.failure
        start = types.Position(subject.function.node.lineno - 1, 0)
        uri = self._explorer.view.documents.uri_of(subject.path)
        signature = spell_signature(subject.function.node.name, answer)
        traced = types.DiagnosticRelatedInformation(
            types.Location(uri, types.Range(start, start)),
            f"traced as {signature}. {spell_origins(answer.arguments)}".strip(),
        )
        return types.Diagnostic(
            range=where,
            message=". ".join(filter(None, (answer.failure.message, answer.failure.help))),
            severity=types.DiagnosticSeverity.Error,
            code="trace-error",
            source="jaxscope",
            related_information=[traced],
        )

    async def _check_all(self, first: Path | None) -> None:
        explorer = self._explorer
        paths = [document.path for document in explorer.view.documents.open.values()]
        await self._warm_up(paths)
        paths = paths if explorer.tracer and explorer.settings.traces_on_type else []
        if closed := self._latest.keys() - paths:
            self._latest = {path: kept for path, kept in self._latest.items() if path not in closed}
            self._side_effects = {p: c for p, c in self._side_effects.items() if p not in closed}
            self._fatal = {entry for entry in self._fatal if entry[0] not in closed}
            self._on_change()
        await asyncio.sleep(_PAUSE_SECONDS if paths else 0)
        for path in sorted(paths, key=lambda path: path != first):
            try:
                await self._check(path)
                await self._trace_twice(path)
            except Exception:
                _log.exception("cannot check %s", path)
                self._latest.pop(path, None)
                self._side_effects.pop(path, None)

    async def _warm_up(self, paths: list[Path]) -> None:
        """Not before there is JAX in sight: the server runs in every Python project."""
        tracer = self._explorer.tracer
        self._looked_at &= set(paths)
        for path in paths:
            if tracer and not tracer.is_wanted and path not in self._looked_at:
                if await asyncio.to_thread(self._may_use_jax, path):
                    tracer.warm_up(path)
                self._looked_at.add(path)

    def _may_use_jax(self, path: Path) -> bool:
        explorer = self._explorer
        module, texts = explorer.module(path), explorer.view.documents.texts()
        return module is not None and may_use_jax(module, path, explorer.root_of(path), texts)

    async def _check(self, path: Path) -> None:
        tracer, before = self._explorer.tracer, self.of(path)
        if tracer is None or (module := self._explorer.module(path)) is None:
            self._latest[path] = {
                k: replace(c, stamps=stamps_of(c.answer)) for k, c in before.items()
            }
            return
        followed = {key for key, check in before.items() if check.answer.is_guess}
        may_reach_jax = await asyncio.to_thread(self._may_use_jax, path)
        checks = {}
        for function in module.functions:
            if len(checks) == _MAX_FUNCTIONS_PER_FILE:
                break
            subject = self._explorer.subject(path, module, function)
            # One at a time, since the next keystroke cannot cancel a thread.
            is_wanted = subject.key in before or await asyncio.to_thread(
                _has_known_arguments, subject, may_reach_jax
            )
            if not is_wanted or (path, subject.key) in self._fatal:
                continue
            request = subject.request(ir="profile", may_guess=subject.key in followed)
            answer = await tracer.trace(request, None)
            checks[subject.key] = Check(subject, answer, stamps_of(answer))
            kind = answer.failure and answer.failure.kind
            if kind in _FATAL:
                self._fatal.add((path, subject.key))
            if kind == "interpreter":
                break
        self._latest[path] = checks
        if checks or before:
            self._on_change()

    async def _trace_twice(self, path: Path) -> None:
        """After the other checks, so that hints do not wait for it."""
        explorer, checks, before = self._explorer, [], self._side_effects.get(path, [])
        if explorer.tracer is None or (module := explorer.module(path)) is None:
            self._side_effects[path] = [replace(c, stamps=stamps_of(c.answer)) for c in before]
            return
        is_ignored = side_effects.CODE in read_settings(explorer.root_of(path))[0].ignore
        is_wanted = not is_ignored and await asyncio.to_thread(self._may_use_jax, path)
        compiled, compiling = side_effects.compiled_functions(module)
        for function in module.functions if is_wanted else ():
            subject = explorer.subject(path, module, function)
            request = side_effects.request_for(subject, compiled, compiling)
            if request is None or (path, subject.key) in self._fatal:
                continue
            answer = await explorer.tracer.trace(request, None)
            checks.append(Check(subject, answer, stamps_of(answer)))
            kind = answer.failure and answer.failure.kind
            if kind in _FATAL:
                self._fatal.add((path, subject.key))
            if kind == "interpreter" or len(checks) == _MAX_FUNCTIONS_PER_FILE:
                break
        self._side_effects[path] = checks
        if any(check.answer.findings for check in (*checks, *before)):
            self._on_change()


def _has_known_arguments(subject: Subject, may_reach_jax: bool) -> bool:
    """One that takes nothing is left alone: it is far more often a script than a computation."""
    function = subject.function
    if not function.parameters:
        return False
    with contextlib.suppress(RecursionError):
        if subject.signatures or subject.has_typed_arguments:
            return subject.is_traceable
        is_annotated = any(parameter.annotation for parameter in function.parameters)
        if may_reach_jax and (is_annotated or calls_of(subject.module, function)):
            return subject.is_traceable
    return False
