"""`jaxscope dap`: the debug adapter, on standard streams."""

import argparse
import signal
import sys

from jaxscope.debugger import handlers
from jaxscope.debugger.adapter import AdapterError
from jaxscope.debugger.proxy import Proxy
from jaxscope.debugger.wire import Channel


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="jaxscope dap",
        description="Speak the Debug Adapter Protocol on standard streams. Editors start this.",
    ).parse_args(argv)
    # Files of our own: Python aborts at exit if a thread is still reading `sys.stdin`.
    editor = Channel(open(0, "rb", closefd=False), open(1, "wb", closefd=False))  # noqa: SIM115
    # Leave through `Proxy.serve`'s clean-up, so that the program does not outlive us.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    try:
        Proxy(editor, *handlers.tables()).serve()
    except AdapterError as error:
        print(f"jaxscope: error: {error}", file=sys.stderr)
        return 1
    return 0
