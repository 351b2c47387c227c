"""Real Neovim, with the configuration that the manual gives."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """\
import jax, jax.numpy as jnp

def distance(x):
    note = "🙂é"; square = (x * x).sum()
    note = "🙂é"; return jnp.sqrt(square)

print(jax.jit(jax.grad(distance))(jnp.zeros(7)))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neovim project")
    manual = (ROOT / "docs/other-editors.md").read_text(encoding="utf-8")
    (folder / "init.lua").write_text(re.search(r"```lua\n(.*?)```", manual, re.S)[1])
    (folder / "train.py").write_text(PROGRAM, encoding="utf-8")
    (folder / "pyproject.toml").touch()
    path = [Path(sys.executable).parent, ROOT / ".tools/neovim/bin", os.environ["PATH"]]
    homes = {f"XDG_{kind}_HOME": str(folder / ".xdg") for kind in ("CONFIG", "STATE", "CACHE")}
    process = subprocess.run(
        ["nvim", "--headless", "-u", "init.lua", "-l", Path(__file__).with_name("neovim.lua")],
        cwd=folder,
        env=os.environ | homes | {"PATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_hover_has_the_jaxpr_and_nothing_that_only_vs_code_can_draw(seen):
    assert "f32[7]" in seen["function_hover"].partition("```jaxpr")[2]
    assert "backward pass" in seen["finding_hover"]
    assert not re.search("command:|data:", seen["function_hover"] + seen["finding_hover"])


def test_a_run_in_another_process_is_marked_at_the_right_bytes(seen):
    assert seen["encoding"] == "utf-8"
    assert seen["diagnostic"] == {
        "code": "nan",
        "message": "the derivative of `sqrt` is infinite at 0",
        "text": "jnp.sqrt(square)",
    }


def test_hints_follow_their_variables(seen):
    assert "∇" in seen["hinted"]['    note = "🙂é"; square']


def test_the_quick_fix_applies(seen):
    assert seen["fixed"].startswith('    note = "🙂é"; return jnp.where(square == 0, 0.0, ')
