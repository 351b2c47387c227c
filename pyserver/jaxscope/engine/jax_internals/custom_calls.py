"""Calls of functions that have a `custom_jvp` or a `custom_vjp` rule."""

import contextlib
from collections.abc import Iterator

from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.patching import Wrap


@contextlib.contextmanager
def wrapped(wrap: Wrap) -> Iterator[None]:
    """`wrap` is given each kind's `__call__`."""
    with patches.CUSTOM_JVP_CALL.applied(wrap), patches.CUSTOM_VJP_CALL.applied(wrap):
        yield
