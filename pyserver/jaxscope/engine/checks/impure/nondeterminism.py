"""Telling which calls and loops give another value each time, or in each process."""

import ast
import datetime
import operator
import os
import random
import secrets
import time
import uuid
from enum import Enum
from types import BuiltinFunctionType, MethodType
from typing import Any, Literal

import numpy as np

from jaxscope.engine.checks.impure import clocks, state
from jaxscope.engine.checks.impure.locations import Resolved, Variables
from jaxscope.engine.checks.impure.statements import called_name, path_of
from jaxscope.engine.objects import MISSING, is_a

Source = Literal["clock", "calendar", "entropy", "hash"]
"""A `calendar` is a clock that cannot be shifted for the second trace."""

_CALENDARS = {time.localtime: 0, time.gmtime: 0, time.ctime: 0, time.asctime: 0, time.strftime: 1}
"""With the number of arguments at which each reads the clock."""
_ENTROPY = (
    *(os.urandom, uuid.uuid1, uuid.uuid4, secrets.randbelow),
    *(secrets.token_bytes, secrets.token_hex, secrets.token_urlsafe),
)
_SEEDED = (np.random.default_rng, random.Random, np.random.RandomState, np.random.SeedSequence)
_SET_OPERATORS = {
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.Sub: operator.sub,
    ast.BitXor: operator.xor,
    "union": operator.or_,
    "intersection": operator.and_,
    "difference": operator.sub,
    "symmetric_difference": operator.xor,
}
_MAX_MEMBERS = 10_000


def source_of(callee: Resolved, call: ast.Call, names: Variables) -> Source | None:
    function = clocks.unshifted(callee.value)
    if is_a(receiver_of(callee), random.SystemRandom):
        return "entropy"
    if callee.rest:
        is_date = function is datetime.datetime or function is datetime.date
        is_date = is_date or (is_a(function, type) and issubclass(function, clocks.DATES))
        return "clock" if is_date and callee.method in ("now", "utcnow", "today") else None
    if _is_among(function, clocks.FUNCTIONS):
        return "clock"
    if _is_among(function, _CALENDARS):
        return "calendar" if len(call.args) == _CALENDARS[function] else None
    if _is_among(function, _ENTROPY) or function is random.SystemRandom:
        return "entropy"
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    is_bits = is_a(function, type) and issubclass(function, np.random.BitGenerator)
    if is_bits or _is_among(function, _SEEDED):
        return "entropy" if all(_value(a, names) is None for a in arguments) else None
    if function is hash and arguments:
        is_text = isinstance(arguments[0], ast.JoinedStr)
        return "hash" if is_text or _hash_varies(_value(arguments[0], names)) else None
    return None


def receiver_of(callee: Resolved) -> Any:
    """The object whose method is called. `random.random` is one of a hidden generator."""
    if callee.rest:
        return callee.value
    if callee.value is np.random.seed:
        return np.random.get_state.__self__  # type: ignore
    is_bound = is_a(callee.value, BuiltinFunctionType | MethodType)
    return callee.value.__self__ if is_bound else MISSING


def is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__")


def is_unordered(node: ast.expr, names: Variables) -> bool:
    """Whether this is a set whose order is another in each process."""
    return has_no_order(_set(node, names))


def may_be_unordered(node: ast.expr, names: Variables) -> bool:
    """Whether this is a set whose members are not known until it is made."""
    sides = (node.left, node.right) if isinstance(node, ast.BinOp) else (node,)
    is_set = any(
        isinstance(side, ast.SetComp) or called_name(side) in ("set", "frozenset") for side in sides
    )
    return is_set and _set(node, names) is None


def has_no_order(value: Any) -> bool:
    return type(value) in (set, frozenset) and len(value) > 1 and any(map(_hash_varies, value))


def _is_among(value: Any, functions: Any) -> bool:
    return any(value is function for function in functions)


def _hash_varies(value: Any) -> bool:
    if type(value) is tuple:
        return all(is_a(v, state.PLAIN) for v in value) and any(map(_hash_varies, value))
    if value is not None and type(value).__hash__ is object.__hash__:
        return value is not MISSING
    return is_a(value, str | bytes) or (is_a(value, Enum) and not is_a(value, int))


def _value(node: ast.expr, names: Variables) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(_value(item, names) for item in node.elts)
    resolved = (path := path_of(node)) and names.resolve(path)
    return resolved.value if resolved and not resolved.rest else MISSING


def _set(node: ast.expr, names: Variables) -> Any:
    """The set that an expression will give, if it can be told without running any code."""
    name = called_name(node)
    if isinstance(node, ast.Set):
        return _members(ast.Tuple(node.elts), names)
    if isinstance(node, ast.SetComp) and len(node.generators) == 1:
        is_filter = ast.unparse(node.elt) == ast.unparse(node.generators[0].target)
        return _members(node.generators[0].iter, names) if is_filter else None
    if isinstance(node, ast.Call) and name in ("set", "frozenset") and node.args:
        return _members(node.args[0], names)
    if isinstance(node, ast.BinOp) and type(node.op) in _SET_OPERATORS:
        combine, sides = _SET_OPERATORS[type(node.op)], (node.left, node.right)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
        combine, sides = _SET_OPERATORS.get(name), (node.func.value, node.args[0])
    else:
        value = _value(node, names)
        return value if type(value) in (set, frozenset) else None
    if combine is None or all(_set(s, names) is None and called_name(s) != "keys" for s in sides):
        return None
    left, right = (_members(side, names) for side in sides)
    return None if left is None or right is None else combine(left, right)


def _members(node: ast.expr, names: Variables) -> set[Any] | None:
    if isinstance(node, ast.Call) and called_name(node) == "keys":
        node = getattr(node.func, "value", node)
    items = _set(node, names)
    items = _value(node, names) if items is None else items
    if is_a(items, dict):
        items = dict.keys(items)
    elif type(items) not in (set, frozenset, list, tuple):
        return None
    if len(items) > _MAX_MEMBERS:
        return None
    return {item for item in items if is_a(item, state.PLAIN) or _hash_varies(item)}
