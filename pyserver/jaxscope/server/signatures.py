"""Finds the arguments with which a run traced a function."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxscope.model.findings import Span
from jaxscope.model.runs import Run
from jaxscope.source.edits import follow
from jaxscope.source.functions import Function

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
            return tuple(signature.arguments for signature in (here or named)[:_MAX_SIGNATURES])
    return ()
