"""`jaxscope report`."""

import argparse
import os
import sys
from pathlib import Path

from jaxscope.cli import outputs, tables
from jaxscope.cli.terminal import print_run, print_text, printable
from jaxscope.model.runs import Run
from jaxscope.model.spelling import spell_time
from jaxscope.model.store import Store, find_root
from jaxscope.replay import deferred


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="jaxscope report", description="Show the latest run again."
    )
    outputs.add_options(parser)
    parser.add_argument("--values", action="store_true", help="also print the statistics")
    parser.add_argument(
        "--history",
        metavar="FILE",
        type=outputs.output_file,
        help="also write each variable's statistics at each sampled step, as CSV",
    )
    options = parser.parse_args(argv)
    store = Store(find_root(Path.cwd()))
    for age, parts in enumerate(store.groups()):
        run, problems = store.read_group(parts)
        for problem in problems:
            print(f"jaxscope: warning: {problem}", file=sys.stderr)
        if run is None:
            continue
        if age:
            which = printable(f"{' '.join(run.command)}, started at {spell_time(run.started)}")
            print(f"jaxscope: showing an earlier run in its place: {which}", file=sys.stderr)
        if run.deferred and (options.values or options.history):
            try:
                run = _completed(run, store, parts)
            except KeyboardInterrupt:
                return 130
        try:
            if options.values:
                _print_values(run)
            print_run(run, store.root, sys.stdout, points_to_values=not options.values)
        except BrokenPipeError:
            # `head` has read enough. Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        has_history = options.history is None or _write_history(run, options.history)
        if not (outputs.write_files(options, run, store.root) and has_history):
            return 2
        # What could not be read must not pass for clean.
        return int(outputs.should_fail(options, run) or bool(options.fail_on and age))
    print(
        f"jaxscope: error: there is no run to show in {store.folder}. "
        "Record one with `jaxscope run SCRIPT`.",
        file=sys.stderr,
    )
    return 2


def _completed(run: Run, store: Store, parts: list[Path]) -> Run:
    names = ", ".join(f"`{name}`" for name in run.deferred)
    print_text(printable(f"jaxscope: making the saved call of {names} again"), sys.stderr)
    for problem in deferred.complete_stored(store, parts):
        print_text(printable(f"jaxscope: warning: {problem}"), sys.stderr)
    return store.read_group(parts)[0] or run


def _print_values(run: Run) -> None:
    for table in (*tables.of_values(run), *tables.of_parameters(run)):
        print_text(table.text() + "\n", sys.stdout)
    if not run.values:
        print("This run has no statistics. Only functions that JAX traces get them.\n")


def _write_history(run: Run, path: Path) -> bool:
    try:
        tables.write_history(run, path)
    except OSError as error:
        message = f"jaxscope: error: cannot write {path}: {error.strerror}. Name another file."
        print_text(printable(message), sys.stderr)
        return False
    return True
