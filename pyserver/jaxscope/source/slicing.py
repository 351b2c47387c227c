"""A module's or function's body, cut into statements that can each be run alone, on demand."""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass

from jaxscope.source.functions import (
    FunctionNode,
    applied,
    bound_names,
    last_name,
    local_names,
    root_name,
    walk_scope,
)
from jaxscope.source.memo import while_alive

Conditions = tuple[tuple[ast.expr, bool], ...]

_IMPORTS = (ast.Import, ast.ImportFrom)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, getattr(ast, "TypeAlias", ast.Assign))
_JUMPS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom, ast.Await, ast.Nonlocal)
_AMENDING_METHOD = re.compile(
    r"def(jvps?|vjp|_\w+)|append|extend|insert|update|add|add_\w+|set_?defaults?|register\w*"
)
OPTIONS_THAT_SHAPE_A_TRACE = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_threefry_partitionable",
)


@dataclass(frozen=True, eq=False)
class Slice:
    node: ast.stmt
    conditions: Conditions
    """The tests of the enclosing `if`s, each with the outcome that leads here."""
    binds: frozenset[str]
    """`*` stands for whatever a star import brings."""
    amends: frozenset[str]
    """Names whose object it changes in place, as `f.defvjp(...)` and `table[k] = v` do."""
    runnable: bool
    """False for loops and other parts of the program proper, which are never run."""

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, _IMPORTS)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @property
    def is_setup(self) -> bool:
        """Whether it changes how everything after it is imported or traced."""
        if not (isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Call)):
            return False
        call = self.node.value
        if last_name(call.func) == "update" and call.args:
            return getattr(call.args[0], "value", None) in OPTIONS_THAT_SHAPE_A_TRACE
        match call.func:
            case ast.Attribute(ast.Attribute(ast.Name("sys"), "path"), method):
                return method in ("insert", "append", "extend")
        return False


@while_alive
def slice_body(owner: ast.Module | FunctionNode | ast.For | ast.While) -> tuple[Slice, ...]:
    first_round = [_first_item(owner)] if isinstance(owner, ast.For) else []
    return tuple(_slice([*first_round, *owner.body], ()))


def is_main_guard(test: ast.expr) -> bool:
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
        case ast.Compare(ast.Constant("__main__"), [ast.Eq()], [ast.Name("__name__")]):
            return True
    return False


def without_nonlocal(node: ast.stmt) -> ast.stmt:
    """A nested function that is run alone finds its enclosing function's names as globals."""
    if not any(isinstance(part, ast.Nonlocal) for part in ast.walk(node)):
        return node
    return _Globalise().visit(copy.deepcopy(node))


class _Globalise(ast.NodeTransformer):
    def __init__(self) -> None:
        self._bound: set[str] = set()

    def visit_FunctionDef(self, node: FunctionNode) -> ast.AST:
        outer, self._bound = self._bound, self._bound | local_names(node)
        self.generic_visit(node)
        self._bound = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        declared = ((ast.Nonlocal if n in self._bound else ast.Global)([n]) for n in node.names)
        return [ast.copy_location(declaration, node) for declaration in declared]


def _first_item(loop: ast.For) -> ast.stmt:
    """`target = iterable.__iter__().__next__()`, which no name of the user's can shadow."""
    item = loop.iter
    for method in ("__iter__", "__next__"):
        item = ast.Call(ast.Attribute(item, method, ast.Load()), [], [])
    return ast.fix_missing_locations(ast.copy_location(ast.Assign([loop.target], item), loop.iter))


def _slice(body: list[ast.stmt], conditions: Conditions) -> Iterator[Slice]:
    for node in body:
        if isinstance(node, _IMPORTS):
            # One name of an import may be needed, and its neighbour slow or missing.
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield _statement(single, conditions, runnable=True)
        elif isinstance(node, ast.If):
            yield from _slice_branches(node, conditions)
        elif isinstance(node, ast.Try | ast.With) and (
            not _only_defines(node.body) or _leaves(node)
        ):
            if isinstance(node, ast.With):
                bound = frozenset(bound_names(node.items))
                yield Slice(node, conditions, bound, frozenset(), runnable=False)
            yield from _slice([*node.body, *getattr(node, "orelse", ())], conditions)
        elif isinstance(node, ast.Try):
            whole = [*node.body, *node.orelse, *node.finalbody]
            whole += [step for handler in node.handlers for step in handler.body]
            has_loop = any(isinstance(n, ast.For | ast.While) for n in walk_scope(whole))
            yield _statement(node, conditions, runnable=not has_loop)
        else:
            runnable = isinstance(node, (ast.With, ast.Expr)) or _only_defines([node])
            yield _statement(node, conditions, runnable and not _leaves(node))


def _slice_branches(node: ast.If, conditions: Conditions) -> Iterator[Slice]:
    """A loop, since each `elif` is nested in the one before, and there may be hundreds."""
    rest: list[ast.stmt] = [node]
    while len(rest) == 1 and isinstance(branch := rest[0], ast.If):
        yield from _slice(branch.body, (*conditions, (branch.test, True)))
        rest, conditions = branch.orelse, (*conditions, (branch.test, False))
    yield from _slice(rest, conditions)


def _leaves(node: ast.stmt) -> bool:
    """Whether it makes sense only inside its function or loop."""
    return any(
        isinstance(part, _JUMPS) or (isinstance(part, ast.comprehension) and part.is_async)
        for part in walk_scope([node])
    )


def _only_defines(body: list[ast.stmt]) -> bool:
    return all(isinstance(node, (*_IMPORTS, *_DEFINITIONS, *_ASSIGNMENTS)) for node in body)


def _statement(node: ast.stmt, conditions: Conditions, runnable: bool) -> Slice:
    amended = {name for part in walk_scope([node]) for name in _amended(part) if name}
    return Slice(node, conditions, frozenset(bound_names([node])), frozenset(amended), runnable)


def _amended(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        yield root_name(node)
    elif isinstance(node, _DEFINITIONS):
        for decorator in map(applied, node.decorator_list):
            if isinstance(decorator, ast.Attribute) and _AMENDING_METHOD.fullmatch(decorator.attr):
                yield root_name(decorator)
    elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
        if last_name(call.func).startswith("register_") and call.args:
            yield root_name(call.args[0])
        if isinstance(call.func, ast.Attribute) and _AMENDING_METHOD.fullmatch(call.func.attr):
            yield root_name(call.func)
