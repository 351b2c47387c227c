"""Each layer's numbers, against those of a zero that is added to its variable."""

import json

import pytest

from programs import PRELUDE, check, run

# Each model computes `hidden = tanh(...) + zero` in each of its layers. The program prints, for
# each layer, the norms of `hidden` and of the gradient of its zero.
ORACLE = """
import json
X = jnp.sin(jnp.arange(32.0)).reshape(8, 4)
WS = jnp.cos(jnp.arange(48.0)).reshape(3, 4, 4) * jnp.array([0.3, 0.6, 0.9])[:, None, None]
ZEROS = jnp.zeros((3, 8, 4))
"""
MEASURE = """
(_, hiddens), (_, grads) = STEP(jax.value_and_grad(loss, (0, 1), has_aux=True))(model, ZEROS)
print(json.dumps([[float(np.linalg.norm(x)) for x in xs] for xs in np.asarray([hiddens, grads])]))
"""
PLAIN = """
def block(weights, x, zero):
    hidden = jnp.tanh(x @ weights["w"]) + zero
    return x + hidden, hidden
"""
UNROLLED = """
model = {"layers": [{"w": w} for w in WS]}
def loss(params, zeros):
    x, hiddens = X, []
    for weights, zero in zip(params["layers"], list(zeros)):
        x, h = BLOCK(weights, x, zero)
        hiddens.append(h)
    return (x**2).mean(), jnp.stack(hiddens)
"""
SCANNED = """
model = {"layers": {"w": WS}}
def loss(params, zeros):
    x, hiddens = lax.scan(lambda x, each: BLOCK(each[0], x, each[1]), X, (params["layers"], zeros))
    return (x**2).mean(), hiddens
"""
REPEATED = """
model = {"encoder": {"w": WS[0]}, "middle": {"w": WS[1]}, "decoder": {"w": WS[2]}}
def loss(params, zeros):
    x, first = BLOCK(params["encoder"], X, zeros[0])
    x, second = BLOCK(params["middle"], x, zeros[1])
    x, third = BLOCK(params["decoder"], x, zeros[2])
    return (x**2).mean(), jnp.stack([first, second, third])
"""
IN_ONE_STATEMENT = """
import functools
model = jnp.float32(1)
def loss(scale, zeros):
    step = lambda s, n: (lambda x, h: (x, [*s[1], h]))(*BLOCK({"w": WS[n] * scale}, s[0], zeros[n]))
    x, hiddens = functools.reduce(step, range(3), (X, []))
    return (x**2).mean(), jnp.stack(hiddens)
"""
SCOPED = """
model = jnp.float32(1)
def loss(scale, zeros):
    x, hiddens = X, []
    for n, name in enumerate(("stem", "trunk", "head")):
        with jax.named_scope(name):
            x, h = BLOCK({"w": WS[n] * scale}, x, zeros[n])
        hiddens.append(h)
    return (x**2).mean(), jnp.stack(hiddens)
"""
MODULES = """
class Mixer(BASE):
    w: jax.Array
    def __init__(self, w):
        self.w = PARAM(w)
    def __call__(self, x, zero):
        hidden = jnp.tanh(x @ self.w[...]) + zero
        return hidden
class Block(BASE):
    attn: Mixer
    def __init__(self, w):
        self.attn = Mixer(w)
    def __call__(self, x, zero):
        h = self.attn(x, zero)
        return x + h, h
def loss(model, zeros):
    x, hiddens = model(X, zeros)
    return (x**2).mean(), hiddens
"""
MODULES_UNROLLED = """
class Model(BASE):
    blocks: list
    def __init__(self):
        self.blocks = LIST([Block(w) for w in WS])
    def __call__(self, x, zeros):
        hiddens = []
        for n in range(3):
            x, h = REMAT(Block.__call__)(self.blocks[n], x, zeros[n])
            hiddens.append(h)
        return x, jnp.stack(hiddens)
model = Model()
"""
MODULES_SCANNED = """
class Model(BASE):
    blocks: Block
    def __init__(self):
        self.blocks = Block(WS)
    def __call__(self, x, zeros):
        def body(x, each):
            return each[0](x, each[1])
        return SCAN(REMAT(body), x, (self.blocks, zeros))
model = Model()
"""
EQUINOX = (
    "import equinox as eqx; BASE, PARAM, LIST, SCAN = eqx.Module, jnp.asarray, list, lax.scan\n"
)
NNX = """from flax import nnx; BASE, PARAM, LIST = nnx.Module, nnx.Param, nnx.List
def SCAN(body, x, xs): return nnx.scan(body, in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))(x, xs)
"""
LINEN = """
import flax.linen as nn
class Mixer(nn.Module):
    @nn.compact
    def __call__(self, x, zero):
        hidden = jnp.tanh(nn.Dense(4)(x)) + zero
        return hidden
class Block(nn.Module):
    @nn.compact
    def __call__(self, x, zero):
        h = Mixer(name="attn")(x, zero)
        return x + h, h
class Model(nn.Module):
    @nn.compact
    def __call__(self, x, zeros):
        if IS_SCANNED:
            axes = dict(variable_axes={"params": 0}, split_rngs={"params": True})
            return nn.scan(REMAT(Block), **axes)(name="layers")(x, zeros)
        hiddens = []
        for n in range(3):
            x, h = REMAT(Block)(name=f"layer_{n}")(x, zeros[n])
            hiddens.append(h)
        return x, jnp.stack(hiddens)
model = jax.jit(Model().init)(jax.random.key(0), X, ZEROS)
def loss(params, zeros):
    x, hiddens = Model().apply(params, X, zeros)
    return (x**2).mean(), hiddens
"""
SHARDED = """
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()), ("data",))
ZEROS = jax.device_put(ZEROS, NamedSharding(mesh, P(None, "data")))
"""
SHARD_MAP = """
whole = loss
def loss(params, zeros):
    def shard(params, zeros, x):
        x, hiddens = lax.scan(lambda x, e: BLOCK(e[0], x, e[1]), x, (params["layers"], zeros))
        return lax.pmean((x**2).mean(), "data"), hiddens
    specs = dict(in_specs=(P(), P(None, "data"), P("data")), out_specs=(P(), P(None, "data")))
    return jax.shard_map(shard, mesh=mesh, **specs)(params, zeros, X)
"""


def plain(model, block="block", step="jax.jit"):
    return f"{PLAIN}\nBLOCK, STEP = {block}, {step}\n{model}"


def modules(library, model, remat="lambda f: f"):
    return f"{library}\nREMAT, STEP = {remat}, jax.jit\n{MODULES}{model}"


def linen(is_scanned, remat="lambda f: f"):
    return f"import flax.linen as nn; IS_SCANNED, REMAT, STEP = {is_scanned}, {remat}, jax.jit\n{LINEN}"


PLAIN_MODELS = {
    "unrolled": (plain(UNROLLED), "layers[{}]"),
    "eager": (plain(UNROLLED, step="lambda f: f"), "layers[{}]"),
    "unrolled remat": (plain(UNROLLED, "jax.checkpoint(block)"), "layers[{}]"),
    "repeated jit": (plain(REPEATED, "jax.jit(block)"), ["encoder", "middle", "decoder"]),
    "one statement": (plain(IN_ONE_STATEMENT, "jax.jit(block)"), "{}"),
    "named scopes": (plain(SCOPED), ["stem", "trunk", "head"]),
    "scanned": (plain(SCANNED), "layers[{}]"),
    "scanned eagerly": (plain(SCANNED, step="lambda f: f"), "layers[{}]"),
    "scanned remat sharded": (plain(SCANNED, "jax.checkpoint(block)") + SHARDED, "layers[{}]"),
    "shard_map": (plain(SCANNED) + SHARDED + SHARD_MAP, "layers[{}]"),
}
LIBRARY_MODELS = {
    "equinox": (modules(EQUINOX, MODULES_UNROLLED), "blocks[{}].attn"),
    "equinox remat": (modules(EQUINOX, MODULES_UNROLLED, "jax.checkpoint"), "blocks[{}].attn"),
    "equinox scanned": (modules(EQUINOX, MODULES_SCANNED, "jax.checkpoint") + SHARDED, "blocks[{}].attn"),
    "nnx": (modules(NNX, MODULES_UNROLLED), "blocks[{}].attn"),
    "nnx remat": (modules(NNX, MODULES_UNROLLED, "nnx.remat"), "blocks[{}].attn"),
    "nnx scanned": (modules(NNX, MODULES_SCANNED, "nnx.remat") + SHARDED, "blocks[{}].attn"),
    "linen": (linen(False), "layer_{}/attn"),
    "linen remat": (linen(False, "nn.remat"), "layer_{}/attn"),
    "linen scanned": (linen(True, "nn.remat") + SHARDED, "layers[{}]/attn"),
}  # fmt: skip
MODELS = PLAIN_MODELS | LIBRARY_MODELS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Starting JAX is most of the time, so one program has them all, each in a file of its own."""
    folder = tmp_path_factory.mktemp("layers")
    for name, (model, _) in MODELS.items():
        (folder / f"model {name}.py").write_text(PRELUDE + ORACLE + model + MEASURE)
    program = f"import runpy\nfor name in {list(MODELS)}: runpy.run_path(f'model {{name}}.py')"
    outcome = check(folder, program, devices=4, settings="examine-seconds = 300")
    return dict(zip(MODELS, outcome.process.stdout.splitlines())), outcome.report["values"]


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_has_the_numbers_of_its_own_zero(outcomes, name):
    printed, values = outcomes
    norms, gradients = json.loads(printed[name])
    (hidden,) = [v for v in values if (v["file"], v["name"]) == (f"model {name}.py", "hidden")]
    labels = MODELS[name][1]
    labels = [labels.format(n) for n in range(3)] if isinstance(labels, str) else labels
    assert len(set(gradients)) == 3
    assert [(i["label"], i["value"]["norm"], i["grad"]["norm"]) for i in hidden["instances"]] == [
        (label, pytest.approx(norm, rel=1e-4), pytest.approx(gradient, rel=1e-4))
        for label, norm, gradient in zip(labels, norms, gradients)
    ]
    assert hidden["grad"]["norm"] == pytest.approx(sum(g * g for g in gradients) ** 0.5, rel=1e-4)


def test_instances_are_in_order_and_thinned_and_pytrees_say_what_they_are(tmp_path):
    outcome = check(
        tmp_path,
        """
        def long(total, x):
            grown = total + x
            return grown, None
        def backwards(_, x):
            doubled = 2 * x
            return doubled, doubled
        def counting(n):
            more = n + 1
            return more
        def frozen(x):
            half = x / 2
            return half
        def partly(x):
            step = jax.jit(frozen)
            y = step(lax.stop_gradient(x))
            return step(x + y) + step(3 * x)
        @jax.jit
        def step(state, limit):
            total, _ = lax.scan(long, 0.0, jnp.ones(1000))
            _, ys = lax.scan(backwards, 0.0, jnp.arange(3.0), reverse=True)
            count = lax.while_loop(lambda n: n < limit, counting, 0)
            scaled = jax.tree.map(lambda w: w * total * count, state["weights"])
            return scaled, ys.sum() + jax.grad(partly)(1.0 * limit)
        weights = {"w": jnp.full((2, 2), 1.5), "b": jnp.full(4, 2.0)}
        step({"weights": weights, "count": jnp.int32(600)}, 2)
        """,
    )

    def means(function, name):
        return [
            (i["label"], i["value"]["mean"]) for i in outcome.value(function, name)["instances"]
        ]

    grown = outcome.value("long", "grown")
    assert len(grown["instances"]) == 256 and "thinned to 256" in grown["note"]
    assert all(mean == int(label) + 1 for label, mean in means("long", "grown"))
    assert (means("long", "grown")[-1], grown["value"]["mean"]) == (("999", 1000), 500.5)
    assert means("backwards", "doubled") == [("2", 4), ("1", 2), ("0", 0)]
    assert means("counting", "more") == [("0", 1), ("1", 2)]
    assert outcome.value("counting", "more")["note"] is None
    halves = outcome.value("frozen", "half")["instances"]
    assert [(i["value"]["mean"], i["grad"] and i["grad"]["norm"]) for i in halves] == [
        (1, None),
        (1.5, 1),
        (3, 1),
    ]
    state, leaf = outcome.value("step", "state"), outcome.value("step.<lambda>", "w")
    assert (state["type"], state["value"]["norm"]) == ("dict[2]", 5)
    assert outcome.value("step", "return")["type"] == "tuple[2]"
    assert leaf["type"] == "f32[4] | f32[2,2]"
    assert [(i["type"], i["value"]["max"]) for i in leaf["instances"]] == [
        ("f32[4]", 2),
        ("f32[2,2]", 1.5),
    ]


def test_a_finding_names_its_layer_and_the_result_as_the_function_returns_it(tmp_path):
    outcome = run(
        tmp_path,
        """
        from flax import nnx
        class Norm(nnx.Module):
            def __init__(self, shift):
                self.shift = nnx.Param(jnp.asarray(shift))
            def __call__(self, x):
                return jnp.log(x + self.shift[...])
        class Model(nnx.Module):
            def __init__(self):
                self.blocks = nnx.List([Norm(shift) for shift in (5.0, 5.0, -9.0, 5.0)])
            def __call__(self, x):
                for block in self.blocks:
                    x = block(x)
                return x.sum()
        @nnx.jit
        def evaluate(model, x):
            return model(x)
        print(evaluate(Model(), jnp.ones(2)))

        def layer(x, weights):
            return jnp.sqrt(x + weights["shift"]), None
        def loss(params):
            return lax.scan(layer, 1.0, params["stack"])[0]
        print(jax.jit(jax.grad(loss))({"stack": {"shift": jnp.array([3.0, -2.0, 1.0])}}))
        """,
    )
    forward, backward = outcome.finding("jnp.log"), outcome.finding("jnp.sqrt")
    assert (forward["moment"]["layer"], forward["moment"]["output"]) == ("blocks[2]", "result")
    assert "in call 1 of `evaluate`, at `blocks[2]`" in outcome.process.stderr
    assert (backward["moment"]["layer"], backward["moment"]["loops"]) == ("stack[1]", ["layer"])
