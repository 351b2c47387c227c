"""The lenses and actions of a captured fault, through a real LSP client."""

import pytest
from lsprotocol import types

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROGRAM = """import jax, jax.numpy as jnp

def length(x):
    return jnp.linalg.norm(x)

print(jax.jit(jax.grad(length))(jnp.zeros(2)))
"""
LINE = 3


async def commands(editor, path):
    params = types.CodeLensParams(types.TextDocumentIdentifier(path.as_uri()))
    lenses = await editor.client.text_document_code_lens_async(params)
    return {lens.command.title: lens.command for lens in lenses if lens.range.start.line == LINE}


async def test_replaying_checking_a_fix_and_exporting(editor, project, start_editor):
    path, edits = project / "main.py", []
    path.write_text(PROGRAM)
    await editor.run(path)
    editor.open(path)
    await editor.diagnostics(path)
    offered = await commands(editor, path)
    assert list(offered) == ["Replay", "Export as test"]

    @editor.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)
    def answer(params):
        assert "with this fix, the NaN at main.py:4 is gone" in params.message
        return params.actions[0]

    @editor.client.feature(types.WORKSPACE_APPLY_EDIT)
    def apply(params):
        edits.append(params.edit)
        return types.ApplyWorkspaceEditResult(True)

    fix, check = await editor.actions(path, LINE)
    assert check.title.startswith("Check by replay")
    # This client library cannot read an action's command.
    await editor.execute(
        types.Command("", "jaxscope.checkFix", arguments=offered["Replay"].arguments)
    )
    assert edits == [fix.edit] and path.read_text() == PROGRAM

    # What is typed counts, though it is not saved.
    editor.type(path, (LINE, 27), (LINE, 28), "2 * x")
    await editor.execute(offered["Replay"])
    assert "Replay: the fault remains" in await commands(editor, path)
    assert "the NaN at main.py:4 remains" in editor.client.messages[-1].message
    editor.type(path, (LINE, 27), (LINE, 28), "3")
    assert "Replay" in await commands(editor, path)

    editor.type(path, (LINE, 27), (LINE, 32), "jnp.log(x - 1)")
    await editor.execute(offered["Replay"])
    assert "Replay: the fault is gone, but there is a new one" in await commands(editor, path)
    assert "At main.py:4, log produced NaN" in editor.client.messages[-1].message

    await editor.execute(offered["Export as test"])
    assert {"test_length_has_no_nan.py", "test_length_has_no_nan.zip"} <= {
        file.name for file in project.iterdir()
    }

    async with start_editor(project, trusted=False) as wary:
        wary.open(path)
        await wary.diagnostics(path)
        assert not await commands(wary, path)
        assert [action.title for action in await wary.actions(path, LINE)] == [fix.title]
        await wary.execute(offered["Replay"])
        assert "trusted workspace" in wary.client.messages[-1].message
