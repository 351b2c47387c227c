"""`jaxscope report`."""

import argparse
import sys
from pathlib import Path

from jaxscope.cli.terminal import print_run, write_json
from jaxscope.model.store import Store, StoreError, find_root


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="jaxscope report", description="Show the latest run again."
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the report to FILE")
    options = parser.parse_args(argv)
    store = Store(find_root(Path.cwd()))
    paths = store.paths()
    for path in paths:
        try:
            run = store.read(path)
        except StoreError as error:
            print(f"jaxscope: warning: {error}", file=sys.stderr)
            continue
        if path != paths[0]:
            print("jaxscope: showing an earlier run in its place", file=sys.stderr)
        print_run(run, store.root, sys.stdout)
        return 0 if options.json is None or write_json(run, options.json) else 2
    print(
        f"jaxscope: error: there is no run to show in {store.folder}. "
        "Record one with `jaxscope run SCRIPT`.",
        file=sys.stderr,
    )
    return 2
