"""The one way through a `Program`, with a rule that acts at each of its ops.

A `Rule` is traced: loops and branches become JAX's own again, and the result is compiled whole.
An `EagerRule` is given arrays, op by op, and Python takes the branches and runs the loops.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxscope.engine.ir.places import Copied
from jaxscope.engine.ir.program import (
    CALLBACK,
    CONSTRAINT,
    OBSERVATION,
    Atom,
    Const,
    Op,
    Program,
    Var,
    is_key,
    is_small,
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

    def around(self, op: Op) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def call_back(self, op: Op, inputs: list[Any], so_far: Readings) -> list[Any]:
        return [jnp.zeros(var.aval.shape, var.aval.dtype) for var in op.outputs]

    def constant(self, atom: Const) -> Any:
        return atom.value

    def apply(self, op: Op, inputs: list[Any]) -> list[Any]:
        """Run an op that has no bodies."""
        return apply(op, inputs)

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

    def counts(self, loop: Op) -> bool:
        """Whether `begin_iteration` is to be told of this loop."""
        return False

    def begin_iteration(self, loop: Op, number: jax.Array) -> None:
        """Its body is about to be traced. `number` is as in `LoopState`."""

    def blank(self, key: int) -> Any:
        raise NotImplementedError

    def merge(self, first: Any, second: Any) -> Any:
        raise NotImplementedError


class Clocked(Rule):
    """Reads some ops, keyed by their position, and knows the iteration of each loop around them."""

    def __init__(self, ops: Sequence[Op], loops: Iterable[Op]) -> None:
        self._keys = {op: key for key, op in enumerate(ops)}
        self._numbers: dict[Op, Any] = dict.fromkeys(loops, 0)

    def keys(self, program: Program) -> list[int]:
        return [self._keys[op] for op in program.walk() if op in self._keys]

    def counts(self, loop: Op) -> bool:
        return loop in self._numbers

    def begin_iteration(self, loop: Op, number: jax.Array) -> None:
        self._numbers[loop] = number


class LoopState(NamedTuple):
    number: int
    """Its index into what is scanned."""
    inputs: list[Any]
    """Of the loop's body."""
    running: np.ndarray | None
    """Under `vmap`, the lanes whose `while_loop` goes on, once some have ended."""


class EagerRule(Rule):
    """This one only runs each op. What depends on a callback is None, and no method is given it.

    A rule may pass values of its own in place of arrays, if it says how `array`, `take`, `stack`
    and `keep_finished` treat them.
    """

    def __init__(self, permit: Callable[[], None] = lambda: None) -> None:
        self.permit = permit
        """Asked before each op and each iteration. It raises `CannotExamine` to stop."""
        self.iterations: list[int] = []
        """Of the loops that are under way, outermost first."""

    def call_back(self, op: Op, inputs: list[Any], so_far: Readings) -> list[Any]:
        """`op` is a callback, or a loop that came to one."""
        return [None] * len(op.outputs)

    def ran(self, op: Op, inputs: list[Any], outputs: list[Any]) -> None:
        """Told after each op, loops and branches included."""

    def observe(self, op: Op, inputs: list[Any]) -> None:
        """`op` is an `OBSERVATION`."""

    def branch(self, op: Op, taken: Program, inputs: list[Any]) -> list[Any]:
        return rewrite(taken, inputs, self)[0]

    def iterate(self, op: Op, iteration: LoopState) -> list[Any]:
        """Run a loop's body once. One that is of no interest is quicker with `run_compiled`."""
        return rewrite(op.bodies[-1], iteration.inputs, self)[0]

    def array(self, value: Any) -> Any:
        return value

    def take(self, value: Any, index: int) -> Any:
        return (np.asarray(value) if _suits_host(value) else value)[index]

    def stack(self, values: Sequence[Any]) -> Any:
        if all(map(_suits_host, values)):
            return np.stack([np.asarray(value) for value in values])
        return jnp.stack(values)

    def keep_finished(self, running: np.ndarray, old: Any, new: Any) -> Any:
        return keep_finished(running, old, new)


def rewrite(
    program: Program, arguments: Sequence[Any], rule: Rule, mesh: Mesh | None = None
) -> tuple[list[Any], Readings]:
    """Call this while JAX traces, unless the rule is eager.

    With a `mesh`, the program's sharding constraints hold on it.
    """
    rewriter = _EagerRewriter(rule) if isinstance(rule, EagerRule) else _Rewriter(rule, mesh)
    return rewriter.run(program, arguments, None)


def evaluate(program: Program, arguments: Sequence[Any], mesh: Mesh | None = None) -> list[Any]:
    return rewrite(program, arguments, Rule(), mesh)[0]


def retrace(program: Program, arguments: Sequence[Any]) -> list[Any]:
    """Trace it so that flattening the result gives the same places and observations."""
    return rewrite(program, arguments, Copying())[0]


def evaluate_checked(
    program: Program,
    arguments: Sequence[Any],
    mesh: Mesh | None = None,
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


def _permute(inputs: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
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

    def around(self, op: Op) -> contextlib.AbstractContextManager[object]:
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

    def blank(self, key: int) -> Any:
        return jnp.array(False)

    def merge(self, first: Any, second: Any) -> Any:
        return first | second


class _Rewriter:
    def __init__(self, rule: Rule, mesh: Mesh | None) -> None:
        self._rule, self._mesh = rule, mesh

    def run(
        self, program: Program, arguments: Sequence[Any], before: Readings | None
    ) -> tuple[list[Any], Readings]:
        """A body adds to the readings from `before` it."""
        values: dict[Atom, Any] = dict(zip(program.inputs, arguments))
        rule, readings = self._rule, dict(before or {})

        def read(atom: Atom) -> Any:
            return (
                values[atom]
                if atom in values or not isinstance(atom, Const)
                else rule.constant(atom)
            )

        for op in program.ops:
            inputs = rule.operands(op, [read(atom) for atom in op.inputs])
            values.update(zip(op.inputs, inputs))
            with rule.around(op):
                outputs, inner = self._run_op(op, inputs, readings)
                readings.update(inner)
                if not op.bodies or op.is_while:
                    outputs = rule.results(op, inputs, outputs)
                    for key, new in rule.read(op, inputs, outputs, before is not None).items():
                        readings[key] = rule.merge(readings[key], new) if key in readings else new
            values.update(zip(op.outputs, outputs))
            for var in self._dead_after(program, op):
                del values[var]
        return [read(atom) for atom in program.outputs], readings

    def _dead_after(self, program: Program, op: Op) -> Sequence[Var]:
        """A tracer holds no memory."""
        return ()

    def _run_op(self, op: Op, inputs: list[Any], readings: Readings) -> tuple[list[Any], Readings]:
        match op.structure:
            case Branch() as branch if branch.platforms:
                return self.run(platform_branch(op), inputs[1:], readings)
            case Branch():
                return self._cond(op, inputs, self._carried(readings, *op.bodies))
            case Loop(test=None) as loop:
                return self._scan(op, loop, inputs, self._carried(readings, *op.bodies))
            case Loop() as loop:
                return self._while(op, loop, inputs, self._carried(readings, op.bodies[1]))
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
        return self._rule.apply(op, inputs)

    def _carried(self, readings: Readings, *bodies: Program) -> Readings:
        keys = (key for body in bodies for key in self._rule.keys(body))
        return {key: readings[key] if key in readings else self._rule.blank(key) for key in keys}

    def _scan(
        self, op: Op, loop: Loop, inputs: list[Any], before: Readings
    ) -> tuple[list[Any], Readings]:
        _, consts, carry, xs = loop.split(inputs)

        counts = self._rule.counts(op)

        def step(state: Any, xs: Any) -> Any:
            carry, readings, done = state
            if counts:
                self._rule.begin_iteration(op, op.length - 1 - done if loop.reverse else done)
            outputs, readings = self.run(op.bodies[0], [*consts, *carry, *xs], readings)
            state = outputs[: loop.carry], readings, done + 1 if counts else None
            return state, outputs[loop.carry :]

        start = carry, before, np.int32(0) if counts else None
        state, ys = lax.scan(step, start, xs, length=loop.length, reverse=loop.reverse)
        return [*state[0], *ys], state[1]

    def _while(
        self, op: Op, loop: Loop, inputs: list[Any], before: Readings
    ) -> tuple[list[Any], Readings]:
        (test, body), limit = op.bodies, self._rule.max_iterations
        test_consts, body_consts, carry, _ = loop.split(inputs)
        counts = bool(limit) or self._rule.counts(op)

        def predicate(carry: list[Any]) -> Any:
            return self.run(test, [*test_consts, *carry], {})[0][0]

        def goes_on(state: Any) -> Any:
            is_running = jnp.any(predicate(state[0]))
            return is_running & (state[2] < limit) if limit else is_running

        def step(state: Any) -> Any:
            if self._rule.counts(op):
                self._rule.begin_iteration(op, state[2])
            outputs, readings = self.run(body, [*body_consts, *state[0]], state[1])
            if test.outputs[0].aval.shape:
                running = predicate(state[0])
                outputs = [keep_finished(running, *pair) for pair in zip(state[0], outputs)]
            return outputs, readings, state[2] + 1 if counts else None

        return lax.while_loop(goes_on, step, (carry, before, np.int32(0) if counts else None))[:2]

    def _cond(self, op: Op, inputs: list[Any], before: Readings) -> tuple[list[Any], Readings]:
        branches = [partial(self.run, body, inputs[1:], before) for body in op.bodies]
        return lax.switch(inputs[0], branches)


class _EagerRewriter(_Rewriter):
    _rule: EagerRule

    def __init__(self, rule: EagerRule) -> None:
        super().__init__(rule, None)

    def _dead_after(self, program: Program, op: Op) -> Sequence[Var]:
        return program.last_uses.get(op, ())

    def _run_op(self, op: Op, inputs: list[Any], readings: Readings) -> tuple[list[Any], Readings]:
        self._rule.permit()
        if _has_unknown(inputs):
            return [None] * len(op.outputs), {}
        outputs = self._run_known(op, inputs)
        if outputs is None:
            outputs = self._rule.call_back(op, inputs, readings)
        elif not _has_unknown(outputs):
            self._rule.ran(op, inputs, outputs)
        return outputs, {}

    def _run_known(self, op: Op, inputs: list[Any]) -> list[Any] | None:
        """None if it needs a callback."""
        match op.structure:
            case Branch() as branch if branch.platforms:
                return self._rule.branch(op, platform_branch(op), inputs[1:])
            case Branch():
                index = min(max(int(inputs[0]), 0), len(op.bodies) - 1)
                return self._rule.branch(op, op.bodies[index], inputs[1:])
            case Loop() as loop:
                return self._loop(op, loop, inputs)
            case _ if op.name == CALLBACK:
                return None
            case _ if op.name == OBSERVATION:
                self._rule.observe(op, inputs)
                return []
            case _:
                return self._rule.apply(op, inputs)

    def _loop(self, op: Op, loop: Loop, inputs: list[Any]) -> list[Any] | None:
        rule, rows = self._rule, []
        test_consts, consts, carry, xs = loop.split(inputs)
        direction = -1 if loop.reverse else 1
        for number in itertools.count() if op.is_while else range(op.length)[::direction]:
            running = self._test(op, [*test_consts, *carry]) if op.is_while else np.array(True)
            if running is None:
                return None
            if not running.any():
                break
            lanes = None if running.all() else running
            slices = [rule.take(x, number) for x in xs]
            outputs = self._iterate(op, LoopState(number, [*consts, *carry, *slices], lanes))
            if _has_unknown(outputs):
                return None
            if lanes is not None:
                outputs = [rule.keep_finished(lanes, *pair) for pair in zip(carry, outputs)]
            carry = outputs[: loop.carry]
            if ys := outputs[loop.carry :]:
                rows.append(ys)
        if not rows:
            empty = op.outputs[loop.carry :]
            return [*carry, *(jnp.zeros(var.aval.shape, var.aval.dtype) for var in empty)]
        return [*carry, *map(rule.stack, zip(*rows[::direction]))]

    def _test(self, op: Op, inputs: list[Any]) -> np.ndarray | None:
        verdict = run_compiled(op.bodies[0], [self._rule.array(x) for x in inputs])
        return None if verdict is None else np.asarray(verdict[0])

    def _iterate(self, op: Op, iteration: LoopState) -> list[Any]:
        self._rule.permit()
        self._rule.iterations.append(iteration.number)
        try:
            return self._rule.iterate(op, iteration)
        finally:
            self._rule.iterations.pop()


def _has_unknown(values: Sequence[object]) -> bool:
    return any(value is None for value in values)


def _suits_host(value: Any) -> bool:
    """On the host, indexing and stacking need no compiling."""
    if isinstance(value, np.ndarray):
        return True
    return is_small(value) and not is_key(value) and getattr(value, "is_fully_addressable", True)


def keep_finished(running: Any, old: Any, new: Any) -> Any:
    """Under `vmap`, a lane whose loop has ended keeps its carry."""
    mask = lax.broadcast_in_dim(running, jnp.shape(new), tuple(range(jnp.ndim(running))))
    return lax.select(mask, new, old)


def platform_branch(op: Op) -> Program:
    """The branch of a `platform_dependent` that this device takes."""
    assert isinstance(op.structure, Branch) and op.structure.platforms
    device = jax.config.jax_default_device or jax.devices()[0]
    platform = getattr(device, "platform", device)
    names = ("cuda", "rocm") if platform == "gpu" else (platform,)
    for platforms, body in zip(op.structure.platforms, op.bodies):
        if platforms is None or any(name in platforms for name in names):
            return body
    return op.bodies[-1]
