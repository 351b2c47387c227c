"""Moved to `trace_stack.py` and `taps/tapping.py`."""

from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.jax_internals.trace_stack import current_staging, is_tracing
from jaxscope.engine.taps.tapping import CONCRETE_TYPES, is_tappable, keeps_taps, on_observe

__all__ = [
    "CONCRETE_TYPES",
    "Tracer",
    "current_staging",
    "is_tappable",
    "is_tracing",
    "keeps_taps",
    "on_observe",
]
