"""The one way to start another process of jaxscope's, in any interpreter.

A worker runs this package by its path, so jaxscope need not be installed there, and neither the
working directory nor the package's neighbours are on its `sys.path`. Its entry is a function that
takes the rest of the command line. This file needs only the standard library.
"""

import contextlib
import faulthandler
import importlib
import os
import sys
from collections.abc import MutableMapping
from subprocess import DEVNULL, PIPE, Popen
from typing import BinaryIO, NoReturn

FLAG = "--worker"
TOO_OLD = 78
"""The status with which `__main__.py` ends in a Python that is too old, once it has said so."""

_PACKAGE = os.path.dirname(os.path.realpath(__file__))
_DETACH = "--detach"
_START_SECONDS = 120
_INHERITANCE = "jaxscope.engine.session.children.inheritance"

Word = str | os.PathLike[str]


def cli_command(*arguments: Word, python: str | list[str] | None = None) -> list[str]:
    """The command line of `jaxscope ARGUMENTS`. `python` may come with options."""
    interpreter = python if isinstance(python, list) else [python or sys.executable]
    return [*interpreter, _PACKAGE, *(os.fspath(word) for word in arguments)]


def command(entry: str, *arguments: Word, python: str | list[str] | None = None) -> list[str]:
    """The command line of a worker. `entry` is as in `engine.hover.worker:serve`."""
    return cli_command(FLAG, entry, *arguments, python=python)


def start_detached(entry: str, environment: dict[str, str]) -> tuple[BinaryIO, BinaryIO]:
    """From the user's program. Returns the worker's input and output, and raises `OSError`.

    It is no child of this process, whose `os.wait` would find it, and gets no Ctrl+C.
    """
    # A debugger would attach to it.
    unpatched = getattr(sys.modules.get("pydevd"), "skip_subprocess_arg_patch", None)
    with unpatched() if unpatched else contextlib.nullcontext():
        process = Popen(
            command(_DETACH, entry),
            stdin=PIPE,
            stdout=PIPE,
            stderr=None if environment.get("JAXSCOPE_DEBUG") else DEVNULL,
            env=environment,
            start_new_session=True,
        )
    if hasattr(os, "fork"):
        process.wait()
    else:
        process.returncode = 0  # Windows leaves nothing to be waited for.
    return process.stdin, process.stdout  # type: ignore


def main(entry: str, *arguments: str) -> NoReturn:
    if entry == _DETACH:
        # This process is new and has one thread, so it is safe to fork anywhere.
        if hasattr(os, "fork") and os.fork():
            os._exit(0)
        # Nobody can kill it, so it ends itself unless its entry calls this timer off.
        faulthandler.dump_traceback_later(_START_SECONDS, exit=True, file=2)
        main(*arguments)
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


def use_cpu(environment: MutableMapping[str, str] = os.environ) -> None:
    """Before JAX is imported: take no accelerator from a training job, and fill no cache."""
    environment.pop("JAX_PLATFORM_NAME", None)
    environment.pop("JAX_DISABLE_JIT", None)
    environment.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
