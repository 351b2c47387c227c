"""Tracing a `Program` back into JAX, in order to compile it, with or without measurements."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxscope.engine.compat import jaxprs, marks, tap_primitives
from jaxscope.engine.ir.places import Copied
from jaxscope.engine.ir.program import CALLBACK, OBSERVATION, Atom, Const, Op, Program

Readings = dict[int, Any]
"""What a meter measured, by keys of its own choosing."""

# These exist only under `shard_map`. Their plain forms work under `vmap`.
_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "psum_invariant": lambda args, p: lax.psum(tuple(args), p["axes"]),
    "unreduced_psum": lambda args, p: lax.psum(tuple(args), p["axes"]),
    "all_gather_invariant": lambda args, p: [
        lax.all_gather(args[0], p["axis_name"], axis=p["all_gather_dimension"], tiled=p["tiled"])
    ],
}


class Meter(Protocol):
    """Measures some ops. Readings from loop iterations are merged as the loop runs."""

    def keys(self, program: Program) -> list[int]:
        """The keys that running `program` may give."""
        ...

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> Readings: ...

    def blank(self) -> Any: ...

    def merge(self, first: Any, second: Any) -> Any: ...


def apply(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """Run, or trace, an op that has no bodies."""
    if op.name in _COLLECTIVES:
        return list(_COLLECTIVES[op.name](inputs, op.params))
    if op.name.startswith("random_"):
        with jaxprs.random_stream(op.context):
            return jaxprs.bind(op.primitive, inputs, op.params)
    return jaxprs.bind(op.primitive, inputs, op.params)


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


def retrace(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """Trace it so that flattening the result gives the same places and observations."""
    return _Stager(None, faithful=True).run(program, arguments, False)[0]


def evaluate(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """Trace it plainly. A callback gives zeros."""
    return _Stager(None, faithful=False).run(program, arguments, False)[0]


def measure(program: Program, arguments: Sequence[Any], meter: Meter) -> tuple[list[Any], Readings]:
    return _Stager(meter, faithful=False).run(program, arguments, False)


def run_compiled(program: Program, arguments: Sequence[Any]) -> list[Any] | None:
    """The program's results, or None if they needed a callback."""
    if program.always_calls_back:
        return None
    if "plain" not in program.compiled:
        program.compiled["plain"] = jax.jit(lambda *args: measure(program, args, _CallbackMeter()))
    outputs, callbacks = program.compiled["plain"](*arguments)
    return None if any(callbacks.values()) else outputs


class _CallbackMeter:
    def keys(self, program: Program) -> list[int]:
        return [id(op) for op in program.walk() if op.name == CALLBACK]

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> Readings:
        return {id(op): jnp.array(True)} if op.name == CALLBACK else {}

    def blank(self) -> Any:
        return jnp.array(False)

    def merge(self, first: Any, second: Any) -> Any:
        return first | second


class _Stager:
    def __init__(self, meter: Meter | None, faithful: bool) -> None:
        self._meter, self._faithful = meter, faithful

    def run(
        self, program: Program, arguments: Sequence[Any], nested: bool
    ) -> tuple[list[Any], Readings]:
        values: dict[Atom, Any] = dict(zip(program.inputs, arguments))
        readings: Readings = {}

        def read(atom: Atom) -> Any:
            return atom.value if isinstance(atom, Const) else values[atom]

        for op in program.ops:
            inputs = [read(atom) for atom in op.inputs]
            if op.name == OBSERVATION and self._meter and self._meter.keys(Program([], [op])):
                # Otherwise XLA compiles a long chain of elementwise ops again for each reading.
                inputs = lax.optimization_barrier(inputs)
                values.update(zip(op.inputs, inputs))
            mark = (
                marks.marked(Copied(place=op.place)) if self._faithful else contextlib.nullcontext()
            )
            with mark:
                if op.bodies:
                    outputs, inner = getattr(self, f"_{op.name}")(op, inputs)
                    readings.update(inner)
                else:
                    outputs = self._simple(op, inputs)
                    if self._meter:
                        readings.update(self._meter.read(op, inputs, outputs, nested))
            values.update(zip(op.outputs, outputs))
        return [read(atom) for atom in program.outputs], readings

    def _simple(self, op: Op, inputs: list[Any]) -> list[Any]:
        if op.name == OBSERVATION:
            if self._faithful:
                transposition = object() if op.params["is_gradient"] else None
                tap_primitives.observe(
                    jnp.asarray(total(op, inputs)), (op.params["tap"],), transposition
                )
            return []
        if op.name != CALLBACK:
            return apply(op, inputs)
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in op.outputs]
        if self._faithful:
            # It is never run: flattening turns it into a callback op again.
            return jax.pure_callback(print, shapes, *inputs, vmap_method="broadcast_all")
        return [jnp.zeros(shape.shape, shape.dtype) for shape in shapes]

    def _blank(self, *programs: Program) -> Readings:
        meter = self._meter
        return {key: meter.blank() for p in programs for key in meter.keys(p)} if meter else {}

    def _merge(self, before: Readings, new: Readings) -> Readings:
        meter = self._meter
        return {k: meter.merge(v, new[k]) if meter and k in new else v for k, v in before.items()}

    def _scan(self, op: Op, inputs: list[Any]) -> tuple[list[Any], Readings]:
        n_consts, n_carry = jaxprs.scan_arity(op.params)
        consts, rest = inputs[:n_consts], inputs[n_consts:]

        def step(state: Any, xs: Any) -> Any:
            outputs, new = self.run(op.bodies[0], [*consts, *state[0], *xs], True)
            return (outputs[:n_carry], self._merge(state[1], new)), outputs[n_carry:]

        start = rest[:n_carry], self._blank(*op.bodies)
        (carry, readings), ys = lax.scan(
            step, start, rest[n_carry:], length=op.params["length"], reverse=op.params["reverse"]
        )
        return [*carry, *ys], readings

    def _while(self, op: Op, inputs: list[Any]) -> tuple[list[Any], Readings]:
        test, body = op.bodies
        test_consts, body_consts, carry = split_while(op, inputs)
        silent = _Stager(None, self._faithful)

        def predicate(carry: list[Any]) -> Any:
            return silent.run(test, [*test_consts, *carry], True)[0][0]

        def step(state: Any) -> Any:
            outputs, new = self.run(body, [*body_consts, *state[0]], True)
            if test.outputs[0].aval.shape:
                outputs = [
                    keep_finished(predicate(state[0]), *pair) for pair in zip(state[0], outputs)
                ]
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
