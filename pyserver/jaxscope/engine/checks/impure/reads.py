"""Noticing that a global, a closure or an attribute is no longer what a trace saw."""

import ast
import inspect
import re
from types import FunctionType
from typing import Any

import numpy as np

from jaxscope.engine.checks.impure import nondeterminism, state
from jaxscope.engine.checks.impure.evidence import Aspect, Read
from jaxscope.engine.checks.impure.locations import Resolved
from jaxscope.engine.checks.impure.statements import AccessPath, ParsedFile
from jaxscope.engine.jax_internals import traces
from jaxscope.engine.objects import CONTAINERS, MISSING, is_a
from jaxscope.model.findings import Span
from jaxscope.source.text import syntax_tree

_MAX_SPELLING = 40
_ABOUT_SHAPE = ("shape", "ndim", "dtype", "size", "__len__")


def new_read(resolved: Resolved, path: AccessPath, file: ParsedFile) -> Read | None:
    """None for what cannot go stale, or is not a value."""
    value, location = resolved.value, resolved.location
    assert location
    is_constant = traces.is_array(value) or is_a(value, FunctionType)
    if len(location.key) == 1 and location.key[0] == id(value) and is_constant:
        return None
    if value is MISSING or is_a(value, state.GENERATORS) or nondeterminism.is_iterator(value):
        return None
    method = inspect.getattr_static(type(value), resolved.method or "__call__", None)
    method = getattr(method, "fget", method) if is_a(method, property) else method
    aspect: Aspect = "contents"
    if is_a(method, FunctionType) and _is_in(method, file):
        aspect = "identity"
    elif resolved.method in _ABOUT_SHAPE and (_is_array(value) or is_a(value, CONTAINERS)):
        aspect = "shape"
    seen = _look(value, aspect)
    return Read(location, file.span(path.node), resolved.text, file, seen, spell(value), aspect)


def look_again(read: Read) -> state.Snapshot | None:
    value = read.location.read()
    return None if value is MISSING else _look(value, read.aspect)


def _look(value: Any, aspect: Aspect) -> state.Snapshot:
    if aspect == "identity":
        return (state.Identity(value),)
    if aspect == "shape" and _is_array(value):
        return value.shape, value.dtype
    return state.snapshot(value, by_identity=True)[: 1 if aspect == "shape" else None]


def is_evident(read: Read, now: state.Snapshot) -> bool:
    """Whether a change speaks for itself, where no second trace can tell if it matters.

    A memo that has grown does not, nor does an object of which some unknown part has changed.
    """
    value = read.location.read()
    if is_a(value, dict | set) and now[0] != read.seen[0]:
        return False
    if is_a(value, (*state.PLAIN, *CONTAINERS, np.ndarray)):
        return True
    before, after = (
        [t for t in seen if isinstance(t, state.Identity)] for seen in (read.seen, now)
    )
    return len(before) == len(after) and before != after


def spell(value: Any) -> str | None:
    if is_a(value, float | np.floating):
        return f"{float(value):.6g}"
    if type(value) in (bool, int, str, type(None)) or is_a(value, np.integer):
        is_huge = type(value) is int and value.bit_length() > 128
        text = "" if is_huge else repr(value) if type(value) is str else str(value)
        return text if 0 < len(text) <= _MAX_SPELLING else None
    name = inspect.getattr_static(value, "__name__", None) if callable(value) else None
    name = value.__name__ if is_a(value, FunctionType) else name
    return name if type(name) is str else None


def rebindings(read: Read) -> list[Span]:
    """The assignments in its file that may have changed it: all but the first."""
    name = re.sub(r"\[.*", "", read.subject).rpartition(".")[2]
    found = sorted(
        (
            target
            for target in ast.walk(syntax_tree(read.file.text))
            if isinstance(getattr(target, "ctx", None), ast.Store) and _last_name(target) == name
        ),
        key=lambda target: target.lineno,  # type: ignore
    )
    return [read.file.span(target) for target in found[1:]]  # type: ignore


def _last_name(node: ast.AST) -> str | None:
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _is_array(value: Any) -> bool:
    return traces.is_array(value) or is_a(value, np.ndarray)


def _is_in(function: FunctionType, file: ParsedFile) -> bool:
    return function.__code__.co_filename.replace("\\", "/").endswith(file.name)
