"""The expressions by which the program can reach a value. None of its code is run to find them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from jaxscope.engine import objects
from jaxscope.engine.checks.call_sites import positional_names
from jaxscope.engine.objects import Part
from jaxscope.engine.project import Project


def reach(
    roots: Iterable[tuple[str, object]], is_wanted: Callable[[Any], bool], project: Project
) -> Iterator[tuple[str, Any]]:
    """Each wanted value with a path such as `self.tables['x']`, the shortest first.

    A root with an empty name is searched, but lends no name to what it holds.
    """

    def parts_of(value: object) -> list[Part]:
        return [] if is_wanted(value) else _as_the_user_names_them(value, project)

    for part in objects.walk(itertools.starmap(objects.variable, roots), parts_of):
        if is_wanted(part.value):
            yield part.path, part.value


def _as_the_user_names_them(value: Any, project: Project) -> list[Part]:
    cls = type(value)
    if cls is FunctionType:
        if project.owner(value.__code__.co_filename) != "user":
            return list(map(objects.unnamed, objects.closure(value).values()))
        read = itertools.starmap(objects.variable, objects.globals_read(value).items())
        return [*objects.parts(value), *read]
    if cls is ModuleType and project.owner(vars(value).get("__file__") or "") != "user":
        return []
    parts = objects.parts(value)
    if issubclass(cls, functools.partial):
        function, args, _ = objects.partial_parts(value)
        named = list(map(objects.variable, positional_names(function), args))
        return named + parts[len(named) :]
    found = []
    for part in parts:
        if part.kind != "attribute" or not part.key.startswith("__"):
            found.append(part)
        elif part.key == "__wrapped__":
            found.append(objects.unnamed(part.value))
    if callable(value) and not issubclass(cls, type):
        found.append(objects.unnamed(objects.class_attribute(cls, "__call__")))
    return found
