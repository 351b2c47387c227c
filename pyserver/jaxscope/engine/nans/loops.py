"""Running a loop compiled, and leaving it only for the iterations that have something to tell."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.places import split_lanes
from jaxscope.engine.ir.program import (
    LONG_LOOP,
    CannotExamine,
    Op,
    Program,
    Var,
    is_inexact,
    is_small,
)
from jaxscope.engine.ir.runner import count
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.nans import spoilt_lanes, stacked_tags
from jaxscope.engine.nans.origins import NO_TAG, Tagged, Tags

if TYPE_CHECKING:
    from jaxscope.engine.nans.blame import Blamer

_PATIENCE = 24
"""So many small iterations are entered though they only hand on what they were given."""
_MAX_ENTERED = 64
"""After so many, a later birth is taken for one more of those that were seen."""
_FIRST_STRIDE, _STRIDES = 64, 16
"""A long loop comes up for air, so that the deadline is looked at."""
_ANY = np.iinfo(np.int32).max


class _State(NamedTuple):
    done: Any
    carry: list[Any]
    stacked: list[Any]
    running: Any
    """For each lane of a `while_loop`, whether it goes on."""
    before: list[Any]
    was_running: Any
    """These two are from the start of the last iteration, and `counts` is of its outputs."""
    counts: Any
    """NaNs, infinities, and the NaNs that it makes when it is given none."""
    has_called_back: Any


def follow(blamer: "Blamer", op: Op, loop: Loop, inputs: list[Tagged]) -> list[Tagged] | None:
    """None if its results depend on a callback."""
    if loop.length == 0:
        empty = [Tagged(jnp.zeros(v.aval.shape, v.aval.dtype)) for v in op.outputs[loop.carry :]]
        return [*loop.split(inputs)[2], *empty]
    return _Loop(blamer, op, loop, inputs).run()


class _Loop:
    def __init__(self, blamer: "Blamer", op: Op, loop: Loop, inputs: list[Tagged]) -> None:
        self._blamer, self._runner, self._op, self._body = blamer, blamer.runner, op, op.bodies[-1]
        self._test_consts, self._consts, self._carry, self._xs = loop.split(inputs)
        self._length: int = loop.length or _ANY
        self._is_reversed = loop.reverse
        self._entered = 0
        self._limits = np.zeros((len(op.outputs), 3), np.int32)
        """For each output, the `counts` up to which an iteration is like the last one entered."""
        self._like: list[Tags | None] = [None] * len(op.outputs)
        self._slices: list[list[tuple[range, Tags]]] = [[] for _ in op.outputs[loop.carry :]]

    def run(self) -> list[Tagged] | None:
        news = sorted(
            map(
                self._index,
                stacked_tags.first_indices(self._blamer.origins, self._xs, self._is_reversed),
            )
        )
        avals = (var.aval for var in self._op.outputs[len(self._carry) :])
        stacked: list[Any] = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        done, stride, is_running = 0, _FIRST_STRIDE, True
        while is_running and done < self._length:
            due = done if self._blamer.on_birth else next((n for n in news if n >= done), _ANY)
            stop = min(done + stride, due + 1, self._length)
            stride = min(8 * stride, max(self._length // _STRIDES, _FIRST_STRIDE), 2**20)
            state = self._run_until_unusual(done, stop, stacked)
            end, is_running, stacked = int(state.done), bool(state.running.any()), state.stacked
            if end == done:
                return None if state.has_called_back else self._carry
            is_due = end == due + 1 and (self._blamer.on_birth or state.counts[:, :2].any())
            enters = bool(is_due or state.has_called_back or (state.counts > self._limits).any())
            self._skip(range(done, end - enters), state.before if enters else state.carry)
            if enters and not self._enter(end - 1, state):
                return None
            done = end
        ys = [stacked_tags.stack(self._runner, *pair) for pair in zip(stacked, self._slices)]
        if not self._blamer.iterations:
            spoilt_lanes.note(self._blamer, self._op, self._carry, ys)
        return [*self._carry, *ys]

    def _index(self, done: int) -> int:
        return self._length - 1 - done if self._is_reversed else done

    def _skip(self, span: range, carry: list[Any]) -> None:
        """These iterations were like the last that was entered, or else finite."""
        if not span:
            return
        like = [tags if limits.any() else None for tags, limits in zip(self._like, self._limits)]
        self._carry = [stacked_tags.fitted(self._runner, *pair) for pair in zip(carry, like)]
        ends = sorted(map(self._index, (span[0], span[-1])))
        for slices, tags in zip(self._slices, like[len(carry) :]):
            slices += [(range(ends[0], ends[1] + 1), tags)] if tags else []

    def _enter(self, done: int, state: _State) -> bool:
        blamer, index = self._blamer, self._index(done)
        before = [Tagged(value, each.tags) for value, each in zip(state.before, self._carry)]
        inputs = [
            *self._consts,
            *before,
            *stacked_tags.take(self._runner, self._op, self._xs, index),
        ]
        counts = [(int(nans), int(infs)) for nans, infs, _ in state.counts]
        program = self._body
        if state.was_running.ndim:
            program = _keeping_finished(self._op)
            inputs += [Tagged(_spread(state.was_running, each.value.shape)) for each in before]
        blamer.iterations.append(index)
        try:
            self._note_first_nan(inputs, state, counts)
            found = blamer.explain(program, inputs, None if state.has_called_back else counts)
        finally:
            blamer.iterations.pop()
        if any(each.value is None for each in found):
            return False
        if any(any(n) and not each.tags for each, n in zip(found, counts)):
            raise CannotExamine("running the call again did not reproduce it")
        self._carry = [Tagged(value, each.tags) for value, each in zip(state.carry, found)]
        for slices, each in zip(self._slices, found[len(before) :]):
            slices += [(range(index, index + 1), each.tags)] if each.tags else []
        self._update_limits(inputs, found, state.counts)
        return True

    def _update_limits(self, inputs: list[Tagged], found: list[Tagged], counts: np.ndarray) -> None:
        """Once iterations only hand on what they were given, their like need not be entered."""
        origins = self._blamer.origins
        self._entered += 1
        for position, each in enumerate(found):
            before = self._like[position]
            ops = [{birth.op for birth in origins.births([tags])} for tags in (before, each.tags)]
            # An iteration that is skipped is told by the first like it, and not by the latest.
            if position < len(self._carry) or not (ops[0] and ops[0] == ops[1]):
                self._like[position] = each.tags or before
        is_spent = self._entered >= _MAX_ENTERED
        is_settled = origins.births(f.tags for f in found) <= origins.births(i.tags for i in inputs)
        # After a NaN in the carry, the rest is its consequence.
        firsts = (each.tags.first(True) for each in self._carry if each.tags)
        is_spoilt = any(t != NO_TAG and origins.trail(t).birth.kind != "given" for t in firsts)
        is_patient = self._body.is_small and not is_spoilt and self._entered < _PATIENCE
        for limits, tags, (_, infs, own) in zip(self._limits, self._like, counts):
            if is_spent or (is_settled and not is_patient):
                limits[:] = _ANY if is_spent else (_ANY, max(limits[1], infs), max(limits[2], own))
            has_nan, has_inf = (bool(tags and tags.first(nan) != NO_TAG) for nan in (True, False))
            limits[1] = _ANY if has_nan and limits[0] else limits[1]
            limits *= (has_nan, has_inf, True)

    def _note_first_nan(
        self, inputs: list[Tagged], state: _State, counts: list[tuple[int, int]]
    ) -> None:
        blamer = self._blamer
        bad = next((position for position, (nans, _) in enumerate(counts) if nans), None)
        is_given = any(each.tags and each.tags.has_nan for each in inputs)
        known, lanes = blamer.first_seen or ((), ())
        if bad is None or is_given or tuple(blamer.iterations[: len(known)]) != known:
            return
        var, is_carried = self._body.outputs[bad], bad < len(state.carry)
        value = state.carry[bad] if is_carried else state.stacked[bad - len(state.carry)]
        if isinstance(var, Var) and var.op and is_small(value):
            host = self._runner.fetch(value)
            index = np.argwhere(np.isnan(host if is_carried else host[blamer.iterations[-1]]))[0]
            stack = blamer.call.stack + var.op.place.full_stack
            lanes = split_lanes(stack, index.tolist(), var.aval.shape).lanes or lanes
        blamer.first_seen = tuple(blamer.iterations), lanes

    def _run_until_unusual(self, start: int, stop: int, stacked: list[Any]) -> _State:
        """Run from `start` until `stop`, or until an iteration has gone past the limits."""
        groups = self._test_consts, self._consts, self._carry, self._xs
        # With other values, a `while_loop` may never end.
        cleans = not self._body.has_while
        spoilable = tuple(
            cleans
            and is_inexact(each.value)
            and (group is self._carry or is_small(each.value) or bool(each.tags))
            for group in groups[1:]
            for each in group
        )
        trials = 2 if cleans and self._limits[:, 0].any() else 1
        # A short loop inside an iteration that was entered runs only a few times.
        is_brief = self._blamer.is_brief and self._length <= LONG_LOOP and self._body.is_small
        arrays, readings, _ = self._runner.launch(
            self._body.compiled,
            ("seek", spoilable, is_brief),
            lambda *arguments: self._trace(spoilable, *arguments),
            stacked,
            np.array([start, stop, trials], np.int32),
            self._limits,
            *([each.value for each in group] for group in groups),
            donated=[0],
            is_brief=is_brief,
        )
        return _State(*readings)._replace(carry=arrays[0], stacked=arrays[1], before=arrays[2])

    def _trace(
        self, spoilable: Sequence[bool], stacked: Any, plan: Any, limits: Any, *groups: Any
    ) -> Any:
        (test_consts, consts, carry, xs), mesh = groups, self._runner.mesh
        start, stop, trials = plan

        def test(carry: list[Any]) -> tuple[Any, Any]:
            if len(self._op.bodies) == 1:
                return jnp.array(True), jnp.array(False)
            (running,), called = rewrite.evaluate_checked(
                self._op.bodies[0], [*test_consts, *carry], mesh
            )
            return jnp.asarray(running), jnp.asarray(called)

        def iterate(state: _State) -> _State:
            index = self._length - 1 - state.done if self._is_reversed else state.done
            slices = [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in xs]

            # The body is compiled once, and run first with no NaN in its inputs if that is asked.
            def trial(number: Any, before: Any) -> Any:
                is_real = number == trials - 1
                inputs = [
                    jnp.where(jnp.isnan(x) & ~is_real, 1, x) if may_be_nan else x
                    for x, may_be_nan in zip([*consts, *state.carry, *slices], spoilable)
                ]
                outputs, called = rewrite.evaluate_checked(self._body, inputs, mesh)
                outputs = [jnp.asarray(y) for y in outputs]
                if state.running.ndim:
                    outputs = [
                        rewrite.keep_finished(state.running, *p)
                        for p in zip(inputs[len(consts) :], outputs)
                    ]
                counts = jnp.array(
                    [count(y) if is_inexact(y) else [0, 0] for y in outputs], np.int32
                ).reshape(-1, 2)
                own = jnp.where(is_real, before[1][:, 2], counts[:, 0])
                return outputs, jnp.column_stack([counts, own]), jnp.asarray(called)

            blank = [*state.carry, *(lax.index_in_dim(y, 0, keepdims=False) for y in state.stacked)]
            first = blank, jnp.zeros_like(limits), jnp.array(False)
            outputs, counts, called = lax.fori_loop(0, trials, trial, first)
            ys = zip(state.stacked, outputs[len(carry) :])
            stacked = [lax.dynamic_update_index_in_dim(whole, y, index, 0) for whole, y in ys]
            running, test_called = test(outputs[: len(carry)])
            # A test that needs a callback ends the loop, with no telling where.
            stacked_state = outputs[: len(carry)], stacked, running | test_called
            return _State(
                state.done + 1,
                *stacked_state,
                state.carry,
                state.running,
                counts,
                called | test_called,
            )

        def goes_on(state: _State) -> Any:
            is_usual = (state.counts <= limits).all() & ~state.has_called_back
            return (state.done < stop) & state.running.any() & is_usual

        running, called = test(carry)
        first = _State(
            start, carry, stacked, running, carry, running, jnp.zeros_like(limits), called
        )
        last = lax.while_loop(goes_on, iterate, first)
        readings = last._replace(carry=[], stacked=[], before=[])
        return (last.carry, last.stacked, last.before), readings, None


def _keeping_finished(loop: Op) -> Program:
    """The body of a `while_loop` under `vmap`, which also takes masks of the lanes that run."""
    body = loop.bodies[-1]
    if "keeping" not in body.compiled:
        carry = body.inputs[len(body.inputs) - len(body.outputs) :]
        masks = [Var(jax.ShapeDtypeStruct(var.aval.shape, bool)) for var in carry]
        selects = [
            Op("select_n", lax.select_n_p, {}, list(operands), [], loop.place)
            for operands in zip(masks, carry, body.outputs)
        ]
        for select, var in zip(selects, carry):
            select.outputs = [replace(var, op=select, outer=None, carried=None)]
        outputs: list[Any] = [select.outputs[0] for select in selects]
        body.compiled["keeping"] = Program([*body.inputs, *masks], [*body.ops, *selects], outputs)
    return body.compiled["keeping"]


def _spread(running: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(
        running.reshape(running.shape + (1,) * (len(shape) - running.ndim)), shape
    )
