"""`jaxscope run`."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

from jaxscope.cli import launch
from jaxscope.cli.terminal import print_run, write_json
from jaxscope.engine import guard
from jaxscope.engine.session import Session
from jaxscope.model.findings import SEVERITIES
from jaxscope.model.store import find_root

_USAGE = "jaxscope run [--json FILE] [--trace-twice] [--fail-on LEVEL] (SCRIPT | -m MODULE) [ARGS]"
_TAKES_VALUE = ("--json", "--fail-on", "-m")


def main(argv: list[str]) -> int:
    options, arguments = _parse(argv)
    # The program may change directory.
    report = options.json and Path(options.json).absolute()
    if problem := _problem(options.script, report):
        guard.warn(f"error: {problem}")
        return 2
    target = [options.script] if options.script else ["-m", options.module]
    command = [*target, *arguments]
    session = Session(find_root(Path.cwd()), command, options.script, options.trace_twice)
    session.start()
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
        _explain_missing_jax(error)
        if sys.__stderr__ and (run.jax or error is None):
            print_run(run, session.project.root, sys.__stderr__)
        if report:
            write_json(run, report)
        failing = SEVERITIES[: SEVERITIES.index(options.fail_on) + 1] if options.fail_on else ()
        if status == 0 and any(finding.severity in failing for finding in run.findings):
            status = 1
    if isinstance(error, KeyboardInterrupt) and os.name == "posix":
        # A shell stops a loop only if the child dies of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    return status


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Whatever follows the script or the module is the program's, however it looks."""
    parser = argparse.ArgumentParser(
        prog="jaxscope run",
        usage=_USAGE,
        description="Run a program as `python` would, and say where its NaNs were born.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="also write the report to FILE")
    parser.add_argument(
        "--trace-twice",
        action="store_true",
        help="trace each compiled function again, to find side effects that were frozen into it",
    )
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        metavar="LEVEL",
        help="exit with 1 on a finding of this severity or worse: error, warning or info",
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


def _problem(script: str | None, report: Path | None) -> str | None:
    if script and not os.path.exists(script):
        return (
            f"there is no file {os.path.abspath(script)}. Check the path, or use -m for a module."
        )
    if script and not os.access(script, os.R_OK):
        return f"cannot read {os.path.abspath(script)}. Check its permissions."
    if report and (report.is_dir() or not report.parent.is_dir()):
        return f"cannot write the report to {report}. Give --json a file in a folder that exists."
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
