"""What a dry run underlines. A line that JAX refuses ends in `# !`, and a call that leads there in `# <`."""

import textwrap

import pytest

from jaxscope.source.traces import Request

PRELUDE = "import jax, jax.numpy as jnp, numpy as np; from jax import lax\n"

REFUSED = {
    "whatever its words": """
        a, b = jnp.ones((8, 3)), jnp.ones((4, 2))
        jnp.stack([a, b])  # !
        jnp.einsum("ij,jk->ik", a, a)  # !
        a.at[0].set(jnp.ones(7))  # !
        jnp.split(a, 2, axis=1)  # !
        jnp.linalg.solve(a, b)  # !
        jax.grad(lambda v: v * 2)(a)  # !
        print(float(a.sum()), a[0, 0, 0])  # !
    """,
    "the second of two calls": """
        def f(x):
            return x @ jnp.ones(3)  # !
        f(jnp.ones(3))
        f(jnp.ones(4))  # <
    """,
    "through vmap, scan, grad and jit in a loop of main": """
        def cell(h, x):
            return h + x, None  # !
        def loss(w, xs):
            return lax.scan(cell, w, xs)[0].sum()
        def main():
            step, w = jax.jit(jax.vmap(jax.grad(loss), (None, 0))), jnp.ones(3)
            for number in range(10**9):
                print(f"{float(w[0]):.2f}")
                w = w - step(w, jnp.ones((2, 5, 4))).mean(0)  # <
        if __name__ == "__main__":
            main()
    """,
    "a state that changes its shape": """
        w = jnp.ones(3)
        for _ in range(1000):
            w = jnp.ones((4, 3)) @ w  # !
    """,
    "after training, and in its last step": """
        w, losses = jnp.ones(3), []
        for step in range(1, 501):
            w = 0.9 * w
            losses.append(float(w[0]))
            if step % 500 == 0:
                w.reshape(2, 2)  # !
        w + jnp.ones(2)  # !
    """,
    "a branch on a traced value": """
        @jax.jit
        def f(x):
            return x if x.sum() > 0 else -x  # !
        f(jnp.ones(2))  # <
    """,
    "a function that nothing calls, beside what is unknown": """
        import wandb
        @wandb.sweep
        def experiment(data):
            wandb.log(data.mean())
            for batch in data:
                pass
            return jnp.ones(2) @ jnp.ones(3)  # !
    """,
    "arguments from argparse's defaults": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, default=5)
        jnp.ones(parser.parse_args().width).reshape(2, -1)  # !
    """,
    "an unpacked shape, and a library's own check": """
        import equinox as eqx, logging
        batch, length, width = jnp.ones((2, 3)).shape  # !
        first, second, third = jax.random.split(jax.random.key(0))  # !
        logging.info("%s", eqx.nn.LayerNorm(3)(jnp.ones((2, 3))))  # !
    """,
    "in a test's class, and under a handler that raises again": """
        class TestShapes:
            def test_sum(self):
                jnp.ones(2) + jnp.ones(3)  # !
        try:
            jnp.ones(2) @ jnp.ones(3)  # !
        except Exception:
            raise
        total = sum(i for i in range(10**12))
    """,
    "under pmap, with more devices than there are": """
        def f(x):
            return lax.pmean(x, "i") + jnp.ones(2)  # !
        jax.pmap(f, "i")(jnp.ones((8, 3)))  # <
    """,
}
CORRECT = {
    "values that Python needs": """
        x = jnp.arange(6)
        n, mask = x.max(), x > 2
        x[:n], jnp.zeros(n), x[mask], x.reshape(n + 1), jnp.repeat(x, x), np.asarray(x), x.tolist()
        jnp.zeros(jnp.array([2, 3])), isinstance(x, jax.core.Tracer) and x[0, 0]
        jax.device_get(x).copy()[0] = 1
        jax.jit(lambda y: y[mask] * int(n))(x)
        jax.grad(lambda y: y if y > 0 else -y)(1.0 * n)
        @jax.custom_vjp
        def f(y):
            return y if y > 0 else -y
        f.defvjp(lambda y: (y, None), lambda _, g: (g,))
        f(1.0 * n)
    """,
    "errors that are expected": """
        import pytest
        def bad():
            return jnp.ones(2) + jnp.ones(3)
        with pytest.raises(TypeError):
            jax.jit(bad)()
        try:
            y = bad()
        except TypeError:
            y = None
    """,
    "code that is not reached": """
        import os
        x = jnp.ones(3)
        if x.ndim == 2:
            x.T @ jnp.ones(7)
        if os.environ["FLAT"] == "no":
            x = jnp.ones((2, 2))
        x.reshape(4)
    """,
    "settings that come from elsewhere": """
        import dataclasses, json
        @dataclasses.dataclass
        class Config:
            width: int = 3
            def load(self, path):
                for name, value in json.load(open(path)).items():
                    setattr(self, name, value)
        config, options, sizes = Config(), {"width": 3}, [3]
        config.load("a.json")
        options.update(json.load(open("a.json")))
        sizes.extend(np.load("sizes.npy"))
        for width in (lambda: config.width, lambda: options["width"], lambda: len(sizes)):
            jnp.ones(width()).reshape(4)
    """,
    "what a long loop builds": """
        rows, x, count = [], jnp.ones(1), 0
        for _ in range(200):
            rows.append(jnp.ones(2))
            x = jnp.append(x, 1.0)
            count += 1
        jnp.stack(rows).reshape(200, 2), x.reshape(201), jnp.ones(count).reshape(200)
    """,
    "what the functions that a long loop calls change": """
        class Logger:
            def __init__(self):
                self.losses, self.count = [], 0
            def log(self, loss):
                self.note(self.losses, loss)
                self.count += 1
            def note(self, into, loss):
                into.append(loss)
        logger = Logger()
        for step in range(500):
            logger.log(1.0)
        jnp.array(logger.losses).reshape(-1, 50), jnp.ones(logger.count).reshape(-1, 50)
    """,
    "what a call that was skipped would change": """
        import glob, os
        images, WIDTH = [], 3
        def read(file):
            images.append(np.zeros(3))
        def widen(width):
            global WIDTH
            WIDTH = width
        for file in glob.glob("*.png"):
            read(file)
        widen(int(os.environ["WIDTH"]))
        jnp.stack(images), jnp.ones(WIDTH).reshape(4)
    """,
    "an error of the program's own that it handles": """
        def check(x):
            if x.shape[0] != x.shape[1]:
                raise ValueError
        x = jnp.ones((3, 4))
        try:
            check(x)
        except ValueError:
            x = x @ x.T
        else:
            jnp.ones(2) + jnp.ones(3)
        jnp.linalg.inv(x)
    """,
    "a loop that ends by its data": """
        x = jnp.ones(1)
        while x.sum() < 4:
            x = jnp.append(x, 1.0)
        x.reshape(2, 2)
    """,
    "more devices than there are here": """
        from jax.sharding import PartitionSpec as P
        jnp.ones(jax.device_count()).reshape(2, 4)
        jax.set_mesh(jax.make_mesh((8,), ("i",)))
        jax.shard_map(lambda x: x.reshape(1), in_specs=P("i"), out_specs=P("i"))(jnp.ones(8))
    """,
    "a global that a function sets": """
        W = None
        def use():
            return jnp.dot(W, jnp.ones(2))
        def prepare(w):
            global W
            W = w
    """,
    "functions with a library's names": """
        def track(x):
            return x[None]
        a, b = track(jnp.ones(2))[-1]
    """,
}


@pytest.fixture
def dry_run(ask, tmp_path):
    def dry_run(program):
        (tmp_path / "main.py").write_text(text := PRELUDE + textwrap.dedent(program))
        answer = ask(Request(str(tmp_path / "main.py"), 0, str(tmp_path), ir="refusals"))
        assert answer.failure is None
        return text.split("\n"), answer.findings

    return dry_run


@pytest.mark.parametrize("name", [*REFUSED, *CORRECT])
def test_only_what_jax_refuses_is_marked(dry_run, name):
    # The last line shows that the dry run got to the end.
    lines, findings = dry_run(textwrap.dedent((REFUSED | CORRECT)[name]) + "jnp.ones(1)[0, 0]  # !")
    marked = {mark: {n for n, line in enumerate(lines, 1) if line.endswith(mark)} for mark in "!<"}
    assert {finding.span.line for finding in findings} == marked["!"]
    assert {call.span.line for finding in findings for call in finding.related} == marked["<"]


def test_none_of_the_programs_effects_happen(dry_run, tmp_path):
    (tmp_path / "kept").touch()
    (tmp_path / "helper.py").write_text("import os\nos.remove('kept')\nos._exit(1)\nWIDTH = 3\n")
    _, (finding,) = dry_run("""
        import os, pathlib, shutil, subprocess, sys, time
        from helper import WIDTH
        open("made", "w").write("x"), pathlib.Path("kept").unlink(), np.save("made", np.ones(2))
        subprocess.run(["touch", "made"]), time.sleep(10**6), input(), os._exit(1), sys.exit(1)
        jax.debug.callback(lambda: os._exit(1))
        jnp.ones((10**6, 10**6)) @ jnp.ones(WIDTH)
    """)
    assert "the inner sizes are 1000000 and 3" in finding.message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["helper.py", "kept", "main.py"]
