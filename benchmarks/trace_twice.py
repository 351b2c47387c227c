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
MODES = {
    "watched": ([], {}),
    "twice": (["--trace-twice"], {}),
    "no fork": (["--trace-twice"], {"JAXSCOPE_NO_FORK": "1"}),
}


def subject(model: str) -> None:
    """Print the seconds that the first call takes, and those of a later one."""
    import jax
    from workloads import MODELS, training_step

    loss, params, batch = MODELS[model]()
    step = jax.jit(training_step(loss))
    start = time.perf_counter()
    jax.block_until_ready(step(params, batch))
    first, count, start = time.perf_counter() - start, 0, time.perf_counter()
    while time.perf_counter() - start < STEP_SECONDS:
        params, value = step(params, batch)
        value.block_until_ready()
        count += 1
    print(first, (time.perf_counter() - start) / count)


def measure(model: str, mode: str) -> list[float]:
    flags, environment = MODES[mode]
    run = [sys.executable, "-m", "jaxscope", "run", "--json", "report.json", *flags]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*run, str(Path(__file__).resolve()), "subject", model],
            cwd=folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            check=True,
        )
        findings = json.loads(Path(folder, "report.json").read_text())["findings"]
    # A second trace that gave up early would look cheap.
    gave_up = any("not traced twice" in finding["message"] for finding in findings)
    assert gave_up == (mode == "no fork"), done.stderr
    return [float(word) for word in done.stdout.split()]


def main(rounds: int) -> None:
    print("| Model | First call | `--trace-twice` | without fork | Later step | `--trace-twice` |")
    print("|---|---|---|---|---|---|")
    for model in MODELS:
        samples = [{mode: measure(model, mode) for mode in MODES} for _ in range(rounds)]
        first, step = (
            {mode: statistics.median(sample[mode][part] for sample in samples) for mode in MODES}
            for part in (0, 1)
        )
        cells = [
            f"{first['watched']:.2f} s",
            *(f"{first[mode] / first['watched']:.2f}×" for mode in ("twice", "no fork")),
            f"{step['watched'] * 1000:.2f} ms",
            f"{step['twice'] / step['watched']:.2f}×",
        ]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["subject"]:
        subject(sys.argv[2])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 5)
