"""Signs in the source that a key is used again on purpose."""

import ast
import re

from jaxscope.source.functions import last_name
from jaxscope.source.statements import Loop, Statement

_KEY = re.compile(r"(?i).*(key|rng).*|k\d*|k_\w+|seed")
_HELD_FIXED = re.compile(r"(^|_)(fixed|frozen|const(ant)?|common|shared|same|crn)(_|$)")
_PLAIN_CONSTANT = re.compile(r"_?(KEY|P?RNG|P?RNG_KEY)")
_MEASURES = re.compile(r"(^|_)(eval\w*|test|val|valid\w*|bench\w*|plot|viz)(_|$)")
_COMPARES = re.compile(r"(all|is)close|array_equal|tree_equal|assert.*")
_CLOCKS = ("block_until_ready", "perf_counter", "timeit")


def key_names(statement: Statement) -> list[str]:
    """The variables that it reads and that are named like keys."""
    called = {id(n.func) for n in ast.walk(statement.node) if isinstance(n, ast.Call)}
    return [
        ast.unparse(node)
        for node in ast.walk(statement.node)
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
        if id(node) not in called and _KEY.fullmatch(last_name(node))
    ]


def mentions_a_key(statement: Statement) -> bool:
    keywords = (n.arg or "" for n in ast.walk(statement.node) if isinstance(n, ast.keyword))
    return bool(key_names(statement)) or any(_KEY.fullmatch(name) for name in keywords)


def holds_key_fixed(statement: Statement, is_stepping: bool) -> bool:
    """Whether it names its key as a constant, or as one for measuring with.

    A plain `KEY` says too little to excuse the steps of a loop.
    """
    names = [name.rpartition(".")[2] for name in key_names(statement)]
    constants = (name for name in names if name.isupper() and len(name) > 1)
    return any(not (is_stepping and _PLAIN_CONSTANT.fullmatch(name)) for name in constants) or any(
        _HELD_FIXED.search(name) or _MEASURES.search(name) for name in names
    )


def is_measurement(statement: Statement) -> bool:
    """An evaluation, a warm-up or a timing, which is meant to do the same again."""
    node, called = statement.node, _called(statement.node)
    if any(_MEASURES.search(name) for name in called) or isinstance(node, ast.Assert):
        return True
    is_timed = any(name in _CLOCKS for loop in statement.loops[:1] for name in _called(loop.node))
    if (is_timed or "block_until_ready" in called) and not feeds_back(statement):
        return True
    return _targets(node) == {"_"}


def is_bare_call(statement: Statement) -> bool:
    """Whether it only calls something by name, and drops the result."""
    value = statement.node.value if isinstance(statement.node, ast.Expr) else None
    is_plain = isinstance(value, ast.Call) and isinstance(value.func, ast.Name)
    return is_plain and len(_called(statement.node)) == 1


def initialises(statement: Statement) -> bool:
    """`model.init(key)` is how Flax and Haiku programs return to a known start."""
    return any(name in ("init", "init_with_output", "tabulate") for name in _called(statement.node))


def feeds_back(statement: Statement) -> bool:
    """Whether it is a step, as `x = f(x)` is."""
    node = statement.node
    return isinstance(node, ast.AugAssign) or bool(_targets(node) & _reads(node))


def renews_key(loop: Loop, statement: Statement) -> bool:
    """Whether the loop sets each key that the statement names, or its variable picks the key."""
    names = set(key_names(statement))
    counters = _targets(loop.target) if loop.target else set()
    picks = (node for node in ast.walk(statement.node) if _picks_key(node))
    return bool(names) and (
        names <= _targets(loop.node) or any(counters & _reads(n) for n in picks)
    )


def _picks_key(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return bool(_KEY.fullmatch(last_name(node.value)))
    return isinstance(node, ast.Call) and last_name(node.func) == "fold_in"


def is_sweep(loop: Loop, statement: Statement) -> bool:
    """Whether it tries each of some real numbers, which is best done with the same noise."""
    sources = [loop.over] if loop.over else []
    if isinstance(loop.over, ast.Name):
        assignments = (n for n in ast.walk(statement.path[0]) if isinstance(n, ast.Assign))
        sources += [n.value for n in assignments if loop.over.id in _targets(n)]
    return not feeds_back(statement) and any(_lists_reals(source) for source in sources)


def _lists_reals(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and last_name(node.func) in ("array", "asarray", "enumerate"):
        return bool(node.args) and _lists_reals(node.args[0])
    if isinstance(node, ast.List | ast.Tuple):
        return any(isinstance(getattr(item, "value", None), float) for item in node.elts)
    return isinstance(node, ast.Call) and last_name(node.func) in ("linspace", "logspace")


def are_compared(first: Statement, second: Statement, by_difference: bool) -> bool:
    """Whether the two results are tested for equality, or one is taken from the other."""
    for node in ast.walk(second.scope):
        if _compares(node, by_difference):
            inside, reads = {id(child) for child in ast.walk(node)}, _reads(node)
            if all(id(s.path[-1]) in inside or _targets(s.node) & reads for s in (first, second)):
                return True
    return False


def _compares(node: ast.AST, by_difference: bool) -> bool:
    if isinstance(node, ast.Compare):
        return isinstance(node.ops[0], ast.Eq | ast.NotEq)
    if isinstance(node, ast.BinOp):
        return by_difference and isinstance(node.op, ast.Sub)
    return isinstance(node, ast.Call) and bool(_COMPARES.fullmatch(last_name(node.func)))


def _called(node: ast.AST) -> list[str]:
    return [last_name(call.func) for call in ast.walk(node) if isinstance(call, ast.Call)]


def _variables(node: ast.AST, context: type) -> set[str]:
    found = (n for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute))
    return {ast.unparse(n) for n in found if isinstance(n.ctx, context)}


def _targets(node: ast.AST) -> set[str]:
    own = (n.target for n in ast.walk(node) if isinstance(n, ast.comprehension))
    hidden = {name for target in own for name in _variables(target, ast.Store)}
    return _variables(node, ast.Store) - (hidden if isinstance(node, ast.Assign) else set())


def _reads(node: ast.AST) -> set[str]:
    return _variables(node, ast.Load)
