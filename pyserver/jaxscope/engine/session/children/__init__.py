"""Watching the processes that the program starts. Each stores its own part of the run."""
