"""Replaying a capture, and judging what came of it. JAX is loaded only by its workers."""
