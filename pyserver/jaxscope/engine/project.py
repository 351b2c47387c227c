"""Which files are the user's own, and what they said when they ran."""

import linecache
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import CodeType, ModuleType

from jaxscope.engine.code_lines import span_at
from jaxscope.model.cells import cell_name, is_cell
from jaxscope.model.findings import Frame, Span
from jaxscope.source.compiled import is_compiled_from
from jaxscope.source.owners import Owner, is_installed, owner_of, standard_library
from jaxscope.source.text import read_source


class Project:
    def __init__(self, root: Path, libraries: Iterable[str] = ()) -> None:
        """`libraries` names installed packages that count as the user's code."""
        self.root = root
        self._libraries = tuple(libraries)
        self._owners: dict[str, Owner] = {}
        self._texts: dict[str, str] = {}
        self._lines: dict[str, list[str]] = {}
        self._displayed: dict[str, str] = {}
        self._spans: dict[tuple[int, int], tuple[weakref.ref[CodeType], Span]] = {}
        """By the identity of the code, as its hash is slow, and the offset."""
        self._cells: dict[str, str] = {}
        """The model's name for each of IPython's."""
        self._noticed: weakref.WeakSet[CodeType] = weakref.WeakSet()
        self.on_reload: list[Callable[[str], None]] = []
        """Told of a file whose edited text the program has begun to run."""

    def owner(self, filename: str) -> Owner:
        owner = self._owners.get(filename)
        if owner is None:
            owner = self._owners[filename] = self._classify(filename)
            if owner == "user":
                # Read it now: the user may edit the file while the program runs.
                self.text(self.display(filename))
        return owner

    def _classify(self, filename: str) -> Owner:
        if self._cell(filename):
            return "user"
        return owner_of(filename, self._libraries) if os.path.isfile(filename) else "other"

    def is_source(self, filename: str) -> bool:
        """Whether it is the user's and not installed, so that they may edit it."""
        # Resolving the paths of the standard library's modules would take a twentieth of a second.
        is_elsewhere = is_installed(filename) or filename.startswith(standard_library())
        return not is_elsewhere and self.owner(filename) == "user"

    def _cell(self, filename: str) -> str | None:
        if filename not in self._cells and _is_ipython_cell(filename):
            text = "".join(linecache.getlines(filename))
            self._cells[filename] = name = cell_name(text)
            self._texts[name] = text
            self._owners[str(self.root / name)] = "user"
        return self._cells.get(filename)

    def cells(self) -> dict[str, str]:
        """The model's name for each cell that has been seen, by IPython's name."""
        return dict(self._cells)

    def notice(self, code: CodeType) -> None:
        """A notebook goes on after a module is edited, and reloads it."""
        if code in self._noticed or self.owner(code.co_filename) != "user":
            return
        self._noticed.add(code)
        file = self.display(code.co_filename)
        then, now = self.text(file), read_source(self.root / file)
        if now and now != then and is_compiled_from(code, now) and not is_compiled_from(code, then):
            self._texts[file] = now
            self._lines.pop(file, None)
            self._spans.clear()
            for listener in self.on_reload:
                listener(file)

    def loaded_files(self) -> set[str]:
        """The files inside the root that have been imported, and the cells that have run."""
        modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
        files = {module.__dict__.get("__file__") for module in modules}
        python = (file for file in files if isinstance(file, str) and file.endswith(".py"))
        mine = (self.display(file) for file in python if self.is_source(file))
        return {file for file in mine if not os.path.isabs(file)} | set(self.cells().values())

    def display(self, filename: str) -> str:
        """The path as the model spells it."""
        if cell := self._cell(filename):
            return cell
        if filename not in self._displayed or not os.path.isabs(filename):
            self._displayed[filename] = self._relative_to_root(filename)
        return self._displayed[filename]

    def _relative_to_root(self, filename: str) -> str:
        for path in (Path(os.path.realpath(filename)), Path(os.path.abspath(filename))):
            if path.is_relative_to(self.root):
                return path.relative_to(self.root).as_posix()
        return Path(os.path.realpath(filename)).as_posix()

    def text(self, file: str) -> str:
        if file not in self._texts:
            self._texts[file] = read_source(self.root / file) or ""
        return self._texts[file]

    def text_with_imports(self, file: str) -> str:
        """A cell's names for JAX's modules come from other cells. They are added at its end."""
        names = list(vars(sys.modules["__main__"]).items()) if is_cell(file) else []
        modules = ((name, value.__name__) for name, value in names if type(value) is ModuleType)
        imports = (
            f"\nimport {m} as {name}"
            for name, m in modules
            if name.isidentifier() and m.partition(".")[0] == "jax"
        )
        return self.text(file) + "".join(imports)

    def span(self, code: CodeType, offset: int) -> Span:
        """Where the instruction at `offset` was written."""
        known = self._spans.get(key := (id(code), offset))
        if known is None or known[0]() is not code:
            known = self._spans[key] = weakref.ref(code), self._find_span(code, offset)
        return known[1]

    def _find_span(self, code: CodeType, offset: int) -> Span:
        self.notice(code)
        file = self.display(code.co_filename)
        if file not in self._lines:
            self._lines[file] = self.text(file).split("\n")
        return span_at(code, offset, file, self._lines[file])

    def stack(self, frames: Iterable[tuple[CodeType, int]]) -> tuple[Frame, ...]:
        """The user's own among `frames`, which come innermost first, and go outermost first."""
        mine = [frame for frame in frames if self.owner(frame[0].co_filename) == "user"]
        return tuple(Frame(self.span(code, offset), code.co_name) for code, offset in mine[::-1])


def _is_ipython_cell(filename: str) -> bool:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    describe = get_shell and getattr(
        getattr(get_shell(), "compile", None), "format_code_name", None
    )
    return bool(describe and describe(filename))
