"""The part of the debugger that lives in the debugged program.

It may import JAX, NumPy, the standard library and the debugpy that is already there.
"""

import functools
from types import ModuleType

from jaxscope.engine.import_hook import when_imported


@functools.cache
def install() -> None:
    """Called by the proxy each time that an editor connects."""
    when_imported("jax", _take_over)


def _take_over(_jax: ModuleType) -> None:
    from jaxscope.debugger.runtime import breakpoints, display

    breakpoints.install()
    display.install()
