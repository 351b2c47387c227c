"""`jaxscope run`."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jaxscope.cli import launch, outputs, restarts
from jaxscope.cli.terminal import RunPrinter, finding_text, has_colour
from jaxscope.engine import guard
from jaxscope.engine.session import forks, sudden_ends, termination
from jaxscope.engine.session.live import Live
from jaxscope.engine.session.session import Session
from jaxscope.engine.session.stopping import Stopped
from jaxscope.model.findings import SEVERITIES, Finding, is_at_least
from jaxscope.model.runs import Run
from jaxscope.model.store import find_root

_USAGE = "jaxscope run [OPTIONS] (SCRIPT | -m MODULE) [ARGS]"
_TAKES_VALUE = (*outputs.OPTIONS, "--stop-on", "--continues")
# Schedulers send SIGKILL some 10 to 30 seconds after SIGTERM.
_GRACE_SECONDS = 8


def main(argv: list[str]) -> int:
    options, arguments = _parse(argv)
    if problem := launch.problem_with(options.script):
        guard.warn(f"error: {problem}")
        return 2
    target = [options.script] if options.script else ["-m", options.module]
    command = [*target, *arguments]
    root = find_root(Path.cwd())
    session = Session(root, command, options.script, options.trace_twice, options.continues)
    forks.start_following(session)
    session.adopt_children()
    session.own_the_process()
    options.stop_on = options.stop_on or session.stop_on
    live = Live(session, options.stop_on, partial(_spell, root), guard.interject)
    process, ending = os.getpid(), _Ending(session, options, live)
    session.on_findings = ending.print_early
    termination.on_terminate(session.can_finish_now, ending.before_terminating)
    sudden_ends.on_exit(ending.before_exit, ending.before_abort, ending.before_exec)
    error = launch.run_main(options.script, options.module, arguments)
    live.close()
    status = 1 if isinstance(error, Stopped) else launch.exit_status(error)
    if isinstance(error, Exception):
        session.note_crash(error)
    has_raised = error is not None and not isinstance(error, SystemExit)
    session.note_ending(type(error).__name__ if has_raised else _spell_status(status))
    if isinstance(error, Stopped):
        guard.warn(f"stopped the program: {live.reason or error}")
        session.note_ending("--stop-on")
        # Its frames hold the state, whose memory the examination may need.
        traceback.clear_frames(error.__traceback__)
    launch.shut_down()
    if os.getpid() != process:
        return status
    with guard.guarded("writing the report"):
        status = ending.as_usual(error, status)
    if isinstance(error, KeyboardInterrupt) and os.name == "posix":
        termination.die_of(signal.SIGINT)
    return status


class _Ending:
    """Gives the report once, however the program ends."""

    def __init__(self, session: Session, options: argparse.Namespace, live: Live) -> None:
        self._session, self._options, self._live = session, options, live
        self._printer = RunPrinter(session.project.root)
        self._turn = threading.RLock()
        """Never released by a sudden end, so that the main thread cannot end in another way."""
        self._reported: Run | None = None
        self._is_sudden = False

    def print_early(self, run: Run) -> None:
        # A job's report is merged from all of its processes' first.
        if sys.__stderr__ and not run.part and not self._is_sudden:
            _flush()
            self._printer.print_errors(run, sys.__stderr__)

    def as_usual(self, error: BaseException | None, status: int) -> int:
        with self._turn:
            run = self._reported or self._session.finish()
            _flush()
            _explain_missing_jax(error)
            return self._report(run, status)

    def before_terminating(self) -> None:
        self._suddenly("SIGTERM", seconds=_GRACE_SECONDS)

    def before_exit(self, status: int) -> int:
        return self._suddenly(_spell_status(status), status)

    def before_abort(self) -> None:
        self._suddenly("SIGABRT")

    def before_exec(self, path: str, command: Sequence[str]) -> Sequence[str]:
        if restarts.under_jaxscope(path, command, ()):
            self._is_sudden = True
            given = [
                *outputs.spell_options(self._options),
                "--continues",
                self._session.hand_over(),
            ]
            given += ["--trace-twice"] * self._options.trace_twice
            given += ["--stop-on", self._options.stop_on] * bool(self._options.stop_on)
            return restarts.under_jaxscope(path, command, given) or command
        self._session.note_gap(
            f"the program replaced itself with `{os.path.basename(path)}`. "
            "What is found from here on is only in `jaxscope report`"
        )
        self._suddenly(None)
        return command

    def _suddenly(
        self, ended_by: str | None, status: int = 0, seconds: float = sudden_ends.PATIENCE_SECONDS
    ) -> int:
        """What the program has not flushed is lost, as it would be without us."""
        self._turn.acquire(timeout=seconds)
        self._live.close()
        self._is_sudden = True
        if ended_by:
            self._session.note_ending(ended_by)
        return self._report(self._reported or self._session.finish_within(seconds), status)

    def _report(self, run: Run, status: int) -> int:
        if self._reported is None:
            self._reported = run
            outputs.write_files(self._options, run, self._session.project.root)
            # A program that leaves before it imports JAX, as for `--help`, has said it all.
            has_news = run.jax or run.findings or not (run.ended_by or "").startswith("status ")
            if sys.__stderr__ and has_news:
                self._printer.print(run, sys.__stderr__)
            if run.jax and self._session.is_overtaken():
                guard.warn(
                    "note: another run has started in this project meanwhile. Both are kept; "
                    "`jaxscope report` shows the later one."
                )
        has_failed = any(is_at_least(finding, self._options.stop_on) for finding in run.findings)
        return status or int(has_failed or outputs.should_fail(self._options, run))


def _spell(root: Path, finding: Finding, run: Run) -> str:
    return finding_text(finding, run, root, bool(sys.__stderr__ and has_colour(sys.__stderr__)))


def _spell_status(status: int) -> str | None:
    return f"status {status}" if status else None


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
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
    parser.add_argument(
        "--stop-on",
        choices=SEVERITIES,
        metavar="LEVEL",
        help="end the program at the first finding of this severity or worse, and exit with 1",
    )
    # The id of the run whose program has started Python again.
    parser.add_argument("--continues", help=argparse.SUPPRESS)
    return launch.parse_program(parser, argv, _TAKES_VALUE)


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
