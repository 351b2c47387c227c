"""From a fix to the verdict: `jaxscope replay` against running the script again.

Usage: replay.py [SECONDS], for a NaN that takes that long to appear (default 60).
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
FAULT, FIX = "jnp.sqrt(left)", "jnp.sqrt(jnp.maximum(left, 0.0))"

SCRIPT = """\
import sys, time
import jax, jax.numpy as jnp, optax
sys.path.append({benchmarks!r})
from workloads import MODELS


def main(steps):
    loss, params, batch = MODELS[{model!r}]()
    optimiser = optax.adam(1e-4)

    def scheduled(params, batch, left):
        return loss(params, batch) * jnp.sqrt(left)

    @jax.jit
    def step(params, state, batch, left):
        value, grads = jax.value_and_grad(scheduled)(params, batch, left)
        updates, state = optimiser.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    state = optimiser.init(params)
    for number in range(1, steps + 1):
        params, state, value = step(params, state, batch, 1 - number / (steps - 0.5))
        if not jnp.isfinite(value):
            break
        if number == 2:
            start = time.perf_counter()
    print((time.perf_counter() - start) / (steps - 2))


main(int(sys.argv[1]))
"""


def timed(folder: Path, *arguments: str) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - start, done.stdout


def measure(folder: Path, model: str, seconds: float) -> str:
    script = folder / "train.py"
    script.write_text(SCRIPT.format(benchmarks=str(Path(__file__).resolve().parent), model=model))
    (folder / "pyproject.toml").touch()
    steps = 20
    for goal in (min(seconds, 3), seconds):
        steps = max(int(goal / float(timed(folder, "train.py", str(steps))[1])), 20)
    timed(folder, "-m", "jaxscope", "run", "train.py", str(steps))
    script.write_text(script.read_text().replace(FAULT, FIX))
    again = timed(folder, "train.py", str(steps))[0]
    command = "-m", "jaxscope", "replay", "--json", "replay.json"
    replay = statistics.median(timed(folder, *command)[0] for _ in range(ROUNDS))
    assert json.loads((folder / "replay.json").read_text())["verdict"] == "gone"
    return f"| {model} | {steps:,} | {again:.1f} s | {replay:.1f} s | {again / replay:.1f}× |"


if __name__ == "__main__":
    print(
        "| Model | Steps to the NaN | The script again | Replay | Sooner by |\n" + "|---" * 5 + "|"
    )
    for name in ("mlp", "transformer"):
        with tempfile.TemporaryDirectory() as scratch:
            print(
                measure(Path(scratch), name, float(sys.argv[1]) if sys.argv[1:] else 60), flush=True
            )
