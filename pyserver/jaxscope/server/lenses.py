"""Code lenses: each traced function's signature, and how often a run compiled each function."""

from dataclasses import replace
from typing import Any

from lsprotocol import types

from jaxscope.model.spelling import spell_count, spell_number
from jaxscope.server.documents import Document
from jaxscope.server.runs.signatures import spell_recorded
from jaxscope.server.runs.view import View
from jaxscope.server.tracing.checks import Checks
from jaxscope.server.tracing.subjects import Subject
from jaxscope.source.functions import Module
from jaxscope.source.traces import Answer, spell_signature

SET_ARGUMENTS = "jaxscope.setArguments"

_MAX_TITLE_CHARACTERS = 110
_ORIGINS = {
    "explicit": "your arguments",
    "recorded": "recorded",
    "annotation": "annotated",
    "call": "from a call",
    "default": "defaults",
    "guess": "guessed",
}


def lenses(checks: Checks, document: Document, module: Module) -> list[types.CodeLens]:
    found = []
    for key, check in checks.of(document.path).items():
        function, answer = module.by_key.get(key), check.answer
        is_shown = answer.failure is None or answer.arguments or check.subject.choice is not None
        if function and is_shown and not function.is_lambda:
            start = document.position(function.first_line, 0)
            command = types.Command(
                _title(check.subject, answer), SET_ARGUMENTS, arguments=[document.uri, key]
            )
            found.append(types.CodeLens(types.Range(start, start), command))
    return found


def compilations(view: View, document: Document) -> list[types.CodeLens]:
    """From the latest run, for the functions whose first line is as it ran."""
    if (stored := view.runs.current.get(document.path)) is None:
        return []
    found = []
    for function in stored.run.compiled:
        is_here = stored.paths.get(function.span.file) == document.path
        place = view.locate(stored, function.span) if is_here else None
        if place and not place.stale:
            start = document.position(place.span.line, 0)
            title = (
                f"{spell_count(function.calls, 'call')} · "
                f"{spell_count(function.compilations, 'compilation')} · "
                f"{spell_number(function.seconds)} s compiling"
            )
            found.append(types.CodeLens(types.Range(start, start), types.Command(title, "")))
    return found


def signatures(subject: Subject) -> dict[str, Any]:
    """What the user may choose from, and has chosen."""
    spelt = [spell_recorded(arguments, subject.function) for arguments in subject.signatures]
    return {"signatures": spelt, "choice": subject.choice}


def _title(subject: Subject, answer: Answer) -> str:
    signature = spell_signature("", answer)
    if len(signature) > _MAX_TITLE_CHARACTERS:
        signature = spell_signature("", replace(answer, result=""))
    if len(signature) > _MAX_TITLE_CHARACTERS:
        signature = signature[: _MAX_TITLE_CHARACTERS - 2] + "…)"
    origins = list(dict.fromkeys(_ORIGINS[argument.origin] for argument in answer.arguments))
    if "recorded" in origins and len(subject.signatures) > 1:
        origins.append(f"one of {len(subject.signatures)} signatures")
    if answer.failure:
        origins.append("does not trace")
    # VS Code would take `$(name)` in a string argument for an icon.
    return " · ".join(filter(None, [signature, ", ".join(origins)])).replace("$(", "$\u200b(")
