"""The one way to start another process of jaxscope's, in any interpreter.

A worker runs this package by its path, so jaxscope need not be installed there, and neither the
working directory nor the package's neighbours are on its `sys.path`. Its entry is a function that
takes the rest of the command line. This file needs only the standard library.
"""

import importlib
import os
import sys
from typing import BinaryIO, NoReturn

FLAG = "--worker"
TOO_OLD = 78
"""The status with which `__main__.py` ends in a Python that is too old, once it has said so."""

_PACKAGE = os.path.dirname(os.path.realpath(__file__))
_INHERITANCE = "jaxscope.engine.session.children.inheritance"

Word = str | os.PathLike[str]


def cli_command(*arguments: Word, python: str | list[str] | None = None) -> list[str]:
    """The command line of `jaxscope ARGUMENTS`. `python` may come with options."""
    interpreter = python if isinstance(python, list) else [python or sys.executable]
    return [*interpreter, _PACKAGE, *(os.fspath(word) for word in arguments)]


def command(entry: str, *arguments: Word, python: str | list[str] | None = None) -> list[str]:
    """The command line of a worker. `entry` is as in `engine.hover.worker:serve`."""
    return cli_command(FLAG, entry, *arguments, python=python)


def main(entry: str, *arguments: str) -> NoReturn:
    # A watched program passes its run on to every Python that it starts, and this is not its own.
    if inheritance := sys.modules.get(_INHERITANCE):
        inheritance.disown()
    # Nobody is there to close a plot's window, or to answer a debugger.
    os.environ.update(MPLBACKEND="agg", PYTHONBREAKPOINT="0")
    module, _, function = entry.partition(":")
    getattr(importlib.import_module(f"jaxscope.{module}"), function)(*arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    # The user's code may have left threads or exit handlers behind.
    os._exit(0)


def take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keep input and output for messages. The user's code, native or not, gets the null device."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    return streams


def use_cpu() -> None:
    """Before importing JAX: take no accelerator from a training job, and fill no cache."""
    os.environ.pop("JAX_PLATFORM_NAME", None)
    os.environ.pop("JAX_DISABLE_JIT", None)
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
