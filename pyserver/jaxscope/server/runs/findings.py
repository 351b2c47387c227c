"""A finding as a diagnostic, a hover and a quick fix."""

from lsprotocol import types

from jaxscope.model.findings import Related
from jaxscope.server.lsp import markdown
from jaxscope.server.runs.overlay import Marker, Overlay, PlacedSpan
from jaxscope.server.runs.pages import link_for

_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "info": types.DiagnosticSeverity.Information,
}
_STALE = " (stale: this line has changed since the run)"


def diagnostic(overlay: Overlay, marker: Marker) -> types.Diagnostic:
    finding, place = marker.finding, marker.place
    related = [
        there.document.related(there.span, text) for there, text in _related(overlay, marker)
    ]
    return types.Diagnostic(
        range=place.document.range(place.span),
        message=finding.message + _STALE * place.stale,
        severity=_SEVERITIES["info" if place.stale else finding.severity],
        code=finding.code,
        code_description=link_for(finding.code),
        source="jaxscope",
        related_information=related or None,
        data={"pass": finding.pass_, "stale": place.stale},
    )


def explanation(overlay: Overlay, marker: Marker) -> str:
    """Leaves out the message, related places and calls, which an editor shows just above."""
    finding = marker.finding
    heading = [
        f"**{markdown.escape({'nan': 'NaN', 'inf': 'Infinity'}.get(finding.code, finding.code))}**",
        finding.operation and markdown.code(finding.operation),
        finding.pass_ and f"{finding.pass_} pass",
        finding.count > 1 and f"seen {finding.count:,} times",
    ]
    facts = [markdown.prose(text) for text in (finding.label, *finding.notes) if text]
    return markdown.markup(
        " · ".join(part for part in heading if part),
        "*Stale: this line has changed. Run the program again.*" if marker.place.stale else None,
        "\n".join(f"- {fact}" for fact in facts),
        finding.help and f"**Help:** {markdown.prose(finding.help)}",
    ).value


def quick_fix(overlay: Overlay, marker: Marker) -> types.CodeAction | None:
    """Only while the finding's lines, and all that the fix rewrites, are as they ran."""
    if (fix := marker.finding.fix) is None or marker.place.stale:
        return None
    changes: dict[str, list[types.TextEdit]] = {}
    for edit in fix.edits:
        place = overlay.locate(marker.stored, edit.span)
        if place is None or place.stale or edit.span.file not in marker.stored.run.sources:
            return None
        change = types.TextEdit(range=place.document.range(place.span), new_text=edit.text)
        changes.setdefault(place.document.uri, []).append(change)
    return types.CodeAction(
        title=fix.title,
        kind=types.CodeActionKind.QuickFix,
        diagnostics=[diagnostic(overlay, marker)],
        edit=types.WorkspaceEdit(changes=changes),
        is_preferred=True,
    )


def _related(overlay: Overlay, marker: Marker) -> list[tuple[PlacedSpan, str]]:
    callers = [
        Related(frame.span, f"called from {_spell_function(frame.function)}")
        for frame in reversed(marker.finding.stack[:-1])
    ]
    return [
        (place, related.message + _STALE * place.stale)
        for related in (*marker.finding.related, *callers)
        if (place := overlay.locate(marker.stored, related.span))
    ]


def _spell_function(name: str) -> str:
    return "the top level" if name == "<module>" else f"`{name}`"
