"""Tells code that sets a constant up from code that does the program's work, such as training."""

import ast
import re
from collections.abc import Iterable

from jaxscope.source.functions import Function, bound_names, last_name, walk_scope

_WORKING_NAME = re.compile(
    r"main|fit|run|train|train_(?!test)\w+|training_loop|run_\w+|optimi[sz]e|minimi[sz]e"
    r"|apply_updates|apply_gradients|sleep|input|exit"
)
_DRIVER_NAME = re.compile(
    r"fit|optimi[sz]e|train|train_(model|loop|epoch)|training_loop|run_(training|experiment)"
)
_LOADING_NAME = re.compile(r"load|read|fetch|dataset|pretrained|restore", re.IGNORECASE)
_COMPILED_LOOPS = ("scan", "fori_loop", "while_loop")
_MODEL_METHODS = ("__call__", "__init__", "setup")


def work_in(nodes: Iterable[ast.AST], compiled_loops: bool = True) -> str | None:
    """What these statements do, if it is work. Functions that they call are not looked into."""
    for node in walk_scope(nodes):
        if not isinstance(node, ast.Call):
            continue
        name = last_name(node.func)
        if _WORKING_NAME.fullmatch(name) or (compiled_loops and name in _COMPILED_LOOPS):
            return f"calls `{name}`"
        if isinstance(node.func, ast.Call) and last_name(node.func.func).endswith("grad"):
            return "takes a gradient"
    return None


def work_of(function: Function) -> str | None:
    """What calling `function` does, if it is work."""
    # A model loops over its layers when it is initialised.
    is_model = function.node.name in _MODEL_METHODS
    for node in () if is_model else walk_scope(function.node.body):
        if isinstance(node, ast.While) or (isinstance(node, ast.For) and _iterates_a_state(node)):
            return f"runs the loop in `{function.node.name}`"
    work = work_in(function.node.body, compiled_loops=not is_model)
    return work and f"{work} in `{function.node.name}`"


def loads_data(nodes: Iterable[ast.AST]) -> bool:
    calls = (node for node in walk_scope(nodes) if isinstance(node, ast.Call))
    return any(_LOADING_NAME.search(last_name(call.func)) for call in calls)


def is_driver(function: Function) -> bool:
    """Whether it is the script's top level or its training loop, wrapped in a `def`."""
    if function.is_jitted:
        return False
    body = list(walk_scope(function.node.body))
    loops = [node for node in body if isinstance(node, ast.For | ast.While)]
    returns = any(isinstance(node, ast.Return) and node.value for node in body)
    is_a_script = not (returns or function.parameters)
    if function.node.name == "main" or any(map(_reports_progress, loops)):
        return True
    return bool(loops) and (is_a_script or bool(_DRIVER_NAME.fullmatch(function.node.name)))


def _reports_progress(loop: ast.For | ast.While) -> bool:
    """True of a loop that updates a state, and prints every so often."""
    return (isinstance(loop, ast.While) or _iterates_a_state(loop)) and any(
        isinstance(node, ast.Call) and last_name(node.func) == "print"
        for branch in walk_scope(loop.body)
        if isinstance(branch, ast.If)
        for node in walk_scope(branch.body)
    )


def _iterates_a_state(loop: ast.For) -> bool:
    """True of `for _ in range(n): x = step(x)`, and not of a loop that fills a list of layers."""
    if not (isinstance(loop.iter, ast.Call) and last_name(loop.iter.func).endswith("range")):
        return False
    return updates_a_state(loop)


def updates_a_state(loop: ast.For | ast.While) -> bool:
    for node in walk_scope(loop.body):
        if isinstance(node, ast.AugAssign):
            return True
        if isinstance(node, ast.Assign) and not _splits_a_key(node.value):
            read = {name.id for name in ast.walk(node.value) if isinstance(name, ast.Name)}
            if read & bound_names(node.targets):
                return True
    return False


def _splits_a_key(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) in ("split", "fold_in")
