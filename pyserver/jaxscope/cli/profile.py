"""`jaxscope profile`."""

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

from jaxscope.cli import launch, terminal
from jaxscope.cli.outputs import output_file
from jaxscope.cli.profile_text import profile_text
from jaxscope.engine import guard
from jaxscope.engine.profile.profiler import Profiler
from jaxscope.engine.session import sudden_ends, termination
from jaxscope.model.store import find_root


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="jaxscope profile",
        usage="jaxscope profile [--json FILE] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a program as `python` would, and measure a few steady steps by line.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--json", metavar="FILE", type=output_file, help="also write the report to FILE"
    )
    options, arguments = launch.parse_program(parser, argv, ["--json"])
    if problem := launch.problem_with(options.script):
        guard.warn(f"error: {problem}")
        return 2
    target = [options.script] if options.script else ["-m", options.module]
    profiler = Profiler(find_root(Path.cwd()), [*target, *arguments], options.script)
    process = os.getpid()

    def report(status: int, may_compile: bool = False) -> int:
        run = profiler.finish(may_compile)
        if run.step is None:
            guard.warn(f"nothing was profiled: {profiler.obstacle.rstrip('.')}.")
        elif sys.__stderr__:
            terminal.print_text(profile_text(run, run.step), sys.__stderr__)
        if options.json:
            terminal.write_json(run, options.json)
        return status

    termination.on_terminate(lambda: True, lambda: report(0))
    sudden_ends.on_exit(report, lambda: None, lambda _, command: command)
    error = launch.run_main(options.script, options.module, arguments)
    status = launch.exit_status(error)
    # Before JAX's own exit handler, after which nothing compiles.
    launch.wait_for_threads()
    if os.getpid() == process:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with guard.guarded("writing the report"):
            report(status, may_compile=True)
    if isinstance(error, KeyboardInterrupt) and os.name == "posix":
        launch.shut_down()
        termination.die_of(signal.SIGINT)
    return status
