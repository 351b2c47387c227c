"""Which of a file's functions to trace twice, to bring out their side effects."""

import ast

from jaxscope.server.tracing.targets import Target
from jaxscope.source.calls import unwrapped
from jaxscope.source.functions import Function, Module, last_name
from jaxscope.source.traces import Request

CODE = "impure"

_COMPILERS = {"jit", "pjit", "pmap", "filter_jit", "filter_pmap"}
_TAKE_A_BODY = {*_COMPILERS, "scan", "fori_loop", "while_loop"}


def compiled_functions(module: Module) -> tuple[set[Function], set[Function]]:
    """Those that the file hands to `jit` or a loop, and those in which it does so."""
    compiled = {f for f in module.functions if _COMPILERS.intersection(f.decorators)}
    compiling = set()
    for call in ast.walk(module.tree):
        if isinstance(call, ast.Call) and last_name(call.func) in _TAKE_A_BODY:
            bodies = (unwrapped(argument, ("partial", "shard_map")) for argument in call.args[:3])
            compiled.update(filter(None, (_function_named(module, body) for body in bodies)))
            if last_name(call.func) not in _COMPILERS:
                compiling.add(module.function_around(call.lineno))
    return compiled, {function for function in compiling if function}


def request_for(
    target: Target, compiled: set[Function], compiling: set[Function]
) -> Request | None:
    """A side effect does not depend on shapes, so a compiled function's may be guessed."""
    has_run_compiled = any(map(target.is_defined_here, target.programs))
    is_compiled = has_run_compiled or target.function in compiled
    if not (is_compiled or (target.function in compiling and target.function.parameters)):
        return None
    return target.request(ir="purity", may_guess=is_compiled, was_compiled=is_compiled)


def _function_named(module: Module, node: ast.expr) -> Function | None:
    if isinstance(node, ast.Lambda):
        return module.function_at(node.lineno, node.col_offset)
    return module.resolve(node.id, node.lineno) if isinstance(node, ast.Name) else None
