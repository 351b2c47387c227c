import asyncio
import contextlib
import itertools
import os
import sys
import time
from pathlib import Path

import pytest
import pytest_asyncio
from lsprotocol import types
from pytest_lsp import make_test_lsp_client

from jaxscope.model.runs import Run
from jaxscope.model.store import Store, new_run_id

PATIENCE_SECONDS = 90


class Editor:
    """A real LSP client, with the few gestures that the tests need."""

    def __init__(self, root):
        self.root = root
        self.statuses = []
        self.hint_refreshes = self.lens_refreshes = 0
        self.client = make_test_lsp_client()
        self._opened = set()
        self._versions = itertools.count(1)

        @self.client.feature("jaxscope/status")
        def status(params):
            self.statuses.append((params.state, params.message))

        @self.client.feature(types.WORKSPACE_INLAY_HINT_REFRESH)
        def refresh(params):
            self.hint_refreshes += 1

        @self.client.feature(types.WORKSPACE_CODE_LENS_REFRESH)
        def refresh_lenses(params):
            self.lens_refreshes += 1

    async def start(self, encoding, refreshes_lenses, options):
        await self.client.start_io(sys.executable, "-m", "jaxscope", "lsp")
        capabilities = types.ClientCapabilities(
            general=types.GeneralClientCapabilities(position_encodings=[encoding]),
            workspace=types.WorkspaceClientCapabilities(
                inlay_hint=types.InlayHintWorkspaceClientCapabilities(refresh_support=True),
                code_lens=types.CodeLensWorkspaceClientCapabilities(refreshes_lenses),
            ),
        )
        folders = [types.WorkspaceFolder(self.root.as_uri(), "workspace")]
        await self.client.initialize_session(
            types.InitializeParams(
                capabilities, workspace_folders=folders, initialization_options=options
            )
        )

    def open(self, path, text=None):
        text = path.read_text(encoding="utf-8") if text is None else text
        item = types.TextDocumentItem(path.as_uri(), "python", next(self._versions), text)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        self._opened.add(path)

    def close_all(self):
        while self._opened:
            params = types.DidCloseTextDocumentParams(_identify(self._opened.pop()))
            self.client.text_document_did_close(params)

    def type(self, path, start, end, text):
        where = types.Range(types.Position(*start), types.Position(*end))
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(next(self._versions), path.as_uri()),
                [types.TextDocumentContentChangePartial(where, text)],
            )
        )

    def configure(self, settings):
        params = types.DidChangeConfigurationParams({"jaxscope": settings})
        self.client.workspace_did_change_configuration(params)

    async def hover(self, path, line, character):
        params = types.HoverParams(_identify(path), types.Position(line, character))
        result = await self.client.text_document_hover_async(params)
        return result and result.contents.value

    async def hints(self, path, first=0, last=1000):
        params = types.InlayHintParams(_identify(path), _lines(first, last))
        return list(await self.client.text_document_inlay_hint_async(params))

    async def hover_on(self, path, text, source=None):
        """At the start of the first `text`, or where it has a `^`."""
        source = path.read_text(encoding="utf-8") if source is None else source
        before = source[: source.index(text.replace("^", "")) + max(text.find("^"), 0)]
        return await self.hover(path, before.count("\n"), len(before.rpartition("\n")[2]))

    async def lenses(self, path):
        lenses = await self.client.text_document_code_lens_async(
            types.CodeLensParams(_identify(path))
        )
        return {lens.range.start.line: lens.command for lens in lenses}

    async def execute(self, command, *arguments):
        params = types.ExecuteCommandParams(command.command, [*command.arguments, *arguments])
        await self.client.workspace_execute_command_async(params)

    async def ask(self, method, path, **params):
        params = {"uri": path.as_uri(), **params}
        return await self.client.protocol.send_request_async(f"jaxscope/{method}", params)

    async def run(self, path, **environment):
        """Run a script under jaxscope, and wait until the server has read the finished run."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "jaxscope", "run", path.name),
            cwd=path.parent,
            env=os.environ | environment,
            stderr=asyncio.subprocess.PIPE,
        )
        report = (await process.communicate())[1].decode()
        assert process.returncode == 0 and "jaxscope: warning" not in report, report
        # Opening a file makes the next request wait for the store to be read.
        self.open(path.with_name(f"unsaved{next(self._versions)}.py"), "")

    async def actions(self, path, line):
        context = types.CodeActionContext([])
        params = types.CodeActionParams(_identify(path), _lines(line, line), context)
        return list(await self.client.text_document_code_action_async(params))

    async def diagnostics(self, path, until=bool):
        def current():
            return list(self.client.diagnostics.get(path.as_uri(), ()))

        await self.wait_until(lambda: until(current()))
        return current()

    async def wait_until(self, condition):
        await _wait_until(condition, lambda: f"diagnostics are {self.client.diagnostics}")


async def _wait_until(condition, describe=lambda: "the condition is false"):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"still waiting; {describe()}"
        await asyncio.sleep(0.02)


@pytest.fixture
def wait_until():
    return _wait_until


def _identify(path):
    return types.TextDocumentIdentifier(path.as_uri())


def _lines(first, last):
    return types.Range(types.Position(first, 0), types.Position(last, 1000))


@contextlib.asynccontextmanager
async def _editor(root, encoding="utf-16", refreshes_lenses=False, **options):
    editor = Editor(root)
    await editor.start(encoding, refreshes_lenses, options)
    try:
        yield editor
    finally:
        await editor.client.shutdown_session()
        await editor.client.stop()


@pytest.fixture
def start_editor():
    return _editor


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def editor(tmp_path_factory):
    """One server for a whole file of tests."""
    async with _editor(tmp_path_factory.mktemp("work space")) as editor:
        yield editor


@pytest.fixture
def project(editor, tmp_path):
    """A project of the test's own, inside the shared workspace."""
    folder = editor.root / tmp_path.name
    folder.mkdir()
    (folder / "pyproject.toml").touch()
    return folder


@pytest.fixture
def record():
    def record(root: Path, sources, **fields):
        for file, text in sources.items():
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            (root / file).write_text(text, encoding="utf-8")
        run = Run(**{"id": new_run_id(), "sources": sources, **fields})
        Store(root).write(run)
        return run

    return record
