"""Finite gradients that blow up or vanish, and the line that is responsible."""
