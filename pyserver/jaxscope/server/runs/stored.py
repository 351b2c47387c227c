"""The stored runs that concern this workspace, kept up to date by polling."""

import collections
import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxscope.model.children import merge_family
from jaxscope.model.findings import Finding
from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError, group_paths
from jaxscope.server.runs.clearing import Exercise, clears, exercises_of
from jaxscope.server.runs.timelines import Track
from jaxscope.server.stamps import stamp_of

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
        spans += [frame.span for finding in findings for frame in finding.stack]
        spans += [edit.span for finding in findings if finding.fix for edit in finding.fix.edits]
        files = {*self.run.sources, *(item.file for item in (*spans, *self.run.signatures))}
        for program in self.run.programs:
            files |= {work.file for work in program.profile.work} | {program.file or ""} - {""}
        return {file: (self.root / file).resolve() for file in files}

    @cached_property
    def files(self) -> dict[Path, str]:
        """The run's spelling of each file that it ran or blames."""
        blamed = (finding.span.file for finding in self.run.findings)
        return {self.paths[file]: file for file in (*self.run.sources, *blamed)}

    @cached_property
    def exercises(self) -> set[Exercise]:
        return exercises_of(self.run)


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
        """For each file, the newest run that speaks for it, and so gives its hints.

        One that broke off before it computed anything there gives way to an earlier one.
        """
        runs = [*filter(None, [self.chosen]), *self.newest_first]
        current: dict[Path, StoredRun] = {}
        for stored in runs:
            is_under_way = stored is runs[0] and stored.run.status == "running" and stored.run.jax
            is_whole = stored is self.chosen or stored.run.is_complete or is_under_way
            for file in stored.run.sources if is_whole else {f for f, _, _ in stored.exercises}:
                current.setdefault(stored.paths[file], stored)
        for stored in runs:
            for file in stored.run.sources:
                current.setdefault(stored.paths[file], stored)
        return current

    @cached_property
    def findings(self) -> dict[Path, list[tuple[StoredRun, Finding]]]:
        """For each file, those that no later run has cleared, or else the chosen run's."""
        chosen, standing = self.chosen, collections.defaultdict(list)
        for age, stored in enumerate(self.newest_first):
            for finding in stored.run.findings:
                path, later = stored.paths[finding.span.file], self.newest_first[:age]
                if chosen and path in chosen.files:
                    is_shown = stored is chosen
                else:
                    is_shown = not any(clears(run, stored, finding) for run in later)
                if is_shown:
                    standing[path].append((stored, finding))
        return dict(standing)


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
        return Runs(_whole_runs(self._runs)) if changed else None, problems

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


def _whole_runs(files: dict[Path, StoredRun]) -> tuple[StoredRun, ...]:
    """Newest first. A job's processes, and children, each write a file, and make one run."""
    runs = []
    for root in {stored.root for stored in files.values()}:
        for paths in group_paths([path for path, stored in files.items() if stored.root == root]):
            first = files[paths[0]]
            if whole := merge_family([files[path].run for path in paths]):
                runs.append(first if whole is first.run else StoredRun(root, whole))
    return tuple(sorted(runs, key=lambda stored: (stored.key, stored.root), reverse=True))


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
