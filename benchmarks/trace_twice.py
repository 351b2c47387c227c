"""What `--trace-twice` adds to a watched run. See `docs/codes/impure.md`.

python benchmarks/trace_twice.py [ROUNDS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = ("mlp", "rnn", "transformer")
STEP_SECONDS = 1.0
MODES = {"watched": [], "twice": ["--trace-twice"], "worker": ["--trace-twice"]}
"""For `worker`, the step also reads the clock, to no effect. That makes it a suspect."""


def cpu_seconds() -> float:
    """Of this thread, and of the processes that it has waited for."""
    times = os.times()
    return time.thread_time() + times.children_user + times.children_system


def subject(model: str, mode: str) -> None:
    """Print the seconds of CPU that tracing takes, those of the first call, and of a later one."""
    import jax
    from workloads import MODELS, training_step

    loss, params, batch = MODELS[model]()
    plain_step = training_step(loss)

    def timed_step(params: object, batch: object) -> object:
        time.time()
        return plain_step(params, batch)

    step = jax.jit(timed_step if mode == "worker" else plain_step)
    start, used = time.perf_counter(), cpu_seconds()
    step.trace(params, batch)
    tracing = cpu_seconds() - used
    jax.block_until_ready(step(params, batch))
    first, count, start = time.perf_counter() - start, 0, time.perf_counter()
    while time.perf_counter() - start < STEP_SECONDS:
        params, value = step(params, batch)
        value.block_until_ready()
        count += 1
    print(tracing, first, (time.perf_counter() - start) / count)


def measure(model: str, mode: str) -> list[float]:
    run = [sys.executable, "-m", "jaxscope", "run", "--json", "report.json", *MODES[mode]]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*run, str(Path(__file__).resolve()), "subject", model, mode],
            cwd=folder,
            capture_output=True,
            text=True,
            check=True,
        )
        findings = json.loads(Path(folder, "report.json").read_text())["findings"]
    # A second trace that gave up early would look cheap.
    assert not any("not traced twice" in finding["message"] for finding in findings), done.stderr
    return [*map(float, done.stdout.split()), time.perf_counter() - start]


def main(rounds: int) -> None:
    parts = ("Tracing, CPU", "First call", "Later step", "Whole run")
    print("| Model |" + "".join(f" {part} | No suspect | A suspect |" for part in parts))
    print("|---" * 13 + "|")
    for model in MODELS:
        samples = [{mode: measure(model, mode) for mode in MODES} for _ in range(rounds)]
        cells = []
        for part, (unit, scale) in enumerate((("s", 1), ("s", 1), ("ms", 1000), ("s", 1))):
            watched, *others = (statistics.median(s[mode][part] for s in samples) for mode in MODES)
            cells += [f"{watched * scale:.2f} {unit}", *(f"{t / watched:.2f}×" for t in others)]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["subject"]:
        subject(*sys.argv[2:])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 5)
