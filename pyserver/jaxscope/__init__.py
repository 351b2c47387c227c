"""jaxscope shows what JAX hides, on the source lines where people wrote it."""

__version__ = "0.1.0"
