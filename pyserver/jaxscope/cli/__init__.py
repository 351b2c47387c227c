"""The command line. Each command loads its own modules, so that `run` starts with few."""

import argparse
import importlib
import sys

from jaxscope import __version__, bundle
from jaxscope.engine.session.children import inheritance

_COMMANDS = {
    "run": ("jaxscope.cli.run", "run a program, and say where its NaNs were born"),
    "report": ("jaxscope.cli.report", "show the latest run again"),
    "replay": (
        "jaxscope.cli.replay",
        "run the failing call again, against the source as it is now",
    ),
    "compare": ("jaxscope.cli.compare", "name the first line where two ways to make a call part"),
    "profile": ("jaxscope.cli.profile", "run a program, and give its time and memory by line"),
    "graph": ("jaxscope.cli.graph", "write a function's gradient graph"),
    "show": ("jaxscope.cli.show", "print a function's jaxpr"),
    "doctor": ("jaxscope.cli.doctor", "say which interpreter and JAX are used, and what works"),
    "lsp": ("jaxscope.server.main", "start the language server on standard streams"),
    "dap": ("jaxscope.debugger.main", "start the debug adapter on standard streams"),
}


def main() -> int:
    """Hand the rest of the command line to the `main(argv)` of the command's module."""
    parser = argparse.ArgumentParser(
        prog="jaxscope",
        description="Shows what JAX hides, on the source lines where you wrote it.",
        epilog="commands:\n" + "\n".join(f"  {n:8}{about}" for n, (_, about) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"jaxscope {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below")
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    if command != "run":
        inheritance.disown()
    if command in ("lsp", "dap"):
        bundle.prefer_bundled_libs()
    return importlib.import_module(_COMMANDS[command][0]).main(sys.argv[2:])
