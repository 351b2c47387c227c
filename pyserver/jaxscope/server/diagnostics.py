"""Keeps the client's diagnostics equal to the stored findings, and to what tracing finds."""

from collections.abc import Callable
from pathlib import Path

from lsprotocol import types

from jaxscope.model.codes import SILENT_CODES
from jaxscope.server.on_type import diagnostics as on_type
from jaxscope.server.on_type.traces import OpenFileTraces
from jaxscope.server.runs.findings import diagnostic
from jaxscope.server.runs.overlay import Overlay


class Diagnostics:
    def __init__(
        self,
        overlay: Overlay,
        traces: OpenFileTraces,
        send: Callable[[types.PublishDiagnosticsParams], None],
    ) -> None:
        self._overlay, self._traces, self._send = overlay, traces, send
        self._published: dict[str, list[types.Diagnostic]] = {}

    def publish(self) -> None:
        """Sends only what differs from last time, so it is cheap to call often."""
        wanted: dict[str, list[types.Diagnostic]] = {}
        for path in self._blamed_files():
            if document := self._overlay.documents.at(path):
                markers = self._overlay.markers(document)
                wanted[document.uri] = [diagnostic(self._overlay, marker) for marker in markers]
        for uri, errors in on_type.by_uri(self._traces, self._overlay.documents).items():
            # What a run found on a line that has since been edited gives way to what is there now.
            now = {(e.code, e.range.start.line) for e in errors if e.code in SILENT_CODES}
            wanted[uri] = [
                d
                for d in wanted.get(uri, ())
                if not (d.data and d.data["stale"] and (d.code, d.range.start.line) in now)
            ]
            ran_into = {(d.code, d.range.start.line) for d in wanted[uri]}
            wanted[uri].extend(e for e in errors if (e.code, e.range.start.line) not in ran_into)
        # Clearing comes first, since two spellings of a URI may be one file to the client.
        for uri in [*(self._published.keys() - wanted.keys()), *wanted]:
            if (diagnostics := wanted.get(uri, [])) != self._published.get(uri, []):
                self._send(types.PublishDiagnosticsParams(uri=uri, diagnostics=diagnostics))
        self._published = wanted

    def _blamed_files(self) -> set[Path]:
        """A store above the workspace also has its neighbours' findings, which are left out."""
        documents, findings = self._overlay.documents, self._overlay.runs.findings
        folders = [folder.resolve() for folder in documents.folders]
        opened = set(documents.paths())
        ours = {
            stored
            for stored in {stored for standing in findings.values() for stored, _ in standing}
            if any(
                path in opened or any(path.is_relative_to(folder) for folder in folders)
                for path in stored.paths.values()
            )
        }
        return {path for path, standing in findings.items() if any(s in ours for s, _ in standing)}
