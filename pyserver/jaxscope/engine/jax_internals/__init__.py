"""The only package that touches JAX's private API."""
