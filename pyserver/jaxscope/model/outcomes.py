"""How a run ended and what it left unchecked, in the words that all front ends use."""

import re

from jaxscope.model.runs import Run

_MAX_GAPS_NAMED = 2
_MAX_GAP_CHARACTERS = 90


def spell_ending(run: Run) -> str | None:
    """What the program did, unless it ran to its end or has not ended."""
    if run.ended_by is None:
        return None
    if run.ended_by.startswith("status "):
        return f"exited with {run.ended_by}"
    return f"{'crashed with' if run.has_crashed else 'was stopped by'} {run.ended_by}"


def spell_gaps(run: Run) -> str | None:
    """The first clause of each `unchecked` finding."""
    messages = (finding.message for finding in run.findings if finding.code == "unchecked")
    gaps = list(dict.fromkeys(re.split(r": |\. | \(", message)[0] for message in messages))
    named = [
        gap if len(gap) <= _MAX_GAP_CHARACTERS else gap[:_MAX_GAP_CHARACTERS].rstrip() + "..."
        for gap in gaps[:_MAX_GAPS_NAMED]
    ]
    more = [f"and {len(gaps) - len(named):,} more"] * (len(gaps) > len(named))
    return "; ".join([*named, *more]) or None


def no_statistics(function: str) -> str:
    """How the notice begins."""
    return f"`{function}` has no statistics: "
