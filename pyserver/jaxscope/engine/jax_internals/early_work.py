"""What JAX cached before we were watching. Tracing it again could change the program's results."""

from typing import Any

from jax._src import pjit, xla_bridge
from jax._src.interpreters import ad, batching

from jaxscope.engine.jax_internals import jaxprs, marks
from jaxscope.engine.jax_internals.core import Jaxpr

_has_any = False


def adopt() -> None:
    """Call this once the hooks are in place."""
    global _has_any
    _has_any = xla_bridge.backends_are_initialized()
    forget_fast_paths()
    # Derivatives of JAX's own functions are shared by all who use them, and these lack our marks.
    caches: Any = ad._jvp_jaxpr, ad._linearize_jaxpr, batching._batch_jaxpr2
    for cache in caches if _has_any else ():
        cache.cache_clear()


def forget_fast_paths() -> None:
    """Send each function's next call through Python. Nothing is traced or compiled again."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()
    type(pjit._cpp_pjit_cache_fun_only).clear_all()


def hides_its_derivatives(jaxpr: Jaxpr) -> bool:
    """Whether it was differentiated so early that a derivative's work looks like any other."""
    if not _has_any:
        return False
    stacks = (eqn.source_info.name_stack.stack for eqn in jaxprs.walk(jaxprs.opened(jaxpr)[0]))
    entries = [entry for stack in stacks for entry in stack]
    is_differentiated = any(isinstance(e, marks.Transform) and e.name == "jvp" for e in entries)
    return is_differentiated and not any(isinstance(e, marks.Derivative) for e in entries)
