"""What watching costs, beside plain JAX and its NaN tools. See `docs/performance.md`.

python benchmarks/watching.py [overhead] [rivals] [blame] [scaling]
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measuring import measure

SUBJECT = Path(__file__).resolve().with_name("subject.py")
MODELS = ("mlp", "rnn", "transformer")
ROUNDS, WARM_UP_ROUNDS, ROUND_SECONDS = 50, 3, 0.12

DEBUG_NANS = {"JAX_DEBUG_NANS": "1"}
NO_JIT = {**DEBUG_NANS, "JAX_DISABLE_JIT": "1"}


@contextlib.contextmanager
def launch(
    *arguments: object, watched: bool = False, env: dict[str, str] | None = None
) -> Iterator[tuple[subprocess.Popen[str], Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "pyproject.toml").touch()
        prefix = ["-m", "jaxscope", "run", "--json", "report.json"] if watched else []
        with (
            (folder / "stderr").open("w") as stderr,
            subprocess.Popen(
                [sys.executable, *prefix, str(SUBJECT), *map(str, arguments)],
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            ) as process,
        ):
            try:
                yield process, folder
            finally:
                process.kill()


def one_round(process: subprocess.Popen[str]) -> float:
    """Only one process runs at a time, so each pays for its own background threads."""
    assert process.stdin and process.stdout
    process.send_signal(signal.SIGCONT)
    print(ROUND_SECONDS, file=process.stdin, flush=True)
    seconds = float(process.stdout.readline())
    process.send_signal(signal.SIGSTOP)
    return seconds


def step_ratio(
    model: str, base: str, rounds: int, variant: str | None = None, **how: Any
) -> tuple[float, float]:
    """The plain step's seconds, and how many times that the other takes."""
    with (
        launch("steps", model, base) as (plain, _),
        launch("steps", model, variant or base, **how) as (other, _),
    ):
        times = [(one_round(plain), one_round(other)) for _ in range(WARM_UP_ROUNDS + rounds)]
    # By throughput, so that an occasional pause counts in full.
    plain_rate, other_rate = (
        statistics.mean(1 / t for t in ts) for ts in zip(*times[WARM_UP_ROUNDS:])
    )
    return 1 / plain_rate, plain_rate / other_rate


def overhead() -> None:
    print("\n| Model | Plain step | jaxscope | jaxscope, donating |\n|---|---|---|---|")
    for model in MODELS:
        (seconds, keeping), (_, donating) = (
            step_ratio(model, variant, ROUNDS, watched=True) for variant in ("plain", "donating")
        )
        print(
            f"| {model} | {seconds * 1e3:.2f} ms | {keeping:.2f}× | {donating:.2f}× |", flush=True
        )
    seconds, donating = step_ratio("large", "donating", ROUNDS // 2, watched=True)
    print(f"| 100M parameters | {seconds * 1e3:,.0f} ms | | {donating:.2f}× |", flush=True)


def rivals() -> None:
    print("\n| Model | `jax_debug_nans` | with `disable_jit` | `checkify` |\n|---|---|---|---|")
    for model in MODELS:
        results = [
            step_ratio(model, "plain", ROUNDS // 5, env=DEBUG_NANS),
            step_ratio(model, "plain", 2, env=NO_JIT),
            step_ratio(model, "plain", ROUNDS // 5, "checkify"),
        ]
        ratios = " | ".join(f"{ratio:.{2 * (ratio < 10)}f}×" for _, ratio in results)
        print(f"| {model} | {ratios} |", flush=True)


def seconds_to_blame(*arguments: object, text: str, env: dict[str, str] | None = None) -> float:
    """Run to the end, and require that the line with `text` was named."""
    start = time.perf_counter()
    with launch(*arguments, watched=env is None, env=env) as (process, folder):
        process.communicate()
        seconds = time.perf_counter() - start
        if env is None:
            line = json.loads((folder / "report.json").read_text())["findings"][0]["line"]
            named = SUBJECT.read_text().split("\n")[line - 1]
        else:
            named = (folder / "stderr").read_text()
    assert text in named, named
    return seconds


def blame() -> None:
    print(
        "\n| NaN at step 1500 | jaxscope | `jax_debug_nans` with `disable_jit` | Sooner by |"
        "\n|---|---|---|---|"
    )
    ours, theirs = (
        seconds_to_blame("late_nan", "mlp", 1500, text="jnp.sqrt", env=e) for e in (None, NO_JIT)
    )
    print(f"| mlp | {ours:.1f} s | {theirs:.1f} s | {theirs / ours:.1f}× |", flush=True)


def scaling() -> None:
    print("\n| Ten times the | Usual | Time | Ten times | Ratio |\n|---|---|---|---|---|")
    for what, arguments, size, text in (
        ("steps", ("late_nan", "mlp"), 5000, "jnp.sqrt"),
        ("loop length", ("long_loop",), 10_000, "jnp.sqrt"),
        ("equations", ("many_equations",), 500, "jnp.log"),
    ):
        usual, large = (seconds_to_blame(*arguments, n, text=text) for n in (size, 10 * size))
        print(
            f"| {what} | {size:,} | {usual:.1f} s | {large:.1f} s | {large / usual:.1f}× |",
            flush=True,
        )
    usual, large = (
        measure(SUBJECT, "training", "mlp", n, flags=()).peak_bytes / 2**20 for n in (5000, 50_000)
    )
    print(
        f"| steps, peak memory | 5,000 | {usual:.0f} MB | {large:.0f} MB | {large / usual:.2f}× |"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, rivals, blame, scaling)}
    for name in sys.argv[1:] or parts:
        parts[name]()
