"""Tracing a function abstractly, with no data and no run."""
