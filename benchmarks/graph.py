"""How long a gradient graph takes to make and to open. See `docs/gradients.md`.

python benchmarks/graph.py [--only click|sizes] [--layers 12] [--equations 50000]

`click` is what the editor does for a transformer: it asks a process that stands by, and opens the
page. `sizes` is the whole command, for three graphs. Opening is timed in Chromium, by
`graph_page.mjs`, which needs the project's node modules.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUBJECT = """\
import jax
import jax.numpy as jnp
import numpy as np

WIDTH, HEADS = 128, 4
SHAPES = dict(qkv=(1, 3), out=(1, 1), up=(1, 4), down=(4, 1))


def parameters(layers):
    def matrix(rows, columns):
        return jax.ShapeDtypeStruct((rows * WIDTH, columns * WIDTH), "float32")

    layer = {name: matrix(*shape) for name, shape in SHAPES.items()}
    return {"embed": matrix(2, 1), "layers": [layer] * layers}


def attention(p, x):
    q, k, v = jnp.split((x @ p["qkv"]).reshape(len(x), HEADS, -1), 3, axis=-1)
    scores = jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    weights = jax.nn.softmax(jnp.where(np.tri(len(x), dtype=bool), scores, -jnp.inf))
    return jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape) @ p["out"]


def block(p, x):
    x = x + attention(p, jax.nn.standardize(x))
    hidden = jax.nn.gelu(jax.nn.standardize(x) @ p["up"])
    return x + hidden @ p["down"]


def transformer(params, tokens):
    x = params["embed"][tokens[:-1]]
    for layer in params["layers"]:
        x = block(layer, x)
    logp = jax.nn.log_softmax(x @ params["embed"].T)
    return -jnp.take_along_axis(logp, tokens[1:, None], axis=-1).mean()


def unrolled(x, equations):
    for _ in range(equations // 5):
        force = jax.lax.sin(x) * 0.001
        x = jax.lax.tanh(force) * force + x
    return x.sum()
"""
COMMAND = [sys.executable, "-m", "jaxscope", "graph"]
CLICKS = 5
SECONDS_BEFORE_CLICK = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("click", "sizes"))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--equations", type=int, default=50_000)
    options = parser.parse_args()
    transformer = "transformer", f"parameters({options.layers}), i32[65]"
    unrolled = [("unrolled", f"f32[16], {options.equations // n}") for n in (10, 1)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "subject.py").write_text(SUBJECT)
        if options.only != "sizes":
            time_clicks(*transformer, Path(folder, "graph.html"))
        if options.only != "click":
            time_sizes([transformer, *unrolled], Path(folder, "graph.html"))


def time_clicks(function: str, arguments: str, page: Path) -> None:
    making, opening = [], []
    for _ in range(CLICKS):
        process = subprocess.Popen(
            [*COMMAND, "--stand-by"],
            cwd=page.parent,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        time.sleep(SECONDS_BEFORE_CLICK)
        start = time.perf_counter()
        _, said = process.communicate(json.dumps(order(function, arguments, page)))
        making.append(time.perf_counter() - start)
        if process.returncode:
            sys.exit(said)
        opening.append(time_page(page)["opening"])
    totals = sorted(map(sum, zip(making, opening)))
    print(
        f"From a click to the {function}'s graph: {statistics.median(totals):.2f} s, the median of "
        f"{CLICKS} from {totals[0]:.2f} to {totals[-1]:.2f} s. Making it takes "
        f"{statistics.median(making):.2f} s, and opening it {statistics.median(opening):.2f} s."
    )


def time_sizes(subjects: list[tuple[str, str]], page: Path) -> None:
    print(f"{'':36}{'command':>9}{'page':>9}{'opening':>9}{'slowest action':>16}{'boxes':>7}")
    seconds = []
    for function, arguments in subjects:
        start = time.perf_counter()
        said = run(*COMMAND, *order(function, arguments, page), folder=page.parent).stderr
        seconds.append(time.perf_counter() - start)
        shown = time_page(page)
        title = f"{function}, {said.splitlines()[-1].split()[1]} nodes"
        print(
            f"{title:36}{seconds[-1]:7.1f} s{page.stat().st_size / 1e6:6.1f} MB"
            f"{shown['opening']:7.2f} s{shown['slowestAction']:14.2f} s{shown['boxes']:7}"
        )
    print(f"Ten times the equations take {seconds[2] / seconds[1]:.1f} times as long.")


def order(function: str, arguments: str, page: Path) -> list[str]:
    return [f"subject.py:{function}", "--args", arguments, "-o", str(page)]


def time_page(page: Path) -> dict[str, float]:
    timer = Path(__file__).resolve().with_name("graph_page.mjs")
    return json.loads(run("node", str(timer), str(page), folder=page.parent).stdout)


def run(*command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    process = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    if process.returncode:
        sys.exit(process.stderr)
    return process


if __name__ == "__main__":
    main()
