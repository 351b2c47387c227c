"""What tracing found, as diagnostics: errors that the program would meet, and warnings."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lsprotocol import types

from jaxscope.model.findings import Finding, Fix, Span
from jaxscope.server.lsp.documents import Document, Documents
from jaxscope.server.on_type import impure
from jaxscope.server.on_type.traces import DryRun, FunctionTrace, OpenFileTraces
from jaxscope.server.runs.pages import link_for
from jaxscope.source.silencing import is_silenced
from jaxscope.source.traces import spell_origins, spell_signature

_CODE = "trace-error"

_Placed = tuple[str, types.Diagnostic]


def by_uri(traces: OpenFileTraces, documents: Documents) -> dict[str, list[types.Diagnostic]]:
    """One for a line, so a mistake in a helper is reported once, however many callers meet it."""
    found: dict[str, dict[object, types.Diagnostic]] = {}
    refusals, calls = _refusals(traces, documents)
    for uri, diagnostic in (*refusals, *_errors(traces, documents), *_warnings(traces, documents)):
        found.setdefault(uri, {}).setdefault(diagnostic.range.start.line, diagnostic)
    for document, warning, _ in _silent_faults(traces, documents):
        found.setdefault(document.uri, {}).setdefault(warning.range.start.line, warning)
    for uri, call in calls:
        start = call.range.start
        found.setdefault(uri, {}).setdefault((start.line, start.character), call)
    return {uri: list(by_line.values()) for uri, by_line in found.items()}


def quick_fixes(
    traces: OpenFileTraces, documents: Documents, document: Document, at: types.Range
) -> Iterator[types.CodeAction]:
    for home, warning, fix in _silent_faults(traces, documents):
        lines = warning.range
        is_here = lines.start.line <= at.end.line and at.start.line <= lines.end.line
        if fix and is_here and home.uri == document.uri:
            edits = [types.TextEdit(home.range(edit.span), edit.text) for edit in fix.edits]
            yield types.CodeAction(
                title=fix.title,
                kind=types.CodeActionKind.QuickFix,
                diagnostics=[warning],
                edit=types.WorkspaceEdit(changes={home.uri: edits}),
                is_preferred=True,
            )


def _silent_faults(
    traces: OpenFileTraces, documents: Documents
) -> Iterator[tuple[Document, types.Diagnostic, Fix | None]]:
    for run in traces.warning_runs():
        for finding in run.answer.findings:
            if (place := _locate(finding.span, run, documents, finding.code)) is None:
                continue
            warning = types.Diagnostic(
                range=place[0].range(place[1]),
                message=f"{finding.message}\nhelp: {finding.help}",
                severity=types.DiagnosticSeverity.Warning,
                code=finding.code,
                code_description=link_for(finding.code),
                source="jaxscope",
            )
            yield place[0], warning, finding.fix and _moved(finding.fix, run, place[0])


def _moved(fix: Fix, run: DryRun, document: Document) -> Fix | None:
    edits = []
    for edit in fix.edits:
        span = document.follow(edit.span, run.texts.get(edit.span.file, document.text))
        if span is None:
            return None
        edits.append(replace(edit, span=span))
    return replace(fix, edits=tuple(edits))


def _refusals(traces: OpenFileTraces, documents: Documents) -> tuple[list[_Placed], list[_Placed]]:
    """The lines that fail in a dry run, and the calls that lead to them."""
    lines, calls = [], []
    for run in traces.dry_runs():
        for finding in run.answer.findings:
            if (failing := _locate(finding.span, run, documents)) is None:
                continue
            error = _error(*failing, finding.message, finding.help)
            lines.append((failing[0].uri, error))
            for call in finding.related:
                if (calling := _locate(call.span, run, documents)) is not None:
                    where = _spell_line(*failing, calling[0])
                    mark = _error(*calling, f"`{call.message}` fails on {where}: {finding.message}")
                    mark.related_information = [failing[0].related(failing[1], "it fails here")]
                    called = calling[0].related(calling[1], f"called as {call.message}")
                    error.related_information = [called]
                    calls.append((calling[0].uri, mark))
    return lines, calls


def _spell_line(document: Document, span: Span, seen_from: Document) -> str:
    if document.path.suffix == ".ipynb":
        return f"`{document.line(span.line).strip()}`"  # Its lines are numbered by cell.
    return f"line {span.line}" + f" of {document.path.name}" * (document.path != seen_from.path)


def _locate(
    span: Span, run: DryRun, documents: Documents, code: str = _CODE
) -> tuple[Document, Span] | None:
    """None if it has been edited since, or is silenced."""
    if (document := documents.at(Path(span.file))) is None:
        return None
    now = document.follow(span, run.texts.get(span.file, document.text))
    return None if now is None or is_silenced(document.text, now, code) else (document, now)


def _error(document: Document, span: Span, *sentences: str | None) -> types.Diagnostic:
    return types.Diagnostic(
        range=document.range(span),
        message=". ".join(filter(None, sentences)),
        severity=types.DiagnosticSeverity.Error,
        code=_CODE,
        source="jaxscope",
    )


def _errors(traces: OpenFileTraces, documents: Documents) -> Iterator[tuple[str, types.Diagnostic]]:
    for trace in traces:
        failure = trace.answer.failure
        if not (failure and failure.is_mistake and (place := failure.place)):
            continue
        document = documents.at(Path(place.file))
        if document and (line := trace.locate(place.file, place.line, document)):
            span = replace(place, line=line)
            error = _error(document, span, failure.message, failure.help)
            error.related_information = [_traced_as(trace, documents)]
            if not is_silenced(document.text, span, _CODE):
                yield document.uri, error


def _traced_as(trace: FunctionTrace, documents: Documents) -> types.DiagnosticRelatedInformation:
    node, answer = trace.target.function.node, trace.answer
    start = types.Position(node.lineno - 1, 0)
    signature = spell_signature(node.name, answer)
    return types.DiagnosticRelatedInformation(
        types.Location(documents.uri_of(trace.target.path), types.Range(start, start)),
        f"traced as {signature}. {spell_origins(answer.arguments)}".strip(),
    )


def _warnings(
    traces: OpenFileTraces, documents: Documents
) -> Iterator[tuple[str, types.Diagnostic]]:
    for trace in traces.traced_twice():
        for finding in trace.answer.findings:
            if document := documents.at(Path(finding.span.file)):
                traced_text = trace.target.texts.get(finding.span.file, document.text)
                if warning := _side_effect(finding, traced_text, document):
                    yield document.uri, warning


def _side_effect(finding: Finding, traced_text: str, document: Document) -> types.Diagnostic | None:
    """None if its line has been edited since, or is silenced."""
    span = document.follow(finding.span, traced_text)
    if span is None or is_silenced(document.text, span, impure.CODE):
        return None
    related = [
        document.related(there, other.message)
        for other in finding.related
        if other.span.file == span.file and (there := document.follow(other.span, traced_text))
    ]
    return types.Diagnostic(
        range=document.range(span),
        message="\n".join([finding.message, *finding.notes, f"help: {finding.help}"]),
        severity=types.DiagnosticSeverity.Warning,
        code=impure.CODE,
        source="jaxscope",
        related_information=related or None,
    )
