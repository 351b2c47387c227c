"""Whether the installed JAX has all that this package replaces, or knows frames by."""

import sys

from jaxscope.engine.jax_internals import jax_frames, patches
from jaxscope.engine.jax_internals.patching import Patch


def expected() -> list[Patch]:
    """A library's patches count once the library has been imported."""
    return [patch for patch in patches.ALL if patch.package in sys.modules and patch.is_expected()]


def missing() -> list[str]:
    """A line for the user about each."""
    gone = (patch for patch in expected() if not patch.exists())
    unknown = (functions for functions in jax_frames.KNOWN if not functions)
    return [
        *(f"{patch.target}, which is patched for {patch.feature}" for patch in gone),
        *(f"{functions.targets[0]}, whose frames are looked for" for functions in unknown),
    ]
