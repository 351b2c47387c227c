"""A real language server, and the few gestures that the benchmarks need."""

import contextlib
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient


class Editor:
    def __init__(self) -> None:
        self.client = LanguageClient("benchmark", "1")
        self.client.feature("jaxscope/status")(lambda params: None)
        self._diagnostics: dict[str, Sequence[types.Diagnostic]] = {}
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(
            lambda params: self._diagnostics.update({params.uri: params.diagnostics})
        )

    def open(self, path: Path) -> None:
        item = types.TextDocumentItem(path.as_uri(), "python", 0, path.read_text())
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def replace(self, path: Path, text: str, version: int) -> None:
        document = types.VersionedTextDocumentIdentifier(version, path.as_uri())
        change = types.TextDocumentContentChangeWholeDocument(text)
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    def close(self, path: Path) -> None:
        document = types.TextDocumentIdentifier(path.as_uri())
        self.client.text_document_did_close(types.DidCloseTextDocumentParams(document))

    async def errors(self, path: Path) -> list[types.Diagnostic]:
        """Lenses wait until the file has been traced."""
        document = types.TextDocumentIdentifier(path.as_uri())
        await self.client.text_document_code_lens_async(types.CodeLensParams(document))
        return [d for d in self._diagnostics.get(path.as_uri(), ()) if d.code == "trace-error"]

    async def hover(self, path: Path, line: int, indent: int = 0) -> str:
        """On the name of the function whose `def` is on `line`."""
        document = types.TextDocumentIdentifier(path.as_uri())
        params = types.HoverParams(document, types.Position(line - 1, indent + len("def ")))
        result = await self.client.text_document_hover_async(params)
        return getattr(result and result.contents, "value", "")


@contextlib.asynccontextmanager
async def cold_server(root: Path, seconds: int = 20) -> AsyncIterator[Editor]:
    editor = Editor()
    await editor.client.start_io(sys.executable, "-m", "jaxscope", "lsp")
    options = {"settings": {"trace": {"timeoutSeconds": seconds}}}
    await editor.client.initialize_async(
        types.InitializeParams(
            types.ClientCapabilities(), root_uri=root.as_uri(), initialization_options=options
        )
    )
    editor.client.initialized(types.InitializedParams())
    try:
        yield editor
    finally:
        await editor.client.shutdown_async(None)
        editor.client.exit(None)
        await editor.client.stop()


@contextlib.contextmanager
def project() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "pyproject.toml").touch()
        yield Path(folder).resolve()
