"""What a real run adds: modules and closures as arguments, its name stacks, its HLO, its mesh."""

import re
from dataclasses import replace

import pytest

from jaxscope.model.packing import unpack
from jaxscope.model.store import Store

pytestmark = pytest.mark.asyncio(loop_scope="module")

FLAX_MODELS = """import flax.linen as nn, jax.numpy as jnp
from flax import nnx
class Block(nn.Module):
    width: int
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(self.widen(x))
        return nn.Dropout(0.1, deterministic=not train)(x)
    def widen(self, x):
        return nn.gelu(nn.Dense(self.width)(x))
class Net(nn.Module):
    width: int
    def setup(self):
        self.block, self.head = Block(self.width), nn.Dense(3)
    def __call__(self, x, train):
        return self.head(self.block(x, train))
class Modern(nnx.Module):
    def __init__(self, width, rngs):
        self.linear = nnx.Linear(5, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
    def __call__(self, x):
        return self.drop(self.norm(self.linear(x)))
"""
FLAX = """import inspect, os, jax, jax.numpy as jnp, optax
from flax import nnx
from flax.training import train_state
from models import Modern, Net
class State(train_state.TrainState):
    stats: dict
@jax.jit
def step(state, x, y, key):
    def loss(params):
        variables = {"params": params, "batch_stats": state.stats}
        out, new = state.apply_fn(variables, x, True, rngs={"dropout": key}, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(out, y).mean(), new
    grads, new = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, stats=new["batch_stats"])
@nnx.jit
def modern_step(model, optimizer, x):
    grads = nnx.grad(lambda model: (model(x) ** 2).mean())(model)
    takes_model = "model" in inspect.signature(optimizer.update).parameters
    optimizer.update(*[model] * takes_model, grads)
def main():
    width = int(os.environ["WIDTH"])
    x, y, key = jnp.ones((width, 5)), jnp.zeros(width, int), jax.random.key(0)
    net = Net(width)
    found = jax.jit(net.init, static_argnums=2)(key, x, False)
    tx = optax.adamw(optax.linear_schedule(1e-3, 0, 10))
    state = State.create(apply_fn=net.apply, params=found["params"], tx=tx, stats=found["batch_stats"])
    model = Modern(width, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(2):
        state = step(state, x, y, key)
        modern_step(model, optimizer, x)
main()
"""
EQUINOX = """import os, equinox as eqx, jax, jax.numpy as jnp, optax
class Rnn(eqx.Module):
    cell: eqx.nn.GRUCell
    head: eqx.nn.MLP
    width: int = eqx.field(static=True)
    def __init__(self, width, key):
        self.cell, self.width = eqx.nn.GRUCell(5, width, key=key), width
        self.head = eqx.nn.MLP(width, 1, 4, 1, key=key)
    def __call__(self, xs):
        def body(state, x):
            return self.cell(x, state), None
        last, _ = jax.lax.scan(body, jnp.zeros(self.width), xs)
        return self.read(last)
    def read(self, state):
        return self.head(state)[0]
def main():
    width = int(os.environ["WIDTH"])
    model, optimizer = Rnn(width, jax.random.key(0)), optax.adam(1e-3)
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    @eqx.filter_value_and_grad
    def loss(model, xs):
        return jnp.mean((jax.vmap(model)(xs) - targets) ** 2)
    @eqx.filter_jit
    def step(model, state, xs):
        value, grads = loss(model, xs)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state, value
    for targets in jnp.ones((2, width)):
        model, state, value = step(model, state, jnp.ones((width, 3, 5)))
main()
"""
PLAIN = """import jax, jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
def loss(w, x):
    with jax.named_scope("layer"):
        h = jnp.tanh(x @ w)
    return h.sum()
@jax.jit
def step(w, x):
    return w - jax.grad(loss)(w, x)
@jax.jit
def total(x):
    summed = jnp.sum(x * x)
    return summed
mesh = Mesh(jax.devices(), ("data",))
def local(x):
    return jax.lax.psum(jnp.sin(x), "data")
for rows in map(int, "8 12".split()):
    step(jnp.ones((3, 2)), jnp.ones((rows, 3)))
x = jax.device_put(jnp.ones((8, 3)), NamedSharding(mesh, P("data")))
total(x), jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P()))(x)
jax.jit(jax.grad(loss))(jnp.ones((3, 2)), jnp.ones((8, 3)))
"""


@pytest.mark.parametrize(
    ("files", "count"),
    [({"train.py": FLAX, "models.py": FLAX_MODELS}, 8), ({"train.py": EQUINOX}, 5)],
    ids=["flax", "equinox"],
)
async def test_every_function_that_a_run_traced_has_a_jaxpr(editor, project, files, count):
    for name, text in files.items():
        (project / name).write_text(text)
    # Only the run knows this size.
    await editor.run(project / "train.py", WIDTH="17")
    editor.configure({"trace": {"onType": False, "timeoutSeconds": 120}})
    store = Store(project)
    traced = {(s.file, s.line, s.function) for s in store.read(store.paths()[0]).signatures}
    traced = {entry for entry in traced if not entry[2].endswith(("setup", "__init__"))}
    assert len(traced) == count
    for file, line, name in sorted(traced):
        editor.open(project / file)
        column = re.search(r"(?<=def )|lambda", files[file].split("\n")[line - 1]).start()
        hover = await editor.hover(project / file, line - 1, column)
        assert "```jaxpr" in hover and "Arguments from a recorded run" in hover, (name, hover)
        assert "17" in hover.partition("```jaxpr")[2], (name, hover)
    editor.close_all()
    editor.configure({})


async def test_a_run_on_four_devices(editor, project):
    path, store = project / "train.py", Store(project)
    path.write_text(PLAIN)
    await editor.run(path, JAX_NUM_CPU_DEVICES="4")
    editor.open(path)
    run = store.read(store.paths()[0])

    hlo = "".join(unpack(program.hlo) for program in run.programs)
    hover = await editor.hover_on(path, "@ w") + await editor.hover_on(path, "psum")
    stacks = set(re.findall(r'op_name="([^"]*(?:layer|local)[^"]*)/\w+"', hlo))
    assert len(stacks) >= 5 and all(f"`{stack}`" in hover for stack in stacks), (stacks, hover)
    assert "as the latest run compiled it" in hover and "inserted" not in hover
    assert "Sharding inserted `all-reduce`" in await editor.hover_on(path, "x * x")
    assert "`total(x: f32[8@data,3])" in await editor.hover_on(path, "total")

    lens = (await editor.lenses(path))[6]
    assert "x: f32[8,3]" in lens.title and "one of 2 signatures" in lens.title
    await editor.execute(lens, 1)
    assert "x: f32[12,3]" in await editor.hover_on(path, "step")

    async def hlo_of(function, grad=False):
        return await editor.ask("listing", path, function=function, ir="hlo", grad=grad)

    assert "f32[12,3]" in (listing := await hlo_of("step")).text
    assert "as the latest run compiled it for cpu" in listing.heading[0]
    assert "latest run" in (await hlo_of("loss", grad=True)).heading[0]
    assert "Compiled for cpu" in (await hlo_of("loss")).heading[-1]

    programs = tuple(replace(program, platform="gpu") for program in run.programs)
    store.write(replace(run, programs=programs))
    editor.open(project / "unsaved.py", "")
    assert "compiled it for gpu" in (await hlo_of("loss")).heading[0]

    editor.type(path, (11, 23), (11, 24), "+")
    listing = await hlo_of("total")
    assert "all-reduce" in listing.text and "on 4 emulated devices" in listing.heading[-2]
    assert "The run was on gpu" in listing.heading[-1]

    editor.type(path, (5, 11), (5, 18), "h.sum() if h.any() else 0.0")
    error, *calls = await editor.diagnostics(path)
    assert (error.code, error.range.start.line) == ("trace-error", 5)
    assert calls and all("fails on line 6" in call.message for call in calls)
    editor.close_all()
