"""Which objects may keep state where following the user's lines does not show it."""

import inspect
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jaxscope.engine import objects
from jaxscope.engine.checks.impure import nondeterminism
from jaxscope.engine.objects import is_a

SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# What these compute depends only on what they are given.
_PURE_PACKAGES = frozenset(
    {
        *("jax", "jaxlib", "numpy", "ml_dtypes", "opt_einsum", "jaxscope"),
        *("flax", "equinox", "optax", "einops", "chex", "jaxtyping"),
        *("builtins", "math", "cmath", "operator", "functools", "itertools", "collections"),
        *("dataclasses", "typing", "types", "enum", "abc", "copy", "contextlib", "inspect"),
        *("re", "string", "weakref", "thread", "logging", "warnings"),
    }
)
_EXCEPTIONS = frozenset(
    {
        *("open", "input", "id", "eval", "exec", "globals", "vars", "__import__"),
        *("empty", "empty_like", "load", "loadtxt", "genfromtxt", "fromfile", "memmap"),
        "datetime64",
    }
)
"""Of the built-ins and NumPy."""


def may_hide_state(value: Any, is_users: Callable[[str], bool]) -> bool:
    if is_a(value, FunctionType):
        code, namespace = value.__code__, value.__globals__
        if is_users(code.co_filename):
            return bool(code.co_flags & SUSPENDS)  # Its lines are not followed.
        # Methods that `dataclass` and `namedtuple` write have no file.
        is_generated = code.co_filename.startswith("<") and code.co_name.startswith("__")
        return not is_generated and _is_foreign(namespace.get("__name__"), code.co_name, is_users)
    if is_a(value, MethodType):
        return any(may_hide_state(part.value, is_users) for part in objects.parts(value))
    if is_a(value, BuiltinFunctionType):
        module, name = value.__module__ or "builtins", value.__name__
        return _is_foreign(module, name, is_users) or may_hide_state(value.__self__, is_users)
    if is_a(value, ModuleType):
        return _is_foreign(objects.attributes(value).get("__name__"), "", is_users)
    if is_a(value, np.ndarray):
        return False
    cls = value if is_a(value, type) else type(value)
    return nondeterminism.is_iterator(value) or any(
        _is_foreign(objects.class_module(base), objects.class_name(base), is_users)
        for base in objects.bases(cls)
    )


def is_users_module(module: object, is_users: Callable[[str], bool]) -> bool:
    """A notebook's `__main__` has no file."""
    if not is_a(module, ModuleType):
        return False
    namespace = object.__getattribute__(module, "__dict__")
    file = namespace.get("__file__")
    is_source = type(file) is str and file.endswith(".py")
    return namespace.get("__name__") == "__main__" or (is_source and is_users(file))


def _is_foreign(module: object, name: str, is_users: Callable[[str], bool]) -> bool:
    if type(module) is not str or module.startswith("numpy.random"):
        return True
    package = module.partition(".")[0].lstrip("_")
    if package in _PURE_PACKAGES:
        return package in ("builtins", "numpy") and name in _EXCEPTIONS
    return not is_users_module(sys.modules.get(module), is_users)
