"""Whether a function that is running could be called again by itself, going by its text."""

import ast
import difflib
import inspect
import math
from dataclasses import dataclass
from types import CodeType

from jaxscope.source.functions import (
    Function,
    FunctionNode,
    Module,
    bound_names,
    last_name,
    local_names,
    parameter_names,
    parse,
    walk_scope,
)
from jaxscope.source.work import is_driver

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_READS_LOCALS = {"locals", "vars", "exec", "eval"}
_CONVERSIONS = ("asarray", "array", "astype", "device_put", "float32", "float64", "atleast_1d")


@dataclass(frozen=True, eq=False)
class CallRole:
    drives: bool
    """It is the program itself, or gives nothing back, so it is never called again."""
    loops: bool = False
    """It may run for long, so what it calls is the better thing to capture."""
    arguments_last_until: float = math.inf
    """The line after which a parameter may no longer hold what was passed."""


DRIVER = CallRole(drives=True)


def shows_its_variables(code: CodeType) -> bool:
    """True of a module's or a class's body, and of a function that may call `locals()`."""
    return not code.co_flags & inspect.CO_OPTIMIZED or not _READS_LOCALS.isdisjoint(code.co_names)


def role_of(text: str, code: CodeType) -> CallRole:
    if shows_its_variables(code) or code.co_flags & _SUSPENDS:
        return DRIVER
    try:
        function = function_of(parse(text), code)
    except SyntaxError:
        return DRIVER
    if function is None:
        # A comprehension has a frame before Python 3.12, and is a part of the function around it.
        return CallRole(False, arguments_last_until=0) if code.co_name.endswith("comp>") else DRIVER
    body = list(walk_scope(function.node.body))
    if is_driver(function) or not any(isinstance(n, ast.Return) and n.value for n in body):
        return DRIVER
    parameters = parameter_names(function.node)
    rebindings = (
        node.end_lineno or node.lineno if isinstance(node, ast.Assign) else node.lineno
        for node in body
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For)
        if not _only_converts(node) and parameters & bound_names(_targets(node))
    )
    loops = any(isinstance(node, ast.For | ast.While) for node in body)
    return CallRole(False, loops, min(rebindings, default=math.inf))


def function_of(module: Module, code: CodeType) -> Function | None:
    """None if the text has no such function, or two lambdas on a line cannot be told apart."""
    found = [
        function
        for function in (*module.functions, *module.lambdas)
        if (function.first_line, function.node.name) == (code.co_firstlineno, code.co_name)
    ]
    if len(found) > 1:
        found = [function for function in found if _is_compiled_from(code, function)]
    return found[0] if len({ast.dump(function.node) for function in found}) == 1 else None


def _is_compiled_from(code: CodeType, function: Function) -> bool:
    """Python 3.10 has no columns, so lambdas are told apart by the words and numbers in them."""
    parts = list(ast.walk(function.node.body[0]))
    if hasattr(code, "co_positions"):
        places = {(p[0], p[2], p[3]) for p in code.co_positions()}
        body = parts[0]
        assert isinstance(body, ast.Return) and body.value
        inner = (n for n in walk_scope([body.value]) if isinstance(n, ast.expr))
        return any((n.lineno, n.col_offset, n.end_col_offset) in places for n in inner)
    words = {last_name(part) for part in parts} | {p.arg for p in function.parameters}
    numbers = {part.value for part in parts if isinstance(part, ast.Constant)}
    mine = {*code.co_names, *code.co_varnames, *code.co_freevars}
    constants = {abs(c) for c in code.co_consts if type(c) in (int, float)}
    return mine <= words and constants <= numbers and (words - {""}) <= _all_words(code)


def _all_words(code: CodeType) -> set[str]:
    inner = (_all_words(c) for c in code.co_consts if isinstance(c, CodeType))
    return {*code.co_names, *code.co_varnames, *code.co_freevars}.union(*inner)


def successor(key: str, old: Module, new: Module) -> str | None:
    """The key, in `new`, of the function that had this one. Namesakes may have come or gone."""
    name = old.by_key[key].qualified_name
    before, after = (
        [k for k, f in m.by_key.items() if f.qualified_name == name] for m in (old, new)
    )
    if len(before) == len(after) == 1:
        return after[0]
    was, now = ([ast.dump(m.by_key[k].node) for k in ks] for m, ks in ((old, before), (new, after)))
    position = before.index(key)
    if now.count(was[position]) == 1:
        return after[now.index(was[position])]
    for _, i1, i2, j1, j2 in difflib.SequenceMatcher(None, was, now, False).get_opcodes():
        if i1 <= position < i2 and i2 - i1 == j2 - j1:
            return after[j1 + position - i1]
    return None


def globals_read_by_functions(tree: ast.Module) -> frozenset[str]:
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, FunctionNode | ast.Lambda):
            own = parameter_names(node)
            own |= local_names(node) if isinstance(node, FunctionNode) else set()
            body = node.body if isinstance(node, FunctionNode) else [node.body]
            names |= {n.id for n in walk_scope(body) if isinstance(n, ast.Name)} - own
    return frozenset(names & bound_names(tree.body))


def _targets(node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _only_converts(node: ast.stmt) -> bool:
    """`x = jnp.asarray(x)` may be done twice."""
    if not (isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call)):
        return False
    operands = [*call.args[:1], getattr(call.func, "value", call)]
    is_of_itself = any(
        isinstance(n, ast.Name) and n.id == last_name(node.targets[0]) for n in operands
    )
    return is_of_itself and last_name(call.func) in _CONVERSIONS
