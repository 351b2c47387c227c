"""State that is frozen into a trace, and effects that happen only then, with and without a worker."""

import pytest

from programs import python

IMPORTS = """
import collections, dataclasses, datetime, functools, itertools, logging, os, random, time, uuid
from time import perf_counter
from jax.sharding import PartitionSpec as P
x = jnp.arange(4.0)
def twice(f, *args):
    f = f if hasattr(f, "lower") else jax.jit(f)
    return [f(*(args or [x])) for _ in range(2)]
"""

FAULTS = """
@twice
def clock(x):
    centre = x.mean()
    seed = int(time.time())  # expect: impure "`time.time()` is read only while tracing"
    key = jax.random.PRNGKey(seed)
    return centre + jax.random.normal(key, x.shape)

def stamp():
    return datetime.datetime.now().day  # expect: impure "datetime.now()"
twice(lambda x: x * stamp())
twice(lambda x: x * int(perf_counter()))  # expect: impure "perf_counter()"
twice(lambda x: x * time.localtime().tm_hour)  # expect: impure "localtime"
twice(lambda x: x + np.random.default_rng().normal(size=4))  # expect: impure "default_rng()"
twice(lambda x: x + uuid.uuid4().int % 1000)  # expect: impure "uuid4"

random.seed(3)
@twice
def coin(x):
    if random.random() < 0.5:  # expect: impure "`random` is drawn from only while tracing"
        x = x[::-1]
    return x - 0.5

rng = np.random.default_rng(7)
@twice
def bootstrap(x):
    rows = rng.integers(0, 4, size=4)  # expect: impure "`rng` is drawn"
    noise = rng.normal(size=4)  # related: "and here"
    return x[rows] + noise

twice(jax.grad(lambda x: (x * np.random.rand(4)).sum()))  # expect: impure "`np.random`"

class Noisy:
    def __init__(self):
        self.rng, self.calls, self.last = np.random.RandomState(0), 0, None
    def draw(self, x):
        return x + self.rng.randn(4)  # expect: impure "`self.rng`"
    @functools.partial(jax.jit, static_argnums=0)
    def count(self, x):
        self.calls += 1  # expect: impure "`self.calls` is updated only while tracing"
        return x * self.calls
    def __call__(self, x):
        self.last = jnp.tanh(x)  # expect: impure "`self.last` keeps a tracer"
        return self.last.sum()
noisy = Noisy()
twice(noisy.draw), noisy.count(x), twice(lambda x: noisy(x))

calls = 0
@twice
def warm_up(x):
    global calls
    calls += 1  # expect: impure "`calls`"
    return x * (0.01 if calls <= 5 else 0.1)

def make_counter():
    n = 0
    def tick(x):
        nonlocal n
        n = n + 1  # expect: impure "`n` is updated"
        return x
    return tick
twice(make_counter())

history, metrics, tally, keys = [], collections.defaultdict(list), {"steps": 0}, [1, 2, 3] * 9
@twice
def effects(x):
    history.append(x.sum())  # expect: impure "`history` keeps a tracer"
    metrics["loss"].append(x.max())  # expect: impure "`metrics` keeps a tracer"
    tally["steps"] += 1  # expect: impure "tally['steps']"
    return x * keys.pop()  # expect: impure "`keys` is changed"

key = jax.random.key(0)
@twice
def global_key(x):
    global key
    key, own = jax.random.split(key)  # expect: impure "`key` keeps a tracer"
    return x + jax.random.normal(own)

ids = itertools.count()
twice(lambda x: x + next(ids))  # expect: impure "`ids` advances only while tracing"
spent = iter([1.0])
twice(lambda x: x + next(spent))  # expect: impure "`spent`"

stream = (row for row in np.eye(20))
def accumulate(i, total):
    batch = next(stream)  # expect: impure "every iteration gets the same item"
    return total + batch.sum()
lax.fori_loop(0, 3, accumulate, 0.0)

@twice
def local_state_in_a_loop(x):
    local = np.random.default_rng(0)
    def body(carry, item):
        return carry + item * local.normal(), None  # expect: impure "every iteration"
    return lax.scan(body, 0.0, x)

@jax.jit
def inner(x):
    return x * random.gauss(0, 1)  # expect: impure "`random`"
twice(lambda x: inner(x) + 1)

record = {"age": 1.0, "height": 2.0, "income": 3.0, "label": 0.0}
def score(record):
    names = set(record) - {"label"}
    columns = [record[name] for name in names]  # expect: impure "the order of the set `names`"
    return jnp.stack(columns) @ x[:3]
def layered(record):
    h = 1.0
    for name in record.keys() & {"age", "height"}:  # expect: impure "varies between processes"
        h = jnp.tanh(h * record[name])
    return h
twice(score, record), twice(layered, record)
twice(lambda x: jax.random.key(hash("layer") % 99))  # expect: impure "hash('layer')"

@twice
def talkative(x):
    print("largest", x.max())  # expect: impure "prints a tracer"
    return x

jax.pmap(lambda x: x + np.random.rand())(x[:2])  # expect: impure "`np.random`"
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("i",))
@twice
@functools.partial(jax.shard_map, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
def sharded(x):
    return lax.psum(x, "i") + x * time.time_ns() ** 0.5  # expect: impure "time_ns"

def reseeded(x):
    np.random.seed(int(time.time()))  # expect: impure "`time.time()`"
    return x + np.random.rand()
state = np.random.get_state()
twice(reseeded)
np.random.set_state(state)

COLUMNS = list(set(record))  # expect: impure "the order of the set `set(record)`"
twice(lambda record: jnp.stack([record[name] for name in COLUMNS]), record)

def branch(x):
    return x * random.random()  # expect: impure "`random`"
for _ in range(2):
    lax.cond(True, branch, jnp.negative, x)

epoch = 0
@jax.jit
def scheduled(x):
    return x * (0.1 if epoch >= 3 else 1.0)  # expect: impure "`epoch` has changed"
for epoch in range(5):
    scheduled(x)

rate = 0.2
@jax.jit
def step(w):
    return w - rate * w  # expect: impure "`rate` has changed since `step` was traced"
step(x)
rate = rate / 10  # related: "assigned again"
step(x)  # related: "ran the old trace"

def layer(x):
    return activation(x).sum()  # expect: impure "`activation` has changed"
for activation in (jnp.tanh, jax.nn.relu):
    jax.jit(layer)(x)

@dataclasses.dataclass(eq=False)
class Neuron:
    gain: float = 1.0
    @functools.partial(jax.jit, static_argnums=0)
    def respond(self, x):
        return jnp.tanh(self.gain * x)  # expect: impure "`self.gain` has changed"
neuron = Neuron()
for _ in range(2):
    neuron.respond(x)
    neuron.gain += 1

def train():
    params = {"w": jnp.ones(4)}
    @jax.jit
    def evaluate(x):
        return sum(x * w for w in params.values())  # expect: impure "`params` has changed"
    for _ in range(3):
        evaluate(x)
        params = jax.tree.map(lambda w: w + 1, params)
train()

mask, config, scale, width, shift = np.ones(4), {"depth": 1}, 1.0, 1.0, 0.0
masked = jax.jit(lambda x: x * mask)  # expect: impure "`mask` has changed"
deep = jax.jit(lambda x: x ** config["depth"])  # expect: impure "`config['depth']`"
scaled = jax.jit(lambda x: (x * x * scale).sum())  # expect: impure "`scale`"
widened = jax.jit(lambda x: x * width)  # expect: impure "`width`"
shifted = jax.pmap(lambda x: lax.psum(x, "i") + shift, "i")  # expect: impure "`shift`"
for _ in range(2):
    masked(x), deep(x), jax.grad(scaled)(x), jax.jit(lambda x: widened(x) + 1)(x), shifted(x[:2])
    mask[0] += 1; config["depth"] += 1; scale += 1; width += 1; shift += 1

print(random.random(), rng.random(), np.random.get_state()[2], calls, len(history), next(ids))
"""

HARMLESS = """
tables, settings, log = {}, {"training": False}, logging.getLogger("model")
@functools.lru_cache
def basis(n):
    return np.random.rand(n)
def window(n):
    if n not in tables:
        tables[n] = np.random.default_rng().normal(size=n)
    return tables[n]
@jax.jit
def cached(x):
    return x * basis(len(x)) * window(len(x))
cached(x), window(7), cached(x[:2]), cached(x)

class Lazy:
    weights = shape = None
    def __call__(self, x):
        if self.weights is None:
            self.weights = np.random.randn(4)
        self.shape = x.shape
        return x * self.weights
twice(Lazy())

@twice
def seeded(x):
    own, parts = np.random.default_rng(0), []
    for _ in range(2):
        parts.append(x * own.normal())
    np.random.seed(0)
    return sum(parts) + np.random.rand() + jax.random.normal(jax.random.PRNGKey(0))

traces = 0
@twice
def chatty(x):
    global traces
    traces += 1  # jaxscope: ignore[impure]
    started = time.time()
    print("compiling for", x.shape, x.dtype)
    log.warning("tracing %s", x)
    log.info(f"tracing {x}")
    jax.debug.print("{}", x.sum(), ordered=True)
    y = jnp.sin(x)
    log.info("took %s", time.time() - started)
    return y
jax.effects_barrier()

stack = []
def restores(x):
    global current
    settings["training"], current = True, x
    stack.append(x)
    y = stack[-1] * current
    stack.pop()
    settings["training"], current = False, None
    return y
current = None
with jax.checking_leaks():
    twice(restores)

def ordered(record):
    names = set(record) - {"label"}
    doubled = {name: record[name] * 2 for name in names}
    listed = list(names)
    listed.sort()
    return jnp.stack([doubled[n] for n in sorted(names)] + [record[n] for n in listed]) * len({1, 2})
twice(ordered, {"a": 1.0, "b": 2.0, "c": 3.0, "label": 0.0})

epoch = 0
@jax.jit
def logs_the_epoch(x):
    log.info("tracing in epoch %d", epoch)
    return x + 1
for epoch in range(3):
    logs_the_epoch(x)

def eager(x):
    print(x.shape, random.random() < 2)
    return (x * np.random.rand()).sum()
jax.grad(eager)(x), jax.eval_shape(eager, x), jax.make_jaxpr(eager)(x)
for gain in (1.0, 2.0):
    jax.jit(lambda x: x * gain)(x)
    lax.cond(True, lambda v: v * np.random.rand(), jnp.negative, x)
    lax.scan(lambda c, v: (c + gain * v, None), 0.0, x)

from jax.experimental import checkify
twice(checkify.checkify(lambda x: x / x[1], errors=checkify.float_checks))
print(traces)
"""


@pytest.fixture(scope="module")
def traced_twice(run_program):
    return run_program(IMPORTS + FAULTS)


@pytest.fixture(scope="module")
def traced_once(run_program):
    return run_program(IMPORTS + FAULTS, worker=False)


def test_each_fault_is_blamed_where_the_state_enters(traced_twice):
    traced_twice.check()
    notices = {line: found["message"] for line, found in traced_twice.of("unchecked").items()}
    assert "StopIteration" in notices.pop(traced_twice.line("next(spent)"))
    assert "uses a `generator`" in notices.pop(traced_twice.line("def accumulate"))
    assert not notices


def test_without_a_worker_the_same_faults_are_found_and_the_gap_is_stated_once(traced_once):
    traced_once.check()
    (notice,) = traced_once.of("unchecked").values()
    assert notice["severity"] == "info" and "JAXSCOPE_NO_FORK is set" in notice["message"]
    assert "state inside libraries" in notice["notes"][-1]


def test_output_and_random_state_are_those_of_a_plain_run(traced_twice, traced_once):
    plain = python(traced_twice.folder, "main.py", env={"JAX_NUM_CPU_DEVICES": "2"})
    assert plain.stdout.count("largest") == 1
    assert traced_twice.process.stdout == traced_once.process.stdout == plain.stdout
    assert "fork" not in traced_twice.process.stderr


def test_the_difference_between_the_jaxprs_is_shown(traced_twice):
    def sides(text):
        first, second = traced_twice.finding(text)["notes"][-2:]
        assert first.startswith("as traced:")
        return first, second

    assert all("random_seed" in side for side in sides("    seed = int(time.time())"))
    assert [side.split()[-1] for side in sides("    calls += 1")] == ["0.01`", "0.1`"]
    assert [side.split()[-2] for side in sides("w - rate * w")] == ["0.2", "0.02"]
    assert sum("rev" in side for side in sides("random.random() < 0.5")) == 1
    assert sides("columns = [")[1].startswith("in the reverse order:")
    assert traced_twice.finding("w - rate * w")["notes"][0] == "it was `0.2`, and is now `0.02`"


@pytest.mark.parametrize("worker", [True, False])
def test_memos_seeds_and_logging_raise_no_alarm(run_program, worker):
    outcome = run_program(IMPORTS + HARMLESS, worker=worker)
    outcome.check()
    assert len(outcome.of("unchecked")) == (not worker)
    assert outcome.process.stdout.count("compiling for") == 1
    assert outcome.process.stderr.count("tracing ") == 1
    assert outcome.process.stdout.split()[-1] == "1"
