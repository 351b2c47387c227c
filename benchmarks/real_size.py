"""Whole runs, from start to exit, in time and in peak RSS. See `docs/performance.md`.

python benchmarks/real_size.py [healthy] [short] [faulty] [one_loop] [compare] [largest]

`largest` needs 20 GB, and runs only when it is named.
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import JAXSCOPE, REPORT, Measured, both, measure, measure_python

import jaxscope

FOLDER = Path(__file__).resolve().parent
LARGE, ONE_LOOP, SUBJECT = (
    FOLDER / f"{name}.py" for name in ("large_model", "one_loop", "subject")
)
ALL_CHECKS = ("--trace-twice",)
MB = 2**20


def header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def state_bytes(run: Measured) -> int:
    return int(run.output.split()[-2])


def times(plain: Measured, watched: Measured) -> tuple[str, str]:
    return f"{plain.seconds:.1f} s", f"{watched.seconds / plain.seconds:.2f}×"


def healthy() -> None:
    header("100M parameters", "Plain run", "Watched", "Plain peak", "Watched peak")
    for form, variant, steps in (
        ("unrolled", "donating", 36),
        ("unrolled", "keeping", 24),
        ("scanned", "donating", 14),
    ):
        plain, watched = both(LARGE, form, variant, 100, steps, "none", flags=ALL_CHECKS)
        watched.require_health()
        extra = (watched.peak_bytes - plain.peak_bytes - state_bytes(plain)) / MB
        peaks = f"{plain.peak_bytes / MB:,.0f} MB", f"that, one state and {extra:,.0f} MB"
        row(f"{form}, {variant}", *times(plain, watched), *peaks)


def short() -> None:
    header("Program", "Plain run", "Watched")
    ratios = []
    for name, script, *arguments in (
        ("mlp, 10,000 steps", SUBJECT, "training", "mlp", 10_000),
        ("rnn, 200 steps", SUBJECT, "training", "rnn", 200),
        ("transformer, 100 steps", SUBJECT, "training", "transformer", 100),
        ("10M parameters, 12 steps", LARGE, "unrolled", "donating", 10, 12, "none"),
        ("one loop of 200 updates", ONE_LOOP, 200, "healthy"),
    ):
        plain, watched = both(script, *arguments)
        watched.require_health()
        ratios.append(watched.seconds / plain.seconds)
        row(name, *times(plain, watched))
    row("median", "", f"{statistics.median(ratios):.2f}×")


def faulty_row(form: str, millions: int, fault: str) -> None:
    plain, watched = both(LARGE, form, "donating", millions, 12, fault)
    watched.require_line(LARGE, "gate = jnp.sqrt")
    assert watched.report["findings"][0]["moment"]["call"] == 8
    states = (watched.peak_bytes - plain.peak_bytes) / state_bytes(plain)
    peaks = (
        f"{plain.peak_bytes / MB:,.0f} MB",
        f"{watched.peak_bytes / MB:,.0f} MB",
        f"{states:.2f}",
    )
    row(f"{millions}M, {form}, {fault}", *times(plain, watched), *peaks)


def faulty() -> None:
    header(
        "NaN in step 8 of 12", "Plain run", "Watched", "Plain peak", "Watched peak", "More states"
    )
    faulty_row("unrolled", 100, "forward")
    faulty_row("scanned", 100, "backward")
    faulty_row("scanned", 10, "backward")


def largest() -> None:
    header("NaN in step 8 of 12", "State", "Watched peak")
    watched = measure(LARGE, "unrolled", "donating", 400, 12, "backward", flags=())
    watched.require_line(LARGE, "gate = jnp.sqrt")
    row("400M", f"{state_bytes(watched) / MB:,.0f} MB", f"{watched.peak_bytes / MB:,.0f} MB")


def one_loop() -> None:
    header("Updates", "Plain run", "Watched", "First NaN")
    plain, watched = both(ONE_LOOP, 5000, "faulty")
    watched.require_line(ONE_LOOP, "jnp.log(policy")
    moment = watched.report["findings"][0]["moment"]
    row(
        "5,000",
        *times(plain, watched),
        f"update {moment['iterations'][0]:,}, seed {moment['lanes'][0]}",
    )


def compare() -> None:
    header("100M parameters, with", "Time", "Plain peak", "Its peak", "More states", "Findings")
    arguments = "model.py", "unrolled", "donating", 100, 4, "none"
    with tempfile.TemporaryDirectory() as scratch:
        folder, text = Path(scratch), LARGE.read_text()
        (folder / "pyproject.toml").write_text("[tool.jaxscope]\ncapture-megabytes = 6000\n")
        (folder / "model.py").write_text(text.replace("0.01 * jnp.where", "0.02 * jnp.where"))
        who = "-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost"
        for command in (["init", "-q"], ["add", "model.py"], [*who, "commit", "-qm", "Before"]):
            subprocess.run(["git", *command], cwd=folder, check=True)
        (folder / "model.py").write_text(text)
        plain = measure_python(folder, *arguments)
        measure_python(folder, *JAXSCOPE, "run", *arguments)
        for other in ("HEAD", "float64"):
            # That flag makes it exit with 0, whatever differs.
            command = *JAXSCOPE, "compare", "--for-editor", "--with", other, *REPORT
            found = measure_python(folder, *command)
            if other == "HEAD":
                found.require_line(LARGE, "0.01 * jnp.where")
            states = (found.peak_bytes - plain.peak_bytes) / state_bytes(plain)
            peaks = (f"{each.peak_bytes / MB:,.0f} MB" for each in (plain, found))
            count = len(found.report["findings"])
            row(other, f"{found.seconds:.0f} s", *peaks, f"{states:.2f}", str(count))


if __name__ == "__main__":
    # As installing it does, so that no run pays for compiling jaxscope's Python.
    compileall.compile_dir(Path(jaxscope.__file__).parent, quiet=1)
    usual = {part.__name__: part for part in (healthy, short, faulty, one_loop, compare)}
    for name in sys.argv[1:] or usual:
        (usual | {"largest": largest})[name]()
