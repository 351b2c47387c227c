"""`jaxscope compare`."""

import argparse
import sys
from pathlib import Path

from jaxscope.cli import terminal
from jaxscope.cli.outputs import output_file
from jaxscope.cli.targets import Unusable, find_target
from jaxscope.engine import guard
from jaxscope.engine.project import Project
from jaxscope.model.captures import CaptureError
from jaxscope.model.store import Store, StoreError, find_root
from jaxscope.replay.comparing import compare


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    root, function = find_root(Path.cwd()), None
    try:
        if options.target:
            target = find_target(options.target)
            root = target.root
            function = Project(root).display(str(target.path)), target.function.qualified_name
        run = compare(root, options.other, function)
    except Unusable as error:
        error.report()
        return 2
    except CaptureError as error:
        guard.warn(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    try:
        Store(root).write(run)
    except StoreError as error:
        guard.warn(f"warning: {error}")
    terminal.print_text(terminal.run_text(run, root, terminal.has_colour(sys.stdout)), sys.stdout)
    if options.json and not terminal.write_json(run, options.json):
        return 2
    return int(not options.for_editor and any(f.code == "differs" for f in run.findings))


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jaxscope compare",
        description="Make a saved call of the latest run twice, and name the first line that "
        "gives other numbers. The script is not run.",
        epilog="It exits with 1 if a line differs, and with 2 if it cannot compare.",
    )
    parser.add_argument(
        "--with",
        dest="other",
        metavar="WAY",
        required=True,
        help="float64, eager, one-device, or a git revision",
    )
    parser.add_argument(
        "--json", metavar="FILE", type=output_file, help="also write the report to FILE"
    )
    parser.add_argument(
        "target",
        metavar="FILE:FUNC",
        nargs="?",
        help="as in model.py:loss (default: the function that took the most time)",
    )
    # A task that ends with 1 is shown as having failed.
    parser.add_argument("--for-editor", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.target and not all(options.target.rpartition(":")):
        parser.error(f"expected FILE:FUNC, as in model.py:loss, and got {options.target}")
    if not options.other:
        parser.error("--with needs float64, eager, one-device, or a git revision")
    return options
