"""The places where a file calls one of its own functions."""

import ast
from dataclasses import dataclass

from jaxscope.source.functions import LAMBDA, Function, Module, last_name
from jaxscope.source.memo import while_alive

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
class CallSite:
    line: int
    caller: Function | None
    """None at the top level."""
    arguments: dict[str, ast.expr]
    """By parameter name."""


def calls_of(module: Module, function: Function) -> list[CallSite]:
    """Direct calls, and calls through `jit`, `grad` and the like, outermost scopes first."""
    function, known = _as_written(module, function), _known_calls(module)
    if function not in known:
        known[function] = _find_calls(module, function)
    return known[function]


@while_alive
def _known_calls(module: Module) -> dict[Function, list[CallSite]]:
    return {}


def _find_calls(module: Module, function: Function) -> list[CallSite]:
    if function.is_method:
        return _calls_on_instances(module, function)
    mentions, name = _mentions(module), function.node.name
    aliases = {
        last_name(node.targets[0])
        for node in mentions.get(name, ())
        if isinstance(node, ast.Assign) and _refers_to(node.value, function, module, set())
    } - {""}
    calls = []
    for node in (node for each in sorted({name, *aliases}) for node in mentions.get(each, ())):
        if isinstance(node, ast.Call) and _refers_to(node.func, function, module, aliases):
            caller = module.function_around(node.lineno)
            if caller is not function:
                calls.append(CallSite(node.lineno, caller, bind(node, function)))
    return sorted(calls, key=lambda call: (call.caller is not None, call.line))


def is_always_compiled(module: Module, function: Function) -> bool:
    """Whether its file hands it to `jit`, in a way that leaves no doubt about what is traced."""
    if {"jit", "pjit"} & set(function.decorators):
        return True
    function = _as_written(module, function)
    return any(
        isinstance(node, ast.Call)
        and last_name(node.func) == "jit"
        and not any((keyword.arg or "static").startswith("static") for keyword in node.keywords)
        and _refers_to(node, function, module, set())
        for node in _nodes(module)
    )


def callers_of(module: Module, function: Function) -> list[Function]:
    """The file's functions that hold or name it, directly or not, from the furthest out."""
    found = [function]
    for callee in found:
        name = callee.node.name
        found += [
            caller
            for caller in module.functions
            if caller not in found
            and (caller.node in callee.parents or name in _names_in(caller.node))
        ]
    return found[:0:-1]


def call_at(module: Module, line: int, column: int, function: Function) -> CallSite | None:
    """The call whose callee ends at this byte, taken as a call of `function`."""
    for node in _nodes(module):
        if not isinstance(node, ast.Call):
            continue
        if (node.func.end_lineno, node.func.end_col_offset) == (line, column):
            call = _with_receiver(node, function) if function.is_method else node
            return CallSite(node.lineno, module.function_around(node.lineno), bind(call, function))
    return None


def unwrapped(node: ast.expr, also: tuple[str, ...] = ()) -> ast.expr:
    """`f` for `jit(grad(f))`."""
    while isinstance(node, ast.Call) and node.args:
        if last_name(node.func) not in (*_KEEP_THE_ARGUMENTS, *also):
            break
        node = node.args[0]
    return node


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


def _as_written(module: Module, function: Function) -> Function:
    column = function.node.col_offset if function.is_lambda else None
    return module.function_at(function.node.lineno, column) or function


@while_alive
def _names_in(node: ast.AST) -> frozenset[str]:
    return frozenset(map(last_name, ast.walk(node)))


def _calls_on_instances(module: Module, method: Function) -> list[CallSite]:
    """`model(x)` and `model.apply(params, x)`, where `model = Model(...)`."""
    instances = {
        ast.unparse(node.targets[0])
        for node in _nodes(module)
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Call)
        and last_name(node.value.func) == method.parents[-1].name
    }
    name = method.node.name
    tails = ("", ".apply", ".init") if name == "__call__" else (f".{name}",)
    callees = {instance + tail for instance in instances for tail in tails}
    return [
        CallSite(
            n.lineno, module.function_around(n.lineno), bind(_with_receiver(n, method), method)
        )
        for n in (_nodes(module) if callees else ())
        if isinstance(n, ast.Call) and ast.unparse(n.func) in callees
    ]


def _with_receiver(call: ast.Call, method: Function) -> ast.Call:
    callee = call.func
    if "staticmethod" in method.decorators:
        return call
    if isinstance(callee, ast.Attribute) and callee.attr == method.node.name:
        return ast.Call(callee, [callee.value, *call.args], call.keywords)
    if isinstance(callee, ast.Attribute) and callee.attr in ("apply", "init"):
        return ast.Call(callee, [callee.value, *call.args[1:]], call.keywords)
    return ast.Call(callee, [callee, *call.args], call.keywords)


def _item(sequence: ast.expr, index: int) -> ast.expr:
    item = ast.Subscript(sequence, ast.Constant(index), ast.Load())
    return ast.fix_missing_locations(ast.copy_location(item, sequence))


@while_alive
def _nodes(module: Module) -> list[ast.Assign | ast.Call]:
    return [node for node in ast.walk(module.tree) if isinstance(node, ast.Assign | ast.Call)]


@while_alive
def _mentions(module: Module) -> dict[str, list[ast.Assign | ast.Call]]:
    """By the name that each one assigns from, or calls."""
    found: dict[str, list[ast.Assign | ast.Call]] = {}
    for node in _nodes(module):
        target = unwrapped(node.value if isinstance(node, ast.Assign) else node.func)
        name = LAMBDA if isinstance(target, ast.Lambda) else last_name(target)
        found.setdefault(name, []).append(node)
    return found


def _refers_to(node: ast.expr, function: Function, module: Module, aliases: set[str]) -> bool:
    node = unwrapped(node)
    if isinstance(node, ast.Lambda):
        return module.function_at(node.lineno, node.col_offset) is function
    if not isinstance(node, ast.Name):
        return False
    if node.id == function.node.name:
        return module.resolve(node.id, node.lineno) is function
    return node.id in aliases
