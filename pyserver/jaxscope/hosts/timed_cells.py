"""`%time` compiles all code under one name, with no text. Here each piece becomes a cell."""

import ast
from collections.abc import Callable
from typing import Any

_TIMED = ("<timed exec>", "<timed eval>")


def install(shell: Any, current_cell: Callable[[], str]) -> Callable[[], None]:
    """Returns the way to undo it."""
    compiler: Any = shell.compile
    original: Any = type(compiler)

    class Compiler(original):
        parsed = ""

        def ast_parse(self, source: str, *args: Any, **kwargs: Any) -> Any:
            Compiler.parsed = source
            return super().ast_parse(source, *args, **kwargs)

        def __call__(self, source: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
            if filename in _TIMED and isinstance(source, ast.AST):
                above = _lines_above(self.parsed, current_cell())
                ast.increment_lineno(source, above)
                number = max(self._filename_map.values(), default=0)
                filename = self.cache("\n" * above + self.parsed, number)
            return super().__call__(source, filename, *args, **kwargs)

    compiler.__class__ = Compiler
    return lambda: setattr(compiler, "__class__", original)


def _lines_above(code: str, cell: str) -> int:
    first = code.strip().partition("\n")[0]
    lines = cell.split("\n")
    found = [n for n, line in enumerate(lines) if line.rstrip().endswith(first)]
    # A warm-up above `%time f(x)` ends in the same words.
    return min(found, key=lambda n: "%time" not in lines[n], default=0)
