"""Rolling forward from what is held to the results that were let go, and on to their origins."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.compat import isolation, jaxprs
from jaxscope.engine.examine.interpreter import Cell
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import CannotExamine, Var
from jaxscope.engine.nans import fusion
from jaxscope.engine.nans.blame import Blamer, tags_alike
from jaxscope.engine.nans.origins import (
    NO_TAG,
    Birth,
    CallInfo,
    Origins,
    Tags,
    Trail,
    first_of_each_trail,
    non_finite,
)
from jaxscope.engine.project import Project
from jaxscope.engine.watch import stand_ins
from jaxscope.engine.watch.arrays import to_host
from jaxscope.engine.watch.records import Call, Function, Slot

_CALLS_BEFORE_SHORTCUT = 3
_MAX_KEPT_TAGS = 2**20


class History:
    """One examination. With no `origins` it gives values alone."""

    def __init__(self, project: Project, deadline: float, origins: Origins | None = None) -> None:
        self._project, self._deadline, self._origins = project, deadline, origins
        self._results: dict[Call, list[Cell[Tags]] | CannotExamine] = {}
        self._passings_on: Counter[Function] = Counter()
        self._templates: dict[Function, list[Cell[Tags]]] = {}
        self._own_nans: dict[Function, int] = {}
        """How many NaNs each template's call made without those that it was given."""
        self._shards: dict[Call, int] = {}
        self.mothers: dict[int, Call] = {}
        """By serial, every call that gave birth to something."""
        self._steps: dict[Slot, Any] = {}
        self.birth_calls: dict[int, tuple[Call, list[Any]]] = {}
        """By serial, the first few calls that may have given birth, with their arguments."""

    def explain(self, slots: Sequence[Slot]) -> None:
        """Give each of these tainted results its tags, or the reason why it has none."""
        wanted: dict[Call, list[Slot]] = {}
        for call in self._roll_forward(slots, wanted):
            for slot in wanted.get(call, ()):
                self._record(slot, call)

    def arguments(self, call: Call) -> list[Cell[Tags]]:
        for _ in self._roll_forward([x for x in call.inputs if type(x) is Slot], {}, keep=True):
            pass
        return self._inputs(call)

    def calls_up_to(self, call: Call) -> Iterator[tuple[Call, Callable[[], list[Cell[Tags]]]]]:
        """In order, with a way to get each one's arguments that lasts until the next is yielded."""
        for earlier in self._roll_forward([x for x in call.inputs if type(x) is Slot], {}, True):
            yield earlier, partial(self._inputs, earlier)
        yield call, partial(self._inputs, call)

    def first_birth(self, call: Call) -> int | None:
        """For a call that raised: a tag from the first NaN born in it, masked or not."""
        assert self._origins
        origins, found = self._origins, []

        def stop_at_nan(tag: int) -> None:
            if origins.trail(tag).nan:
                found.append(tag)
                raise _Found

        inputs = self.arguments(call)
        self.mothers[call.serial] = call
        blamer = Blamer(origins, call.info(), self._project, self._deadline, stop_at_nan)
        with contextlib.suppress(_Found), precision_of(call.function):
            blamer.run(call.function.program, inputs)
        passed_in = [t for c in inputs if c.extra is not None for t in first_of_each_trail(c.extra)]
        return min(
            (t for t in passed_in + found if origins.trail(t).birth.kind != "given"), default=None
        )

    def _roll_forward(
        self, slots: Sequence[Slot], wanted: dict[Call, list[Slot]], keep: bool = False
    ) -> Iterator[Call]:
        """Run the calls that `slots` need, in order, holding results only while they are needed."""
        readers: Counter[Call] = Counter()
        sources: dict[Call, list[Call]] = {}
        pending = [(slot, None) for slot in slots]
        while pending:
            slot, reader = pending.pop()
            # The program's thread and the checker go on changing slots, so each is read once.
            call, value = self._steps.setdefault(slot, (slot.call, slot.value))
            if call is None or not self._needs_call(slot, value):
                self._steps[slot] = None, value
                continue
            if slot.taint and slot not in wanted.setdefault(call, []):
                wanted[call].append(slot)
            if reader:
                sources[reader].append(call)
            readers[call] += reader is not None or keep
            if call not in sources:
                sources[call] = []
                pending += [(source, call) for source in call.inputs if type(source) is Slot]  # type: ignore
        for call in sorted(sources, key=lambda call: call.serial):
            try:
                self._results[call] = self._run(call)
            except CannotExamine as reason:
                self._results[call] = reason
            yield call
            readers.subtract(sources[call])
            for done in {call, *sources[call]}:
                if readers[done] <= 0:
                    del self._results[done]

    def _needs_call(self, slot: Slot, value: Any) -> bool:
        if value is None or getattr(value, "is_deleted", bool)():
            return True
        if self._origins is None:
            return False
        return slot.taint.tags is None if slot.taint else non_finite(to_host(value)) is not None

    def _record(self, slot: Slot, call: Call) -> None:
        taint, result = slot.taint, self._results[call]
        if taint is None or self._origins is None:
            return
        if isinstance(result, CannotExamine):
            taint.failure = str(result)
        elif result[slot.index].value is None:
            taint.failure = "it depends on a callback, which is not run a second time"
        elif (tags := result[slot.index].extra) is None:
            taint.failure = "running the call again did not reproduce it"
        else:
            taint.tags = (
                tags if tags.size <= _MAX_KEPT_TAGS else np.array(first_of_each_trail(tags))
            )
            self._origins.hold(taint.tags, taint)
        slot.call = None

    def _inputs(self, call: Call) -> list[Cell[Tags]]:
        function = call.function
        if function.has_refs:
            raise CannotExamine("it reads a `Ref`, whose contents at the time were not kept")
        if len(call.inputs) != len(function.in_avals):
            raise CannotExamine("its arguments are of a kind that cannot be held")
        with precision_of(function):
            held = [self._held(source) for source in call.inputs]
            if self._origins and not self._births(held):
                self._narrow_to_one_shard(call, held)
            return [self._input(call, *pair) for pair in zip(held, function.program.inputs)]

    def _narrow_to_one_shard(self, call: Call, held: list[Cell[Tags]]) -> None:
        program = call.function.program

        def gives(test: Callable[[Any], Any], values: list[Any]) -> bool:
            typed = [_typed(value, var.aval) for value, var in zip(values, program.inputs)]
            hosts = map(non_finite, rewrite.run_compiled(program, typed) or ())
            return any(host is not None and test(host).any() for host in hosts)

        for test in (np.isnan, np.isinf):
            values, shard = stand_ins.narrow([cell.value for cell in held], partial(gives, test))
            if shard is not None:
                self._shards[call] = shard
                held[:] = [c if c.value is v else Cell(v) for c, v in zip(held, values)]
                return

    def _info(self, call: Call) -> CallInfo:
        return replace(call.info(), shard=self._shards.get(call))

    def _held(self, source: Any) -> Cell[Tags]:
        tags, value = None, source
        if type(source) is Slot:
            producer, value = self._steps.get(source, (None, source.value))
            result = self._results.get(producer) if producer else None
            if isinstance(result, CannotExamine):
                raise result
            if result and result[source.index].value is not None:
                value, tags = result[source.index].value, result[source.index].extra
            elif source.taint and self._origins and value is not None:
                tags = _kept_tags(source, value, self._origins)
        value = to_host(jaxprs.buffers(value)[0]) if value is not None else None
        if value is None:
            raise CannotExamine("an argument was donated or let go before it could be copied")
        return Cell(value, tags)

    def _input(self, call: Call, held: Cell[Tags], var: Var) -> Cell[Tags]:
        value, tags, name = _typed(held.value, var.aval), held.extra, var.name
        if tags is None and self._origins:
            # A Python number is written in the source, as a literal is.
            named = (
                None
                if np.ndim(value) == 0 and not call.function.is_named
                else name or "an argument"
            )
            named = (
                named if call.function.is_named or named is None else "an array from outside JAX"
            )
            tags = self._origins.given(value, Birth("given", None, call.info(), named))
        return Cell(value, tags)

    def _run(self, call: Call) -> list[Cell[Tags]]:
        inputs = self._inputs(call)
        values = [cell.value for cell in inputs]
        with precision_of(call.function):
            outputs = _rerun(call, values)
            hosts = [non_finite(output) for output in outputs or ()]
            if outputs is not None and (self._origins is None or all(h is None for h in hosts)):
                return [Cell(output) for output in outputs]
            if self._origins is None:
                raise CannotExamine("it depends on a callback, which is not run a second time")
            template = self._templates.get(call.function)
            inherited = self._births(inputs)
            # A NaN that is born where a placeholder was would pass for that placeholder.
            own_nans = 0 if inherited or not outputs else _count_own_nans(call, values, outputs)
            is_like_template = outputs and template and self._births(template) == inherited
            is_like_template = is_like_template and own_nans <= self._own_nans[call.function]
            if is_like_template and (alike := tags_alike(template or [], outputs or [], hosts)):
                return alike
            cells = Blamer(self._origins, self._info(call), self._project, self._deadline).run(
                call.function.program, inputs
            )
            if outputs is not None:
                cells = self._reconcile(call, values, cells, outputs)
        if self._births(cells) <= inherited:
            self._passings_on[call.function] += 1
            if (
                self._passings_on[call.function] >= _CALLS_BEFORE_SHORTCUT
                and call.function.is_named
            ):
                self._templates[call.function], self._own_nans[call.function] = cells, own_nans
            return cells
        self.mothers[call.serial] = call
        if call.function.sites and len(self.birth_calls) < 4:
            self.birth_calls[call.serial] = call, values
        return cells

    def _births(self, cells: list[Cell[Tags]]) -> set[Birth]:
        assert self._origins
        return self._origins.births(cell.extra for cell in cells)

    def _reconcile(
        self, call: Call, arguments: list[Any], cells: list[Cell[Tags]], outputs: list[Any]
    ) -> list[Cell[Tags]]:
        """The compiled results are the true ones, and may differ from those found op by op."""
        fused: list[int | None] = []

        def only_when_fused() -> int | None:
            if not fused:
                fused.append(self._fusion_tag(call, arguments))
            return fused[0]

        reconciled = []
        for cell, output in zip(cells, outputs):
            host = non_finite(output)
            tags = None
            if host is not None:
                found = np.full(host.shape, NO_TAG) if cell.extra is None else cell.extra
                tags = np.where(np.isfinite(host), NO_TAG, found)
                unexplained = ~np.isfinite(host) & (found == NO_TAG)
                if unexplained.any():
                    stand_in = int(found.min()) if self._births([cell]) else only_when_fused()
                    tags = None if stand_in is None else np.where(unexplained, stand_in, tags)
            reconciled.append(Cell(output, tags))
        return reconciled

    def _fusion_tag(self, call: Call, arguments: list[Any]) -> int | None:
        assert self._origins
        program, info = call.function.program, call.info()
        born_anyway = set()
        origins = Origins()
        note = lambda tag: born_anyway.add(origins.trail(tag).birth.op)  # noqa: E731
        inputs = [Cell(x, origins.given(x, Birth("given", None, info))) for x in arguments]
        Blamer(origins, info, self._project, self._deadline, note).run(program, inputs)
        for op in fusion.ops_that_fail_compiled(program, arguments):
            if op not in born_anyway:
                birth = Birth("fusion", op, info, dtype=op.outputs[0].aval.dtype)
                return self._origins.add(
                    Trail(birth, True, phase_of(op.place.full_stack, op.name).pass_)
                )
        return None


class _Found(Exception):
    pass


def precision_of(function: Function) -> contextlib.AbstractContextManager[Any]:
    """The program may have switched `jax_enable_x64` since the call."""
    return isolation.double_precision(function.is_double_precision)


def _typed(value: Any, aval: Any) -> Any:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    value = np.asarray(value)
    return jaxprs.as_argument(value if is_key else value.astype(aval.dtype, copy=False), aval)


def _rerun(call: Call, values: list[Any]) -> list[Any] | None:
    rerun: Callable[..., Any] | None = call.executable.rerun
    if rerun is None or jax.config.jax_default_device is not None:
        return rewrite.run_compiled(call.function.program, values)
    # On the CPU, a donated NumPy array could be overwritten in place.
    donated = set(call.function.donated)
    return list(rerun(*(x.copy() if i in donated else x for i, x in enumerate(values))))


def _count_own_nans(call: Call, values: list[Any], outputs: list[Any]) -> int:
    """The NaNs in a call's results when there are none in its arguments."""
    function = call.function
    # With other arguments, a `while` loop may never end.
    if function.is_named and not function.has_while and any(map(_count_nans, values)):
        cleaned = [
            _typed(np.where(np.isnan(value), 1, value), aval) if _count_nans(value) else value
            for value, aval in zip(values, function.in_avals)
        ]
        outputs = _rerun(call, cleaned) or outputs
    return sum(map(_count_nans, outputs))


def _count_nans(value: Any) -> int:
    return 0 if (host := non_finite(value)) is None else int(np.isnan(host).sum())


def _kept_tags(slot: Slot, value: Any, origins: Origins) -> Tags | None:
    assert slot.taint
    known = slot.taint.root
    if known.tags is None:
        raise CannotExamine(known.failure or "an earlier call's non-finite result was not examined")
    if known is slot.taint and known.tags.shape == value.shape:
        return known.tags
    origins.trail(known.tags.min()).birth.skips_calls |= known is not slot.taint
    return np.where(np.isfinite(value), NO_TAG, known.tags.min())
