"""How `pmap` differs from one JAX to the next."""

import sys
from collections.abc import Callable
from typing import Any

from jax._src import api_util, linear_util, util

from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.jax_internals.core import DebugInfo


def old_parts(found: Any) -> tuple[Callable[..., Any], int]:
    """From `xla_pmap_impl_lazy`: what to call, and how many constants go before its arguments."""
    return (found[0], len(found[1])) if isinstance(found, tuple) else (found, 0)


def old_with_call(found: Any, call: Callable[..., Any]) -> Any:
    return (call, found[1]) if isinstance(found, tuple) else call


def is_wrapper(debug_info: DebugInfo) -> bool:
    """From JAX 0.8, `pmap` compiles a function of its own around the user's."""
    modules = sys.modules.get("jax._src.pmap"), linear_util
    return defined_at(debug_info)[0] in [module.__file__ for module in modules if module]


def name_and_definition(function: Callable[..., Any]) -> tuple[str, str]:
    return util.fun_name(function), api_util.fun_sourceinfo(function)
