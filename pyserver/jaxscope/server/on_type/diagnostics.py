"""What tracing found, as diagnostics: errors that the program would meet, and side effects."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from lsprotocol import types

from jaxscope.model.findings import Finding
from jaxscope.server.lsp.documents import Document, Documents
from jaxscope.server.on_type import impure
from jaxscope.server.on_type.traces import FunctionTrace, OpenFileTraces
from jaxscope.source.silencing import is_silenced
from jaxscope.source.traces import spell_origins, spell_signature


def by_uri(traces: OpenFileTraces, documents: Documents) -> dict[str, list[types.Diagnostic]]:
    """One for a line, so a mistake in a helper is reported once, however many callers meet it."""
    found: dict[str, dict[int, types.Diagnostic]] = {}
    for uri, diagnostic in (*_errors(traces, documents), *_warnings(traces, documents)):
        found.setdefault(uri, {}).setdefault(diagnostic.range.start.line, diagnostic)
    return {uri: list(by_line.values()) for uri, by_line in found.items()}


def _errors(traces: OpenFileTraces, documents: Documents) -> Iterator[tuple[str, types.Diagnostic]]:
    for trace in traces:
        failure = trace.answer.failure
        if not (failure and failure.is_mistake and (place := failure.place)):
            continue
        document = documents.at(Path(place.file))
        if document and (line := trace.locate(place.file, place.line, document)):
            error = types.Diagnostic(
                range=document.range(replace(place, line=line)),
                message=". ".join(filter(None, (failure.message, failure.help))),
                severity=types.DiagnosticSeverity.Error,
                code="trace-error",
                source="jaxscope",
                related_information=[_traced_as(trace, documents)],
            )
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
