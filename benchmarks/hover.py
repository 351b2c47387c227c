"""How soon a hover answers, and for how many functions. See `docs/hover.md`.

python benchmarks/hover.py [edit] [sweep] [large]
"""

import asyncio
import contextlib
import importlib.util
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from lsprotocol import types
from pygls.lsp.client import LanguageClient

from jaxscope.source.functions import parse

ROUNDS = 3
MODEL = """import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def loss(w: Float[Array, "d h"], v: Float[Array, "h c"], x: Float[Array, "b d"]):
    hidden = jnp.tanh(x @ w) * {scale}
    logits = jax.nn.log_softmax(hidden @ v)
    return -jnp.mean(logits)
"""
PRINT = "print(jax.make_jaxpr(loss)(jnp.ones((4, 5)), jnp.ones((5, 6)), jnp.ones((7, 4))))\n"
LARGE = """from jax import lax
# jaxscope: args f32[4]
def long(x):
    for _ in range(100_000):
        x = lax.sin(x)
    return x
def short(x):
    return lax.cos(x)
"""
LIBRARIES = {
    "optax": ("losses/*.py", "projections/*.py"),
    "numpyro": ("distributions/util.py",),
    "flax": ("linen/attention.py", "linen/pooling.py", "nnx/nn/attention.py"),
}


class Editor:
    def __init__(self) -> None:
        self.client = LanguageClient("benchmark", "1")
        self.client.feature("jaxscope/status")(lambda params: None)
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: None)

    def open(self, path: Path) -> None:
        item = types.TextDocumentItem(path.as_uri(), "python", 0, path.read_text())
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def replace(self, path: Path, text: str, version: int) -> None:
        document = types.VersionedTextDocumentIdentifier(version, path.as_uri())
        change = types.TextDocumentContentChangeWholeDocument(text)
        self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    async def hover(self, path: Path, line: int) -> str:
        """On the name of the function whose `def` is on `line`."""
        document = types.TextDocumentIdentifier(path.as_uri())
        params = types.HoverParams(document, types.Position(line - 1, len("def ")))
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


def seconds_to_run(*command: object, cwd: Path) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)
    return time.perf_counter() - start


async def edit() -> None:
    """The three take turns, so that a busy machine slows them alike."""
    jaxtyc = shutil.which("jaxtyc")
    times: dict[str, list[float]] = {"hover": [], "fresh script": [], "jaxtyc check": []}
    with project() as root:
        path = root / "model.py"
        path.write_text(MODEL.format(scale=1))
        async with cold_server(root) as editor:
            editor.open(path)
            for scale in range(100, 101 + ROUNDS):
                text = MODEL.format(scale=scale)
                start = time.perf_counter()
                editor.replace(path, text, scale)
                assert f"{scale}.0" in await editor.hover(path, 6)
                times["hover"].append(time.perf_counter() - start)
                # The server's own tracing after an edit must not slow the others down.
                await asyncio.sleep(1)
                (root / "script.py").write_text(text + PRINT)
                times["fresh script"].append(seconds_to_run(sys.executable, "script.py", cwd=root))
                if jaxtyc:
                    (root / "typed.py").write_text(text)
                    times["jaxtyc check"].append(
                        seconds_to_run(jaxtyc, "check", "typed.py", cwd=root)
                    )
    # The first round compiles bytecode and starts the worker.
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items() if taken}
    for name, median in medians.items():
        print(f"{name:14} {median * 1000:6.0f} ms  {median / medians['hover']:5.1f}× the hover")
    if not jaxtyc:
        print("jaxtyc is not on PATH, so it was not timed")


async def sweep() -> None:
    """The files are copied into a workspace, so that they count as the user's."""
    for library, patterns in LIBRARIES.items():
        spec = importlib.util.find_spec(library)
        assert spec and spec.origin, f"{library} is not installed"
        with project() as root:
            package = Path(spec.origin).parent
            files = [f for p in patterns for f in sorted(package.glob(p)) if "_test" not in f.name]
            copies = [root / "_".join(f.relative_to(package).parts) for f in files]
            for file, copy in zip(files, copies):
                shutil.copy(file, copy)
            start, missed, count = time.perf_counter(), [], 0
            async with cold_server(root) as editor:
                for path in copies:
                    editor.open(path)
                    for function in parse(path.read_text()).functions:
                        if not function.parents and not function.node.name.startswith("_"):
                            count += 1
                            if "```jaxpr" not in await editor.hover(path, function.node.lineno):
                                missed.append(function.node.name)
                taken = time.perf_counter() - start
        shown = count - len(missed)
        print(f"{library:8} {shown} of {count} ({shown / count:.0%}) in {taken:.1f} s")
        print(f"         missed: {', '.join(missed) or 'none'}")


async def large() -> None:
    with project() as root:
        path = root / "model.py"
        path.write_text(LARGE)
        async with cold_server(root, seconds=120) as editor:
            editor.open(path)
            await editor.hover(path, 7)
            start, waits = time.perf_counter(), []
            slow = asyncio.create_task(editor.hover(path, 3))
            while not slow.done():
                await asyncio.sleep(0.1)
                asked = time.perf_counter()
                assert "cos" in await editor.hover(path, 7)
                waits.append(time.perf_counter() - asked)
            assert "100,000 equations" in slow.result(), slow.result()
            taken = time.perf_counter() - start
    print(f"100,000 equations: a hover of {len(slow.result())} characters after {taken:.1f} s")
    print(f"another hover meanwhile: at most {max(waits) * 1000:.0f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (edit, sweep, large)}
    for name in sys.argv[1:] or parts:
        asyncio.run(parts[name]())
