"""What the debugger costs where it does not stop. See `docs/debugger.md`.

python benchmarks/breakpoints.py
"""

import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from debugger.dap_client import Client, Program

CONDITION = "jnp.abs(h).max() > 100"

SUBJECT = f"""
    import json, time

    def plain(h, _):
        h = jnp.tanh(h @ weights)
        return h, None

    def with_breakpoint(h, _):
        h = jnp.tanh(h @ weights)
        return h, None  # @breakpoint

    def with_callback(h, _):
        h = jnp.tanh(h @ weights)
        jax.debug.callback(lambda h: bool({CONDITION}), h)
        return h, None

    def with_numpy_callback(h, _):
        h = jnp.tanh(h @ weights)
        jax.debug.callback(lambda h: bool(np.abs(np.asarray(h)).max() > 100), h)
        return h, None

    def seconds_per_iteration(body, length):
        run = jax.jit(lambda h: lax.scan(body, h, length=length)[0])
        times = []
        for _ in range(6):
            start = time.perf_counter()
            run(jnp.ones(16)).block_until_ready()
            jax.effects_barrier()
            times.append((time.perf_counter() - start) / length)
        return float(np.median(times[1:]))

    import numpy as np
    weights = 2 * jnp.eye(16)
    lengths = {{plain: 10**6, with_breakpoint: 10**6}}
    lengths |= {{with_callback: 2000, with_numpy_callback: 2000}}
    print(json.dumps({{f.__name__: seconds_per_iteration(f, n) for f, n in lengths.items()}}))

    large = jnp.arange(10_000.0)[:, None] - jnp.arange(10_000.0)
    large.block_until_ready()
    del lengths  # @large
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        program, client = Program(Path(folder, "subject.py"), SUBJECT), Client()
        try:
            client.launch(program, {"breakpoint": {"condition": CONDITION}, "large": {}})
            stop = client.stop()
            assert stop.line == program.line("large")
            start = time.perf_counter()
            client.request("jaxscope/array", expression="large", frameId=stop.frames[0]["id"])
            picture_seconds = time.perf_counter() - start
            stop.go()
            client.finish()
        finally:
            client.close()
    seconds = json.loads(client.output())
    for name, each in seconds.items():
        print(f"{name:20} {each * 1e6:8.2f} µs an iteration")
    for name in ("with_callback", "with_numpy_callback"):
        ratio = seconds[name] / seconds["with_breakpoint"]
        print(f"the breakpoint is {ratio:.0f}× cheaper than {name} (target: 50×)")
    print(f"a picture of 100 million elements takes {picture_seconds:.2f} s")


if __name__ == "__main__":
    main()
