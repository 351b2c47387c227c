"""The server's and its workers' memory over an hour of editing. See `docs/limits.md`.

python benchmarks/editing.py [MINUTES]

Each minute stands for 120 keystrokes, 10 hovers and 5 pauses, and takes as long as they need.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

from hover import seconds_to_run
from lsprotocol import types

from editor import Editor, cold_server, project

MODEL = """import equinox as eqx
import jax
import jax.numpy as jnp


class Layer(eqx.Module):
    w: jax.Array

    def __call__(self, x):
        return jnp.tanh(x @ self.w)


# jaxscope: args Layer(f32[8,8]), f32[4,8]
def loss(layer, x):
    hidden = jax.vmap(layer)(x) * {edit}
    return -jnp.mean(jax.nn.log_softmax(hidden))


def norm(x):
    return jnp.sqrt(jnp.sum(x * x))


print(jax.jit(loss)(Layer(jnp.eye(8)), jnp.ones((4, 8))), jax.jit(jax.grad(norm))(jnp.zeros(3)))
"""
HELPER = """

def helper_{n}(rows, width=3):
    cells = [str(row).ljust(width) for row in rows if row is not None]
    return " ".join(cells[{n}:]) + "!" * len(cells)
"""
HELPERS = "".join(HELPER.format(n=n) for n in range(60))
DEFINITION, BODY = 14, 15


async def main(minutes: int) -> None:
    with project() as root:
        path = root / "model.py"
        path.write_text(MODEL.format(edit=0) + HELPERS)
        # So that there are a marker and hints to follow the edits.
        seconds_to_run(sys.executable, "-m", "jaxscope", "run", path, cwd=root)
        async with cold_server(root, seconds=120) as editor:
            editor.open(path)
            samples, workers = [], set()
            for minute in range(minutes):
                await edit_for_a_minute(editor, path, first_edit=1 + 120 * minute)
                server, children = megabytes(editor)
                samples.append((server, sum(children.values())))
                workers |= children.keys()
                if (minute + 1) % max(minutes // 12, 1) == 0:
                    print(f"minute {minute + 1:3}: server {server:4.0f} MB, ", end="")
                    print(f"workers {samples[-1][1]:4.0f} MB", flush=True)
    for name, sizes in zip(("server", "workers"), zip(*samples)):
        early, late = max(sizes[: minutes // 2]), max(sizes[minutes // 2 :])
        print(f"{name}: the second half's peak is {late / early:.2f}× the first's")
    print(f"{len(workers)} worker processes were seen")


async def edit_for_a_minute(editor: Editor, path: Path, first_edit: int) -> None:
    for edit in range(first_edit, first_edit + 120):
        editor.replace(path, MODEL.format(edit=edit) + HELPERS, edit)
        if edit % 24 == 12:
            assert f"{edit}.0" in (hover := await editor.hover(path, DEFINITION)), hover
        elif edit % 24 == 0:
            assert "Forward" in (hover := await editor.hover(path, BODY)), hover
            document = types.TextDocumentIdentifier(path.as_uri())
            everything = types.Range(types.Position(0, 0), types.Position(100, 0))
            hints = types.InlayHintParams(document, everything)
            assert await editor.client.text_document_inlay_hint_async(hints)
            # The answer waits for the checks that follow a pause.
            assert await editor.client.text_document_code_lens_async(types.CodeLensParams(document))


def megabytes(editor: Editor) -> tuple[float, dict[int, float]]:
    """Resident: the server's, and each worker's by its id."""
    server = editor.client._server.pid
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,rss="], text=True)
    rows = [tuple(map(int, row.split())) for row in table.splitlines()]
    [own] = [size / 1024 for pid, _, size in rows if pid == server]
    return own, {pid: size / 1024 for pid, parent, size in rows if parent == server}


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 60))
