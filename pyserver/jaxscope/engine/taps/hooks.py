"""Switching taps on."""

from collections.abc import Callable

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import tap_primitives, trace_stack, tracers
from jaxscope.engine.taps import frame_events, removal, self_test, transposition


def install(follower: frame_events.Follower, on_concrete: Callable[..., None]) -> None:
    """`follower` is told of the user's frames while JAX traces them, and places the taps.

    `on_concrete` is given each array that eager code observes, with the observation's parameters.
    Taps could break the program itself, so they are tested first, and stay off if they fail.
    """
    with guard.guarded(tap_primitives.FEATURE):
        tap_primitives.install()
        tap_primitives.on_concrete.append(on_concrete)
        removal.install()
        transposition.install()
        tracers.install()
        trace_stack.on_new_trace(frame_events.follow(follower))
        self_test.run()
