"""`jaxscope report`."""

import argparse
import sys
from pathlib import Path

from jaxscope.cli import outputs
from jaxscope.cli.terminal import print_run, printable
from jaxscope.model.spelling import spell_time
from jaxscope.model.store import Store, find_root


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="jaxscope report", description="Show the latest run again."
    )
    outputs.add_options(parser)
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
        print_run(run, store.root, sys.stdout)
        if not outputs.write_files(options, run, store.root):
            return 2
        # What could not be read must not pass for clean.
        return int(outputs.should_fail(options, run) or bool(options.fail_on and age))
    print(
        f"jaxscope: error: there is no run to show in {store.folder}. "
        "Record one with `jaxscope run SCRIPT`.",
        file=sys.stderr,
    )
    return 2
