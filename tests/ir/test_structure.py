"""The table of how primitives hold jaxprs: that it is complete, and that one entry is enough."""

import json
import math
from pathlib import Path

import jax.numpy as jnp
import pytest

from jaxscope.engine.graph.build import graph_of_call
from jaxscope.engine.ir.structure import STRUCTURES
from jaxscope.engine.project import Project
from programs import check, python

# In a process of its own, since it imports all of JAX that defines a primitive.
PRIMITIVES_WITH_JAXPRS = """
import contextlib, gc, importlib, inspect, json, pathlib
import jax
from jax._src import core
from jax._src.interpreters import ad, mlir
from jaxscope.engine.ir.structure import STRUCTURES

root = pathlib.Path(jax.__file__).parent
for path in root.rglob("*.py"):
    if b"Primitive(" in (source := path.read_bytes()) and b"jaxpr" in source:
        with contextlib.suppress(ModuleNotFoundError):  # TensorFlow's, for one.
            importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))

def parameters(rule):
    wrapped = (cell.cell_contents for cell in getattr(rule, "__closure__", None) or ())
    for function in (rule, *filter(inspect.isfunction, wrapped)):
        yield from inspect.signature(function).parameters if callable(function) else ()

def holds_jaxpr(primitive):
    lowering = mlir._lowerings.get(primitive)
    rules = primitive.impl, primitive.abstract_eval, getattr(lowering, "rule", lowering)
    rules += ad.primitive_jvps.get(primitive), ad.primitive_transposes.get(primitive)
    names = [name for rule in rules for name in parameters(rule)]
    is_call = any(getattr(primitive, f"{kind}_primitive", False) for kind in ("call", "map"))
    return is_call or any("jaxpr" in name or name in ("branches", "call") for name in names)

primitives = [x for x in gc.get_objects() if issubclass(type(x), core.Primitive)]
print(json.dumps({p.name: p.name in STRUCTURES for p in primitives if holds_jaxpr(p)}))
"""

REPEAT = """\
import jax, jax.numpy as jnp
from jax import api_util
from jax._src import core, linear_util
from jax._src.interpreters import mlir, partial_eval
from jaxscope.engine.ir.structure import STRUCTURES, Entry, Loop

STRUCTURES["repeat"] = Entry(
    lambda eqn: Loop(eqn.params["step"], None, 0, 0, 1, eqn.params["times"]), ("repeat",)
)

def unrolled(x, step, times):
    for _ in range(times):
        (x,) = core.eval_jaxpr(step, (), x)
    return x

repeat_p = core.Primitive("repeat")
repeat_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(repeat_p, mlir.lower_fun(unrolled, multiple_results=False))

def repeat(body, times, x):
    info = api_util.debug_info("repeat", body, (x,), {})._replace(result_paths=("",))
    flat = linear_util.wrap_init(body, debug_info=info)
    step = partial_eval.trace_to_jaxpr_dynamic(flat, [jax.typeof(x)])[0]
    return repeat_p.bind(x, step=step, times=times)
"""


def test_the_table_knows_every_primitive_of_this_jax_that_holds_a_jaxpr(tmp_path):
    process = python(tmp_path, "-c", PRIMITIVES_WITH_JAXPRS)
    assert process.returncode == 0, process.stderr
    is_known = json.loads(process.stdout)
    assert {"scan", "while", "cond", "shard_map", "pallas_call", "run_state"} <= is_known.keys()
    assert [name for name in is_known if not is_known[name]] == []


def test_a_made_up_loop_gets_blame(tmp_path):
    outcome = check(
        tmp_path,
        """
        def shrink(x):
            root = jnp.sqrt(x)  # expect: nan forward "negative"
            return [root - 1.5]

        print(jax.jit(lambda x: repeat(shrink, 5, x))(jnp.array([1e8, 16.0])))
        """,
        prelude=REPEAT,
    )
    moment = outcome.findings[0]["moment"]
    assert (moment["iterations"], moment["index"]) == ([3], [1])  # 16, 2.5, 0.08, -1.2


def test_a_made_up_loop_gets_statistics(tmp_path):
    outcome = check(
        tmp_path,
        """
        def grow(x):
            doubled = 2 * x
            return [doubled]

        print(jax.jit(lambda x: repeat(grow, 3, x))(jnp.array([1.0, 3.0])))
        """,
        prelude=REPEAT,
    )
    value = outcome.value("grow", "doubled")["value"]
    assert (value["min"], value["max"]) == (2, 24)
    assert value["mean"] == pytest.approx((2 + 4 + 8 + 6 + 12 + 24) / 6)


def test_a_made_up_loop_gets_its_keys_followed(tmp_path):
    check(
        tmp_path,
        """
        def stuck(key):
            noise = jax.random.bits(key, (2,))  # expect: key-reuse "each iteration"
            return [key]

        print(jax.jit(lambda key: repeat(stuck, 3, key))(jax.random.PRNGKey(0)))
        """,
        prelude=REPEAT,
    )


def test_a_made_up_loop_gets_a_graph():
    library = {}
    exec(REPEAT, library)
    try:
        graph = graph_of_call(
            lambda x: library["repeat"](lambda y: [jnp.sin(y)], 2, x),
            (jnp.float32(0.5),),
            {},
            Project(Path(__file__).parent),
            None,
            None,
        )
    finally:
        del STRUCTURES["repeat"]
    (x,) = [node for node in graph.nodes if node.kind == "input"]
    assert x.grad.mean == pytest.approx(math.cos(math.sin(0.5)) * math.cos(0.5))
    assert [group.loop.length for group in graph.groups if group.loop] == [2]
