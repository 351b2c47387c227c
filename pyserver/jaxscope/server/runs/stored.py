"""Finds the stores that concern this workspace, and reads the runs that change in them."""

import collections
import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxscope.model.children import merge_family
from jaxscope.model.store import Store, StoreError, group_paths
from jaxscope.server.file_versions import FileVersion, file_version
from jaxscope.server.runs.snapshot import Runs
from jaxscope.server.runs.stored_run import StoredRun, read_run

_SEARCH_EVERY_SECONDS = 5
_MAX_FOLDERS_TO_SEARCH = 2000
_NEVER_PROJECTS = ("node_modules", "site-packages", "__pycache__")


class Poller:
    """Does file I/O, so call it off the event loop, from one thread at a time."""

    def __init__(self) -> None:
        self._versions: dict[Path, FileVersion] = {}
        self._runs: dict[Path, StoredRun] = {}
        self._unreadable: set[Path] = set()
        self._searched: tuple[list[Path], float] = ([], 0.0)
        self._roots_below: list[Path] = []

    def poll(self, folders: list[Path], documents: list[Path]) -> tuple[Runs | None, list[str]]:
        """The runs, if they changed, and a message for each one that newly cannot be read."""
        found = {
            path: store
            for store in map(Store, self._roots(folders, documents))
            for path in (*store.paths(), *filter(os.path.isfile, [store.comparison, store.profile]))
        }
        problems: list[str] = []
        changed = False
        for path in self._versions.keys() - found.keys():
            del self._versions[path]
            self._unreadable.discard(path)
            changed |= self._runs.pop(path, None) is not None
        for path, store in found.items():
            if (version := file_version(path)) is None or self._versions.get(path) == version:
                continue
            self._versions[path] = version
            try:
                self._runs[path] = read_run(store, path)
                self._unreadable.discard(path)
                changed = True
            except StoreError as error:
                if path not in self._unreadable and path.exists():
                    problems.append(str(error))
                self._unreadable.add(path)
        if not changed:
            return None, problems
        runs = _whole_runs(self._runs)
        profiles = tuple(stored for stored in runs if stored.run.step)
        return Runs(tuple(s for s in runs if not s.run.step), profiles=profiles), problems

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
