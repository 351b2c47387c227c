"""A call of a compiled function as the user wrote it, beneath Equinox's or Flax's wrapper."""

import ast
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxscope.engine.jax_internals.entries import DispatchEntry
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Function
from jaxscope.model.findings import Frame, Moment, Span
from jaxscope.source.text import syntax_tree

_MAX_WRAPPERS = 20
_WRAPPERS = ("equinox.", "flax.nnx.")


@dataclass
class UserCall:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    is_direct: bool
    """Whether the user's line called it, as against a library's code."""

    def arguments(self) -> Iterator[tuple[str, Any]]:
        names = positional_names(self.function)
        for position, value in enumerate(self.args):
            yield names[position] if position < len(names) else f"args[{position}]", value
        yield from self.kwargs.items()


def live_frames() -> Iterator[types.FrameType]:
    """Innermost first, but for the caller's own: a frame that held itself would keep the program's
    arrays alive until the next garbage collection."""
    frame: types.FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


def live_stack(project: Project) -> tuple[Frame, ...]:
    return project.stack((frame.f_code, frame.f_lasti) for frame in live_frames())


def function_at(span: Span, project: Project) -> str:
    """For a line of which no frame was seen."""
    around = (
        (node.lineno, node.name)
        for node in ast.walk(syntax_tree(project.text(span.file)))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and node.lineno <= span.line <= (node.end_lineno or 0)
    )
    return max(around, default=(0, "<module>"))[1]


def call_under_way(function: Function) -> Moment | None:
    """For one of its `on_call` listeners, which hear of a call before it is numbered."""
    number = function.counter[0] + 1 if function.is_recorded else function.calls[0]
    return Moment(function.name, number) if function.is_named else None


def as_written(entry: DispatchEntry, project: Project) -> UserCall:
    between = []
    for frame in live_frames():
        owner = project.owner(frame.f_code.co_filename)
        if owner == "user":
            break
        if owner == "library":
            between.append(frame)
    is_direct = all(f.f_globals.get("__name__", "").startswith(_WRAPPERS) for f in between)
    for frame in (f for f in between if f.f_code.co_name in ("__call__", "jit_wrapper")):
        variables = frame.f_locals
        args, kwargs = variables.get("args"), variables.get("kwargs")
        is_wrapper = frame.f_globals.get("__name__", "").startswith(_WRAPPERS)
        if is_wrapper and isinstance(args, tuple) and isinstance(kwargs, dict):
            function = variables.get("self", variables.get("jit_wrapper", entry.function))
            return UserCall(function, args, kwargs, is_direct)
    return UserCall(entry.function, entry.args, entry.kwargs, is_direct)


def positional_names(function: Any) -> list[str]:
    """Of the parameters that are left for its caller to fill."""
    inner, skipped, bound = unwrap(function)
    parameters = inner.__code__.co_varnames[skipped : inner.__code__.co_argcount] if inner else ()
    return [name for name in parameters if name not in bound]


def unwrap(function: Any) -> tuple[types.FunctionType | None, int, set[str]]:
    """The Python function at its heart, how many of its parameters are bound, and which by name."""
    skipped, bound = 0, set()
    for _ in range(_MAX_WRAPPERS):
        if isinstance(function, functools.partial):
            skipped, bound = skipped + len(function.args), bound | set(function.keywords)
            function = function.func
        elif isinstance(function, types.MethodType):
            function, skipped = function.__func__, skipped + 1
        elif inspect.getattr_static(function, "__wrapped__", None) is not None:
            function = function.__wrapped__
        elif isinstance(function, types.FunctionType):
            return function, skipped, bound
        elif callable(function):
            function, skipped = inspect.getattr_static(type(function), "__call__"), skipped + 1
        else:
            break
    return None, skipped, bound
