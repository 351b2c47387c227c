"""Tracing a `Program` back into JAX, with a rule that acts at each of its ops."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jaxscope.engine.compat import jaxprs, marks, tap_primitives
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

Readings = dict[int, Any]
"""What a rule measured, by keys of its own choosing."""


class Rule:
    """This one only runs each op. A callback gives zeros.

    A rule that measures inside loops and branches also says how their readings add up.
    """

    def around(self, op: Op) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def operands(self, op: Op, inputs: list[Any]) -> list[Any]:
        """What this op and the later ones are given in place of `inputs`."""
        return inputs

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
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
    return _Rewriter(rule, mesh).run(program, arguments, False)


def evaluate(program: Program, arguments: Sequence[Any], mesh: Any = None) -> list[Any]:
    return rewrite(program, arguments, Rule(), mesh)[0]


def retrace(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """Trace it so that flattening the result gives the same places and observations."""
    return rewrite(program, arguments, _Copying())[0]


def evaluate_checked(
    program: Program, arguments: Sequence[Any], mesh: Any = None
) -> tuple[list[Any], Any]:
    """Its results, and whether it reached a callback, which makes them unreliable."""
    outputs, reached = rewrite(program, arguments, _NotingCallbacks(), mesh)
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


class _Copying(Rule):
    def around(self, op: Op) -> contextlib.AbstractContextManager[Any]:
        return marks.marked(Copied(place=op.place))

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        if op.name == OBSERVATION:
            transposition = object() if op.params["is_gradient"] else None
            tap_primitives.observe(
                jnp.asarray(total(op, inputs)), (op.params["tap"],), transposition
            )
        if op.name != CALLBACK:
            return outputs
        # It is never run: flattening turns it into a callback op again.
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in op.outputs]
        return jax.pure_callback(print, shapes, *inputs, vmap_method="broadcast_all")


class _NotingCallbacks(Rule):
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
        self, program: Program, arguments: Sequence[Any], nested: bool
    ) -> tuple[list[Any], Readings]:
        values: dict[Atom, Any] = dict(zip(program.inputs, arguments))
        rule, readings = self._rule, {}

        def read(atom: Atom) -> Any:
            return values[atom] if atom in values or not isinstance(atom, Const) else atom.value

        for op in program.ops:
            inputs = rule.operands(op, [read(atom) for atom in op.inputs])
            values.update(zip(op.inputs, inputs))
            with rule.around(op):
                match op.structure:
                    case Branch():
                        outputs, new = self._cond(op, inputs)
                    case Loop(test=None) as loop:
                        outputs, new = self._scan(op, loop, inputs)
                    case Loop():
                        outputs, new = self._while(op, inputs)
                    case _:
                        outputs = rule.results(op, inputs, self._apply(op, inputs))
                        new = rule.read(op, inputs, outputs, nested)
            readings.update(
                {k: rule.merge(readings[k], v) if k in readings else v for k, v in new.items()}
            )
            values.update(zip(op.outputs, outputs))
        return [read(atom) for atom in program.outputs], readings

    def _apply(self, op: Op, inputs: list[Any]) -> list[Any]:
        if op.name in (OBSERVATION, CALLBACK):
            return [jnp.zeros(var.aval.shape, var.aval.dtype) for var in op.outputs]
        if op.name == CONSTRAINT and self._mesh is not None:
            wanted = op.params["sharding"]
            if tuple(wanted.mesh.shape.items()) == tuple(self._mesh.shape.items()):
                spec = jax.sharding.PartitionSpec(*getattr(wanted.spec, "partitions", wanted.spec))
                return [lax.with_sharding_constraint(inputs[0], NamedSharding(self._mesh, spec))]
        return apply(op, inputs)

    def _blank(self, *programs: Program) -> Readings:
        return {key: self._rule.blank() for p in programs for key in self._rule.keys(p)}

    def _merge(self, before: Readings, new: Readings) -> Readings:
        return {k: self._rule.merge(v, new[k]) if k in new else v for k, v in before.items()}

    def _scan(self, op: Op, loop: Loop, inputs: list[Any]) -> tuple[list[Any], Readings]:
        consts, rest = inputs[: loop.consts], inputs[loop.consts :]

        def step(state: Any, xs: Any) -> Any:
            outputs, new = self.run(op.bodies[0], [*consts, *state[0], *xs], True)
            return (outputs[: loop.carry], self._merge(state[1], new)), outputs[loop.carry :]

        start, xs = (rest[: loop.carry], self._blank(*op.bodies)), rest[loop.carry :]
        (carry, readings), ys = lax.scan(
            step, start, xs, length=op.params["length"], reverse=op.params["reverse"]
        )
        return [*carry, *ys], readings

    def _while(self, op: Op, inputs: list[Any]) -> tuple[list[Any], Readings]:
        test, body = op.bodies
        test_consts, body_consts, carry = split_while(op, inputs)

        def predicate(carry: list[Any]) -> Any:
            return self.run(test, [*test_consts, *carry], True)[0][0]

        def step(state: Any) -> Any:
            outputs, new = self.run(body, [*body_consts, *state[0]], True)
            if test.outputs[0].aval.shape:
                running = predicate(state[0])
                outputs = [keep_finished(running, *pair) for pair in zip(state[0], outputs)]
            return outputs, self._merge(state[1], new)

        return lax.while_loop(lambda s: jnp.any(predicate(s[0])), step, (carry, self._blank(body)))

    def _cond(self, op: Op, inputs: list[Any]) -> tuple[list[Any], Readings]:
        if op.params.get("branches_platforms"):
            return self.run(platform_branch(op), inputs[1:], True)

        def branch(body: Program) -> Callable[[], Any]:
            def run() -> Any:
                outputs, new = self.run(body, inputs[1:], True)
                return outputs, {**self._blank(*op.bodies), **new}

            return run

        return lax.switch(inputs[0], [branch(body) for body in op.bodies])


def split_while(op: Op, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    first, second = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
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
