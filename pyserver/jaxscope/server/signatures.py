"""Finds the arguments with which a run traced a function."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxscope.model.findings import Span
from jaxscope.model.runs import Run
from jaxscope.source.edits import follow
from jaxscope.source.functions import Function, bound_names, local_names

_MAX_SIGNATURES = 3


def recorded_arguments(
    runs: Iterable[tuple[Path, Run]], path: Path, text: str, function: Function
) -> tuple[dict[str, Any], ...]:
    """From the first of `runs`, each given with its root, that traced the function."""
    for root, run in runs:
        named = [
            signature
            for signature in run.signatures
            if signature.function == function.qualified_name
            and (root / signature.file).resolve() == path
        ]
        # A name may be defined twice in one file.
        here = [
            signature
            for signature in named
            if follow(
                Span(signature.file, signature.line), run.sources.get(signature.file, text), text
            ).span.line
            == function.node.lineno
        ]
        if named:
            captured = _captured(run, named[0].file, function)
            return tuple(captured | s.arguments for s in (here or named)[:_MAX_SIGNATURES])
    return ()


def _captured(run: Run, file: str, function: Function) -> dict[str, Any]:
    """The arguments of the enclosing function, which a nested one may read."""
    if function.is_method or not function.parents:
        return {}
    outer = (file, function.qualified_name.rpartition(".")[0])
    arguments = next((s.arguments for s in run.signatures if (s.file, s.function) == outer), {})
    hidden = bound_names(function.parents[-1].body) | local_names(function.node)
    return {name: value for name, value in arguments.items() if name not in hidden}
