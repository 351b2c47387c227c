"""What `pytest --jaxscope` costs a suite of many small tests, in CPU time and in memory.

python benchmarks/suite.py [--tests 2000]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = """
import jax, jax.numpy as jnp, pytest

def loss(w, x):
    hidden = jnp.tanh(x @ w)
    return jnp.log(hidden.sum())

step = jax.jit(jax.value_and_grad(loss))

@pytest.mark.parametrize("n", range({count}))
def test_small(n):
    w, x = jnp.ones((4, 4)), jnp.full((2, 4), n + 1.0)
    if n % 100 == 99:
        assert jnp.isnan(step(-w, x)[0])
    elif n % 10 == 0:
        assert jax.jit(lambda w: loss(w, x) + n)(w) > 0
    elif n % 10 == 1:
        assert jax.jit(jax.grad(lambda w: loss(w, x) * n))(w).shape == w.shape
    elif n % 10 < 4:
        assert jax.grad(loss)(w, x).shape == w.shape
    elif n % 10 < 7:
        assert step(w, x)[0] > 0
    else:
        assert jnp.allclose(x @ w, 4 * x)
"""
CONFTEST = """
import json, resource, sys, time
marks = []

def pytest_runtest_logfinish():
    unit = 1 if sys.platform == "darwin" else 1024
    marks.append((time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit))

def pytest_unconfigure():
    json.dump(marks, open("marks.json", "w"))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=2000)
    count = max(parser.parse_args().tests, 100)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_many.py").write_text(TESTS.format(count=count))
        (folder / "conftest.py").write_text(CONFTEST)
        plain, watched = measure(folder), measure(folder, "--jaxscope")
    print("tests       CPU time: plain, watched, ratio    peak MB: plain, watched")
    for quarter in range(4):
        first, last = max(quarter * count // 4 - 1, 0), (quarter + 1) * count // 4 - 1
        before, after = (marks[last][0] - marks[first][0] for marks in (plain, watched))
        print(
            f"to {last + 1:<6} {before:15.1f} s {after:6.1f} s {after / before:5.2f}x "
            f"{plain[last][1] / 2**20:16.0f} {watched[last][1] / 2**20:8.0f}"
        )


def measure(folder: Path, *options: str) -> list[tuple[float, int]]:
    command = [sys.executable, "-m", "pytest", "-q", *options]
    output = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    assert ("error[nan]" in output) == bool(options) and "unchecked" not in output, output
    return json.loads((folder / "marks.json").read_text())


if __name__ == "__main__":
    main()
