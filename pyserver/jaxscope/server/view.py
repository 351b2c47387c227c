"""Stored runs laid over the files as they are now."""

from dataclasses import dataclass

from jaxscope.model.findings import Finding, Span
from jaxscope.model.values import Value
from jaxscope.server.documents import Document, Documents, Point
from jaxscope.server.runs import Runs, StoredRun
from jaxscope.source.edits import follow


@dataclass(frozen=True)
class Place:
    document: Document
    span: Span
    stale: bool

    def contains(self, point: Point) -> bool:
        start, end = self.document.ends(self.span)
        return start <= point <= end


@dataclass(frozen=True)
class Marker:
    finding: Finding
    place: Place
    stored: StoredRun


class View:
    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self.runs = Runs()

    def markers(self, document: Document) -> list[Marker]:
        if (stored := self.runs.current.get(document.path)) is None:
            return []
        return [
            Marker(finding, _place(stored, finding.span, document), stored)
            for finding in stored.run.findings
            if stored.paths[finding.span.file] == document.path
        ]

    def values(self, document: Document) -> list[tuple[Value, Place]]:
        """Only those whose text is unchanged: old numbers beside new code would mislead."""
        if (stored := self.runs.current.get(document.path)) is None:
            return []
        placed = (
            (value, _place(stored, value.span, document))
            for value in stored.run.values
            if stored.paths[value.span.file] == document.path
        )
        return [(value, place) for value, place in placed if not place.stale]

    def locate(self, stored: StoredRun, span: Span) -> Place | None:
        """None if the file is gone."""
        document = self.documents.at(stored.paths[span.file])
        return document and _place(stored, span, document)


def _place(stored: StoredRun, span: Span, document: Document) -> Place:
    if (then := stored.run.sources.get(span.file)) is None:
        return Place(document, span, stale=False)
    followed = follow(span, then, document.text)
    return Place(document, followed.span, followed.stale)
