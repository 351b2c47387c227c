"""Running a script or a module as `python` would: the same globals, path, traceback and status."""

import argparse
import atexit
import builtins
import importlib.machinery
import os
import runpy
import sys
import threading
import types
import zipfile
from collections.abc import Sequence

from jaxscope.bundle import PACKAGE

_replaced_main: list[types.ModuleType] = []


def parse_program(
    parser: argparse.ArgumentParser, argv: list[str], takes_value: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Whatever follows the script or the module is the program's, however it looks."""
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module")
    parser.add_argument("script", nargs="?", metavar="SCRIPT")
    end = 0
    while end < len(argv):
        word = argv[end]
        end += 2 if word in (*takes_value, "-m", "--") else 1
        if not word.startswith("-") or word.startswith("-m") or word == "--":
            break
    options = parser.parse_args(argv[:end])
    if not (options.script or options.module):
        parser.error("name a script to run, or a module with -m")
    return options, argv[end:]


def problem_with(script: str | None) -> str | None:
    if script and not os.path.exists(script):
        return (
            f"there is no file {os.path.abspath(script)}. Check the path, or use -m for a module."
        )
    if script and not os.access(script, os.R_OK):
        return f"cannot read {os.path.abspath(script)}. Check its permissions."
    return None


def run_main(
    script: str | None, module: str | None, arguments: Sequence[str]
) -> BaseException | None:
    """Returns the exception that ended the program, if one did."""
    main = types.ModuleType("__main__")
    main.__dict__.update(__builtins__=builtins, __annotations__={})
    _replaced_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    run_module = getattr(runpy, "_run_module_as_main")  # noqa: B009
    try:
        if script is None:
            sys.argv[:] = ["-m", *arguments]
            _put_first_on_path(os.getcwd())
            run_module(module)
        elif os.path.isdir(script) or zipfile.is_zipfile(script):
            sys.argv[:] = [script, *arguments]
            _put_first_on_path(os.path.abspath(script))
            run_module("__main__", alter_argv=False)
        else:
            sys.argv[:] = [script, *arguments]
            _put_first_on_path(os.path.dirname(os.path.realpath(script)))
            _run_script(main, os.path.join(os.getcwd(), script))
    except BaseException as error:
        return error
    return None


def exit_status(error: BaseException | None) -> int:
    """Tell of the program's end as Python does, and give the status that it would."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(str(PACKAGE)):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
    return 1


def wait_for_threads() -> None:
    getattr(threading, "_shutdown")()  # noqa: B009


def shut_down() -> None:
    """Wait for the program's threads and run its exit handlers, so that the report comes last."""
    wait_for_threads()
    atexit._run_exitfuncs()


def _put_first_on_path(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def _run_script(main: types.ModuleType, path: str) -> None:
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main.__dict__.update(__file__=path, __cached__=None, __loader__=loader)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), main.__dict__)
