"""Arguments as the user types them: a Python argument list in which `f32[8,3]` is an array."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from jaxscope.source.functions import Function, Module, last_name

DTYPES = {"bool": "bool", "bf16": "bfloat16", "c64": "complex64", "c128": "complex128"}
DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
DTYPES |= {f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
DTYPES |= {name: name for name in DTYPES.values()}
_STRING_OR_ARRAY = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|"""
    rf"""(?<![\w.])({"|".join(DTYPES)}|key(?:<\w+>)?)\[([^][]*)\]"""
)


class BadArguments(Exception):
    """The text does not make arguments for the function. The message says why."""


def parse_arguments(text: str) -> ast.Call:
    """A call of `__collect`, in which each array is a call of `__array`."""
    source = _STRING_OR_ARRAY.sub(lambda m: f"__array({m[1]!r}, {m[2]})" if m[1] else m[0], text)
    try:
        tree = ast.parse(f"__collect({source}\n)", mode="eval")
        compile(tree, "<arguments>", "eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadArguments(f"`{text}` is not a list of arguments") from None
    if not (isinstance(tree.body, ast.Call) and isinstance(tree.body.func, ast.Name)):
        raise BadArguments(f"`{text}` is not a list of arguments")
    return tree.body


def problem_with(text: str, function: Function, module: Module) -> str | None:
    """What can be seen to be wrong without running anything."""
    try:
        call = parse_arguments(text)
        types = (
            last_name(node.value) for node in ast.walk(call) if isinstance(node, ast.Subscript)
        )
        for name in types:
            if re.fullmatch(r"[a-z]+\d+", name) and not re.search(rf"\b{name}\b *=", module.text):
                return f"`{name}` is no dtype. Write one as in `f32[8,3]` or `i32[]`"
        is_spread = any(isinstance(node, ast.Starred) for node in call.args)
        # A nested function also takes what it closes over.
        keywords = {each.arg: None for each in call.keywords if each.arg and not function.parents}
        bind(function, () if is_spread else tuple(call.args), keywords)
    except BadArguments as error:
        return str(error)
    return None


def bind(
    function: Function, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    name, spec, positional = function.node.name, function.node.args, function.positional
    bound: dict[str, Any] = dict(zip(positional, args))
    if rest := args[len(positional) :]:
        if spec.vararg is None:
            raise BadArguments(f"`{name}` takes {len(positional)} arguments, and got {len(args)}")
        bound[spec.vararg.arg] = rest
    for keyword, value in kwargs.items():
        if keyword in (parameter.arg for parameter in function.parameters):
            if keyword in bound:
                raise BadArguments(f"`{keyword}` is given twice")
            bound[keyword] = value
        elif spec.kwarg is not None:
            bound.setdefault(spec.kwarg.arg, {})[keyword] = value
        else:
            raise BadArguments(f"`{name}` has no parameter `{keyword}`")
    return bound
