"""Whether a finding of a replay is the captured fault, after the edits, or another."""

import re
from collections.abc import Mapping

from jaxscope.model.findings import Finding, Span
from jaxscope.source.edits import follow, split_lines

_OPERATIONS = re.compile(r"\w+(?=\()|\*\*|/")


def is_same_fault(
    old: Finding, new: Finding, then: Mapping[str, str], now: Mapping[str, str]
) -> bool:
    if old.severity != "error" or new.severity != "error":
        # A gradient's size is the work of a whole path, of which any line may get the blame.
        return old.code == new.code
    place = line_now(old.span, then, now)
    if (new.file, new.line) == (place.file, place.line):
        return new.operation == old.operation or (old.cause is not None and new.cause == old.cause)
    taken_away = _operations(old.span, then) - _operations(place, now)
    has_moved = not taken_away.isdisjoint(_operations(new.span, now))
    return has_moved and (new.operation, new.cause) == (old.operation, old.cause)


def line_now(span: Span, then: Mapping[str, str], now: Mapping[str, str]) -> Span:
    before, after = then.get(span.file), now.get(span.file)
    return follow(Span(span.file, span.line), before, after).span if before and after else span


def line_text(span: Span, texts: Mapping[str, str]) -> str:
    return "".join(split_lines(texts.get(span.file, ""))[span.line - 1 : span.line])


def _operations(span: Span, texts: Mapping[str, str]) -> set[str]:
    return set(_OPERATIONS.findall(line_text(span, texts)))
