"""`jaxscope show`: print a function's IR, without running the file that defines it."""

import argparse
import asyncio
import io
import os
import sys
from dataclasses import replace

from jaxscope.cli.targets import Unusable, find_target, parse_options, report_failure
from jaxscope.server.explorer.listings import heading, listing_of
from jaxscope.server.tracing.worker import Worker
from jaxscope.source.traces import Answer, Request


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    name = options.target.rpartition(":")[2]
    try:
        target = find_target(options.target)
    except Unusable as error:
        return error.report()
    request = target.request(ir=options.ir, grad=options.grad)
    request = request if options.args is None else replace(request, arguments=options.args)
    try:
        return _report(name, asyncio.run(listing_of(target, request, _trace)))
    except KeyboardInterrupt:
        return 130


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jaxscope show",
        description="Print a function's IR. The file's top level is not run.",
    )
    parser.add_argument("target", metavar="FILE:FUNC", help="as in model.py:loss")
    parser.add_argument(
        "--ir",
        choices=("jaxpr", "stablehlo", "hlo"),
        default="jaxpr",
        help="what to print (default: jaxpr); hlo is the latest run's, or else the CPU's",
    )
    parser.add_argument("--grad", action="store_true", help="show the gradient instead")
    parser.add_argument(
        "--args",
        help="Python literals and shapes, as in 'f32[8,3], 2' (default: the recorded call)",
    )
    return parse_options(parser, argv, "--args")


async def _trace(request: Request) -> Answer:
    worker = Worker(sys.executable)
    try:
        return await worker.trace(request)
    finally:
        await worker.stop()


def _report(name: str, answer: Answer) -> int:
    """The IR alone goes to standard output, so that it can be piped."""
    if answer.failure is not None:
        return report_failure(name, answer.failure, answer)
    for line in heading(name, answer):
        print(line, file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe has the local code page, which lacks most names' letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print((answer.text or "").rstrip("\n"), flush=True)
    except BrokenPipeError:
        # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
