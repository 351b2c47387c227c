"""Captured calls, and their folder in the store. `docs/replay.md` gives the format."""

import contextlib
import json
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jaxscope.model.codec import decode, encode
from jaxscope.model.codes import SILENT_CODES
from jaxscope.model.findings import Finding, Span
from jaxscope.model.store import Store, id_of

FORMAT_VERSION = 1
METADATA, CODE = "capture.json", "code.pickle"
CAPTURED_CODES = ("nan", "inf", "blowup", "vanish", *SILENT_CODES)
AUTOMATIC_PLATFORMS = "tpu,cpu"
"""JAX sets `JAX_PLATFORMS` to this by itself on a TPU, so it says nothing of the user's wish."""
_ABANDONED_SECONDS = 600

Kind = Literal["fault", "sample"]


class CaptureError(Exception):
    """A capture cannot be used. The message gives the cause and the next step."""


@dataclass(frozen=True)
class StoredArray:
    """The nth of these is the member `n.npy`."""

    name: str
    dtype: str
    """One that NumPy lacks, such as `bfloat16`, is stored as unsigned integers of its width."""
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Capture:
    run: str
    name: str
    """Of the function that was called."""
    number: int | None = None
    """Which of its calls, from 1."""
    findings: tuple[Finding, ...] = ()
    """The faults that were born in it. A healthy sample has none."""
    problem: str | None = None
    """Why it has no arrays and no code, and what to do about that."""
    stack: tuple[Span, ...] = ()
    """The user's lines that led to the call, innermost first."""
    functions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By file, the qualified names of the user's functions that the call can reach."""
    arrays: tuple[StoredArray, ...] = ()
    sources: dict[str, str] = field(default_factory=dict)
    """The user's files as they ran."""
    python: str = ""
    jax: str = ""
    platform: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that must be set before JAX is imported."""
    seconds: float = 0.0
    """Roughly, the time that all calls of its function had taken."""

    @property
    def site(self) -> Span | None:
        return self.stack[0] if self.stack else None

    @property
    def title(self) -> str:
        return (
            f"call {self.number} of `{self.name}`" if self.number else f"the call of `{self.name}`"
        )

    def has(self, finding: Finding) -> bool:
        place = finding.span.file, finding.span.line
        return finding.code in CAPTURED_CODES and any(
            (mine.span.file, mine.span.line) == place for mine in self.findings
        )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Keep the block to reading: whatever goes wrong in it is put down to the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except FileNotFoundError:
        raise CaptureError(
            f"there is no capture {path}. Run the program again to record one."
        ) from None
    except CaptureError:
        raise
    except Exception as error:
        raise CaptureError(
            f"the capture {path} is cut short or damaged ({error}). "
            "Run the program again to record a new one."
        ) from None


def read_capture(path: Path) -> Capture:
    """Its metadata. This runs no code."""
    with opened(path) as archive:
        data = json.loads(archive.read(METADATA))
        if data["version"] > FORMAT_VERSION:
            raise CaptureError(
                f"{path} has format {data['version']}, and this jaxscope reads up to format "
                f"{FORMAT_VERSION}. Upgrade jaxscope to open it."
            )
        return decode(Capture, data)


class CaptureStore:
    def __init__(self, root: Path) -> None:
        self._store = Store(root)
        self.folder = self._store.captures_folder

    def paths(self, run: str | None = None, kind: Kind | None = None) -> list[Path]:
        """The newest run's first. In a run, faults come first, and the earliest of them."""
        try:
            found = sorted(self.folder.glob(f"*.{kind or '*'}-*.npz"))
        except OSError:
            return []
        return sorted((p for p in found if run in (None, _run_of(p))), key=_run_of, reverse=True)

    def of_finding(self, run: str, finding: Finding) -> tuple[Path, Capture] | None:
        # The sessions of a test suite have ids of their own, and only their sum is stored.
        stored = self._stored_runs()
        later = [p for p in self.paths(kind="fault") if run < _run_of(p) not in stored]
        end = min((other for other in stored if other > run), default="~")
        groups = ({id_of(path) for path in parts} for parts in self._store.groups())
        family = next((ids - {run} for ids in groups if run in ids), set())
        others = [p for p in self.paths(kind="fault") if _run_of(p) in family]
        others += [p for p in later if _run_of(p) < end]
        captures = _readable([*self.paths(run, "fault"), *others])
        return next((pair for pair in captures if pair[1].has(finding)), None)

    def of_function(self, file: str, name: str) -> list[tuple[Path, Capture]]:
        return [
            (path, capture)
            for path, capture in _readable(self.paths())
            if not capture.problem and name in capture.functions.get(file, ())
        ]

    def write(
        self, capture: Capture, number: int, add_data: Callable[[zipfile.ZipFile], None]
    ) -> Path:
        """In one step, so that a reader never sees half of it. Raises `OSError`."""
        kind = "fault" if capture.findings else "sample"
        path = self.folder / f"{capture.run}.{kind}-{number:010d}.npz"
        draft = path.with_suffix(".tmp")
        try:
            with self._store.create(draft) as file, zipfile.ZipFile(file, "w") as archive:
                metadata = json.dumps({"version": FORMAT_VERSION, **encode(capture)})
                archive.writestr(METADATA, metadata, zipfile.ZIP_DEFLATED)
                add_data(archive)
            os.replace(draft, path)
            return path
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def make_room(self, size: int, usual_bytes: int, writing: str) -> None:
        """For a fault. One that is larger than usual replaces earlier runs' like it.

        Raises `CaptureError`."""
        if size <= usual_bytes:
            return
        with contextlib.suppress(OSError):
            earlier = [path for path in self._others(writing) if path.stat().st_size > usual_bytes]
            nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
            free = shutil.disk_usage(nearest).free
            # The program's own checkpoints come first.
            if 2 * size > free + sum(path.stat().st_size for path in earlier):
                raise CaptureError(
                    f"its arguments take {size / 2**20:,.0f} MB, which is over half of the "
                    f"{free / 2**20:,.0f} MB that were free in {nearest}. Free some space, and run "
                    "the program again"
                )
            for path in earlier:
                path.unlink()

    def prune(self, max_bytes: int, writing: str) -> None:
        """Past the bound, samples go before faults, and old runs before new ones.

        A fault of over half the bound does not count: `make_room` sees to those.
        """
        for draft in self.folder.glob("*.tmp"):
            # Its writer was killed.
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()
        total, oldest = 0, min([*self._stored_runs(), writing])
        for path in (*self.paths(writing, "fault"), *self._others(writing)):
            # Another writer may be pruning too.
            with contextlib.suppress(OSError):
                size = path.stat().st_size
                size = 0 if 2 * size > max_bytes and ".fault-" in path.name else size
                if _run_of(path) < oldest or (total and size and total + size > max_bytes):
                    path.unlink()
                else:
                    total += size

    def _stored_runs(self) -> set[str]:
        return {id_of(path) for path in self._store.paths()}

    def _others(self, writing: str) -> list[Path]:
        faults = [path for path in self.paths(kind="fault") if _run_of(path) != writing]
        return [*faults, *self.paths(kind="sample")]


def _run_of(path: Path) -> str:
    return path.stem.rpartition(".")[0]


def _readable(paths: list[Path]) -> Iterator[tuple[Path, Capture]]:
    for path in paths:
        try:
            yield path, read_capture(path)
        except CaptureError:
            continue
