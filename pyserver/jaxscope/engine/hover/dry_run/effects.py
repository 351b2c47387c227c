"""What code that was not run may have changed, through the user's functions that it calls."""

import ast
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import NamedTuple

from jaxscope.engine import objects
from jaxscope.engine.hover.dry_run.unknown import UNKNOWN, spoil
from jaxscope.engine.loading import frames
from jaxscope.source.functions import FunctionNode, bound_names, parse, walk_scope
from jaxscope.source.roles import function_of

Path = tuple[str, ...]
"""A name, and attributes of it."""
CallPaths = tuple[Path, tuple[Path, ...], tuple[tuple[str, Path], ...]]
"""A callee, its positional arguments and its keywords. What is not a path is empty."""

_IN_PLACE = ("append", "extend", "insert", "pop", "remove", "update", "add", "setdefault", "clear")
_CHANGE_THE_FIRST = ("setattr", "heappush", "heappop", "insort", "shuffle")
_MAX_CALLS = 200


class Scope(NamedTuple):
    own: Mapping[str, object]
    globals: Mapping[str, object]

    def find(self, path: Path) -> object:
        """None if there is no such thing. Runs nothing."""
        found = self.own.get(path[0], self.globals.get(path[0])) if path else None
        for name in path[1:]:
            if found is UNKNOWN:
                return None
            owner, found = found, inspect.getattr_static(found, name, None)
            if type(found) is FunctionType and found is objects.class_attribute(type(owner), name):
                found = MethodType(found, owner)
        return None if found is UNKNOWN else found


def changed_in_place(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Subscript(value, ctx=ast.Store() | ast.Del()):
            return value
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [value, *_]) if (
            name in _CHANGE_THE_FIRST
        ):
            return value
        case ast.Call(ast.Attribute(value, method)) if method.removesuffix("left") in _IN_PLACE:
            return value
    return None


def calls_in(body: Iterable[ast.AST]) -> list[CallPaths]:
    return [
        (
            callee,
            tuple(map(_path, call.args)),
            tuple((k.arg or "", _path(k.value)) for k in call.keywords),
        )
        for call in walk_scope(body)
        if isinstance(call, ast.Call) and (callee := _path(call.func))
    ]


def assume_called(calls: Sequence[CallPaths], scope: Scope, text_of: Callable[[str], str]) -> None:
    pending, seen = [(call, scope) for call in calls], set()
    while pending and len(seen) < _MAX_CALLS:
        (callee, positional, keywords), scope = pending.pop()
        function, given = scope.find(callee), [scope.find(path) for path in positional]
        if frames.is_users_class(type(function)):
            function = scope.find((*callee, "__call__"))
        if type(function) is MethodType:
            function, given = function.__func__, [function.__self__, *given]
        if (
            type(function) is not FunctionType
            or function.__code__.co_filename not in frames.sliced_files
        ):
            continue
        code, key = function.__code__, (function, *map(id, given))
        if key not in seen and (found := function_of(parse(text_of(code.co_filename)), code)):
            seen.add(key)
            own: dict[str, object] = dict.fromkeys(code.co_varnames) | objects.closure(function)
            own |= dict(zip(found.positional, given)) | {
                k: scope.find(path) for k, path in keywords
            }
            inner = Scope(own, function.__globals__)
            _assume_changes(found.node, function, own, inner)
            pending += [(call, inner) for call in calls_in(found.node.body)]


def _assume_changes(
    node: FunctionNode, function: FunctionType, own: dict[str, object], scope: Scope
) -> None:
    bound = bound_names(node.body)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for each in walk_scope(node.body):
        match each:
            case ast.Global(names):
                function.__globals__.update(dict.fromkeys(bound.intersection(names), UNKNOWN))
            case ast.Nonlocal(names):
                for name in bound.intersection(names, cells):
                    cells[name].cell_contents = UNKNOWN
            case ast.Assign([ast.Name(name)], value) if name in own and own[name] is None:
                own[name] = scope.find(_path(value))
            case ast.Attribute(value, name, ast.Store()):
                spoil(scope.find(_path(value)), name)
        if changed := changed_in_place(each):
            _spoil_at(_path(changed), scope)


def _spoil_at(path: Path, scope: Scope) -> None:
    """What cannot be spoilt in place, such as a NumPy array, is replaced where it is held."""
    if spoil(scope.find(path)) is UNKNOWN and len(path) > 1:
        spoil(scope.find(path[:-1]), path[-1])
    elif len(path) == 1 and path[0] not in scope.own and isinstance(scope.globals, dict):
        scope.globals[path[0]] = spoil(scope.globals.get(path[0], UNKNOWN))


def _path(node: ast.expr) -> Path:
    """An item stands for its container."""
    if isinstance(node, ast.Subscript):
        return _path(node.value)
    if isinstance(node, ast.Attribute):
        return (*owner, node.attr) if (owner := _path(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()
