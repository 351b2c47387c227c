"""Where the lines that a run saw are now, after the user's edits."""

import difflib
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

from jaxscope.model.findings import Span

_MAX_LINES_TO_COMPARE = 50


@dataclass(frozen=True)
class CurrentSpan:
    span: Span
    stale: bool
    """Whether its text was changed or removed. If so, `span` is only the nearest line."""


def split_lines(text: str) -> list[str]:
    """Only at the ends that Python and editors count: `str.splitlines` knows more."""
    return re.split(r"\r\n|\r|\n", text)


def follow(span: Span, then: str, now: str) -> CurrentSpan:
    kept, changed = _match_lines(then, now)
    first, last = span.line, span.end_line or span.line
    shift = kept.get(first, 0) - first
    if first <= last and all(kept.get(line) == line + shift for line in range(first, last + 1)):
        end_line = span.end_line and span.end_line + shift
        return CurrentSpan(replace(span, line=first + shift, end_line=end_line), stale=False)
    return CurrentSpan(Span(span.file, kept.get(first) or changed.get(first, first)), stale=True)


@lru_cache(maxsize=64)
def _match_lines(then: str, now: str) -> tuple[dict[int, int], dict[int, int]]:
    """Old line numbers to new ones: for the lines that are as they were, and for the rest."""
    old = [line.rstrip() for line in split_lines(then)]
    new = [line.rstrip() for line in split_lines(now)]
    # Most edits touch one stretch, and the matcher is quadratic at worst.
    limit = min(len(old), len(new))
    head = next((i for i in range(limit) if old[i] != new[i]), limit)
    tail = next((i for i in range(limit - head) if old[-1 - i] != new[-1 - i]), limit - head)
    kept = {i: i for i in range(head)}
    kept |= {len(old) - 1 - i: len(new) - 1 - i for i in range(tail)}
    changed: dict[int, int] = {}
    matcher = difflib.SequenceMatcher(
        None, old[head : len(old) - tail], new[head : len(new) - tail]
    )
    for tag, i1, i2, j1, j2 in matcher.get_opcodes():
        before, after = range(head + i1, head + i2), range(head + j1, head + j2)
        if tag == "equal":
            kept.update(zip(before, after))
        else:
            for offset, i in enumerate(before):
                changed[i] = min(_successor(old[i], offset, new, after), len(new) - 1)
    _follow_moved_lines(old, new, kept, changed)
    return {i + 1: j + 1 for i, j in kept.items()}, {i + 1: j + 1 for i, j in changed.items()}


def _successor(line: str, offset: int, new: list[str], block: range) -> int:
    """The line of the block that replaced `line` which is most like it."""
    if not 0 < len(block) <= _MAX_LINES_TO_COMPARE or offset > _MAX_LINES_TO_COMPARE:
        return block.start + max(min(offset, len(block) - 1), 0)
    return max(block, key=lambda j: difflib.SequenceMatcher(None, line, new[j]).quick_ratio())


def _follow_moved_lines(
    old: list[str], new: list[str], kept: dict[int, int], changed: dict[int, int]
) -> None:
    """A line that left one place and appeared in exactly one other was moved."""
    taken = set(kept.values())
    arrivals = [j for j in range(len(new)) if j not in taken]
    arrived, left = Counter(new[j] for j in arrivals), Counter(old[i] for i in changed)
    places = {new[j]: j for j in arrivals}
    for i in list(changed):
        if arrived[old[i]] == left[old[i]] == 1:
            kept[i] = places[old[i]]
            del changed[i]
