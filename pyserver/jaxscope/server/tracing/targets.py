"""A function that the user asks about, with everything that is known of how it is called."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from jaxscope.model.findings import Span
from jaxscope.model.programs import Layout, Program
from jaxscope.server.runs.signatures import Arguments, recorded_arguments
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.server.tracing.chosen_arguments import ArgumentChoice, read_choice
from jaxscope.source import dependents
from jaxscope.source.changes import current_texts
from jaxscope.source.edits import follow
from jaxscope.source.functions import Function, Module
from jaxscope.source.reach import reaches_jax
from jaxscope.source.traces import Limits, Request

_MAX_DEVICES = 256
_ASKS_FOR_DEVICES = re.compile(
    r"^[^#\n]*(?:host_platform_device_count=|num_cpu_devices['\"]\]?\s*[,=]\s*['\"]?)(\d+)",
    re.MULTILINE | re.IGNORECASE,
)


def declared_layout(module: Module) -> Layout:
    asked = _ASKS_FOR_DEVICES.search(module.text)
    return Layout(min(max(int(asked[1]), 1), _MAX_DEVICES) if asked else 1)


@lru_cache(maxsize=2)
def _edits_since(stored: StoredRun, now: tuple[tuple[str, str], ...]) -> set[str] | None:
    """The functions that may now be given other arguments. None if any may."""
    if (texts := dict(now)) == stored.run.sources:
        return set()
    traced = {signature.function for signature in stored.run.signatures}
    edits = dependents.of_edits(stored.run.sources, texts, None, ())
    return edits.functions if edits.edited <= traced else None


@dataclass(frozen=True, eq=False)
class Target:
    path: Path
    module: Module
    function: Function
    root: Path
    runs: Sequence[StoredRun] = ()
    """Newest first."""
    texts: dict[str, str] = field(default_factory=dict)
    limits: Limits = field(default_factory=Limits)

    @cached_property
    def key(self) -> str:
        return self.module.key_of(self.function)

    @cached_property
    def choice(self) -> ArgumentChoice:
        return read_choice(self.root, self.path, self.key)

    @property
    def run(self) -> StoredRun | None:
        """The newest that traced it."""
        return self._recording[0]

    @property
    def signatures(self) -> tuple[Arguments, ...]:
        return self._recording[1]

    @property
    def has_typed_arguments(self) -> bool:
        return (
            isinstance(self.choice, str) or self.module.chosen_arguments(self.function) is not None
        )

    @property
    def has_given_arguments(self) -> bool:
        """By a run or by the user, as against found in the source or guessed."""
        return bool(self.signatures) or self.has_typed_arguments

    @cached_property
    def is_traceable(self) -> bool:
        """Reads files, so ask off the event loop."""
        if self.has_given_arguments:
            return True
        return reaches_jax(self.function, self.module, self.path, self.root, self.texts)

    async def can_trace(self) -> bool:
        return await asyncio.to_thread(lambda: self.is_traceable)

    @cached_property
    def programs(self) -> list[Program]:
        """What the run compiled that has lines of this function, starting with its own."""
        first, last = self.function.node.lineno, self.function.node.end_lineno or 0
        found = [
            program
            for program in (self.run.run.programs if self.run else ())
            if any(first <= self._line_now(w.file, w.line) <= last for w in program.profile.work)
        ]
        return sorted(found, key=lambda program: not self.is_defined_here(program))

    def is_defined_here(self, program: Program) -> bool:
        if not (program.file and program.line and program.name == self.function.node.name):
            return False
        line = self._line_now(program.file, program.line)
        return self.function.first_line <= line <= self.function.node.lineno

    def sibling(self, function: Function) -> "Target":
        return replace(self, function=function)

    def request(self, **options: object) -> Request:
        node, choice, recorded = self.function.node, self.choice, self.signatures
        if isinstance(choice, int) and 0 <= choice < len(recorded):
            recorded = (recorded[choice],)
        request = Request(
            str(self.path),
            node.lineno,
            str(self.root),
            self.texts,
            arguments=choice if isinstance(choice, str) else None,
            recorded=recorded,
            is_run_outdated=self._is_run_outdated(),
            limits=self.limits,
            column=node.col_offset if self.function.is_lambda else None,
            was_compiled=bool(self.programs),
            layout=self._layout(),
        )
        return replace(request, **options)

    @cached_property
    def _recording(self) -> tuple[StoredRun | None, tuple[Arguments, ...]]:
        return recorded_arguments(self.runs, self.path, self.module.text, self.function)

    def _is_run_outdated(self) -> bool:
        """A signature that the user has picked stands, whatever has changed."""
        if self.run is None or isinstance(self.choice, int):
            return False
        now = current_texts(self.run.run.sources, self.run.root, self.texts)
        edits = _edits_since(self.run, tuple(now.items()))
        return edits is None or self.function.qualified_name in edits

    def _layout(self) -> Layout:
        if self.programs:
            layout = self.programs[0].layout
            # Its caller's arguments are not its own, whatever their names.
            layout = layout if self.is_defined_here(self.programs[0]) else replace(layout, specs={})
        else:
            layout = declared_layout(self.module)
        return replace(layout, devices=min(max(layout.devices, 1), _MAX_DEVICES))

    def _line_now(self, file: str, line: int) -> int:
        """0 for a line of another file."""
        assert self.run
        if self.run.paths[file] != self.path:
            return 0
        then = self.run.run.sources.get(file, self.module.text)
        return follow(Span(file, line), then, self.module.text).span.line
