"""A temporary store for children's records, where the project's cannot have them."""

import contextlib
import os
import shutil
from pathlib import Path

from jaxscope.model.runs import Run
from jaxscope.model.store import Store, StoreError


class SpareStore:
    def __init__(self) -> None:
        self._store: Store | None = None
        self._process = os.getpid()

    def path(self) -> str:
        """Made on first use. If even that fails, the children find no folder and write nothing."""
        # Not at the top: it imports `random`, which the program may have a file named after.
        import tempfile

        if self._store is None:
            with contextlib.suppress(OSError):
                self._store = Store(Path(tempfile.mkdtemp(prefix="jaxscope-")))
                self._store.runs_folder.mkdir(parents=True)
        return str(self._store.root) if self._store else os.devnull

    def paths(self) -> list[Path]:
        return self._store.paths() if self._store and os.getpid() == self._process else []

    def read(self, consume: bool = False) -> list[Run]:
        """With `consume`, those of children that have ended are not read again."""
        if self._store is None:
            return []
        runs = []
        for path in self.paths():
            with contextlib.suppress(StoreError, OSError):
                runs.append(self._store.read(path))
                if consume and runs[-1].status == "finished":
                    path.unlink()
        return runs

    def remove(self) -> None:
        if self._store and os.getpid() == self._process:
            shutil.rmtree(self._store.root, ignore_errors=True)
