"""`.jaxscope/`, where runs are kept. `docs/reference.md` gives the format."""

import contextlib
import json
import os
import stat
import time
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from jaxscope.model.children import merge_family
from jaxscope.model.codec import decode, encode
from jaxscope.model.runs import Run

FORMAT_VERSION = 1
MAX_RUNS = 20
MAX_BYTES = 100 * 2**20
MAX_RUN_BYTES = 500 * 2**20

_PART_OF = "+"
_ABANDONED_SECONDS = 3600


class StoreError(Exception):
    """A run cannot be read or written. The message gives the cause and the next step."""


def find_root(start: Path) -> Path:
    """The nearest folder at or above `start` with `pyproject.toml` or `.git`, or else `start`."""
    start = start.resolve()
    for folder in (start, *start.parents):
        if os.path.exists(folder / "pyproject.toml") or os.path.exists(folder / ".git"):
            return folder
    return start


def new_run_id() -> str:
    return f"{time.time_ns():020d}-{os.getpid()}"


def run_to_json(run: Run, without: tuple[str, ...] = ()) -> str:
    fields = {name: value for name, value in encode(run).items() if name not in without}
    return json.dumps({"version": FORMAT_VERSION, **fields}, allow_nan=False)


class Store:
    """One file per process, each with a single writer, so that writers need no lock."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".jaxscope"
        self.runs_folder = self.folder / "runs"
        self.captures_folder = self.folder / "captures"

    def paths(self) -> list[Path]:
        """The runs' files, newest first."""
        try:
            return sorted(self.runs_folder.glob("*.json"), reverse=True)
        except OSError:
            return []

    def groups(self) -> list[list[Path]]:
        """Each run's files, newest first. A job's processes, and children, have one each."""
        return group_paths(self.paths())

    def read(self, path: Path) -> Run:
        try:
            if path.stat().st_size > MAX_RUN_BYTES:
                raise ValueError(f"it is larger than {MAX_RUN_BYTES >> 20} MB")
            data = json.loads(path.read_bytes())
            version = data.get("version") if isinstance(data, dict) else None
            if not isinstance(version, int):
                raise ValueError("it has no format version")
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"{path} has format {version}, and this jaxscope reads up to format "
                    f"{FORMAT_VERSION}. Upgrade jaxscope to open it."
                )
            return decode(Run, data)
        except (OSError, ValueError, RecursionError) as error:
            raise StoreError(
                f"cannot read {path}: {error}. Run the program again to record a new run."
            ) from None

    def read_group(self, parts: list[Path]) -> tuple[Run | None, list[str]]:
        """The run, and why any of its files cannot be read."""
        runs, problems = self._read_all(parts)
        return merge_family(runs), problems

    def _read_all(self, parts: list[Path]) -> tuple[list[Run], list[str]]:
        runs, problems = [], []
        for path in parts:
            try:
                runs.append(self.read(path))
            except StoreError as error:
                problems.append(str(error))
        return runs, problems

    def whole(self, run: Run) -> Run:
        """With what the other processes of its job, and children, have stored so far."""
        mine = self.path_of(run)
        names = {group_of(mine), run.id}
        groups = (parts for parts in self.groups() if not names.isdisjoint(map(group_of, parts)))
        others = self._read_all([path for parts in groups for path in parts if path != mine])[0]
        if run.parent:
            # It is a `jaxscope run` within another, whose other children are not its business.
            peers = [o for o in others if o.part and run.part and o.part.job == run.part.job]
            parents = {peer.id: replace(peer, parent=None) for peer in (run, *peers)}
            run, *others = *parents.values(), *(o for o in others if o.parent in parents)
        return merge_family([run, *others]) or run

    @property
    def comparison(self) -> Path:
        """The latest, for the editor. It is no run, and takes the place of none."""
        return self.folder / "comparison.json"

    @property
    def profile(self) -> Path:
        """Likewise."""
        return self.folder / "profile.json"

    def path_of(self, run: Run) -> Path:
        if run.comparison or run.step:
            return self.comparison if run.comparison else self.profile
        group = run.parent or (run.part and run.part.job)
        return self.runs_folder / (f"{group}{_PART_OF}{run.id}.json" if group else f"{run.id}.json")

    def create(self, path: Path) -> BinaryIO:
        """Open a new file in the store, which only its owner may read. Raises `OSError`."""
        for folder in dict.fromkeys((self.folder, path.parent)):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # An earlier release left it open. A folder of someone else's cannot be changed.
            with contextlib.suppress(OSError):
                if (mode := stat.S_IMODE(folder.stat().st_mode)) & 0o077:
                    folder.chmod(mode & ~0o077)
        ignore = self.folder / ".gitignore"
        # A full disk leaves it empty.
        if not ignore.exists() or not ignore.stat().st_size:
            with _open_privately(ignore) as file:
                file.write(b"*\n")
        return _open_privately(path)

    def write(self, run: Run) -> None:
        """Replace the run's file in one step, so that a reader never sees half of it."""
        path = self.path_of(run)
        draft = path.with_suffix(".tmp")
        try:
            with self.create(draft) as file:
                file.write(run_to_json(run).encode("ascii"))
            _replace(draft, path)
            if run.part and not run.parent:
                # What it saved before it joined the job.
                self.path_of(replace(run, part=None)).unlink(missing_ok=True)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise StoreError(
                f"cannot save this run in {self.folder}: {error.strerror or error}. Earlier runs "
                "are kept. Make the folder writable, or free some space, to see it in the editor."
            ) from None
        if not run.parent:
            self._prune(keep=path)

    def _prune(self, keep: Path) -> None:
        total = 0
        # Another writer may be pruning too.
        for age, parts in enumerate(self.groups()):
            with contextlib.suppress(OSError):
                total += sum(path.stat().st_size for path in parts)
                if keep not in parts and age > 0 and (age >= MAX_RUNS or total > MAX_BYTES):
                    for path in parts:
                        for file in (*self.captures_folder.glob(f"{id_of(path)}.*"), path):
                            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for draft in self.runs_folder.glob("*.tmp"):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()


def _open_privately(path: Path) -> BinaryIO:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while a reader, such as the editor's server, has the file open."""
    for _ in range(20 if os.name == "nt" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(0.05)
    os.replace(draft, path)


def group_paths(paths: list[Path]) -> list[list[Path]]:
    above = {id_of(path): group_of(path) for path in paths}
    groups: dict[str, list[Path]] = {}
    for path in paths:
        # A child is filed under its parent, which may be filed under a job, or its own parent.
        chain = [group_of(path)]
        while above.get(chain[-1], chain[-1]) not in chain:
            chain.append(above[chain[-1]])
        groups.setdefault(chain[-1], []).append(path)
    return [groups[name] for name in sorted(groups, reverse=True)]


def group_of(path: Path) -> str:
    """The id of its run, or of the job or the parent that it belongs to."""
    return path.stem.partition(_PART_OF)[0]


def id_of(path: Path) -> str:
    return path.stem.rpartition(_PART_OF)[2]
