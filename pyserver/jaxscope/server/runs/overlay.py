"""Stored runs laid over the files as they are now."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from jaxscope.model.findings import Finding, Span
from jaxscope.model.tracks import Track
from jaxscope.model.values import Value
from jaxscope.server.lsp.documents import Document, Documents, Point
from jaxscope.server.runs.snapshot import Runs
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.source.edits import follow


@dataclass(frozen=True)
class PlacedSpan:
    document: Document
    span: Span
    stale: bool

    def contains(self, point: Point) -> bool:
        start, end = self.document.ends(self.span)
        return start <= point <= end


@dataclass(frozen=True)
class Marker:
    finding: Finding
    place: PlacedSpan
    stored: StoredRun


@dataclass(frozen=True)
class Selection:
    """What the user has picked in place of the latest."""

    run: str | None = None
    track: int = 0
    step: int | None = None


class Overlay:
    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self._runs = Runs()
        self.selection = Selection()
        self.on_change: list[Callable[[], None]] = []
        """Told when the runs or the selection change."""

    @property
    def runs(self) -> Runs:
        return self._runs

    @runs.setter
    def runs(self, runs: Runs) -> None:
        """Whoever starts a run wants to see it, so that ends the selection."""
        has_new_run = any(not self._runs.find(stored.key) for stored in runs.newest_first[:1])
        self._runs = runs
        self.select(Selection() if has_new_run else self.selection)

    def select(self, selection: Selection) -> None:
        chosen = self._runs.find(selection.run)
        self.selection = selection if chosen else Selection()
        self._runs = replace(self._runs, chosen=chosen)
        for listener in self.on_change:
            listener()

    def track(self, stored: StoredRun) -> Track | None:
        """The selected one of the run's timelines, or else its first."""
        index = self.selection.track if stored is self._runs.chosen else 0
        return next((track for track in stored.tracks[index : index + 1] if track.rows), None)

    def sample(self, stored: StoredRun) -> tuple[Track, int] | None:
        """The step that is picked in this run, as an index."""
        step = self.selection.step if stored is self._runs.chosen else None
        track = None if step is None else self.track(stored)
        return (track, track.nearest(step)) if track and step is not None else None

    def track_of(self, value: Value, document: Document) -> Track | None:
        if (stored := self.runs.current.get(document.path)) is None:
            return None
        tracks = filter(None, (self.track(stored), *stored.tracks))
        return next((track for track in tracks if track.rows_of(value)), None)

    def markers(self, document: Document) -> list[Marker]:
        return [
            Marker(finding, _place(stored, finding.span, document), stored)
            for stored, finding in self.runs.findings.get(document.path, ())
        ]

    def values(self, document: Document) -> list[tuple[Value, PlacedSpan]]:
        """Only those whose text is unchanged: old numbers beside new code would mislead."""
        if (stored := self.runs.current.get(document.path)) is None:
            return []
        values = [v for v in stored.run.values if stored.paths[v.span.file] == document.path]
        if sample := self.sample(stored):
            track, index = sample
            values = [then for value in values if (then := track.at(value, index))]
        placed = ((value, _place(stored, value.span, document)) for value in values)
        return [(value, place) for value, place in placed if not place.stale]

    def locate(self, stored: StoredRun, span: Span) -> PlacedSpan | None:
        """None if the file is gone."""
        document = self.documents.at(stored.paths[span.file])
        return document and _place(stored, span, document)


def _place(stored: StoredRun, span: Span, document: Document) -> PlacedSpan:
    if (then := stored.run.sources.get(span.file)) is None:
        return PlacedSpan(document, span, stale=False)
    followed = follow(span, then, document.text)
    return PlacedSpan(document, followed.span, followed.stale)
