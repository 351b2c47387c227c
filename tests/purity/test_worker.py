"""What only a second trace can tell, on a copy of state that is hard to copy."""

import pytest

HELPER = """
print("helper is imported")
RATE = 1.0
def scale(x):
    return x * RATE
"""

PROGRAM = f"""
open("helper.py", "w").write({HELPER!r})
import collections, dataclasses, enum, functools, heapq, io, os, queue, random, threading, time
import typing, helper
x = jnp.arange(4.0)
def run(f, *args):
    return jax.jit(f)(*(args or [x]))
"""

PROGRAM += """
# State that no line is seen to touch.
rng = np.random.default_rng(0)
def get_rng():
    return rng
run(lambda x: x + get_rng().normal())  # expect: impure "another value"
heap = list(range(40))
run(lambda x: x + heapq.heappop(heap))  # expect: impure "another value"
queues = [list(range(40))]
run(lambda x: x + sum([q.pop() for q in queues]))  # expect: impure "another value"
class Box:
    n = 0
box = Box()
box.n = 1
def bump(x):
    setattr(box, "n", box.n + 1)
    return x * box.n  # expect: impure "another value"
run(bump)
def draws():
    yield np.random.rand()
run(lambda x: x + sum(draws()))  # expect: impure "another value"
def imports(x):
    from random import gauss
    import helper
    return helper.scale(x) + gauss(0, 1)  # expect: impure "another value"
run(imports)

is_first = True
def first_time(x):
    global is_first
    if is_first:
        is_first = False  # expect: impure "`is_first` is set"
        return x * 2
    return x
run(first_time)

# The user's own classes, with hooks that must not run.
class Mode(enum.Enum):
    TRAIN, TEST = 1, 2
class Pair(typing.NamedTuple):
    a: jax.Array
    b: jax.Array
@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["mode"])
@dataclasses.dataclass
class Weights:
    w: jax.Array
    mode: Mode
@jax.tree_util.register_pytree_node_class
class Node:
    __slots__ = ("v",)
    def __init__(self, v):
        self.v = v
    def tree_flatten(self):
        return (self.v,), None
    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)
class Settings(dict):
    __getattr__ = dict.__getitem__
class Base:
    def gain(self):
        return 2.0
class Trainer(Base):
    def __init__(self):
        self.lock, self.log, self.batches = threading.Lock(), open("log.txt", "w"), queue.Queue()
        self.stream, self.settings, self.me = (n for n in range(3)), Settings(depth=2), self
    def __getstate__(self):
        print("hook ran")
    @property
    def depth(self):
        return self.me.settings.depth
    def gain(self):
        return super().gain() ** self.depth
trainer = Trainer()
@functools.partial(jax.jit, donate_argnums=0, static_argnames="n")
def inner(x, n):
    return x ** n
@functools.lru_cache(maxsize=8, typed=True)
def table(n, scale=1):
    return np.random.rand(n) * scale
key, half = jax.random.key(0), jnp.ones(4, jnp.bfloat16)
def model(pair, weights, node):
    started = time.time()
    with trainer.lock:
        print(time.time() - started, file=trainer.log)
    y = pair.a * weights.w * node.v * trainer.gain() * table(4, scale=2) * table(4) * half
    return inner(y, n=2) + jax.random.normal(key) if weights.mode is Mode.TRAIN else y
run(model, Pair(x, x), Weights(x, Mode.TRAIN), Node(x))

# Large arrays are not copied.
data, big = np.random.rand(3000, 500), jnp.ones((1500, 1000))
run(lambda x: x + data[int(time.time()) % 3000, :4] + big[0, :4])  # expect: impure "time.time()"
def timed(x):
    time.time()
    return x * data.std() + big.sum()
run(timed)
def takes_from_a_thread(x):
    return x + trainer.batches.get()
trainer.batches.put(1.0)
run(takes_from_a_thread)

# Whether a change matters.
limit = 10
clipped = jax.jit(lambda x: x * min(limit, 5) * helper.scale(1.0))
sliced = jax.jit(lambda x: x + data[-1, :4])  # expect: impure "`data` has changed"
by_library = jax.jit(lambda x: x * io.DEFAULT_BUFFER_SIZE)  # expect: impure "has changed"
clipped(x), sliced(x), by_library(x)
limit, io.DEFAULT_BUFFER_SIZE = 20, 4096
data += 1
clipped(x), sliced(x), by_library(x)

def loss(w):
    def body(carry, item):
        return carry + w * item * random.random(), None  # expect: impure "every iteration"
    return lax.scan(body, 0.0, x)[0]
jax.grad(loss)(1.0)

def shard(v):
    def body(carry, item):
        return carry + lax.psum(item, "i") * random.random(), None  # expect: impure "iteration"
    return lax.scan(body, 0.0, v)[0]
mesh, P = jax.sharding.Mesh(np.array(jax.devices()), ("i",)), jax.sharding.PartitionSpec
jax.shard_map(shard, mesh=mesh, in_specs=P("i"), out_specs=P())(x)
"""


@pytest.fixture(scope="module")
def outcome(run_program):
    return run_program(PROGRAM)


def test_state_that_no_line_shows_is_found_and_a_healthy_copy_raises_no_alarm(outcome):
    outcome.check()


def test_copying_runs_none_of_the_users_code(outcome):
    assert outcome.process.stdout == "helper is imported\n"
    assert len((outcome.folder / "log.txt").read_text().splitlines()) == 1


def test_only_state_that_cannot_be_copied_is_unchecked(outcome):
    ((line, notice),) = outcome.of("unchecked").items()
    assert line == outcome.line("def takes_from_a_thread")
    assert "uses a `Condition`, which cannot be copied" in notice["message"]


def test_a_worker_that_dies_is_owned_up_to_and_replaced(run_program):
    outcome = run_program(
        """
        import os, random
        program = os.getpid()
        def exits(x):
            if os.getpid() != program:
                os._exit(1)
            return x + 1
        jax.jit(exits)(1.0)
        jax.jit(lambda x: x * random.random())(1.0)  # expect: impure "drawn"
        """
    )
    outcome.check()
    assert "ended its process" in outcome.of("unchecked")[outcome.line("def exits")]["message"]
    assert outcome.finding("random.random()")["notes"][-1].startswith("traced again")


def test_a_function_with_no_suspect_starts_no_worker(run_program):
    outcome = run_program(
        """
        import functools, math, sys
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("started"))
        rate, table = 0.1, np.arange(4.0)
        def loss(w, x):
            h, _ = lax.scan(lambda h, v: (jnp.tanh(h * w + v), None), 0.0, x * table)
            return h / math.sqrt(len(x))
        @functools.partial(jax.jit, donate_argnums=0)
        def step(w, x):
            return w - rate * jax.grad(loss)(w, x)
        step(step(1.0, jnp.ones(4)), jnp.ones(4))
        jax.eval_shape(jax.jit(lambda x: x * np.random.rand()), 1.0)
        """
    )
    assert not outcome.findings
    assert not outcome.process.stdout
