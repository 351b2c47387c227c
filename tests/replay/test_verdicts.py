"""What a replay says of each kind of edit. It must never judge code that did not run."""

import pytest

from replay.scenarios import Edit, check, replay_all

PROGRAM = """
    import dataclasses, functools, threading
    from functools import partial
    from typing import NamedTuple
    import helpers
    print("the script ran")

    jax.config.update("jax_enable_x64", True)
    print(jax.jit(lambda x: jnp.power(1 - x, 0.5))(jnp.asarray(1 + 1e-10)))
    jax.config.update("jax_enable_x64", False)

    FLOOR = 0.0
    rng = np.random.default_rng(0)
    rng.normal(size=5)
    noise = np.abs(rng.normal(size=3)).astype("float32")
    lock = threading.Lock()

    class State(NamedTuple):
        w: jax.Array
        count: int

    def make_data():
        return jnp.array([2.0, 2.5, 3.0])

    def unrelated(x):
        return x + 1

    def main():
        rate = 1.0
        offset = jnp.zeros(3)

        @partial(jax.jit, static_argnames="mode", donate_argnums=0)
        def step(state, data, mode):
            if mode == "eval":
                return state, jnp.abs(data)
            with lock:
                root = jnp.sqrt(state.w + offset + FLOOR + 0 * noise)
            return State(state.w - rate, state.count + 1), root.sum()

        state = State(make_data(), 0)
        data = jnp.ones(3)
        for _ in range(6):
            state, loss = step(state, data, mode="train")
            history = float(loss)
        print("done", history)

    main()

    def entropy(p):
        return -(p * jnp.log(p)).sum()

    def norm(params):
        return jnp.sqrt((params["x"] ** 2).sum() + level)

    params = {"x": jnp.zeros(2)}
    for level in (1.0, 0.0, 2.0):
        print(jax.grad(norm)(params))
    params["x"] = jnp.ones(2)

    def sample(key, x, scale=-1.0):
        key, _ = jax.random.split(key)
        x = x * scale
        return jnp.log2(x) + jax.random.uniform(key)

    print(sample(jax.random.key(0), jnp.ones(2, jnp.bfloat16)))
    print(jax.jit(lambda x: x + 1)(1.0), jax.jit(lambda x: jnp.log1p(x - 3))(1.0))
    from jax.numpy import zeros
    print(jax.jit(helpers.ratio)(zeros(2)))
    print(jnp.arccos(jnp.float32(2)))

    @dataclasses.dataclass(frozen=True)
    class Config:
        eps: float = 0.0

    @partial(jax.jit, static_argnums=0)
    def scaled(config, x):
        return x * lax.rsqrt(x + config.eps)

    print(scaled(Config(), jnp.zeros(2)))

    def two(x):
        masked = jnp.log10(x - 1)
        return jnp.arcsin(x + 2), masked

    used, masked = jax.jit(two)(jnp.zeros(2))
    print(used, jnp.where(False, masked, 0))

    def chain(x):
        for _ in range(12):
            x = 10.0 * jnp.sin(x)
        return x

    print(jax.jit(jax.grad(chain))(0.0))

    class Link:
        def __init__(self, before, number):
            self.before, self.number, self.lock = before, number, threading.Lock()

    def make_model(shift):
        class Model:
            def __init__(self):
                self.batches = (n for n in range(3))
                self.source = open(__file__)
                self.chain = functools.reduce(Link, range(30))

            def apply(self, x):
                x = x - 5
                return jnp.arctanh(x + shift)

        return Model()

    shrink = lambda x: x / 2
    inputs = shrink(jnp.ones(2))
    print(jax.jit(make_model(0.0).apply)(inputs))

    from jax.numpy import arccosh

    def inner():
        def bend(x):
            return arccosh(x).sum()

        print(jax.jit(bend)(jnp.zeros(2)))

    inner()
"""
HELPERS = {
    "helpers.py": "TINY = 0.0\nprint('the script ran')\n\ndef ratio(x):\n    return x / (x + TINY)\n"
}

ROOT = "jnp.sqrt(state.w + offset + FLOOR + 0 * noise)"
FIX = {ROOT: "jnp.sqrt(jnp.abs(state.w) + offset + FLOOR + 0 * noise)"}
CANNOT = "cannot take effect"

EDITS = {
    "only layout": Edit(ROOT, {"FLOOR = 0.0": "# Why.\n\nFLOOR = (0.0)"}, "remains", "main.py:40"),
    "a fix in a closure": Edit(ROOT, FIX, "gone", "call 4 of `step`"),
    "a fix with an import, a constant and two helpers": Edit(
        ROOT,
        {
            "FLOOR = 0.0": "import math\nFLOOR = 0.0\nLEAST = math.pi\ndef clip(x):\n    return jnp.maximum(x, LEAST)",
            "    rate = 1.0\n": "    rate = 1.0\n    twice = 2 * rate\n    def safe(x):\n        return clip(x) * twice\n",
            ROOT: "jnp.sqrt(safe(state.w))",
            '"done"': '"finished"',
        },
        "gone",
    ),
    "a constant": Edit(ROOT, {"FLOOR = 0.0": "FLOOR = 9.0"}, "gone"),
    "a variable of the closure": Edit(
        ROOT, {"offset = jnp.zeros(3)": "offset = jnp.full(3, 9.0)"}, "gone"
    ),
    "an edit that does not help": Edit(
        ROOT, {"root.sum()": "root.mean()"}, "remains", "earlier calls"
    ),
    "a new fault": Edit(
        ROOT, FIX | {"root.sum()": "jnp.sqrt(-root.sum())"}, "gone", "now has a NaN", new="sqrt"
    ),
    "a new fault on the same line": Edit(
        "log1p", {"jnp.log1p(x - 3)": "jnp.sqrt(-jnp.log1p(x))"}, "gone", "now has", new="sqrt"
    ),
    "a new fault that would hide the old": Edit(
        "arctanh", {"x = x - 5": "x = jnp.log(-x) - 5"}, "unknown", "hide", new="log"
    ),
    "the fault moves into a helper": Edit(
        "log2",
        {
            "jnp.log2(x)": "bits(x)",
            "def sample": "def bits(y):\n    return jnp.log2(y)\ndef sample",
        },
        "remains",
    ),
    "the data": Edit(ROOT, {"[2.0, 2.5, 3.0]": "[20.0, 25.0, 30.0]"}, "unknown", CANNOT),
    "the initial state, beside a fix": Edit(
        ROOT, FIX | {"State(make_data(), 0)": "State(-make_data(), 0)"}, "unknown", CANNOT
    ),
    "the structure": Edit(
        ROOT, {"    count: int\n": "    count: int\n    m: float\n"}, "unknown", "do not fit"
    ),
    "64 bits, which the captured arrays lack": Edit(
        ROOT,
        {"FLOOR = 0.0": "jax.config.update('jax_enable_x64', True)\nFLOOR = 0.0"},
        "unknown",
        "data or initial state",
    ),
    "a function in place of an import": Edit(
        "x + TINY",
        {"from jax.numpy import zeros": "def zeros(n):\n    return jnp.ones(n)"},
        "unknown",
        CANNOT,
    ),
    "a second import of a name": Edit(
        "x + TINY",
        {"import zeros": "import zeros\nfrom jax.numpy import ones as zeros"},
        "unknown",
        CANNOT,
    ),
    "a branch that is not taken": Edit(ROOT, {"jnp.abs(data)": "data"}, "unknown", "did not run"),
    "another function": Edit(ROOT, {"return x + 1": "return x + 2"}, "unknown", "did not run"),
    "another function, beside a fix": Edit(
        ROOT, FIX | {"return x + 1": "return x + 2"}, "gone", "did not run"
    ),
    "a draw that cannot be repeated alone": Edit(
        ROOT, {"default_rng(0)": "default_rng(1)"}, "unknown"
    ),
    "silencing": Edit(ROOT, {ROOT: f"1 * {ROOT}  # jaxscope: ignore"}, "remains"),
    "an error": Edit(ROOT, {"root.sum()": "root.total()"}, "unknown", "AttributeError"),
    "a syntax error": Edit(ROOT, {"root.sum()": "root.sum("}, "unknown", "syntax error"),
    "a renamed function": Edit(
        ROOT, {"def step": "def move", "= step(": "= move("}, "unknown", "no longer in"
    ),
    "writing a file": Edit(
        ROOT, {ROOT: "jnp.ones(open('log', 'w').write('ab'))"}, "unknown", "write `log`"
    ),
    "eager grad, whose variables changed later": Edit("+ level", {}, "remains", "`norm`"),
    "a fix under eager grad": Edit("+ level", {"+ level)": "+ level + 1e-6)"}, "gone"),
    "plain eager code": Edit("log2", {}, "remains", "`sample`"),
    "a fix in plain eager code": Edit("log2", {"log2(x)": "log2(-x)"}, "gone"),
    "a default of eager code": Edit("log2", {"scale=-1.0": "scale=1.0"}, "unknown", "`scale`"),
    "one of two lambdas on a line": Edit("log1p", {"x - 3": "x + 3"}, "gone"),
    "a constant of another module": Edit(
        "x + TINY", {"TINY = 0.0": "TINY = 1e-6"}, "gone", "helpers.py:5"
    ),
    "the top level": Edit("arccos(", {}, "unknown", "top level"),
    "a field's default": Edit("rsqrt", {"eps: float = 0.0": "eps: float = 1.0"}, "unknown", CANNOT),
    "a result that is masked later": Edit("arcsin", {"x + 2": "x"}, "gone"),
    "a removed line, in a local class": Edit("arctanh", {"            x = x - 5\n": ""}, "gone"),
    "an attribute that cannot be pickled": Edit(
        "arctanh", {"x - 5": "x - sum(self.batches)"}, "unknown", "`Model.batches`"
    ),
    "an open file, which is not read behind the program's back": Edit(
        "arctanh", {"x - 5": "x * len(self.source.read(0))"}, "unknown", "it is an open file"
    ),
    "a long chain of objects with gaps": Edit(
        "arctanh", {"x - 5": "x * (self.chain.before.number - 28)"}, "gone"
    ),
    "a nested function that shadows an import": Edit(
        "arccosh(x)",
        {"def inner():\n": "def inner():\n    def arccosh(x):\n        return x\n"},
        "gone",
    ),
    "a nested import that shadows another": Edit(
        "arccosh(x)",
        {"def inner():\n": "def inner():\n    from jax.numpy import arcsinh as arccosh\n"},
        "gone",
    ),
    "a setting that changed after the call": Edit("jnp.power", {}, "remains", "the NaN"),
    "a new setting": Edit(
        "log1p",
        {
            "FLOOR = 0.0": "jax.config.update('jax_numpy_dtype_promotion', 'strict')\nFLOOR = 0.0",
            "x - 3": "x - jnp.int32(3)",
        },
        "unknown",
        "TypePromotionError",
    ),
    "a fix under a setting that changed": Edit("jnp.power", {"1 - x,": "1 - x + 1e-9,"}, "gone"),
    "an argument of a factory": Edit("arctanh", {"model(0.0)": "model(5.0)"}, "unknown", CANNOT),
    "a lambda that makes data": Edit("arctanh", {"x / 2": "x * 5"}, "unknown", CANNOT),
    "a constant that cannot be computed": Edit(
        ROOT, {"FLOOR = 0.0": "FLOOR = 1 / 0"}, "unknown", "ZeroDivisionError"
    ),
    "a large call": Edit(
        "arctanh", {"x = x - 5": "x = sum(x * 0 for _ in range(300))"}, "gone", "is large"
    ),
    "a blow-up": Edit("10.0 * jnp.sin", {}, "remains", "blow-up"),
    "a fix of a blow-up": Edit("10.0 * jnp.sin", {"10.0 * jnp.sin": "1.0 * jnp.sin"}, "gone"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return replay_all(tmp_path_factory.mktemp("verdicts"), PROGRAM, EDITS, HELPERS)


@pytest.mark.parametrize("name", EDITS)
def test_verdict(results, name):
    check(results[name], EDITS[name])
