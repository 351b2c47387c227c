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

from jaxscope import __version__
from jaxscope.server.documents import Documents, path_of
from jaxscope.server.explorer import exploring
from jaxscope.server.explorer.functions import UNTRUSTED
from jaxscope.server.hints import hints
from jaxscope.server.history import requests
from jaxscope.server.hover import hover
from jaxscope.server.notebooks import joining
from jaxscope.server.notebooks.cell_messages import CellMessages, CellProtocol
from jaxscope.server.notebooks.cell_runs import CellRuns
from jaxscope.server.progress import progress
from jaxscope.server.publisher import Publisher
from jaxscope.server.replaying import Replays
from jaxscope.server.runs import findings
from jaxscope.server.runs.stored import Poller, Runs
from jaxscope.server.runs.view import View
from jaxscope.server.settings import Settings, interpreters_by_folder, member
from jaxscope.server.tracing.checks import Checks
from jaxscope.server.tracing.explorer import Explorer
from jaxscope.server.tracing.tracer import State, Tracer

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

    def handle_message(self, message: Any) -> None:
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
        self._cell_runs = CellRuns(opened)
        cast(_Protocol, self.protocol).cells = CellMessages(opened)
        joining.register(self, opened, self._notebook_changed)
        self.view = View(self.documents)
        self.explorer = Explorer(self.view)
        self.checks = Checks(self.explorer, self._show_checks)
        self._publisher = Publisher(self.view, self.checks, self.text_document_publish_diagnostics)
        self._poller = Poller()
        self._polling_turn = asyncio.Lock()
        self._background: asyncio.Task[None] | None = None
        self._status: tuple[State, str] | None = None
        self._polled: list[Path] | None = None
        self._checked_against: object = None
        self.replays = Replays(self, self.explorer, self._refresh_lenses)
        _register_features(self)
        exploring.register(self, self.explorer, self.checks, self.catch_up, self.replays.lenses)
        requests.register(self, self.explorer, self.catch_up, self._show_checks)

    def configure(self, params: types.InitializeParams) -> None:
        options = params.initialization_options
        self.explorer.settings = Settings.read(member(options, "settings"))
        self.explorer.has_views = member(options, "views") is True
        encoding = self.workspace.position_encoding or "utf-16"
        self.documents.encoding = getattr(encoding, "value", encoding)
        self.read_folders()
        if member(options, "trusted") is not False:
            interpreter = str(member(options, "interpreter") or sys.executable)
            by_folder = interpreters_by_folder(options)
            self.explorer.tracer = Tracer(interpreter, self._report, by_folder)

    def begin(self) -> None:
        self._background = asyncio.create_task(self._run_in_background())
        if self.explorer.tracer is None:
            self._report("untrusted", UNTRUSTED)

    def read_folders(self) -> None:
        uris = list(self.workspace.folders) or [self.workspace.root_uri or ""]
        self.documents.folders = [path for uri in uris if (path := path_of(uri))]

    def publish(self) -> None:
        self._publisher.publish()

    async def catch_up(self) -> None:
        """A request that follows `didOpen` at once must see the runs for that file."""
        if self._polled != self._open_paths():
            await asyncio.shield(self._poll())

    def refresh_hints(self) -> None:
        workspace = self.client_capabilities.workspace
        if workspace and workspace.inlay_hint and workspace.inlay_hint.refresh_support:
            self.workspace_inlay_hint_refresh(None)

    def _notebook_changed(self) -> None:
        self.view.runs = self._cell_runs.retold()
        self.publish()
        self.checks.schedule()

    def _show_checks(self) -> None:
        self.publish()
        self.refresh_hints()
        self._refresh_lenses()

    def _refresh_lenses(self) -> None:
        workspace = self.client_capabilities.workspace
        if workspace and workspace.code_lens and workspace.code_lens.refresh_support:
            self.workspace_code_lens_refresh(None)

    async def _run_in_background(self) -> None:
        """Cancelled however the server ends, while the event loop can still stop the worker."""
        try:
            await self._poll_for_ever()
        finally:
            self.checks.cancel()
            self.replays.cancel()
            if self.explorer.tracer is not None:
                await self.explorer.tracer.close()

    async def _poll_for_ever(self) -> None:
        while True:
            try:
                await self._poll()
            except Exception:
                _log.exception("cannot show the stored runs")
            await asyncio.sleep(_POLL_SECONDS)

    async def _poll(self) -> None:
        async with self._polling_turn:
            opened = self._open_paths()
            runs, problems = await asyncio.to_thread(
                self._poller.poll, self.documents.folders, opened
            )
            self._polled = opened
            if runs is not None:
                self._cell_runs.stored = runs
                self.view.runs = self._cell_runs.retold()
                self.refresh_hints()
                self._refresh_lenses()
                self._check_against(runs)
            self.checks.notice_changes_on_disk()
            if problems:
                more = f" {len(problems) - 1} more runs cannot be read." * (len(problems) > 1)
                message = f"jaxscope: {problems[0]}{more}"
                self.window_show_message(
                    types.ShowMessageParams(types.MessageType.Warning, message)
                )
            # Even with no new run: a closed file may have changed on disk.
            self._publisher.publish()

    def _check_against(self, runs: Runs) -> None:
        """A run that is under way saves often, and seldom has anything new for a trace."""
        known = [(s.run.id, len(s.run.signatures), len(s.run.programs)) for s in runs.newest_first]
        if known != self._checked_against:
            self._checked_against = known
            if self.explorer.has_views:
                self.protocol.notify("jaxscope/runs")
            self.checks.schedule()

    def _open_paths(self) -> list[Path]:
        return [document.path for document in self.documents.open.values()]

    def _report(self, state: State, message: str) -> None:
        if (state, message) != self._status:
            self._status = state, message
            self.protocol.notify("jaxscope/status", {"state": state, "message": message})


def _register_features(server: Server) -> None:
    documents, view = server.documents, server.view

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
            server.explorer.settings = Settings.read(settings)
            server.refresh_hints()
            server.checks.schedule()

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    def opened(params: types.DidOpenTextDocumentParams) -> None:
        documents.did_open(params.text_document.uri, params.text_document.text)
        server.publish()
        server.checks.schedule()

    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def changed(params: types.DidChangeTextDocumentParams) -> None:
        if (uri := params.text_document.uri) in documents.open:
            for change in params.content_changes:
                documents.open[uri] = documents.open[uri].edited(change)
            server.publish()
            server.checks.schedule(first=documents.open[uri].path)

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def closed(params: types.DidCloseTextDocumentParams) -> None:
        documents.open.pop(params.text_document.uri, None)
        server.publish()
        server.checks.schedule()

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    async def hovered(params: types.HoverParams) -> types.Hover | None:
        await server.catch_up()
        if (document := documents.open.get(params.text_document.uri)) is None:
            return None
        point = document.point(params.position)
        # The client that has the views shows `jaxscope/status` instead.
        async with progress(server, "Tracing", is_wanted=not server.explorer.has_views):
            return await hover(server.explorer, server.checks, document, point)

    @server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
    async def inlay_hints(params: types.InlayHintParams) -> list[types.InlayHint]:
        await server.catch_up()
        document = documents.open.get(params.text_document.uri)
        if document is None or not server.explorer.settings.hints:
            return []
        found = await hints(server.explorer, server.checks, document)
        return [hint for hint in found if params.range.start <= hint.position <= params.range.end]

    @server.feature(
        types.TEXT_DOCUMENT_CODE_ACTION,
        types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.QuickFix]),
    )
    async def actions(params: types.CodeActionParams) -> list[types.CodeAction]:
        await server.catch_up()
        if (document := documents.open.get(params.text_document.uri)) is None:
            return []
        return [
            action
            for marker in view.markers(document)
            if (lines := document.range(marker.place.span)).start.line <= params.range.end.line
            and params.range.start.line <= lines.end.line
            for action in (findings.quick_fix(view, marker), *server.replays.actions(marker))
            if action
        ]
