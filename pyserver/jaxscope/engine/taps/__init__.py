"""Marking the user's variables in the programs that JAX traces."""
