"""The editor's breakpoints, as debugpy has placed them, and what a hit on one does."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

import pydevd  # pyright: ignore[reportMissingImports]
from _pydevd_bundle import pydevd_breakpoints  # pyright: ignore[reportMissingImports]
from pydevd_file_utils import canonical_normalized_path  # pyright: ignore[reportMissingImports]

from jaxscope.debugger.runtime import console, expressions
from jaxscope.debugger.runtime.options import options
from jaxscope.engine import guard

Namespace = dict[str, Any]


@dataclasses.dataclass(eq=False)
class Breakpoint:
    file: str
    line: int
    condition: str | None
    hit_condition: str | None
    """With `@HIT@` for the count."""
    log_expression: str | None
    id: int = 0
    _hits: int = 0
    _reported: set[str] = dataclasses.field(default_factory=set)
    _counting: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    @functools.cached_property
    def _names(self) -> set[str]:
        return expressions.names_in(self.condition) | expressions.names_in(self.log_expression)

    def needs_gradients(self, code: CodeType) -> bool:
        own = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return "grads" in self._names and "grads" not in own

    def applies(self, code: CodeType, backward: bool) -> bool:
        return backward if self.needs_gradients(code) else options.backward or not backward

    def holds(self, namespace: Namespace) -> bool:
        try:
            return not self.condition or bool(eval(self.condition.strip(), namespace))
        except Exception as error:
            self.report_error("condition", error)
            return False

    def count_hit(self, namespace: Callable[[], Namespace]) -> bool:
        """Counts a hit whose condition holds. Returns whether to act on it."""
        if not self.hit_condition:
            return True
        with self._counting:
            self._hits += 1
            test = self.hit_condition.replace("@HIT@", str(self._hits))
        try:
            return bool(eval(test, namespace() if expressions.names_in(test) else {}))
        except Exception as error:
            self.report_error("hit count", error)
            return False

    def log(self, namespace: Namespace, prefix: str = "") -> None:
        try:
            text = eval(self.log_expression or "''", namespace)
        except Exception as error:
            self.report_error("log message", error)
        else:
            console.write(f"{prefix}{text}\n", (self.file, self.line))

    def report_error(self, part: str, error: Exception) -> None:
        if part not in self._reported:
            self._reported.add(part)
            text = (
                f"jaxscope: the {part} of the breakpoint on line {self.line} failed "
                f"({guard.describe_error(error)}). It is skipped whenever it fails.\n"
            )
            console.write(text, (self.file, self.line), "console")


is_staged: Callable[[FrameType], bool] = lambda _: False  # noqa: E731
"""Whether a breakpoint on this frame's line is left to stop when its values exist."""

traced_lines: dict[str, set[int]] = {}
"""The lines, by file, that may be in a program that JAX has cached."""

_known: dict[tuple[object, ...], Breakpoint] = {}
_by_file: dict[str, dict[int, Breakpoint]] = {}
_was_jax_running = "jax" in sys.modules
_is_trace_stale = threading.Event()
version = 0
"""Goes up whenever what JAX has traced becomes out of date."""


def install() -> None:
    """Has debugpy ask us at every hit on a line."""
    debugger = pydevd.get_global_debugger()
    stock = functools.partial(type(debugger).handle_breakpoint_condition, debugger)
    stock_log = functools.partial(type(debugger).handle_breakpoint_expression, debugger)
    line_type = pydevd_breakpoints.LineBreakpoint

    def decide(info: object, placed: Any, frame: FrameType) -> bool:
        if type(placed) is not line_type:
            return stock(info, placed, frame)
        return not is_staged(frame) and _stops_in_python(placed, frame)

    def log(placed: Any, info: object, frame: FrameType) -> None:
        if type(placed) is not line_type:
            stock_log(placed, info, frame)

    line_type.has_condition = True
    debugger.handle_breakpoint_condition, debugger.handle_breakpoint_expression = decide, log


def in_file(filename: str) -> Mapping[int, Breakpoint]:
    """Those that should stop when the compiled code runs, by line."""
    found = _by_file.get(canonical(filename)) if _by_file else None
    return (
        found if found and not options.stop_at_trace_time and console.editor_is_connected() else {}
    )


@functools.cache
def canonical(filename: str) -> str:
    return canonical_normalized_path(filename)


def read_from_debugpy() -> None:
    global _by_file, _known
    placed = pydevd.get_global_debugger().breakpoints
    before = set(_each(_by_file))
    _by_file = {
        file: {line: _ours(file, each) for line, each in lines.items()}
        for file, lines in placed.items()
        if lines
    }
    after = set(_each(_by_file))
    _known = {key: each for key, each in _known.items() if each in after}
    # What was traced before we attached is not known.
    if any(_was_jax_running or b.line in traced_lines.get(b.file, ()) for b in before ^ after):
        trace_again()


def trace_again() -> None:
    global version
    version += 1
    if clear_caches := getattr(sys.modules.get("jax"), "clear_caches", None):
        clear_caches()


def trace_again_soon() -> None:
    """A trace that was under way during a change has yet to be cached."""
    _is_trace_stale.set()


def trace_again_if_due() -> None:
    if _is_trace_stale.is_set():
        _is_trace_stale.clear()
        trace_again()


def _each(by_file: dict[str, dict[int, Breakpoint]]) -> list[Breakpoint]:
    return [each for lines in by_file.values() for each in lines.values()]


def _ours(file: str, placed: Any) -> Breakpoint:
    """debugpy makes all of a file's breakpoints anew when one changes. Ours keep their counts."""
    key = file, placed.line, placed.condition, placed.hit_condition, placed.expression
    ours = _known.get(key) or _known.setdefault(key, Breakpoint(*key))
    ours.id = placed.breakpoint_id
    return ours


def _stops_in_python(placed: Any, frame: FrameType) -> bool:
    breakpoint_ = _ours(canonical(frame.f_code.co_filename), placed)
    namespace = functools.cache(lambda: expressions.namespace_of(frame))
    if breakpoint_.condition and not breakpoint_.holds(namespace()):
        return False
    if not breakpoint_.count_hit(namespace):
        return False
    if breakpoint_.log_expression:
        breakpoint_.log(namespace())
    return not breakpoint_.log_expression
