"""The stored runs that concern this workspace, kept up to date by polling."""

import collections
import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxscope.model.jobs import merge_parts
from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError
from jaxscope.server.stamps import stamp_of
from jaxscope.server.timelines import Track

_SEARCH_EVERY_SECONDS = 5
_MAX_FOLDERS_TO_SEARCH = 2000
_NEVER_PROJECTS = ("node_modules", "site-packages", "__pycache__")


@dataclass(frozen=True, eq=False)
class StoredRun:
    root: Path
    run: Run

    @property
    def key(self) -> str:
        """The same for all the processes of a job."""
        return self.run.part.job if self.run.part else self.run.id

    @cached_property
    def tracks(self) -> list[Track]:
        return [Track(timeline) for timeline in self.run.timelines]

    @cached_property
    def paths(self) -> dict[str, Path]:
        """Each file that the run names, by its spelling in the run."""
        findings = self.run.findings
        spans = [item.span for item in (*findings, *self.run.values)]
        spans += [series.span for timeline in self.run.timelines for series in timeline.series]
        spans += [related.span for finding in findings for related in finding.related]
        spans += [edit.span for finding in findings if finding.fix for edit in finding.fix.edits]
        files = {*self.run.sources, *(item.file for item in (*spans, *self.run.signatures))}
        for program in self.run.programs:
            files |= {work.file for work in program.profile.work} | {program.file or ""} - {""}
        return {file: (self.root / file).resolve() for file in files}


@dataclass(frozen=True)
class Runs:
    """A snapshot, which a poll replaces whole."""

    newest_first: tuple[StoredRun, ...] = ()
    chosen: StoredRun | None = None
    """One that the user wants to see in place of newer ones."""

    def find(self, key: str | None) -> StoredRun | None:
        return next((stored for stored in self.newest_first if stored.key == key), None)

    @cached_property
    def current(self) -> dict[Path, StoredRun]:
        """For each file, the newest run that speaks for it, so that other scripts' markers stay."""
        current: dict[Path, StoredRun] = {}
        for stored in filter(None, (self.chosen, *self.newest_first)):
            ran = [stored.paths[file] for file in stored.run.sources]
            is_superseded = all(path in current for path in ran) if ran else bool(current)
            # A finding in a file whose text was not kept lasts as long as the rest of its run.
            blamed = [] if is_superseded else [f.span.file for f in stored.run.findings]
            for path in (*ran, *(stored.paths[file] for file in blamed)):
                current.setdefault(path, stored)
        return current


class Poller:
    """Does file I/O, so call it off the event loop, from one thread at a time."""

    def __init__(self) -> None:
        self._stamps: dict[Path, object] = {}
        self._runs: dict[Path, StoredRun] = {}
        self._unreadable: set[Path] = set()
        self._searched: tuple[list[Path], float] = ([], 0.0)
        self._roots_below: list[Path] = []

    def poll(self, folders: list[Path], documents: list[Path]) -> tuple[Runs | None, list[str]]:
        """The runs, if they changed, and a message for each one that newly cannot be read."""
        found = {
            path: store
            for store in map(Store, self._roots(folders, documents))
            for path in store.paths()
        }
        problems: list[str] = []
        changed = False
        for path in self._stamps.keys() - found.keys():
            del self._stamps[path]
            self._unreadable.discard(path)
            changed |= self._runs.pop(path, None) is not None
        for path, store in found.items():
            if (stamp := stamp_of(path)) is None or self._stamps.get(path) == stamp:
                continue
            self._stamps[path] = stamp
            try:
                self._runs[path] = read_run(store, path)
                self._unreadable.discard(path)
                changed = True
            except StoreError as error:
                if path not in self._unreadable and path.exists():
                    problems.append(str(error))
                self._unreadable.add(path)
        return Runs(_whole_runs(self._runs.values())) if changed else None, problems

    def _roots(self, folders: list[Path], documents: list[Path]) -> list[Path]:
        """A run's root may be above the workspace or below it."""
        folders = [folder.resolve() for folder in folders]
        searched, when = self._searched
        if folders != searched or time.monotonic() > when + _SEARCH_EVERY_SECONDS:
            self._roots_below = [root for folder in folders for root in _projects_below(folder)]
            self._searched = folders, time.monotonic()
        above = {parent for path in (*folders, *documents) for parent in path.parents}
        roots = {*folders, *above, *self._roots_below}
        return [root for root in roots if os.path.isdir(root / ".jaxscope")]


def read_run(store: Store, path: Path) -> StoredRun:
    stored = StoredRun(store.root, store.read(path))
    try:
        _ = stored.paths
    except (OSError, ValueError, RuntimeError) as error:
        raise StoreError(f"cannot read {path}: {error}. Run the program again.") from None
    return stored


def _whole_runs(files: Iterable[StoredRun]) -> tuple[StoredRun, ...]:
    """Newest first. The processes of a job each write a file, and make one run."""
    groups: dict[tuple[str, Path], list[StoredRun]] = {}
    for stored in files:
        groups.setdefault((stored.key, stored.root), []).append(stored)
    return tuple(
        StoredRun(root, merge_parts([part.run for part in parts]))
        if parts[0].run.part
        else parts[0]
        for (_, root), parts in sorted(groups.items(), key=lambda item: item[0], reverse=True)
    )


def _projects_below(top: Path) -> Iterator[Path]:
    """Folders that have a store, or from which a run would make one. Nearest first."""
    pending = collections.deque([top])
    for _ in range(_MAX_FOLDERS_TO_SEARCH):
        if not pending:
            return
        folder = pending.popleft()
        entries = list(_entries(folder))
        names = {entry.name for entry in entries}
        if "pyvenv.cfg" in names and folder != top:
            continue
        has_scripts = any(name.endswith(".py") for name in names)
        if has_scripts or names & {".jaxscope", ".git", "pyproject.toml"}:
            yield folder
        pending.extend(
            Path(entry.path)
            for entry in entries
            if not entry.name.startswith(".")
            and entry.name not in _NEVER_PROJECTS
            and entry.is_dir(follow_symlinks=False)
        )


def _entries(folder: Path, limit: int = 1000) -> Iterable[os.DirEntry[str]]:
    """Only the first few, since a data set may have millions."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (entry for _, entry in zip(range(limit), entries))
