"""The options that `run` and `report` share: files for other tools, and a status for CI."""

import argparse
import os
from pathlib import Path

from jaxscope.cli.sarif import run_to_sarif
from jaxscope.cli.terminal import write_file, write_json
from jaxscope.model.findings import SEVERITIES, is_at_least
from jaxscope.model.runs import Run

OPTIONS = ("--json", "--sarif", "--fail-on")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", metavar="FILE", type=output_file, help="also write the report to FILE"
    )
    parser.add_argument(
        "--sarif", metavar="FILE", type=output_file, help="also write it as SARIF 2.1.0"
    )
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        metavar="LEVEL",
        help="exit with 1 on a finding of this severity or worse: error, warning or info",
    )


def spell_options(options: argparse.Namespace) -> list[str]:
    given = zip(OPTIONS, (options.json, options.sarif, options.fail_on))
    return [word for name, value in given if value for word in (name, str(value))]


def write_files(options: argparse.Namespace, run: Run, root: Path) -> bool:
    """False if one could not be written, which has then been said."""
    has_json = options.json is None or write_json(run, options.json)
    has_sarif = options.sarif is None or write_file(run_to_sarif(run, root), options.sarif)
    return has_json and has_sarif


def should_fail(options: argparse.Namespace, run: Run) -> bool:
    return any(is_at_least(finding, options.fail_on) for finding in run.findings)


def output_file(text: str) -> Path:
    # The program may change directory.
    path = Path(text).absolute()
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(
            f"cannot write to {path}. Name a file in a folder that exists."
        )
    return path
