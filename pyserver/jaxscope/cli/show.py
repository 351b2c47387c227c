"""`jaxscope show`: print a function's IR, without running the file that defines it."""

import argparse
import asyncio
import contextlib
import difflib
import io
import os
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from jaxscope.model.store import Store, StoreError, find_root
from jaxscope.server.listings import heading, listing_of
from jaxscope.server.runs import StoredRun, read_run
from jaxscope.server.subjects import Subject
from jaxscope.server.worker import Worker
from jaxscope.source.functions import Function, Module, read_module
from jaxscope.source.traces import (
    Answer,
    Failure,
    Request,
    spell_origins,
    spell_signature,
    syntax_error,
)


class _Unusable(Exception):
    """The command line names no function. The message gives the next step."""


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    file, _, name = options.target.rpartition(":")
    path = Path(os.path.realpath(file))
    try:
        module = read_module(path, {})
        function = _find(module, name, file)
    except OSError as error:
        return _fail(f"cannot read {file}: {error.strerror}", "Check the path.", code=2)
    except SyntaxError as error:
        return _report(name, Answer(failure=syntax_error(error, str(path))))
    except _Unusable as error:
        return _fail(*error.args, code=2)
    root = find_root(Path.cwd())
    root = root if path.is_relative_to(root) else find_root(path.parent)
    subject = Subject(path, module, function, root, list(_runs(path)))
    request = subject.request(ir=options.ir, grad=options.grad)
    request = request if options.args is None else replace(request, arguments=options.args)
    try:
        return _report(name, asyncio.run(listing_of(subject, request, _trace)))
    except KeyboardInterrupt:
        return 130


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jaxscope show",
        description="Print a function's IR. The file's top level is not run.",
    )
    parser.add_argument("target", metavar="FILE:FUNC", help="as in model.py:loss")
    parser.add_argument(
        "--ir",
        choices=("jaxpr", "stablehlo", "hlo"),
        default="jaxpr",
        help="what to print (default: jaxpr); hlo is the latest run's, or else the CPU's",
    )
    parser.add_argument("--grad", action="store_true", help="show the gradient instead")
    parser.add_argument(
        "--args",
        help="Python literals and shapes, as in 'f32[8,3], 2' (default: the recorded call)",
    )
    if "--args" in argv[:-1]:
        # So that `--args -1.0,2` is not taken for an option.
        at = argv.index("--args")
        argv = [*argv[:at], f"--args={argv[at + 1]}", *argv[at + 2 :]]
    options = parser.parse_args(argv)
    if not all(options.target.rpartition(":")):
        parser.error(f"expected FILE:FUNC, as in model.py:loss, and got {options.target}")
    return options


def _find(module: Module, name: str, file: str) -> Function:
    # As Python does with the names in a file, where `ℓ` is `l`.
    name = unicodedata.normalize("NFKC", name)
    exact = [f for f in module.functions if f.qualified_name == name]
    exact = exact or [function for key, function in module.by_key.items() if key == name]
    nested = [f for f in module.functions if f.qualified_name.endswith(f".{name}")]
    if exact or len(nested) == 1:
        return (exact or nested)[-1]
    if nested:
        names = ", ".join(f.qualified_name for f in nested)
        raise _Unusable(f"{file} has several functions named `{name}`", f"Pick one of {names}.")
    known = [f.qualified_name for f in module.functions]
    nearest = ", ".join(difflib.get_close_matches(name, known) or known[:10])
    advice = f"Try {nearest}." if nearest else "Name a file that has a `def`."
    raise _Unusable(f"{file} defines no function `{name}`", advice)


def _runs(path: Path) -> Iterator[StoredRun]:
    for root in dict.fromkeys([find_root(Path.cwd()), *path.parents]):
        store = Store(root)
        for run_path in store.paths():
            with contextlib.suppress(StoreError):
                yield read_run(store, run_path)


async def _trace(request: Request) -> Answer:
    worker = Worker(sys.executable)
    try:
        return await worker.trace(request)
    finally:
        await worker.stop()


def _report(name: str, answer: Answer) -> int:
    """The IR alone goes to standard output, so that it can be piped."""
    if answer.failure is not None:
        return _report_failure(name, answer, answer.failure)
    for line in heading(name, answer):
        print(line, file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe has the local code page, which lacks most names' letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print((answer.text or "").rstrip("\n"), flush=True)
    except BrokenPipeError:
        # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _report_failure(name: str, answer: Answer, failure: Failure) -> int:
    if failure.kind == "interpreter":
        return _fail(failure.message, None, code=1)
    message = f"cannot trace `{name}`: {failure.message}"
    if failure.place:
        file = Path(failure.place.file)
        shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        message += f"\n --> {shown}:{failure.place.line}"
    if answer.arguments:
        tried = spell_signature(name, answer)
        message += f"\nnote: tried {tried}. {spell_origins(answer.arguments)}"
    advice = [failure.help] if failure.help else []
    if failure.kind == "arguments":
        advice.append("Give arguments as in --args 'f32[8,3], 2'.")
    return _fail(message, " ".join(advice), code=1)


def _fail(message: str, advice: str | None, code: int) -> int:
    print(f"error: {message}" + (f"\nhelp: {advice}" if advice else ""), file=sys.stderr)
    return code
