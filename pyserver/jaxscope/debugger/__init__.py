"""A debug adapter in front of debugpy, and its runtime in the debugged program."""
