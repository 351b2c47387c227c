"""Finds the arguments with which a run traced a function."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxscope.model.findings import Span
from jaxscope.model.spelling import spell_type
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.source.edits import follow
from jaxscope.source.functions import LAMBDA, Function

Arguments = dict[str, Any]
"""JSON, as a run recorded it."""

_MAX_ITEMS = 3


def recorded_arguments(
    runs: Iterable[StoredRun], path: Path, text: str, function: Function
) -> tuple[StoredRun | None, tuple[Arguments, ...]]:
    """The first of `runs` that traced the function, and each signature that it saw."""
    for stored in runs:
        named = [
            signature
            for signature in stored.run.signatures
            if _unnested(signature.function) == function.qualified_name
            and stored.paths[signature.file] == path
        ]
        # A name may be defined twice in one file.
        here = [
            signature
            for signature in named
            if follow(
                Span(signature.file, signature.line),
                stored.run.sources.get(signature.file, text),
                text,
            ).span.line
            == function.node.lineno
        ]
        if function.is_lambda:
            named = here = [s for s in here if set(function.positional) <= set(s.arguments)]
        if named:
            return stored, tuple(signature.arguments for signature in here or named)
    return None, ()


def spell_recorded(arguments: Arguments, function: Function) -> str:
    """Enough to tell a function's signatures apart."""
    names = [parameter.arg for parameter in function.parameters if parameter.arg in arguments]
    try:
        return ", ".join(f"{name}: {_spell(arguments[name], depth=2)}" for name in names)
    except (KeyError, TypeError, ValueError, AttributeError):
        return ", ".join(names)


def _spell(data: dict[str, Any], depth: int) -> str:
    kind = data["kind"]
    if kind in ("array", "key"):
        return spell_type(data["dtype"], data["shape"])
    if kind == "literal":
        return repr(data["value"])
    if kind in ("tuple", "list", "dict") and depth and len(data["items"]) <= _MAX_ITEMS:
        if kind == "dict":
            pairs = (": ".join(_spell(part, depth - 1) for part in pair) for pair in data["items"])
            return f"{{{', '.join(pairs)}}}"
        return f"({', '.join(_spell(item, depth - 1) for item in data['items'])})"
    return str(data.get("name") or data.get("type") or kind)


def _unnested(name: str) -> str:
    """A run names a lambda after any lambda around it too."""
    while name.endswith(f"{LAMBDA}.{LAMBDA}"):
        name = name.removesuffix(f".{LAMBDA}")
    return name
