"""The expressions by which the program can reach a value. None of its code is run to find them."""

import collections
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxscope.engine.checks.call_sites import positional_names
from jaxscope.engine.code_lines import with_inner
from jaxscope.engine.project import Project

_MAX_VALUES = 50_000
_MAX_ITEMS = 1000
_PLAIN = (int, float, str, bytes, bool, type(None))


def reach(
    roots: Iterable[tuple[str, Any]], is_wanted: Callable[[Any], bool], project: Project
) -> Iterator[tuple[str, Any]]:
    """Each wanted value with a path such as `self.tables['x']`, the shortest first.

    A root with an empty name is searched, but lends no name to what it holds.
    """
    pending, seen = collections.deque(roots), {}
    for _ in range(_MAX_VALUES):
        if not pending:
            return
        path, value = pending.popleft()
        if is_wanted(value):
            yield path, value
        elif type(value) not in _PLAIN and id(value) not in seen:
            seen[id(value)] = value
            pending.extend(itertools.islice(_parts(path, value, project), _MAX_ITEMS))


def _parts(path: str, value: Any, project: Project) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        yield from _captured(value, project)
    elif kind is types.MethodType:
        yield from (("self", value.__self__), ("", value.__func__))
    elif issubclass(kind, functools.partial):
        yield from _bound(value)
    elif issubclass(kind, dict):
        items = (item for item in list(dict.items(value)) if type(item[0]) in _PLAIN)
        yield from ((path and f"{path}[{key!r}]", item) for key, item in items)
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        fields = zip(kind._fields, value)  # type: ignore
        yield from ((path and f"{path}.{name}", item) for name, item in fields)
    elif base := next((b for b in (list, tuple, collections.deque) if issubclass(kind, b)), None):
        yield from ((path and f"{path}[{n}]", item) for n, item in enumerate(base.__iter__(value)))
    elif kind is not types.ModuleType or project.owner(vars(value).get("__file__") or "") == "user":
        yield from _attributes(path or "self", value)


def _attributes(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    for name, slot in vars(type(value)).items():
        if type(slot) is types.MemberDescriptorType and "__slots__" in vars(type(value)):
            try:
                attributes[name] = slot.__get__(value)
            except AttributeError:
                continue
    for name, item in attributes.items():
        if name == "__wrapped__":
            yield "", item
        elif type(name) is str and not name.startswith("__"):
            yield f"{path}.{name}", item
    if callable(value) and not isinstance(value, type):
        yield "", inspect.getattr_static(type(value), "__call__", None)


def _captured(function: Any, project: Project) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    is_mine = project.owner(code.co_filename) == "user"
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            yield name if is_mine else "", cell.cell_contents
        except ValueError:
            continue
    if is_mine:
        names = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(names, reversed(function.__defaults__ or ()))
        yield from (function.__kwdefaults__ or {}).items()
        known = function.__globals__
        read = (name for inner in with_inner(code) for name in inner.co_names)
        yield from ((name, known[name]) for name in read if name in known)


def _bound(partial: Any) -> Iterator[tuple[str, Any]]:
    names = positional_names(partial.func)
    yield from zip(itertools.chain(names, itertools.repeat("")), partial.args)
    yield from partial.keywords.items()
    yield "", partial.func
