"""A kernel's run names cells by their text. This maps it onto the open notebook's lines."""

import dataclasses
import re
from dataclasses import replace
from typing import TypeVar, cast

from jaxscope.model.cells import is_cell
from jaxscope.model.runs import Run
from jaxscope.server.notebooks.joining import Notebook, Notebooks, divider
from jaxscope.server.runs.snapshot import Runs
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.source.cells import essence

T = TypeVar("T")
Pairs = tuple[tuple[str, str], ...]
"""Each cell's URI with the run's name for it, in the notebook's order."""


class KernelRuns:
    def __init__(self, notebooks: Notebooks) -> None:
        self._notebooks = notebooks
        self.stored = Runs()
        self._mapped: dict[str, tuple[StoredRun, Pairs, StoredRun]] = {}
        """By the run's id: it as stored, how it was matched, and the result."""

    def mapped(self) -> Runs:
        before, self._mapped = self._mapped, {}
        runs = tuple(self._map(s, before.get(s.run.id)) for s in self.stored.newest_first)
        return replace(self.stored, newest_first=runs) if self._mapped else self.stored

    def _map(
        self, stored: StoredRun, before: tuple[StoredRun, Pairs, StoredRun] | None
    ) -> StoredRun:
        names = {essence(text): f for f, text in stored.run.sources.items() if is_cell(f)}
        names.pop("", None)
        known = dict(before[1]) if before else {}
        matches = [
            (_match(notebook, names, known), notebook)
            for notebook in self._notebooks.open.values()
            if names and _may_be_of(stored, notebook)
        ]
        pairs, notebook = max(matches, key=lambda match: len(match[0]), default=((), None))
        if not pairs or notebook is None:
            return stored
        if before and before[0] is stored and before[1] == pairs:
            mapped = before[2]
        else:
            mapped = replace(stored, run=_moved_to(notebook, stored.run, pairs))
        self._mapped[stored.run.id] = stored, pairs, mapped
        return mapped


def _may_be_of(stored: StoredRun, notebook: Notebook) -> bool:
    name = re.split(r"[\\/]", "".join(stored.run.command[:1]))[-1]
    is_it = name == notebook.path.name or not name.endswith(".ipynb")
    return is_it and notebook.path.is_relative_to(stored.root)


def _match(notebook: Notebook, names: dict[str, str], known: dict[str, str]) -> Pairs:
    """A cell that has been edited stays with the text that it had, until it is run again."""
    found: dict[str, str] = {}
    for cell in sorted(notebook.cells, key=lambda cell: cell.uri not in known):
        if name := names.get(essence(cell.text)):
            found.setdefault(name, cell.uri)
    for uri, name in known.items():
        if name in names.values() and uri not in found.values():
            found.setdefault(name, uri)
    by_cell = {uri: name for name, uri in found.items()}
    return tuple((cell.uri, by_cell[cell.uri]) for cell in notebook.cells if cell.uri in by_cell)


def _moved_to(notebook: Notebook, run: Run, pairs: Pairs) -> Run:
    file, shifts = notebook.path.as_posix(), {}
    lines: list[str] = []
    for uri, name in pairs:
        lines.append(divider(uri))
        shifts[name] = len(lines)
        lines += run.sources[name].removesuffix("\n").split("\n")

    def move(item: T) -> T:
        if isinstance(item, tuple):
            return cast(T, tuple(map(move, item)))
        if not dataclasses.is_dataclass(item) or isinstance(item, type):
            return item
        fields = {field.name: move(getattr(item, field.name)) for field in dataclasses.fields(item)}
        if shift := shifts.get(fields.get("file", "")):
            fields |= {k: fields[k] + shift for k in ("line", "end_line") if fields.get(k)}
            fields["file"] = file
        return type(item)(**fields)

    moved = move(run)
    return replace(
        moved,
        sources={f: t for f, t in run.sources.items() if not is_cell(f)} | {file: "\n".join(lines)},
        # HLO names cells as the kernel did, so none of its lines could be found.
        programs=tuple(replace(program, hlo=None) for program in moved.programs),
    )
