"""Step Into, from plain Python to compiled code.

A compiled call cannot be changed. So from the first such step until the program is let go, all of
the user's statements are compiled with points, and JAX's caches are cleared at both ends.
"""

import ast
import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Literal

from jaxscope.debugger.runtime import editor_breakpoints, frames, stepping
from jaxscope.debugger.runtime.stopping import Step
from jaxscope.engine import objects
from jaxscope.model.findings import Span
from jaxscope.source.owners import is_users
from jaxscope.source.statements import Statement
from jaxscope.source.text import read_source

_Callee = Literal["python", "jitted", "maybe", "library"]
"""One that is `maybe` may lead to plain Python of the user's, or to compiled code."""
_UNKNOWN = object()


def step_in() -> bool:
    """On the thread that is stopped. True if debugpy would only find JAX's own Python to enter."""
    users = [f for f in frames.stack(sys._getframe()) if is_users(f.f_code.co_filename)]
    users = [frame for frame in users if "pydevd" not in frame.f_globals.get("__name__", "")]
    here, *outer = [set(_callees(frame)) for frame in users[:2]] or [set()]
    if here.union(*outer).isdisjoint(("jitted", "maybe")):
        return False
    start = stepping.Position(threading.current_thread(), None, 0, users[0].f_code)
    stepping.pending = stepping.PendingStep(Step.INTO, start, (), is_from_python=True)
    _set_mode(True)
    return here - {"library"} == {"jitted"}


def let_go() -> None:
    _set_mode(False)


def _set_mode(is_on: bool) -> None:
    if stepping.may_enter != is_on:
        stepping.may_enter = is_on
        editor_breakpoints.trace_again()


def _callees(frame: FrameType) -> Iterator[_Callee]:
    code = frame.f_code
    text = read_source(Path(code.co_filename)) or ""
    statement = Statement.at(text, Span(code.co_filename, frame.f_lineno), code.co_name)
    for call in (node for node in ast.walk(statement.node) if isinstance(node, ast.Call)):
        callee = _look_up(call.func, frame)
        kind = _kind(callee)
        given = (*call.args, *(keyword.value for keyword in call.keywords))
        # As `scan` and `vmap` are.
        is_given_code = any(
            isinstance(node, ast.Lambda) or _is_users_code(_look_up(node, frame)) for node in given
        )
        module = type(callee) is types.FunctionType and callee.__module__
        if kind == "library" and is_given_code:
            kind = "maybe" if module and not module.startswith("jax._src.tree") else "python"
        yield kind


def _kind(callee: object) -> _Callee:
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if objects.is_a(function, type | types.BuiltinFunctionType | types.MethodDescriptorType):
        return (
            "python" if _is_users_code(inspect.getattr_static(function, "__init__")) else "library"
        )
    if type(function) is types.FunctionType:
        if is_users(function.__code__.co_filename):
            return "python"
        return "maybe" if _is_users_code(function) else "library"
    if type(function) is functools.partial:
        return _kind(objects.partial_parts(function)[0])
    if _is_users_code(objects.class_attribute(type(function), "__call__")):
        return "python"
    wrapped = objects.attributes(function).get("__wrapped__")
    if type(wrapped) is types.FunctionType and not _is_users_code(wrapped):
        return "library"
    package = objects.class_package(type(function))
    return "jitted" if package == "jaxlib" else "python" if package == "functools" else "maybe"


def _is_users_code(function: object) -> bool:
    for _ in range(10):
        if type(function) is types.FunctionType and is_users(function.__code__.co_filename):
            return True
        function = objects.attributes(function).get("__wrapped__")
    return False


def _look_up(node: ast.expr, frame: FrameType) -> object:
    """Without running any of the program's code."""
    if isinstance(node, ast.Name):
        scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
        return next((scope[node.id] for scope in scopes if node.id in scope), _UNKNOWN)
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Subscript):
        container, key = _look_up(node.value, frame), _look_up(node.slice, frame)
        if type(container) in (list, tuple, dict) and type(key) in (int, str):
            with contextlib.suppress(LookupError, TypeError):
                return container[key]  # pyright: ignore
    if isinstance(node, ast.Attribute):
        owner = _look_up(node.value, frame)
        # A method of some result, such as `.sum()`, is taken for a library's.
        return len if owner is _UNKNOWN else inspect.getattr_static(owner, node.attr, len)
    return _UNKNOWN
