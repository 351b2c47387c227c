"""Arguments as the user types them: a Python argument list in which `f32[8,3]` is an array."""

import ast
import re
from typing import Any

import jax
import jax.numpy as jnp

from jaxscope.engine.hover.abstract import array
from jaxscope.engine.hover.from_description import key_dtype
from jaxscope.engine.loading.scopes import Scope
from jaxscope.source.functions import Function

_DTYPES = {"bool": "bool", "bf16": "bfloat16", "c64": "complex64", "c128": "complex128"}
_DTYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {name: name for name in _DTYPES.values()}
_STRING_OR_ARRAY = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|"""
    rf"""(?<![\w.])({"|".join(_DTYPES)}|key(?:<\w+>)?)\[([^][]*)\]"""
)


class BadArguments(Exception):
    """The text does not make arguments for the function. The message says why."""


def read_arguments(text: str, function: Function, scope: Scope) -> dict[str, Any]:
    """By parameter name. Other names in `text` are the file's own."""
    source = _STRING_OR_ARRAY.sub(lambda m: f"__array({m[1]!r}, {m[2]})" if m[1] else m[0], text)
    try:
        tree = ast.parse(f"__collect({source}\n)", mode="eval")
        if not (isinstance(tree.body, ast.Call) and isinstance(tree.body.func, ast.Name)):
            raise SyntaxError("a parenthesis closes the list")
        code = compile(tree, "<arguments>", "eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadArguments(f"`{text}` is not a list of arguments") from None
    names = {"__array": _array, "__collect": lambda *args, **kwargs: (args, kwargs)}
    try:
        args, kwargs = eval(code, {**scope.namespace, **names})
    except Exception as error:
        raise BadArguments(f"cannot make the arguments `{text}`: {error}") from None
    return _bind(function, args, kwargs)


def _array(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("sizes must be whole numbers, and not negative")
    return array(key_dtype(dtype) if dtype.startswith("key") else jnp.dtype(_DTYPES[dtype]), *shape)


def _bind(
    function: Function, args: tuple[object, ...], kwargs: dict[str, object]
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
