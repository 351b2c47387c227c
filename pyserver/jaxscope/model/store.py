"""`.jaxscope/`, where runs are kept. `docs/reference.md` gives the format."""

import contextlib
import json
import os
import time
from pathlib import Path

from jaxscope.model.codec import decode, encode
from jaxscope.model.runs import Run

FORMAT_VERSION = 1
MAX_RUNS = 20
MAX_BYTES = 100 * 2**20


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
    """One file per run, each with a single writer, so that writers need no lock."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".jaxscope"
        self.runs_folder = self.folder / "runs"

    def paths(self) -> list[Path]:
        """The runs' files, newest first."""
        try:
            return sorted(self.runs_folder.glob("*.json"), reverse=True)
        except OSError:
            return []

    def read(self, path: Path) -> Run:
        try:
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

    def write(self, run: Run) -> None:
        """Replace the run's file in one step, so that a reader never sees half of it."""
        path = self.runs_folder / f"{run.id}.json"
        draft = path.with_suffix(".tmp")
        try:
            self.runs_folder.mkdir(parents=True, exist_ok=True)
            if not (self.folder / ".gitignore").exists():
                (self.folder / ".gitignore").write_text("*\n")
            draft.write_text(run_to_json(run), encoding="ascii")
            os.replace(draft, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise StoreError(
                f"cannot save this run in {self.folder}: {error.strerror or error}. "
                "Make the folder writable, or free some space, to see runs in the editor."
            ) from None
        self._prune(keep=path)

    def _prune(self, keep: Path) -> None:
        total = 0
        for position, path in enumerate(self.paths()):
            # Another writer may be pruning too.
            with contextlib.suppress(OSError):
                total += path.stat().st_size
                if path != keep and position > 0 and (position >= MAX_RUNS or total > MAX_BYTES):
                    path.unlink()
