"""`jaxscope lsp`: the language server, on standard streams. It never loads JAX."""

import argparse
import asyncio
import logging
import sys
from pathlib import Path
from typing import Any, cast

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.protocol import lsp_method
from pygls.protocol.json_rpc import RPCMessage

from jaxscope import __version__
from jaxscope.server.diagnostics import Diagnostics
from jaxscope.server.explorer import requests as explorer_requests
from jaxscope.server.explorer.lookup import UNTRUSTED
from jaxscope.server.hints import hints
from jaxscope.server.history import requests as history_requests
from jaxscope.server.hover import hover
from jaxscope.server.lenses import lenses
from jaxscope.server.lsp import messages
from jaxscope.server.lsp.documents import Documents, path_of
from jaxscope.server.lsp.progress import progress
from jaxscope.server.lsp.settings import ClientSettings, interpreters_by_folder, member
from jaxscope.server.notebooks import joining
from jaxscope.server.notebooks.cell_messages import CellMessages, CellProtocol
from jaxscope.server.notebooks.kernel_runs import KernelRuns
from jaxscope.server.on_type.diagnostics import quick_fixes
from jaxscope.server.on_type.traces import OpenFileTraces
from jaxscope.server.profiles import requests as profile_requests
from jaxscope.server.replays import Replays
from jaxscope.server.runs import findings
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.runs.snapshot import Runs
from jaxscope.server.runs.stored import Poller
from jaxscope.server.state import State
from jaxscope.server.tracing.pool import Status, WorkerPool

_POLL_SECONDS = 0.3

_log = logging.getLogger("jaxscope")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="jaxscope lsp", description="Start the language server.")
    # Many clients add this to any server's command line.
    parser.add_argument("--stdio", action="store_true", help=argparse.SUPPRESS)
    parser.parse_args(argv)
    logging.basicConfig(stream=sys.stderr, level=logging.ERROR)
    Server().start_io()
    return 0


class _Protocol(CellProtocol):
    @lsp_method(types.TEXT_DOCUMENT_DID_CHANGE)
    def lsp_text_document__did_change(self, params: types.DidChangeTextDocumentParams) -> Any:
        # pygls takes a form feed for the end of a line, and then misplaces edits.
        yield self.fm.features[types.TEXT_DOCUMENT_DID_CHANGE], (params,), None

    def handle_message(self, message: RPCMessage) -> None:
        super().handle_message(message)
        # pygls would keep a future for every notification, and so for every keystroke.
        for key in [key for key, future in self._request_futures.items() if future.done()]:
            del self._request_futures[key]


class Server(LanguageServer):
    def __init__(self) -> None:
        super().__init__(
            "jaxscope", __version__, protocol_cls=_Protocol, notebook_document_sync=joining.SYNC
        )
        self.documents = Documents()
        opened = joining.Notebooks(self.documents)
        self._kernel_runs = KernelRuns(opened)
        cast(_Protocol, self.protocol).cells = CellMessages(opened)
        joining.register(self, opened, self._notebook_changed)
        self.overlay = Overlay(self.documents)
        self.state = State(self.overlay)
        self.traces = OpenFileTraces(self.state, self._refresh_all)
        self._diagnostics = Diagnostics(
            self.overlay, self.traces, self.text_document_publish_diagnostics
        )
        self._poller = Poller()
        self._polling_turn = asyncio.Lock()
        self._background: asyncio.Task[None] | None = None
        self._status: tuple[Status, str] | None = None
        self._polled: list[Path] | None = None
        self._traced_with: list[tuple[str, int, int]] | None = None
        self.replays = Replays(self, self.state, self._refresh_lenses)
        _register_features(self)
        explorer_requests.register(self, self.state, self.catch_up, self.traces.schedule)
        profile_requests.register(self, self.state, self.catch_up)
        history_requests.register(self, self.state, self.catch_up, self._poll, self._refresh_all)

    def configure(self, params: types.InitializeParams) -> None:
        options = params.initialization_options
        self.state.settings = ClientSettings.read(member(options, "settings"))
        self.state.has_views = member(options, "views") is True
        encoding = self.workspace.position_encoding or "utf-16"
        self.documents.encoding = getattr(encoding, "value", encoding)
        self.read_folders()
        if member(options, "trusted") is not False:
            interpreter = str(member(options, "interpreter") or sys.executable)
            by_folder = interpreters_by_folder(options)
            self.state.tracer = WorkerPool(interpreter, self._report, by_folder)

    def begin(self) -> None:
        self._background = asyncio.create_task(self._run_in_background())
        if self.state.tracer is None:
            self._report("untrusted", UNTRUSTED)

    def read_folders(self) -> None:
        uris = list(self.workspace.folders) or [self.workspace.root_uri or ""]
        self.documents.folders = [path for uri in uris if (path := path_of(uri))]

    def publish(self) -> None:
        self._diagnostics.publish()

    async def catch_up(self) -> None:
        """A request that follows `didOpen` at once must see the runs for that file."""
        if self._polled != self.documents.paths():
            await asyncio.shield(self._poll())

    @property
    def can_refresh_lenses(self) -> bool:
        workspace = self.client_capabilities.workspace
        return bool(workspace and workspace.code_lens and workspace.code_lens.refresh_support)

    def refresh_hints(self) -> None:
        workspace = self.client_capabilities.workspace
        if workspace and workspace.inlay_hint and workspace.inlay_hint.refresh_support:
            self.workspace_inlay_hint_refresh(None)

    def _notebook_changed(self) -> None:
        self.overlay.runs = self._kernel_runs.mapped()
        self.publish()
        self.traces.schedule()

    def _refresh_all(self) -> None:
        self.publish()
        self.refresh_hints()
        self._refresh_lenses()

    def _refresh_lenses(self) -> None:
        if self.can_refresh_lenses:
            self.workspace_code_lens_refresh(None)

    async def _run_in_background(self) -> None:
        """Cancelled however the server ends, while the event loop can still stop the worker."""
        try:
            await self._poll_for_ever()
        finally:
            self.traces.cancel()
            self.replays.cancel()
            if self.state.tracer is not None:
                await self.state.tracer.close()

    async def _poll_for_ever(self) -> None:
        while True:
            try:
                await self._poll()
            except Exception:
                _log.exception("cannot show the stored runs")
            await asyncio.sleep(_POLL_SECONDS)

    async def _poll(self) -> None:
        async with self._polling_turn:
            opened = self.documents.paths()
            runs, problems = await asyncio.to_thread(
                self._poller.poll, self.documents.folders, opened
            )
            self._polled = opened
            if runs is not None:
                self._kernel_runs.stored = runs
                self.overlay.runs = self._kernel_runs.mapped()
                self.refresh_hints()
                self._refresh_lenses()
                self._retrace_if_new(runs)
            self.traces.notice_changes_on_disk()
            if problems:
                more = f" {len(problems) - 1} more runs cannot be read." * (len(problems) > 1)
                messages.show(self, types.MessageType.Warning, f"jaxscope: {problems[0]}{more}")
            # Even with no new run: a closed file may have changed on disk.
            self._diagnostics.publish()

    def _retrace_if_new(self, runs: Runs) -> None:
        """A run that is under way saves often, and seldom has anything new for a trace."""
        known = [(s.run.id, len(s.run.signatures), len(s.run.programs)) for s in runs.newest_first]
        known += [(stored.run.id, 0, 0) for stored in runs.profiles]
        if known != self._traced_with:
            self._traced_with = known
            if self.state.has_views:
                self.protocol.notify("jaxscope/runs")
            self.traces.schedule()

    def _report(self, status: Status, message: str) -> None:
        if (status, message) != self._status:
            self._status = status, message
            self.protocol.notify("jaxscope/status", {"state": status, "message": message})


def _register_features(server: Server) -> None:
    documents, overlay = server.documents, server.overlay

    @server.feature(types.INITIALIZE)
    def initialize(params: types.InitializeParams) -> None:
        server.configure(params)

    @server.feature(types.INITIALIZED)
    def initialized(params: types.InitializedParams) -> None:
        server.begin()

    @server.feature(types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS)
    def folders_changed(params: types.DidChangeWorkspaceFoldersParams) -> None:
        server.read_folders()

    @server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
    def configuration_changed(params: types.DidChangeConfigurationParams) -> None:
        if (settings := member(params.settings, "jaxscope")) is not None:
            server.state.settings = ClientSettings.read(settings)
            server.refresh_hints()
            server.traces.schedule()

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenTextDocumentParams) -> None:
        documents.did_open(params.text_document.uri, params.text_document.text)
        server.publish()
        server.traces.schedule()

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def changed(params: types.DidChangeTextDocumentParams) -> None:
        if (uri := params.text_document.uri) in documents.open:
            for change in params.content_changes:
                documents.open[uri] = documents.open[uri].edited(change)
            server.publish()
            server.traces.schedule(first=documents.open[uri].path)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseTextDocumentParams) -> None:
        documents.open.pop(params.text_document.uri, None)
        server.publish()
        server.traces.schedule()

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    async def hovered(params: types.HoverParams) -> types.Hover | None:
        await server.catch_up()
        if (document := documents.open.get(params.text_document.uri)) is None:
            return None
        point = document.point(params.position)
        # The client that has the views shows `jaxscope/status` instead.
        async with progress(server, "Tracing", is_wanted=not server.state.has_views):
            return await hover(server.state, server.traces, document, point)

    @server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
    async def inlay_hints(params: types.InlayHintParams) -> list[types.InlayHint]:
        await server.catch_up()
        document = documents.open.get(params.text_document.uri)
        if document is None or not server.state.settings.hints:
            return []
        found = await hints(server.state, server.traces, document)
        return [hint for hint in found if params.range.start <= hint.position <= params.range.end]

    @server.feature(types.TEXT_DOCUMENT_CODE_LENS)
    async def code_lenses(params: types.CodeLensParams) -> list[types.CodeLens]:
        await server.catch_up()
        if not server.can_refresh_lenses:
            # This client would not ask again when the traces are done.
            await server.traces.settled()
        if (document := documents.open.get(params.text_document.uri)) is None:
            return []
        found = await lenses(server.state, server.traces, document)
        return [*found, *server.replays.lenses(document)]

    @server.feature(
        types.TEXT_DOCUMENT_CODE_ACTION,
        types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.QuickFix]),
    )
    async def actions(params: types.CodeActionParams) -> list[types.CodeAction]:
        await server.catch_up()
        if (document := documents.open.get(params.text_document.uri)) is None:
            return []
        found = [
            action
            for marker in overlay.markers(document)
            if (lines := document.range(marker.place.span)).start.line <= params.range.end.line
            and params.range.start.line <= lines.end.line
            for action in (findings.quick_fix(overlay, marker), *server.replays.actions(marker))
            if action
        ]
        # A run, or another open script, may have found the same.
        for fix in quick_fixes(server.traces, documents, document, params.range):
            found += [fix] * all(fix.edit != other.edit for other in found)
        return found
