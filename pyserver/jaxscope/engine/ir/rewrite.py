"""Tracing a `Program` back into JAX, with a rule that acts at each of its ops."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jaxscope.engine.ir.places import Copied
from jaxscope.engine.ir.program import (
    CALLBACK,
    CONSTRAINT,
    OBSERVATION,
    Atom,
    Const,
    Op,
    Program,
)
from jaxscope.engine.ir.structure import Branch, Loop
from jaxscope.engine.jax_internals import jaxprs, marks, tap_primitives

Readings = dict[int, Any]
"""What a rule measured, by keys of its own choosing."""
TRIAL_ITERATIONS = 2**16
"""For a `while_loop` that is given other values than it had, and so may never end."""


class Rule:
    """This one only runs each op. A callback gives zeros.

    A rule that measures inside loops and branches also says how their readings add up.
    """

    max_iterations: int | None = None
    """Of each `while_loop`."""

    def around(self, op: Op) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def call_back(self, op: Op, inputs: list[Any], so_far: Readings) -> list[Any]:
        return [jnp.zeros(var.aval.shape, var.aval.dtype) for var in op.outputs]

    def operands(self, op: Op, inputs: list[Any]) -> list[Any]:
        """What this op and the later ones are given in place of `inputs`."""
        return inputs

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        """This and `read` are asked of each op that has no bodies, and of a `while_loop`."""
        return outputs

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> Readings:
        return {}

    def keys(self, program: Program) -> list[int]:
        """The keys that running `program` may give."""
        return []

    def blank(self) -> Any:
        raise NotImplementedError

    def merge(self, first: Any, second: Any) -> Any:
        raise NotImplementedError


def rewrite(
    program: Program, arguments: Sequence[Any], rule: Rule, mesh: Any = None
) -> tuple[list[Any], Readings]:
    """Call this while JAX traces. With a `mesh`, the program's sharding constraints hold on it."""
    return _Rewriter(rule, mesh).run(program, arguments, None)


def evaluate(program: Program, arguments: Sequence[Any], mesh: Any = None) -> list[Any]:
    return rewrite(program, arguments, Rule(), mesh)[0]


def retrace(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """Trace it so that flattening the result gives the same places and observations."""
    return rewrite(program, arguments, Copying())[0]


def evaluate_checked(
    program: Program,
    arguments: Sequence[Any],
    mesh: Any = None,
    rule: "NotingCallbacks | None" = None,
) -> tuple[list[Any], Any]:
    """Its results, and whether it reached a callback, which makes them unreliable."""
    outputs, reached = rewrite(program, arguments, rule or NotingCallbacks(), mesh)
    return outputs, reached.get(0, np.False_)


def run_compiled(program: Program, arguments: Sequence[Any]) -> list[Any] | None:
    """The program's results, or None if they needed a callback."""
    if program.always_calls_back:
        return None
    if "plain" not in program.compiled:
        program.compiled["plain"] = jax.jit(lambda *args: evaluate_checked(program, args))
    outputs, has_called_back = program.compiled["plain"](*arguments)
    return None if has_called_back else outputs


def apply(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """Run, or trace, an op that has no bodies."""
    if op.name in _STAND_INS:
        return list(_STAND_INS[op.name](inputs, op.params))
    if op.name.startswith("random_"):
        with jaxprs.random_stream(op.context):
            return jaxprs.bind(op.primitive, inputs, op.params)
    return jaxprs.bind(op.primitive, inputs, op.params)


def _permute(inputs: Sequence[Any], params: Any) -> list[Any]:
    """`vmap` has a rule only for a `ppermute` that leaves no device out."""
    axis = params["axis_name"]
    sources = np.full(lax.axis_size(axis), -1, np.int32)
    for source, target in params["perm"]:
        sources[target] = source
    mine = jnp.asarray(sources)[lax.axis_index(axis)]
    received = (lax.all_gather(x, axis)[mine] for x in inputs)
    return [lax.select(mine < 0, jnp.zeros_like(x), x) for x in received]


# These collectives exist only under `shard_map`. Their plain forms work under `vmap`.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "psum_invariant": lambda args, p: lax.psum(tuple(args), p["axes"]),
    "unreduced_psum": lambda args, p: lax.psum(tuple(args), p["axes"]),
    "all_gather_invariant": lambda args, p: [
        lax.all_gather(args[0], p["axis_name"], axis=p["all_gather_dimension"], tiled=p["tiled"])
    ],
    "ppermute": _permute,
    CONSTRAINT: lambda args, p: args,
}


def total(op: Op, inputs: Sequence[Any]) -> Any:
    """What an observation observes."""
    if len(inputs) == 1:
        return inputs[0]
    return sum(lanes_first(x, lanes, jnp) for x, lanes in zip(inputs, op.params["lanes"]))


def lanes_first(x: Any, lanes: Sequence[int | None], xp: Any) -> Any:
    """Under `vmap`, each term of a gradient has its lanes on an axis of its own, or on none."""
    for position, axis in enumerate(reversed(lanes)):
        x = (
            xp.expand_dims(x, position)
            if axis is None
            else xp.moveaxis(x, axis + position, position)
        )
    return x


class Copying(Rule):
    """What it traces keeps its places and observations when it is flattened."""

    def around(self, op: Op) -> contextlib.AbstractContextManager[Any]:
        return marks.marked(Copied(place=op.place))

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if op.name == OBSERVATION:
            transposition = object() if op.params["is_gradient"] else None
            tap_primitives.observe(
                jnp.asarray(total(op, inputs)), (op.params["tap"],), transposition
            )
        return outputs

    def call_back(self, op: Op, inputs: list[Any], so_far: Readings) -> list[Any]:
        # It is never run: flattening turns it into a callback op again.
        if not op.outputs:
            jax.debug.callback(print, *inputs)
            return []
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in op.outputs]
        return jax.pure_callback(print, shapes, *inputs, vmap_method="broadcast_all")


class NotingCallbacks(Rule):
    def keys(self, program: Program) -> list[int]:
        return [0] if any(op.name == CALLBACK for op in program.walk()) else []

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> Readings:
        return {0: jnp.array(True)} if op.name == CALLBACK else {}

    def blank(self) -> Any:
        return jnp.array(False)

    def merge(self, first: Any, second: Any) -> Any:
        return first | second


class _Rewriter:
    def __init__(self, rule: Rule, mesh: Any) -> None:
        self._rule, self._mesh = rule, mesh

    def run(
        self, program: Program, arguments: Sequence[Any], before: Readings | None
    ) -> tuple[list[Any], Readings]:
        """A body adds to the readings from `before` it."""
        values: dict[Atom, Any] = dict(zip(program.inputs, arguments))
        rule, readings = self._rule, dict(before or {})

        def read(atom: Atom) -> Any:
            return values[atom] if atom in values or not isinstance(atom, Const) else atom.value

        for op in program.ops:
            inputs = rule.operands(op, [read(atom) for atom in op.inputs])
            values.update(zip(op.inputs, inputs))
            with rule.around(op):
                outputs, inner = self._run_op(op, inputs, readings)
                readings.update(inner)
                if not op.bodies or (isinstance(op.structure, Loop) and op.structure.test):
                    outputs = rule.results(op, inputs, outputs)
                    for key, new in rule.read(op, inputs, outputs, before is not None).items():
                        readings[key] = rule.merge(readings[key], new) if key in readings else new
            values.update(zip(op.outputs, outputs))
        return [read(atom) for atom in program.outputs], readings

    def _run_op(self, op: Op, inputs: list[Any], readings: Readings) -> tuple[list[Any], Readings]:
        match op.structure:
            case Branch() if op.params.get("branches_platforms"):
                return self.run(platform_branch(op), inputs[1:], readings)
            case Branch():
                return self._cond(op, inputs, self._carried(readings, *op.bodies))
            case Loop(test=None) as loop:
                return self._scan(op, loop, inputs, self._carried(readings, *op.bodies))
            case Loop():
                return self._while(op, inputs, self._carried(readings, op.bodies[1]))
            case _ if op.name == CALLBACK:
                return self._rule.call_back(op, inputs, readings), {}
            case _:
                return self._apply(op, inputs), {}

    def _apply(self, op: Op, inputs: list[Any]) -> list[Any]:
        if op.name == OBSERVATION:
            return []
        if op.name == CONSTRAINT and self._mesh is not None:
            wanted = op.params["sharding"]
            if tuple(wanted.mesh.shape.items()) == tuple(self._mesh.shape.items()):
                spec = jax.sharding.PartitionSpec(*getattr(wanted.spec, "partitions", wanted.spec))
                return [lax.with_sharding_constraint(inputs[0], NamedSharding(self._mesh, spec))]
        return apply(op, inputs)

    def _carried(self, readings: Readings, *bodies: Program) -> Readings:
        keys = (key for body in bodies for key in self._rule.keys(body))
        return {key: readings[key] if key in readings else self._rule.blank() for key in keys}

    def _scan(
        self, op: Op, loop: Loop, inputs: list[Any], before: Readings
    ) -> tuple[list[Any], Readings]:
        consts, rest = inputs[: loop.consts], inputs[loop.consts :]

        def step(state: Any, xs: Any) -> Any:
            outputs, readings = self.run(op.bodies[0], [*consts, *state[0], *xs], state[1])
            return (outputs[: loop.carry], readings), outputs[loop.carry :]

        start, xs = (rest[: loop.carry], before), rest[loop.carry :]
        (carry, readings), ys = lax.scan(step, start, xs, length=loop.length, reverse=loop.reverse)
        return [*carry, *ys], readings

    def _while(self, op: Op, inputs: list[Any], before: Readings) -> tuple[list[Any], Readings]:
        (test, body), limit = op.bodies, self._rule.max_iterations
        test_consts, body_consts, carry = split_while(op, inputs)

        def predicate(carry: list[Any]) -> Any:
            return self.run(test, [*test_consts, *carry], {})[0][0]

        def goes_on(state: Any) -> Any:
            is_running = jnp.any(predicate(state[0]))
            return is_running & (state[2] < limit) if limit else is_running

        def step(state: Any) -> Any:
            outputs, readings = self.run(body, [*body_consts, *state[0]], state[1])
            if test.outputs[0].aval.shape:
                running = predicate(state[0])
                outputs = [keep_finished(running, *pair) for pair in zip(state[0], outputs)]
            return outputs, readings, limit and state[2] + 1

        return lax.while_loop(goes_on, step, (carry, before, limit and 0))[:2]

    def _cond(self, op: Op, inputs: list[Any], before: Readings) -> tuple[list[Any], Readings]:
        branches = [partial(self.run, body, inputs[1:], before) for body in op.bodies]
        return lax.switch(inputs[0], branches)


def split_while(op: Op, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The constants of a loop's test, those of its body, and the carry."""
    loop = op.structure
    assert isinstance(loop, Loop)
    first, second = loop.test_consts, loop.test_consts + loop.consts
    return list(inputs[:first]), list(inputs[first:second]), list(inputs[second:])


def keep_finished(running: Any, old: Any, new: Any) -> Any:
    """Under `vmap`, a lane whose loop has ended keeps its carry."""
    mask = lax.broadcast_in_dim(running, jnp.shape(new), tuple(range(jnp.ndim(running))))
    return lax.select(mask, new, old)


def platform_branch(op: Op) -> Program:
    """The branch of a `platform_dependent` that this device takes."""
    device = jax.config.jax_default_device or jax.devices()[0]
    platform = getattr(device, "platform", device)
    names = ("cuda", "rocm") if platform == "gpu" else (platform,)
    for platforms, body in zip(op.params["branches_platforms"], op.bodies):
        if platforms is None or any(name in platforms for name in names):
            return body
    return op.bodies[-1]
