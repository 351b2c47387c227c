"""Time and memory by line, from JAX's profiler and the program as it was compiled."""
