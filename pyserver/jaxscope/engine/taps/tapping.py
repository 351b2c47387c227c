"""Tapping a tracer in place.

The tracer stays the same object and comes to stand for the probe's result, so that the user's
containers need no rebuilding and `is` answers as it did.
"""

from collections.abc import Callable

import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import tap_primitives, trace_stack, tracers
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.jax_internals.core import Trace, Tracer
from jaxscope.engine.taps import removal

CONCRETE_TYPES = (ArrayImpl, np.ndarray)

on_observe: list[Callable[..., None]] = []
"""Each is called with an array and the tap that is about to record it."""


def keeps_taps(staging: Trace) -> bool:
    return removal.keeps_taps(trace_stack.traced_for(staging))


def is_tappable(x: object) -> bool:
    return tracers.can_redirect(x) and tap_primitives.FEATURE not in guard.failures


def observe(x: object, tap: object) -> None:
    for listener in on_observe:
        listener(x, tap)
    if not isinstance(x, Tracer):
        tap_primitives.observe(x, (tap,))
    # JAX may yet fold a constant away, and an equation of ours would hold it in the jaxpr.
    elif (constant := tracers.constant_of(x)) is not None:
        tap_primitives.observe(constant, (tap,))
    else:
        with tracers.in_trace_of(x):
            tap_primitives.observe(x, (tap,))


def probe(x: Tracer, tap: object, sign: int) -> None:
    """From here on, uses of `x` count towards the tap's gradient, or with `sign` -1 do not."""
    if tracers.constant_of(x) is None:
        with tracers.in_trace_of(x):
            probed = tap_primitives.probe_p.bind(x, tap=tap, sign=sign, tangent=False)
        tracers.redirect(x, probed)
