"""Moved to `taps/removal.py`."""

from jaxscope.engine.taps.removal import strip

__all__ = ["strip"]
