"""Answers one request: loads what the function needs, finds arguments, and traces it."""

import functools
import re
import time
from dataclasses import dataclass, replace
from typing import cast

from jaxscope.engine.checks.impure.editor import side_effects
from jaxscope.engine.hover import meshes
from jaxscope.engine.hover.arguments import Candidate, Sources
from jaxscope.engine.hover.dry_run.calls import refusals
from jaxscope.engine.hover.failures import explain
from jaxscope.engine.hover.refusals import refusal
from jaxscope.engine.hover.rendering import TextOf, parameters, render
from jaxscope.engine.hover.staging import Staged
from jaxscope.engine.hover.targets import Script
from jaxscope.engine.loading import frames
from jaxscope.engine.loading.descriptions import arrays_in
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.source.calls import is_always_compiled
from jaxscope.source.functions import Function
from jaxscope.source.traces import Answer, Failure, Request

_SHARE_OF_TIME_FOR_GUESSING = 0.25

_IS_DRIVER = Failure(
    "arguments",
    "it looks like the program's entry point or training loop, which jaxscope does not run",
    "Pick a function that it calls, such as the step or the loss.",
)
_NO_ARGUMENTS = Failure("arguments", "nothing says what its arguments are")


@dataclass(frozen=True)
class _FailedAttempt:
    candidate: Candidate
    failure: Failure
    progress: list[int]
    """The lines that the trace had reached, outermost first."""


def answer(request: Request) -> Answer:
    if request.ir == "refusals":
        return refusals(request)
    if request.ir == "warnings":
        # Here, so that a worker's first hover does not wait for the checks to load.
        from jaxscope.engine.hover.dry_run.silent.run import warnings

        return warnings(request)
    workspace = Workspace(request)
    with workspace.entered():
        try:
            with meshes.entered(request.layout):
                result = _answer(request, workspace)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            result = Answer(failure=explain(error, request.limits))
    return replace(result, files=tuple(frames.sliced_files))


def _answer(request: Request, workspace: Workspace) -> Answer:
    if (search := Sources.start(request, workspace)) is None:
        return Answer(failure=Failure("source", "the file changed meanwhile", "Try again."))
    if search.is_hopeless:
        return Answer(failure=_IS_DRIVER)
    return _first_that_traces(search, request, workspace.text_of)


def _first_that_traces(search: Sources, request: Request, text_of: TextOf) -> Answer:
    script, function = search.script, search.function
    failed: list[_FailedAttempt] = []
    deadline, axes = None, list[str]()
    for candidate in search.candidates():
        try:
            candidate, staged = _stage(search, candidate, axes, request.grad)
        except Exception as error:
            failure = explain(error, request.limits)
            if failure.kind != "arguments":
                return Answer(failure=failure)
            if not axes and _is_mistake(error, candidate, script, function, request):
                failure = replace(failure, is_mistake=True)
            search.feedback.note(error)
            failed.append(_FailedAttempt(candidate, failure, search.feedback.progress))
            # The first attempt pays for imports, so the clock starts after it.
            now = time.monotonic()
            deadline = deadline or now + request.limits.seconds * _SHARE_OF_TIME_FOR_GUESSING
            if now > deadline:
                break
            continue
        if request.ir == "purity":
            return Answer(findings=side_effects(staged.trace_again, request.was_compiled, text_of))
        is_made = search.asked.is_constructor and request.ir == "preview"
        shown = parameters(staged) if is_made else render(staged, request.ir, text_of)
        notes = [*shown.notes, *candidate.notes, *script.work_guard.notes]
        if "guess" in candidate.origins:
            notes += _why_real_arguments_failed(failed, function)
        return replace(shown, arguments=candidate.describe(function), notes=tuple(notes))
    if not failed:
        return Answer(failure=_NO_ARGUMENTS)
    # Real arguments tell the truth. Among guesses, the one that got furthest is nearest to it.
    real = (attempt for attempt in failed if "guess" not in attempt.candidate.origins)
    best = next(real, None) or max(failed, key=lambda attempt: attempt.progress)
    failure = best.failure
    if best.candidate.made_up_sizes:
        alike = (each.failure for each in failed if each.candidate.made_up_sizes)
        is_sure = all(each.is_mistake and each.place == failure.place for each in alike)
        failure = replace(failure, is_mistake=is_sure)
    if function.is_method and "guess" in best.candidate.origins:
        advice = (
            f"A method's first argument is an instance, as in `{function.parents[-1].name}(3)`."
        )
        failure = replace(failure, help=advice)
    return Answer(failure=failure, arguments=best.candidate.describe(function))


def _stage(
    search: Sources, candidate: Candidate, axes: list[str], grad: bool
) -> tuple[Candidate, Staged]:
    """`axes` gains the names of those that it turns out to need."""
    target = search.callable_for(candidate)
    values = {name: given.value for name, given in candidate.given.items()}
    while True:
        under = functools.reduce(search.with_axis, axes, candidate)
        sizes = {name: cast(int, given.value) for name, given in under.axes.items()}
        try:
            return under, Staged(target, search.function, values, grad, sizes)
        except NameError as error:
            unbound = re.search(r"unbound axis name: (.*?)(\. |\.?$)", str(error), re.MULTILINE)
            if unbound is None or unbound[1] in axes:
                raise
            axes.append(unbound[1])


def _is_mistake(
    error: Exception, candidate: Candidate, script: Script, function: Function, request: Request
) -> bool:
    """Calls in the source are left to the dry run, which knows which of them are made."""
    unsure = {"guess", "call", *["recorded"] * request.is_run_outdated}
    if (mistake := refusal(error)) is None or candidate.origins & unsure:
        return False
    if set(candidate.made_up_sizes) & set(map(int, re.findall(r"\b\d+\b", mistake.message))):
        return False
    if not mistake.only_if_compiled or is_always_compiled(script.source, function):
        return True
    arrays = list(arrays_in(list(request.recorded)))
    were_traced = bool(arrays) and not any(array.get("concrete") for array in arrays)
    return request.was_compiled and were_traced and candidate.origins == {"recorded"}


def _why_real_arguments_failed(failed: list[_FailedAttempt], function: Function) -> list[str]:
    """A guess that happens to trace must not hide an error that the program will meet."""
    for attempt in failed:
        if attempt.candidate.origins <= {"recorded", "call", "default"}:
            arguments = ", ".join(
                a.spelling for a in attempt.candidate.describe(function) if a.spelling
            )
            return [f"With the program's own `{arguments}`, {attempt.failure.message}."]
    return []
