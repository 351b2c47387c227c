"""Stored runs laid over the files as they are now."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from jaxscope.model.findings import Finding, Span
from jaxscope.model.tracks import Track, training_sample
from jaxscope.model.values import Value
from jaxscope.server.lsp.documents import Document, Documents, Point
from jaxscope.server.runs.snapshot import Runs
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.source import dependents
from jaxscope.source.dependents import Dependents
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
class ShownValue:
    value: Value
    in_layer: Value | None
    """As it was in the layer that is picked, if it was computed there."""
    place: PlacedSpan
    when: str | None
    is_outdated: bool
    """Whether it depends on a line that has been edited since."""
    is_gradient_outdated: bool
    has_run_an_error: bool


@dataclass(frozen=True)
class Selection:
    """What the user has picked in place of the latest."""

    run: str | None = None
    track: int = 0
    step: int | None = None
    lane: int | None = None


class Overlay:
    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        self._runs = Runs()
        self.selection = Selection()
        self.layer: str | None = None
        """The one that the user has picked. It outlasts a run."""
        self._dependents: tuple[object, Dependents] = None, Dependents()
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

    def select_layer(self, layer: str | None) -> None:
        self.layer = layer
        self.select(self.selection)

    def track(self, stored: StoredRun) -> Track | None:
        """The selected one of the run's timelines, or else its first."""
        index = self.selection.track if stored is self._runs.chosen else 0
        return next((track for track in stored.tracks[index : index + 1] if track.rows), None)

    def sample(self, stored: StoredRun) -> tuple[Track, int] | None:
        """The step that is picked in this run, as an index."""
        step = self.selection.step if stored is self._runs.chosen else None
        track = None if step is None else self.track(stored)
        return (track, track.nearest(step)) if track and step is not None else None

    def lane(self, stored: StoredRun | None) -> int | None:
        return self.selection.lane if stored is self._runs.chosen else None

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

    def values(self, document: Document) -> list[ShownValue]:
        """Only those whose text is unchanged: old numbers beside new code would mislead."""
        if (stored := self.runs.current.get(document.path)) is None:
            return []
        edits, lane = self._edits_since(stored), self.lane(stored)
        # A gradient comes back through every line after its variable.
        has_other_loss = any(v.grad and v.function in edits.is_inside for v in stored.run.values)
        has_error = any(finding.severity == "error" for finding in stored.run.findings)
        shown = []
        for whole in (v for v in stored.run.values if stored.paths[v.span.file] == document.path):
            sample = self.sample(stored) or training_sample(
                stored.tracks, stored.run.findings, whole
            )
            value = sample[0].at(whole, sample[1], lane) if sample else whole
            if value is None or (place := _place(stored, value.span, document)).stale:
                continue
            if value.role == "parameter":
                is_outdated = value.function in edits.functions
            else:
                is_outdated = (value.span.file, place.span.line) in edits.lines
            in_layer = value.in_layer(self.layer) if self.layer else None
            when = None if value.call is None else f"call {value.call:,}"
            if sample and sample[0].loop:
                when = f"iteration {sample[0].steps[sample[1]]:,} of `{sample[0].function}`"
                when += "" if lane is None else f", lane {lane}"
            shown.append(
                ShownValue(value, in_layer, place, when, is_outdated, has_other_loss, has_error)
            )
        return shown

    def _edits_since(self, stored: StoredRun) -> Dependents:
        documents = ((file, self.documents.at(stored.paths[file])) for file in stored.run.sources)
        now = {file: document.text for file, document in documents if document}
        if self._dependents[0] != (key := (stored, now)):
            traced = {value.function for value in stored.run.values}
            repeated = {
                v.function for v in stored.run.values if v.instances and v.role == "parameter"
            }
            self._dependents = key, dependents.of_edits(stored.run.sources, now, traced, repeated)
        return self._dependents[1]

    def locate(self, stored: StoredRun, span: Span) -> PlacedSpan | None:
        """None if the file is gone."""
        document = self.documents.at(stored.paths[span.file])
        return document and _place(stored, span, document)


def _place(stored: StoredRun, span: Span, document: Document) -> PlacedSpan:
    if (then := stored.run.sources.get(span.file)) is None:
        return PlacedSpan(document, span, stale=False)
    followed = follow(span, then, document.text)
    return PlacedSpan(document, followed.span, followed.stale)
