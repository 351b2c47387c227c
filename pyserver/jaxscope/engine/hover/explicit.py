"""The values of arguments that the user has typed."""

import ast
from typing import Any

import jax
import jax.numpy as jnp

from jaxscope.engine.hover.abstract import array
from jaxscope.engine.hover.from_description import key_dtype
from jaxscope.engine.loading.scopes import Scope
from jaxscope.source.functions import Function
from jaxscope.source.typed_arguments import DTYPES, BadArguments, bind, parse_arguments


def read_arguments(text: str, function: Function, scope: Scope) -> dict[str, Any]:
    """By parameter name. Other names in `text` are the file's own."""
    code = compile(ast.Expression(parse_arguments(text)), "<arguments>", "eval")
    names = {"__array": _array, "__collect": lambda *args, **kwargs: (args, kwargs)}
    try:
        args, kwargs = eval(code, {**scope.namespace, **names})
    except Exception as error:
        raise BadArguments(f"cannot make the arguments `{text}`: {error}") from None
    return bind(function, args, kwargs)


def _array(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("sizes must be whole numbers, and not negative")
    return array(key_dtype(dtype) if dtype.startswith("key") else jnp.dtype(DTYPES[dtype]), *shape)
