"""Cells, as an LSP client sends them, with a run that a real kernel recorded."""

import asyncio
import itertools

import pytest
from lsprotocol import types

from kernels import kernel

pytestmark = pytest.mark.asyncio(loop_scope="module")

CELLS = {
    "imports": "%load_ext jaxscope\nimport jax, jax.numpy as jnp\nif False:\n    !echo (",
    "shell": "%%bash\nthis is no (Python",
    "helper": "\ndef square(x):\n    return (x * x).sum()",
    "loss": "%%time\ndef distance(x):\n    é = square(x)\n    return jnp.sqrt(é)",
    "call": "g = jax.jit(jax.grad(distance))(jnp.zeros(7))",
}


class Notebook:
    def __init__(self, editor, path, cells):
        self.editor, self.client, self.path = editor, editor.client, path
        self._versions = itertools.count(1)
        notebook = types.NotebookDocument(
            path.as_uri(), "jupyter-notebook", 0, [self._cell(name) for name in cells]
        )
        texts = [self._item(name, text) for name, text in cells.items()]
        self.client.notebook_document_did_open(types.DidOpenNotebookDocumentParams(notebook, texts))

    def __getitem__(self, name):
        """Something that the editor's gestures take for a path."""
        uri = f"vscode-notebook-cell:{self.path.as_posix()}#{name}"
        return type("Cell", (), {"as_uri": staticmethod(lambda: uri)})

    def _cell(self, name):
        return types.NotebookCell(types.NotebookCellKind.Code, self[name].as_uri())

    def _item(self, name, text):
        return types.TextDocumentItem(self[name].as_uri(), "python", 0, text)

    def _change(self, **changes):
        self.client.notebook_document_did_change(
            types.DidChangeNotebookDocumentParams(
                types.VersionedNotebookDocumentIdentifier(next(self._versions), self.path.as_uri()),
                types.NotebookDocumentChangeEvent(
                    cells=types.NotebookDocumentCellChanges(**changes)
                ),
            )
        )

    def type(self, name, line, character, text):
        at = types.Position(line, character)
        cell = types.VersionedTextDocumentIdentifier(next(self._versions), self[name].as_uri())
        change = types.TextDocumentContentChangePartial(types.Range(at, at), text)
        self._change(text_content=[types.NotebookDocumentCellContentChanges(cell, [change])])

    def insert(self, position, name, text):
        array = types.NotebookCellArrayChange(position, 0, [self._cell(name)])
        structure = types.NotebookDocumentCellChangeStructure(array, [self._item(name, text)])
        self._change(structure=structure)

    def close(self):
        notebook = types.NotebookDocumentIdentifier(self.path.as_uri())
        self.client.notebook_document_did_close(types.DidCloseNotebookDocumentParams(notebook, []))


async def test_a_function_is_traced_with_the_cells_around_it(editor, project):
    notebook = Notebook(editor, project / "never saved.ipynb", CELLS)
    hover = await editor.hover(notebook["loss"], 1, 6)
    assert "f32[7]" in hover
    assert "reduce_sum" in hover.partition("```jaxpr")[2]

    notebook.insert(1, "unfinished", "def half(x:\n")
    notebook.type("helper", 2, 11, "jnp.tanh(x).max() + ")
    assert "tanh" in await editor.hover(notebook["loss"], 1, 6)
    listing = await editor.ask("listing", notebook["loss"], line=2)
    assert [notebook["helper"].as_uri(), 2] in [chain[0] for chain in listing.sources if chain]

    notebook.insert(
        6, "branch", "@jax.jit\ndef f(x):\n    return 1 if x > 0 else 2\nf(jnp.ones(()))"
    )
    error, call = await editor.diagnostics(notebook["branch"])
    assert (error.code, error.range.start.line, call.range.start.line) == ("trace-error", 2, 3)
    assert "fails on `return 1 if x > 0 else 2`:" in call.message
    assert error.related_information[0].location.uri == notebook["branch"].as_uri()
    assert list(await editor.lenses(notebook["loss"])) == [1]
    assert "code cell 7, line 3" in await editor.hover(notebook["branch"], 1, 4)
    notebook.close()
    await editor.diagnostics(notebook["branch"], until=lambda found: not found)


async def test_a_kernels_findings_and_numbers_are_shown_in_its_cells(editor, project):
    def run_cells():
        with kernel(project, "work.ipynb") as running:
            for name in ("imports", "helper", "loss", "call"):
                assert running.run(CELLS[name], name).error is None

    await asyncio.to_thread(run_cells)
    copy = Notebook(editor, project / "copy.ipynb", CELLS)
    notebook = Notebook(editor, project / "work.ipynb", CELLS)
    (marker,) = await editor.diagnostics(notebook["loss"])
    assert (marker.code, marker.range.start.line) == ("nan", 3)
    related = {(r.location.uri, r.location.range.start.line) for r in marker.related_information}
    assert {(notebook["helper"].as_uri(), 2), (notebook["call"].as_uri(), 0)} <= related
    assert not editor.client.diagnostics.get(copy["loss"].as_uri())
    assert "backward pass" in await editor.hover(notebook["loss"], 3, 16)

    hints = await editor.hints(notebook["loss"])
    assert {hint.position.line for hint in hints} <= {1, 2, 3}
    assert any("∇" in h.label for h in hints if h.position == types.Position(2, 5))

    notebook.insert(0, "title", "x = 1\ny = 2")
    notebook.type("loss", 1, 0, "# moved\n")
    await editor.diagnostics(notebook["loss"], lambda found: found[0].range.start.line == 4)
    (fix,) = [a for a in await editor.actions(notebook["loss"], 4) if a.is_preferred]
    ((uri, edits),) = fix.edit.changes.items()
    assert (uri, edits[0].range.start.line) == (notebook["loss"].as_uri(), 4)

    notebook.type("loss", 4, 21, " + 1")
    await editor.diagnostics(notebook["loss"], lambda found: "stale" in found[0].message)
    notebook.close(), copy.close()
