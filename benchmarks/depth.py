"""The store and the editor, as a model gets deep and a loop long. See `docs/performance.md`.

python benchmarks/depth.py
"""

import asyncio
import shutil
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from hover import seconds_to_run
from lsprotocol import types

from editor import cold_server, project
from jaxscope.model.store import Store

PROGRAM = Path(__file__).resolve().with_name("deep_model.py")
CASES = (
    *(("unrolled", 12), ("unrolled", 96), ("scanned", 96)),
    *(("loop", 100_000), ("loop", 1_000_000)),
)
VIEWS = "timeline", "model"
JAXSCOPE = sys.executable, "-m", "jaxscope"


async def measure(form: str, size: int) -> list[str]:
    with project() as root:
        path = Path(shutil.copy(PROGRAM, root))
        plain = seconds_to_run(sys.executable, path, form, size, cwd=root)
        watched = seconds_to_run(*JAXSCOPE, "run", path, form, size, cwd=root)
        store = Store(root)
        (stored,) = store.paths()
        asked = "–"
        if store.read(stored).deferred:
            asked = f"{seconds_to_run(*JAXSCOPE, 'report', '--values', cwd=root) / plain:.1f}×"
        run = store.read(stored)
        (hidden,) = (value for value in run.values if value.name == "hidden")
        assert len(hidden.instances) == (2 if form == "loop" else size), run.findings
        cells = [f"{form}, {size:,}", f"{plain:.1f} s", f"{watched / plain:.2f}×", asked]
        cells += [str(len(run.timelines[0].steps)), f"{stored.stat().st_size / 1e6:.2f} MB"]
        return cells + await time_editor(root, path)


async def time_editor(root: Path, path: Path) -> list[str]:
    async with cold_server(root) as editor:
        client, uri = editor.client, path.as_uri()
        whole = types.Range(types.Position(0, 0), types.Position(100, 0))
        hints = types.InlayHintParams(range=whole, text_document=types.TextDocumentIdentifier(uri))
        settings = {"jaxscope": {"trace": {"onType": False}}}
        client.workspace_did_change_configuration(types.DidChangeConfigurationParams(settings))
        editor.open(path)

        def ask(method: str) -> Callable[[], Awaitable[object]]:
            return lambda: client.protocol.send_request_async(f"jaxscope/{method}", {"uri": uri})

        cells = []
        for request in (lambda: client.text_document_inlay_hint_async(hints), *map(ask, VIEWS)):
            first, *later = [await milliseconds(request) for _ in range(4)]
            cells.append(f"{first:.0f}, then {statistics.median(later):.0f} ms")
        return cells


async def milliseconds(request: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    assert await request()
    return 1000 * (time.perf_counter() - start)


if __name__ == "__main__":
    print(
        "| Program | Plain run | Watched | On request | Steps | File | Hints | Timeline | Model |"
    )
    print("|---" * 9 + "|")
    for case in CASES:
        print(f"| {' | '.join(asyncio.run(measure(*case)))} |", flush=True)
