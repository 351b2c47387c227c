"""Turns whatever a trace raised into one sentence, a place and a next step."""

import re
import sys
import traceback
from dataclasses import replace

from jaxscope.engine.checks.mistakes import recognise
from jaxscope.engine.hover.refusals import refusal
from jaxscope.engine.hover.staging import NothingToShow
from jaxscope.engine.loading.frames import users_lines
from jaxscope.engine.loading.harmless import Refused
from jaxscope.engine.loading.scopes import NotRun, StatementFailed
from jaxscope.model.findings import Span
from jaxscope.source.traces import Failure, Limits, out_of_memory, syntax_error
from jaxscope.source.typed_arguments import BadArguments

_MAX_CHARACTERS = 300


def explain(error: BaseException, limits: Limits) -> Failure:
    """The kind is `arguments` unless the same would happen whatever the arguments."""
    place = next(reversed(lines_of(error)), None)
    if isinstance(error, StatementFailed) and (cause := error.__cause__):
        failure = explain(cause, limits)
        if failure.kind != "arguments":
            return replace(failure, place=failure.place or error.place)
        if isinstance(cause, RecursionError):
            return replace(failure, kind="source", place=error.place)
        message = f"a definition that it needs raised {_spell(cause)}"
        return Failure("source", message, "Fix that line.", failure.place or error.place)
    if isinstance(error, Refused):
        message = f"it tried to {error}, which jaxscope refused"
        advice = "A trace may not change files, start processes or use the network. "
        return Failure("refused", message, advice + "Move that out of the function.", place)
    if isinstance(error, NotRun):
        message = f"it needs `{error.name}`, which {error.reason}"
        if not error.reason.startswith("is a parameter"):
            message = f"it needs `{error.name}`, and the code that sets it {error.reason}"
        advice = f"jaxscope does not run your program. Pass `{error.name}` in as a parameter."
        return Failure("source", message, advice, error.place)
    if isinstance(error, SyntaxError):
        return syntax_error(error, error.filename or "")
    if isinstance(error, ImportError):
        advice = f"Install it for `{sys.executable}`, or fix the import."
        return Failure("source", f"an import failed with {_spell(error)}", advice, place)
    if isinstance(error, NameError):
        return Failure("source", f"it raised {_spell(error)}", "Define or import that name.", place)
    if isinstance(error, SystemExit):
        return Failure("source", "it exits the program", "Move the exit to its caller.", place)
    if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
        return out_of_memory(limits, place)
    if isinstance(error, RecursionError):
        advice = "Look for endless recursion, or split an expression of many hundreds of terms."
        return Failure("arguments", "it is nested too deeply for Python", advice, place)
    if isinstance(error, BadArguments | NothingToShow):
        return Failure("arguments", str(error))
    if mistake := recognise(error) or refusal(error):
        return Failure("arguments", mistake.message, mistake.help, place)
    return Failure("arguments", f"it raised {_spell(error)}", None, place)


def lines_of(error: BaseException) -> list[Span]:
    """The user's lines that the error passed through, outermost first."""
    return users_lines(traceback.walk_tb(error.__traceback__))


def _spell(error: BaseException) -> str:
    first = re.split(r"\n\s*\n", str(error).strip())[0]
    text = " ".join(first.split()).rstrip(".")
    text = text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
