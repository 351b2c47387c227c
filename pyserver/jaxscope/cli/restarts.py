"""A program that starts Python again with `os.exec*`, as to set `XLA_FLAGS`, stays one run."""

import os
import re
import sys
from collections.abc import Sequence

from jaxscope import workers


def under_jaxscope(path: str, command: Sequence[str], options: Sequence[str]) -> list[str] | None:
    """The command as `jaxscope run OPTIONS` would run it, if it is a program for this Python."""
    if os.path.realpath(path) != os.path.realpath(sys.executable):
        return None
    start = 1
    while start < len(command) and re.fullmatch(r"-[bBdEIOPqsSuv]+|-[WX].*", command[start]):
        start += 2 if command[start] in ("-W", "-X") else 1
    python, program = command[:start], command[start:]
    name = 1 if program[:1] == ["-m"] else 0
    if name >= len(program) or program[name].startswith("-"):
        return None
    # `sys.orig_argv` has our own command in it.
    if os.path.basename(program[name]) == "jaxscope":
        head, rest = program[: name + 2], program[name + 2 :]
        return [*python, *head, *options, *rest] if head[-1] == "run" else None
    return workers.cli_command("run", *options, *program, python=list(python))
