"""`FILE:FUNC` on the command line: finding that function, and saying why it cannot be traced."""

import argparse
import contextlib
import difflib
import os
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from jaxscope.model.store import Store, StoreError, find_root
from jaxscope.server.runs.stored_run import StoredRun, read_run
from jaxscope.server.tracing.targets import Target
from jaxscope.source.functions import Function, Module, read_module
from jaxscope.source.traces import Answer, Failure, spell_origins, spell_signature, syntax_error


class Unusable(Exception):
    """The command line names no function. The arguments are the cause and the next step."""

    def report(self) -> int:
        return fail(*self.args, code=2)


class _Unparsable(Unusable):
    """The arguments are the function's name and a `Failure`."""

    def report(self) -> int:
        return report_failure(*self.args)


def parse_options(
    parser: argparse.ArgumentParser, argv: list[str], *taking_numbers: str
) -> argparse.Namespace:
    for option in taking_numbers:
        if option in argv[:-1]:
            # So that `--args -1.0,2` is not taken for an option.
            at = argv.index(option)
            argv = [*argv[:at], f"{option}={argv[at + 1]}", *argv[at + 2 :]]
    options = parser.parse_args(argv)
    if not all(options.target.rpartition(":")):
        parser.error(f"expected FILE:FUNC, as in model.py:loss, and got {options.target}")
    return options


def find_target(target: str) -> Target:
    file, _, name = target.rpartition(":")
    path = Path(os.path.realpath(file))
    try:
        module = read_module(path, {})
    except OSError as error:
        raise Unusable(f"cannot read {file}: {error.strerror}", "Check the path.") from None
    except SyntaxError as error:
        raise _Unparsable(name, syntax_error(error, str(path))) from None
    function = _find(module, name, file)
    root = find_root(Path.cwd())
    root = root if path.is_relative_to(root) else find_root(path.parent)
    return Target(path, module, function, root, list(_runs(path)))


def _find(module: Module, name: str, file: str) -> Function:
    # As Python does with the names in a file, where `ℓ` is `l`.
    name = unicodedata.normalize("NFKC", name)
    exact = [f for f in module.functions if f.qualified_name == name]
    exact = exact or [function for key, function in module.by_key.items() if key == name]
    nested = [f for f in module.functions if f.qualified_name.endswith(f".{name}")]
    if exact or len(nested) == 1:
        return (exact or nested)[-1]
    if nested:
        names = ", ".join(f.qualified_name for f in nested)
        raise Unusable(f"{file} has several functions named `{name}`", f"Pick one of {names}.")
    known = [f.qualified_name for f in module.functions]
    nearest = ", ".join(difflib.get_close_matches(name, known) or known[:10])
    advice = f"Try {nearest}." if nearest else "Name a file that has a `def`."
    raise Unusable(f"{file} defines no function `{name}`", advice)


def _runs(path: Path) -> Iterator[StoredRun]:
    for root in dict.fromkeys([find_root(Path.cwd()), *path.parents]):
        store = Store(root)
        for run_path in store.paths():
            with contextlib.suppress(StoreError):
                yield read_run(store, run_path)


def report_failure(name: str, failure: Failure, answer: Answer | None = None) -> int:
    if failure.kind == "interpreter":
        return fail(failure.message, None, code=1)
    message = f"cannot trace `{name}`: {failure.message}"
    if failure.place:
        file = Path(failure.place.file)
        shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        message += f"\n --> {shown}:{failure.place.line}"
    if answer and answer.arguments:
        tried = spell_signature(name, answer)
        message += f"\nnote: tried {tried}. {spell_origins(answer.arguments)}"
    advice = [failure.help] if failure.help else []
    if failure.kind == "arguments":
        advice.append("Give arguments as in --args 'f32[8,3], 2'.")
    return fail(message, " ".join(advice), code=1)


def fail(message: str, advice: str | None, code: int) -> int:
    print(f"error: {message}" + (f"\nhelp: {advice}" if advice else ""), file=sys.stderr)
    return code
