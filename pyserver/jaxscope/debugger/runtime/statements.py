"""Which lines of a function belong together, and so make one stop."""

import inspect
from types import CodeType

from jaxscope.engine.project import Project
from jaxscope.source.sites import FileSites

Lines = range

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class StatementLines:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._files: dict[str, FileSites | None] = {}
        self._functions: dict[tuple[str, CodeType], dict[int, Lines] | None] = {}

    def of(self, code: CodeType) -> dict[int, Lines] | None:
        """By each line of a plain function. None for a generator, a class's body and the like."""
        key = code.co_filename, code
        if key not in self._functions:
            self._functions[key] = self._read(code)
        return self._functions[key]

    def _read(self, code: CodeType) -> dict[int, Lines] | None:
        if code.co_flags & _SUSPENDS:
            return None
        sites = self._sites_in(code.co_filename)
        function = sites and sites.of(code)
        if not function:
            return None
        groups: dict[int, list[int]] = {}
        for line, statement in function.statements.items():
            groups.setdefault(id(statement), []).append(line)
        own = (line for _, _, line in code.co_lines() if line and line > function.line)
        alone = {line: range(line, line + 1) for line in own}
        return alone | {n: range(min(g), max(g) + 1) for g in groups.values() for n in g}

    def _sites_in(self, filename: str) -> FileSites | None:
        if filename not in self._files:
            file = self._project.display(filename)
            try:
                self._files[filename] = FileSites(file, self._project.text(file))
            except SyntaxError:
                self._files[filename] = None
        return self._files[filename]
