"""The places where a file calls one of its own functions."""

import ast
from dataclasses import dataclass
from functools import lru_cache

from jaxscope.source.functions import Function, Module, last_name

_KEEP_THE_ARGUMENTS = (
    "checkpoint",
    "eval_shape",
    "filter_grad",
    "filter_jit",
    "filter_value_and_grad",
    "grad",
    "hessian",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "make_jaxpr",
    "remat",
    "value_and_grad",
)


@dataclass(frozen=True)
class Call:
    line: int
    caller: Function | None
    """None at the top level."""
    arguments: dict[str, ast.expr]
    """By parameter name."""


@lru_cache(maxsize=256)
def calls_of(module: Module, function: Function) -> list[Call]:
    """Direct calls, and calls through `jit`, `grad` and the like, outermost scopes first."""
    function = module.function_on(function.node.lineno) or function
    aliases = {
        last_name(node.targets[0])
        for node in _nodes(module)
        if isinstance(node, ast.Assign) and _refers_to(node.value, function, module, set())
    } - {""}
    calls = []
    for node in _nodes(module):
        if isinstance(node, ast.Call) and _refers_to(node.func, function, module, aliases):
            caller = module.function_around(node.lineno)
            if caller is not function:
                calls.append(Call(node.lineno, caller, bind(node, function)))
    return sorted(calls, key=lambda call: (call.caller is not None, call.line))


def bind(call: ast.Call, function: Function) -> dict[str, ast.expr]:
    arguments = {}
    for at, (name, argument) in enumerate(zip(function.positional, call.args)):
        if isinstance(argument, ast.Starred):
            rest = function.positional[at:] if argument is call.args[-1] else []
            arguments |= {name: _item(argument.value, i) for i, name in enumerate(rest)}
            break
        arguments[name] = argument
    names = {parameter.arg for parameter in function.parameters}
    return arguments | {k.arg: k.value for k in call.keywords if k.arg and k.arg in names}


def _item(sequence: ast.expr, index: int) -> ast.expr:
    item = ast.Subscript(sequence, ast.Constant(index), ast.Load())
    return ast.fix_missing_locations(ast.copy_location(item, sequence))


@lru_cache(maxsize=16)
def _nodes(module: Module) -> list[ast.Assign | ast.Call]:
    return [node for node in ast.walk(module.tree) if isinstance(node, ast.Assign | ast.Call)]


def _refers_to(node: ast.expr, function: Function, module: Module, aliases: set[str]) -> bool:
    while isinstance(node, ast.Call) and last_name(node.func) in _KEEP_THE_ARGUMENTS and node.args:
        node = node.args[0]
    if not isinstance(node, ast.Name):
        return False
    if node.id == function.node.name:
        return module.resolve(node.id, node.lineno) is function
    return node.id in aliases
