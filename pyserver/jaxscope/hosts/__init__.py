"""Watching inside programs that others launch: pytest, IPython, and `jaxscope.watch()`."""
