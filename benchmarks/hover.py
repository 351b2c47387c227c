"""How soon a hover answers. See `docs/hover.md`.

python benchmarks/hover.py [edit] [large]
"""

import asyncio
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from editor import cold_server, project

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
    parts = {part.__name__: part for part in (edit, large)}
    for name in sys.argv[1:] or parts:
        asyncio.run(parts[name]())
