"""Silent faults in the editor: as you type, after a run, and the gradients that are exactly zero."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

pytestmark = pytest.mark.asyncio(loop_scope="module")

SOURCE = """\
import jax, jax.numpy as jnp

def loss(params, x):
    scaled = 2 * x
    latent = scaled @ params["encoder"]
    code = jnp.round(latent)
    error = code @ params["decoder"]
    size = jnp.abs(latent).mean()
    return error.sum(), size

@jax.jit
def step(params, x):
    grads, size = jax.grad(loss, has_aux=True)(params, x)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), size

params = {"encoder": jnp.ones((3, 2)), "decoder": jnp.ones(2), "spare": jnp.ones(7)}
for _ in range(3):
    params, size = step(params, jnp.ones((4, 3)))
print(params["spare"])
"""


def places(diagnostics):
    return sorted((d.range.start.line, d.code) for d in diagnostics)


def command(folder, *arguments):
    words = [sys.executable, "-m", "jaxscope", *arguments]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True).stdout


async def test_warnings_come_and_go_as_the_user_types(editor, project):
    path = project / "model.py"
    editor.open(path, SOURCE + "print(jnp.ones(5)[7])\n")
    both = [(5, "no-gradient"), (19, "out-of-bounds")]
    found = await editor.diagnostics(path, lambda found: places(found) == both)
    for each in found:
        page = Path(unquote(urlparse(each.code_description.href).path))
        assert each.severity == 2 and page.read_text().startswith(f"# `{each.code}`")

    editor.type(path, (0, 0), (0, 0), "\n")
    (fix,) = await editor.actions(path, 6)
    (edit,) = fix.edit.changes[path.as_uri()]
    assert (edit.range.start.line, edit.range.start.character) == (6, 11)
    assert edit.new_text == "jnp.round(latent) + (latent - jax.lax.stop_gradient(latent))"

    editor.type(path, (20, 21), (20, 21), "  # jaxscope: ignore[out-of-bounds]")
    await editor.diagnostics(path, lambda found: places(found) == [(6, "no-gradient")])
    (project / "pyproject.toml").write_text('[tool.jaxscope]\nignore = ["no-gradient"]\n')
    editor.type(path, (0, 0), (0, 0), "\n")
    await editor.diagnostics(path, lambda found: not found)


async def test_a_zero_gradient_says_where_it_stops(editor, project):
    path = project / "model.py"
    path.write_text(SOURCE)
    editor.open(path)
    await editor.diagnostics(path)
    await editor.run(path)
    hints = {hint.position.line: hint for hint in reversed(await editor.hints(path))}
    assert hints[4].label == "f32[4,2] ∇ 0"
    assert "exactly 0: it stops at `round`, on line 6." in hints[4].tooltip.value
    assert hints[2].label == "dict[3] ∇ 34, ∇ 0 in 2 of 3 leaves"
    assert "of `['spare']` is exactly 0: the loss does not use it" in hints[2].tooltip.value
    # Data, what comes after the cut, and a metric.
    assert not any("∇" in hints[line].label for line in (3, 5, 7))
    (finding,) = await editor.diagnostics(path, lambda found: any(d.data for d in found))
    assert finding.code_description.href.endswith("codes/no-gradient.md")
    titles = [action.title for action in await editor.actions(path, 5)]
    assert titles.count("Pass the gradient straight through") == 1

    report = command(project, "report", "--values", "--json", "run.json", "--sarif", "run.sarif")
    assert "latent: The gradient is exactly 0: it stops at `round`, on line 6 of model.py" in report
    (row,) = (line.split() for line in report.split("\n") if line.startswith("params.encoder"))
    assert (row[3], row[-1]) == ("0", "100%")
    values = json.loads((project / "run.json").read_text())["values"]
    (latent,) = (value for value in values if value["name"] == "latent")
    assert latent["grad"] == {"min": 0, "max": 0, "mean": 0, "norm": 0, "nan": 0, "inf": 0}
    assert [stop["line"] for stop in latent["stops"]] == [6]
    assert not any(value["stops"] for value in values if value["function"] != "loss")
    (rule,) = json.loads((project / "run.sarif").read_text())["runs"][0]["tool"]["driver"]["rules"]
    assert "docs/codes/no-gradient.md" in rule["help"]["text"]
