"""`jaxscope replay`."""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from jaxscope.cli import terminal
from jaxscope.engine import guard
from jaxscope.model.captures import CaptureError, read_capture
from jaxscope.model.replays import Replay, ReplayRequest
from jaxscope.model.sharing import report_json
from jaxscope.model.store import find_root
from jaxscope.replay import calls
from jaxscope.replay.export import export
from jaxscope.replay.replaying import is_from_an_earlier_run, latest_capture, replay


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="jaxscope replay",
        description="Make the latest captured call again, against the source as it is now.",
        epilog="It exits with 0 only if the fault is gone, and no error has taken its place.",
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write the report to FILE")
    parser.add_argument(
        "--capture", metavar="FILE", type=Path, help="a capture other than the latest"
    )
    parser.add_argument(
        "--export", metavar="FILE", type=Path, help="write it as a pytest file instead"
    )
    # For the editor: a JSON file of unsaved texts by path, and the call alone, in this process.
    parser.add_argument("--texts", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    root = find_root(Path.cwd())
    try:
        path = options.capture.absolute() if options.capture else latest_capture(root)
        if options.in_process:
            return _call_here(path, root)
        if options.export:
            test, data = export(path, root, options.export)
            print(f"jaxscope: wrote {test}, and its data in {data.name}")
            return 0
        result = replay(path, root, json.loads(options.texts.read_bytes()) if options.texts else {})
    except CaptureError as error:
        guard.warn(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    if not options.capture and is_from_an_earlier_run(path, root):
        result = replace(result, notes=(*result.notes, "later runs found no such fault"))
    _print(result, root)
    if options.json and not terminal.write_file(_to_json(result), options.json):
        return 2
    has_error = any(finding.severity == "error" for finding in result.run.findings)
    return int(result.verdict != "gone" or has_error)


def _print(result: Replay, root: Path) -> None:
    stream = sys.stdout
    colour = terminal.has_colour(stream)
    # The first finding of an unknown verdict is its message over again.
    findings = result.run.findings[result.verdict == "unknown" :]
    blocks = [terminal.finding_text(finding, result.run, root, colour) for finding in findings]
    lines = [f"jaxscope: {result.message}", *(f"note: {note}" for note in result.notes)]
    terminal.print_text("\n\n".join([*blocks, "\n".join(map(terminal.printable, lines))]), stream)


def _to_json(result: Replay) -> str:
    report = json.loads(report_json(result.run))
    verdict = {"verdict": result.verdict, "message": result.message, "notes": result.notes}
    return json.dumps({**report, **verdict})


def _call_here(path: Path, root: Path) -> int:
    """Under the debugger, which watches the call itself."""
    os.environ.update(calls.environment_of(read_capture(path)))
    from jaxscope.engine.session.replay_worker import call_here

    call_here(ReplayRequest(str(path), str(root)))
    return 0


def check(path: Path, root: Path) -> int:
    """What an exported test runs. Later edits are no longer news, so only the call is judged."""
    request = ReplayRequest(str(path), str(root), any_version=True)
    with calls.started(request, read_capture(path)) as wait:
        result = wait()
    faults = [finding for finding in result.run.findings if finding.severity != "info"]
    blocks = [terminal.finding_text(finding, result.run, root) for finding in faults]
    blocks += filter(None, [result.failure, "a NaN came out" * (result.nans > 0 and not faults)])
    terminal.print_text("\n\n".join(blocks), sys.stdout)
    return int(bool(blocks))
