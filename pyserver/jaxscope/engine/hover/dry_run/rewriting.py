"""A file, rewritten so that a statement which cannot be run only leaves its results unknown.

The code calls a `DryRun` under the name `_jaxscope_`. It keeps every position of the source.
"""

import __future__

import ast
import copy
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from jaxscope.engine.hover.dry_run import stand_ins
from jaxscope.engine.hover.dry_run.effects import calls_in, changed_in_place
from jaxscope.source.functions import (
    FunctionNode,
    Module,
    bound_names,
    last_name,
    local_names,
    root_name,
    walk_scope,
)
from jaxscope.source.slicing import OPTIONS_THAT_SHAPE_A_TRACE, is_main_guard
from jaxscope.source.work import updates_a_state

RUNTIME, GIVEN = "_jaxscope_", "_jaxscope_given"

_EXPECTS_ERRORS = re.compile(
    r"raises|suppress|disable_jit|ensure_compile|xfail|expectedF", re.IGNORECASE
)
_CATCHES_NO_REFUSAL = re.compile(r"KeyboardInterrupt|(Import|ModuleNotFound|FileNotFound|OS)Error")
_ENDS = ("exit", "_exit", "quit", "skip")
_YIELDS = (ast.Yield, ast.YieldFrom)
_LOOPS = (ast.For, ast.While)


@functools.lru_cache(maxsize=64)
def compiled(text: str, file: str, is_script: bool, has_devices: bool) -> CodeType:
    """After the script's own statements come calls of the functions that it did not call."""
    tree = Module(text).tree
    unsure, entries = _rebound_globals(tree), list(_entries(tree)) if is_script else []
    tree = _Expressions(is_script, has_devices).visit(tree)
    others, top = [_uncalled(node) for node in entries], _Statements(tree)
    body = top.block(tree.body)
    for function in others:
        body += [*top.block([function]), *_code(function, "$.call_if_new(_jaxscope_f, {})", unsure)]
    flags = __future__.annotations.compiler_flag
    return compile(ast.fix_missing_locations(ast.Module(body, [])), file, "exec", flags, True)


class _Expressions(ast.NodeTransformer):
    def __init__(self, is_script: bool, has_devices: bool) -> None:
        self._is_script, self._has_devices = is_script, has_devices

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if is_main_guard(node):
            return ast.copy_location(ast.Constant(self._is_script), node)
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            node.left = _call("known", node.left)
        elif isinstance(node.ops[0], ast.In | ast.NotIn):
            node.comparators[0] = _call("known", node.comparators[0])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name, owner = last_name(node.func), last_name(getattr(node.func, "value", node))
        is_option = (owner, name) == ("config", "update") and node.args
        if is_option and isinstance(option := getattr(node.args[0], "value", None), str):
            if option in OPTIONS_THAT_SHAPE_A_TRACE:
                return _call("set_option", _later(node), at=node)
            return _call("hush" if option == "jax_disable_jit" else "skip", at=node)
        if name in _ENDS and (
            name == "skip" or all(getattr(a, "value", 1) in (0, None) for a in node.args)
        ):
            return _call("hush", at=node) if owner in ("", "sys", "os", "pytest") else node
        if name == "block_until_ready" and not node.args:
            return getattr(node.func, "value", node)
        if stand_in := stand_ins.for_call(name, owner, self._has_devices):
            node.func = _replaced(node.func, stand_in)
        return node

    def visit_Attribute(self, node: ast.Attribute | ast.Name) -> ast.AST:
        """`pmap` is often passed, as a decorator, and not called."""
        self.generic_visit(node)
        # Everything here is a tracer, whatever it would be in the program.
        stand_in = {"pmap": "pmap", "Tracer": "unknown"}.get(last_name(node))
        return _replaced(node, stand_in) if stand_in and isinstance(node.ctx, ast.Load) else node

    visit_Name = visit_Attribute

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.generic_visit(node)
        place = (ast.Constant(number) for number in (node.lineno, node.col_offset))
        both = ast.Tuple([_call("enter", *place, at=node), node.body], ast.Load())
        node.body = ast.copy_location(ast.Subscript(both, ast.Constant(1), ast.Load()), node.body)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _call("paced", node.iter)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        text, names = ast.unparse(node.value), getattr(node.targets[0], "elts", None)
        self.generic_visit(node)
        if names and not any(isinstance(name, ast.Starred) for name in names):
            facts = ast.Constant(len(names)), ast.Constant(text)
            node.value = _call("unpacked", node.value, *facts)
        return node


class _Statements:
    """Of one module, class or function. A temporary's name has the position of its statement."""

    def __init__(self, scope: ast.Module | ast.ClassDef | FunctionNode) -> None:
        is_function = isinstance(scope, FunctionNode)
        self._own = local_names(scope) if is_function else bound_names(scope.body)
        self._is_generator = _has(scope.body, _YIELDS)
        self._leave = "$.skip()" if self._is_generator else "return $.UNKNOWN"
        self._leave = self._leave if is_function else "pass"
        self._loop = ""

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        return [new for node in body for new in self._statement(node)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.ImportFrom(module="__future__"):
                return _code(node, "pass")
            case ast.Import() | ast.ImportFrom() if len(node.names) > 1:
                singles = (_with(node, names=[alias]) for alias in node.names)
                return self.block(list(singles))
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Global() | ast.Nonlocal():
                return [node]
            case ast.Expr(ast.Constant()):
                return [node]
            case ast.Expr(value) if (parts := _evaluated_apart(value)) is not None:
                apart = [ast.copy_location(ast.Expr(part), part) for part in parts]
                return self.block(apart) or _code(node, "pass")
            case ast.Assert(test):
                return self._statement(ast.copy_location(ast.Expr(_call("insist", test)), node))
            case ast.Raise() | ast.AsyncFor() | ast.AsyncWith():
                return _code(node, f"$.insist(False)\n{self._leave}")
            case ast.If():
                return self._branch(node)
            case ast.For() | ast.While():
                return self._repeat(node)
            case ast.With():
                return self._within(node)
            case ast.Match():
                cases = [_with(case, body=self.block(case.body)) for case in node.cases]
                whole = _with(node, subject=_call("known", node.subject), cases=cases)
                return [self._guard(whole, self._instead_of([node]))]
            case ast.ClassDef() | ast.FunctionDef():
                inner = _Statements(node).block(node.body)
                if isinstance(node, ast.FunctionDef):
                    start = ast.get_docstring(node) is not None
                    inner[start:start] = _code(node, f"{GIVEN} = $.enter({node.lineno}, None)")
                return [self._guard(_with(node, body=inner), self._instead_of([node]))]
            case ast.AnnAssign(ast.Name()):
                # A dataclass keeps the field.
                field = _with(node, value=_call("unknown", at=node))
                return [self._guard(node, [field]) if node.value else node]
        if hasattr(node, "handlers"):
            return self._attempt(node)
        return [self._guard(node, self._instead_of([node]))]

    def _guard(self, node: ast.stmt, otherwise: list[ast.stmt]) -> ast.stmt:
        handler = ast.ExceptHandler(None, None, [*_code(node, "$.failed()"), *otherwise])
        return ast.copy_location(ast.Try([node], [handler], [], []), node)

    def _evaluate(self, name: str, value: ast.expr, otherwise: list[ast.stmt]) -> ast.stmt:
        assignment = ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)
        return self._guard(assignment, [*_code(value, f"{name} = $.UNKNOWN"), *otherwise])

    def _instead_of(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        """What to do when these statements were not run."""
        at = body[0]
        lines = [f"{name} = $.UNKNOWN" for name in sorted(bound_names(body) - {"*"})]
        lines[:0] = self._spoil(body)
        jumps = [type(node) for node in _outside_loops(body)]
        if _has(body, (ast.Return, *_YIELDS)):
            lines.append(self._leave)
        elif ast.Break in jumps or ast.Continue in jumps:
            lines += [f"{self._loop}.lose_track()", "break"]
        return _code(at, "\n".join(lines))

    def _spoil(self, body: Sequence[ast.stmt], by_methods: bool = True) -> Iterator[str]:
        if calls := calls_in(body):
            yield f"$.assume_called({calls})"
        for node in walk_scope(body):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from _if_possible(f"{ast.unparse(node)} = $.UNKNOWN", node)
            elif changed := changed_in_place(node) or (by_methods and _receiver_of(node)):
                text = ast.unparse(changed)
                yield from _if_possible(
                    f"{text} = " * (text in self._own)
                    + f"$.{'spoil' if changed_in_place(node) else 'spoil_if_foreign'}({text})",
                    changed,
                )

    def _branch(self, node: ast.If) -> list[ast.stmt]:
        name, every = _temporary(node), [*node.body, *node.orelse]
        test = self._evaluate(name, _call("truth", node.test), self._instead_of(every))
        taken, other = (
            _code(node, f"if {name} is {outcome}: pass")[0] for outcome in (True, False)
        )
        assert isinstance(taken, ast.If) and isinstance(other, ast.If)
        taken.body, other.body = self.block(node.body), self.block(node.orelse) or other.body
        return [test, taken, other]

    def _repeat(self, node: ast.For | ast.While) -> list[ast.stmt]:
        name, outer = _temporary(node), self._loop
        if isinstance(node, ast.For):
            item = ast.copy_location(ast.Name(f"{name}_item", ast.Load()), node.target)
            first, items = ast.Assign([node.target], item), node.iter
        else:
            ended = ast.copy_location(ast.UnaryOp(ast.Not(), node.test), node.test)
            first = ast.If(ended, _code(node, "break"), [])
            items = _call("endlessly", at=node)
        body = [ast.copy_location(first, node), *node.body]
        facts = (ast.Constant(fact) for fact in (_repeats(node), _counts(node)))
        start = self._evaluate(name, items, [])
        self._loop = name
        inner = self.block(body)
        self._loop = outer
        after_gap = self._after_gap(node, name)
        made, rounds = _code(node, f"{name} = 0\nfor {name}_item in {name}: pass")
        assert isinstance(made, ast.Assign) and isinstance(rounds, ast.For)
        kind = "whole_loop" if _has(node.body, _YIELDS) else "loop"
        made.value = _call(kind, ast.Name(name, ast.Load()), *facts, at=node)
        rounds.body, rounds.orelse = [*after_gap, *inner], self.block(node.orelse)
        leave = f"if {name}.has_gap: {self._leave}" * _has(node.body, (ast.Return, *_YIELDS))
        return [start, made, rounds, *self._after_gap(node, name), *_code(node, leave)]

    def _after_gap(self, node: ast.For | ast.While, loop: str) -> list[ast.stmt]:
        """What was left out may have changed anything, but for types that had come to rest."""
        branches = [each for each in walk_scope(node.body) if isinstance(each, ast.If)]
        names, unsure = bound_names([node]), bound_names(branches)
        lines = [
            f"try: {name} = {loop}.note({name!r}, {name})\nexcept NameError: pass"
            for name in sorted(names - unsure)
        ]
        lost = [*(f"{name} = $.UNKNOWN" for name in sorted(unsure))]
        lost += self._spoil(node.body, by_methods=False)
        indented = (f" {line}" for each in (*lost, "pass") for line in each.split("\n"))
        return _code(node, "\n".join([*lines, f"if {loop}.has_gap:", *indented]))

    def _within(self, node: ast.With) -> list[ast.stmt]:
        body = self.block(node.body)
        for item in reversed(node.items):
            name, manager = _temporary(item.context_expr), item.context_expr
            is_quiet = bool(_EXPECTS_ERRORS.search(ast.unparse(manager)))
            if item.optional_vars:
                bind = ast.Assign([item.optional_vars], ast.Name(name, ast.Load()))
                body = [*self._statement(ast.copy_location(bind, manager)), *body]
            (entered,) = _code(manager, f"with $.entering({name}, {is_quiet}) as {name}: pass")
            body = [self._evaluate(name, manager, []), _with(entered, body=body)]
        return body

    def _attempt(self, node: Any) -> list[ast.stmt]:
        """No handler is run, since what it would catch may owe itself to the dry run."""
        caught = (
            n
            for h in node.handlers
            if not isinstance(h.body[-1], ast.Raise)
            for n in getattr(h.type, "elts", [h.type])
        )
        is_quiet = not all(n and _CATCHES_NO_REFUSAL.fullmatch(last_name(n)) for n in caught)
        name, handled = _temporary(node), [each for h in node.handlers for each in h.body]
        before, entered, after = _code(
            node,
            f"{name} = $.failures\nwith $.entering($.UNKNOWN, {is_quiet}): pass\n"
            f"if {name} != $.failures: pass",
        )
        # If anything failed, there is no telling how far the body got.
        unsure = [*node.body * is_quiet, *handled, *node.orelse]
        forgotten = (unsure and self._instead_of(unsure)) or _code(node, "pass")
        after = _with(after, body=forgotten, orelse=self.block(node.orelse))
        return [
            before,
            _with(entered, body=self.block(node.body)),
            after,
            *self.block(node.finalbody),
        ]


def _code(at: ast.AST, text: str, *values: object) -> list[ast.stmt]:
    """`$` is the runtime."""
    body = ast.parse((text.format(*values) if values else text).replace("$.", f"{RUNTIME}.")).body
    for node in itertools.chain.from_iterable(map(ast.walk, body)):
        if "lineno" in node._attributes:
            vars(node).update(lineno=at.lineno, end_lineno=at.lineno)  # pyright: ignore
            vars(node).update(col_offset=0, end_col_offset=0)
    return body


def _call(method: str, *arguments: ast.expr, at: ast.AST | None = None) -> ast.expr:
    callee = ast.Attribute(ast.Name(RUNTIME, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(callee, list(arguments), []), at or arguments[0])


def _replaced(callee: ast.expr, stand_in: str) -> ast.expr:
    """It is looked up later, as that fails for what was not imported."""
    return _call("in_place_of", _later(callee), ast.Constant(stand_in), at=callee)


def _later(node: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


def _with(node: Any, **fields: object) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _temporary(node: ast.stmt | ast.expr) -> str:
    return f"{RUNTIME}{type(node).__name__}_{node.lineno}_{node.col_offset}"


def _has(body: Iterable[ast.AST], kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(node, kinds) for node in walk_scope(body))


def _outside_loops(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in body:
        yield node
        if not isinstance(node, (*_LOOPS, FunctionNode, ast.ClassDef, ast.expr)):
            yield from _outside_loops(ast.iter_child_nodes(node))


def _if_possible(text: str, node: ast.expr) -> Iterator[str]:
    if root_name(node) and not _has([node], ast.Call):
        yield f"try: {text}\nexcept: $.failed_quietly()"


def _receiver_of(node: ast.AST) -> ast.expr | None:
    """A method that is called for no result changes its object."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(value))):
            return value
    return None


def _evaluated_apart(node: ast.expr) -> list[ast.expr] | None:
    """So that `float(loss)` in a `print` does not keep the next argument from being checked."""
    match node:
        case ast.Call(ast.Name("print"), parts) | ast.Tuple(parts) | ast.JoinedStr(parts):
            return [
                getattr(part, "value", part) if isinstance(part, ast.Starred) else part
                for part in parts
            ]
        case ast.FormattedValue(value):
            return [value]
    return None


def _repeats(loop: ast.For | ast.While) -> bool:
    """False for one that builds a model, all of which is needed."""
    grows = any(changed_in_place(node) for node in walk_scope(loop.body))
    return updates_a_state(loop) or not grows


def _counts(loop: ast.For | ast.While) -> bool:
    """Whether its variable picks something, as in `sizes[i]`, `f"w{i}"` or `i == last`."""
    names = bound_names([loop.target]) if isinstance(loop, ast.For) else set()
    for node in walk_scope(loop.body):
        is_index = isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice)
        is_test = isinstance(node, ast.IfExp)
        picker = getattr(node, "slice" if is_index else "test") if is_index or is_test else None
        if picker and not names.isdisjoint(map(last_name, ast.walk(picker))):
            return True
    return False


def _entries(tree: ast.Module) -> Iterator[ast.FunctionDef]:
    """The functions and methods to try, if nothing calls them. Not those that are meant to fail."""
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    expecting = [call for call in calls if _EXPECTS_ERRORS.search(last_name(call.func))]
    failing = {last_name(node) for call in expecting for node in ast.walk(call)}
    members = (each for node in tree.body if isinstance(node, ast.ClassDef) for each in node.body)
    for node in (*tree.body, *members):
        if isinstance(node, ast.FunctionDef) and node.name not in failing:
            is_meant = _EXPECTS_ERRORS.search(" ".join(map(ast.unparse, node.decorator_list)))
            if _has(node.body, ast.Call) and not (is_meant or _has(node.body, _YIELDS)):
                yield node


def _rebound_globals(tree: ast.Module) -> list[str]:
    """There is no telling which of their values a function that is called from elsewhere sees."""
    stores = (n for n in walk_scope(tree.body) if isinstance(getattr(n, "ctx", None), ast.Store))
    counts = Counter(node.id for node in stores if isinstance(node, ast.Name))
    shared = {
        name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names
    }
    return sorted(shared | {name for name, count in counts.items() if count > 1})


def _uncalled(function: Any) -> ast.FunctionDef:
    """A copy that takes no arguments, and knows none of its parameters."""
    names = (node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
    unknown = _code(function, "\n".join(f"{name} = $.UNKNOWN" for name in names))
    nothing = ast.arguments([], [], None, [], [], None, [])
    body = [*unknown, *copy.deepcopy(function.body)]
    return _with(function, name="_jaxscope_f", args=nothing, decorator_list=[], body=body)
