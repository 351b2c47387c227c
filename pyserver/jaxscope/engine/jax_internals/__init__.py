"""The only package that touches JAX's private API. `patches.py` lists all that it changes."""
