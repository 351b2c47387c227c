"""The only place that touches JAX's private API."""
