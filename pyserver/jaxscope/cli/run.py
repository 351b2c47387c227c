"""`jaxscope run`."""

import argparse
import contextlib
import os
import signal
import sys
from functools import partial
from pathlib import Path

from jaxscope.cli import launch, outputs, termination
from jaxscope.cli.terminal import RunPrinter
from jaxscope.engine import guard
from jaxscope.engine.session import Session
from jaxscope.model.runs import Run
from jaxscope.model.store import find_root

_USAGE = "jaxscope run [OPTIONS] (SCRIPT | -m MODULE) [ARGS]"
_TAKES_VALUE = (*outputs.OPTIONS, "-m")
# Schedulers send SIGKILL some 10 to 30 seconds after SIGTERM.
_GRACE_SECONDS = 8


def main(argv: list[str]) -> int:
    options, arguments = _parse(argv)
    if problem := _problem(options.script):
        guard.warn(f"error: {problem}")
        return 2
    target = [options.script] if options.script else ["-m", options.module]
    command = [*target, *arguments]
    session = Session(find_root(Path.cwd()), command, options.script, options.trace_twice)
    session.start()
    session.own_the_process()
    printer = RunPrinter(session.project.root)
    session.on_findings = partial(_print_early, printer)
    termination.on_terminate(
        session.can_finish_now,
        lambda: _report(session, session.finish_within(_GRACE_SECONDS), options, None, printer),
    )
    error = launch.run_main(options.script, options.module, arguments)
    status = launch.exit_status(error)
    if isinstance(error, Exception):
        session.died_of(error)
    launch.shut_down()
    if not session.is_own_process():
        return status
    with guard.guarded("writing the report"):
        run = session.finish()
        _flush()
        _report(session, run, options, error, printer)
        if status == 0 and outputs.should_fail(options, run):
            status = 1
    if isinstance(error, KeyboardInterrupt) and os.name == "posix":
        termination.die_of(signal.SIGINT)
    return status


def _print_early(printer: RunPrinter, run: Run) -> None:
    # A job's report is merged from all of its processes' first.
    if sys.__stderr__ and not run.part:
        _flush()
        printer.print_errors(run, sys.__stderr__)


def _report(
    session: Session,
    run: Run,
    options: argparse.Namespace,
    error: BaseException | None,
    printer: RunPrinter,
) -> None:
    _explain_missing_jax(error)
    outputs.write_files(options, run, session.project.root)
    if sys.__stderr__ and (run.jax or error is None):
        printer.print(run, sys.__stderr__)
    if run.jax and session.is_overtaken():
        guard.warn(
            "note: another run has started in this project meanwhile. Both are kept; "
            "`jaxscope report` shows the later one."
        )


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Whatever follows the script or the module is the program's, however it looks."""
    parser = argparse.ArgumentParser(
        prog="jaxscope run",
        usage=_USAGE,
        description="Run a program as `python` would, and say where its NaNs were born.",
        allow_abbrev=False,
    )
    outputs.add_options(parser)
    parser.add_argument(
        "--trace-twice",
        action="store_true",
        help="trace each compiled function again, to find side effects that were frozen into it",
    )
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module")
    parser.add_argument("script", nargs="?", metavar="SCRIPT")
    end = 0
    while end < len(argv):
        word = argv[end]
        end += 2 if word in _TAKES_VALUE or word == "--" else 1
        if not word.startswith("-") or word.startswith("-m") or word == "--":
            break
    options = parser.parse_args(argv[:end])
    if not (options.script or options.module):
        parser.error("name a script to run, or a module with -m")
    return options, argv[end:]


def _problem(script: str | None) -> str | None:
    if script and not os.path.exists(script):
        return (
            f"there is no file {os.path.abspath(script)}. Check the path, or use -m for a module."
        )
    if script and not os.access(script, os.R_OK):
        return f"cannot read {os.path.abspath(script)}. Check its permissions."
    return None


def _explain_missing_jax(error: BaseException | None) -> None:
    if isinstance(error, ModuleNotFoundError) and error.name in ("jax", "jaxlib"):
        guard.warn(
            f"error: JAX is missing from {sys.executable}. Install it there with "
            "`pip install jax`, or run jaxscope with the interpreter that has it."
        )


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
