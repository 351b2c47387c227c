"""Rolling forward from what is held to the results that were let go, and on to their origins."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import numpy as np

from jaxscope.engine.ir.memory import OutOfMemory
from jaxscope.engine.ir.program import CannotExamine, is_small
from jaxscope.engine.ir.runner import OutOfTime, Runner
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.nans import stacked_tags
from jaxscope.engine.nans.blame import Blamer
from jaxscope.engine.nans.origins import NO_TAG, Birth, Tagged, Tags
from jaxscope.engine.project import Project
from jaxscope.engine.watch import reruns
from jaxscope.engine.watch.arrays import count_non_finite, to_host
from jaxscope.engine.watch.pass_through import PassThrough
from jaxscope.engine.watch.records import SMALL_BYTES, Call, Failure, Function, Held, Slot, Value
from jaxscope.engine.watch.reruns import Counts, precision_of
from jaxscope.engine.watch.resources import Limits
from jaxscope.model.findings import Moment

_MAX_BIRTH_CALLS = 4
_CALLS_PER_PLAN = 512
NOT_REPRODUCED = "running the call again did not reproduce it"
_NOT_EXAMINED = "an earlier call's non-finite result was not examined"
_NEEDS_CALLBACK = "it depends on a callback whose results could not be recorded"


class RollForward:
    """One examination. Without `pass_through`, and so the run's origins, it gives only values."""

    def __init__(
        self, project: Project, limits: Limits, pass_through: PassThrough | None = None
    ) -> None:
        self._project, self.limits, self._pass_through = project, limits, pass_through
        self._origins = pass_through and pass_through.origins
        self._held: dict[Slot, Value] = {}
        """The program's thread and the checker go on changing slots, so each is read once."""
        self._made: dict[Slot, Tagged | CannotExamine] = {}
        self._readers: Counter[Slot] = Counter()
        self._consequences: dict[Slot, Tags] = {}
        """What follows from a NaN in a large state, and is not computed."""
        self._may_use_up = self._has_used_up = False
        self._first_bad: tuple[Call, Blamer] | None = None
        self._undated: dict[Function, set[int]] = {}
        self.earlier: list[tuple[Call, int, Tags]] = []
        """For each result that is to be dated, the first call on the way that had it too."""
        self.mothers: dict[int, Call] = {}
        """By serial, every call that gave birth to something."""
        self.birth_calls: dict[int, Held] = {}
        """By serial, the first few calls that may have given birth, with their arguments."""

    def explain(self, slots: Sequence[Slot], is_last: bool, undated: Sequence[Slot]) -> None:
        """Give each of these tainted results its tags, or the reason why it has none.

        The like of those that are `undated` may have been dropped, unchecked, by earlier calls.
        """
        for slot in undated:
            self._undated.setdefault(slot.function, set()).add(slot.index)
        # A state that has become NaN has no future for which the snapshot is needed.
        self._may_use_up = is_last or any(
            slot.taint and slot.taint.is_first_in_state and slot.nbytes > SMALL_BYTES
            for slot in slots
        )
        try:
            for _ in self._roll_forward(slots):
                pass
        finally:
            if self._has_used_up and not self._consequences:
                self._replace_snapshot()
            self._held, self._made = {}, {}

    @property
    def first_seen(self) -> Moment | None:
        """Where a NaN was first seen, if it is not yet known on which line."""
        if self._first_bad is None:
            return None
        call, blamer = self._first_bad
        return Moment(call.name, call.number, *blamer.first_seen or ((), ()))

    def arguments(self, call: Call) -> list[Value]:
        """Each is on the host or on the device, as it was held or computed."""
        for _ in self._roll_forward(call.sources, keeps=True):
            pass
        return self._values(call)

    def calls_up_to(self, call: Call) -> Iterator[tuple[Call, Callable[[], list[Value]]]]:
        """In order, with a way to get each one's arguments that lasts until the next is yielded."""
        for earlier in self._roll_forward(call.sources, keeps=True):
            yield earlier, partial(self._values, earlier)
        yield call, partial(self._values, call)

    def each_with_arguments(
        self, calls: Sequence[Call]
    ) -> Iterator[tuple[Call, Callable[[], list[Value]]]]:
        """As `calls_up_to`, for these calls alone, which are in order."""
        for start in range(0, len(calls), _CALLS_PER_PLAN):
            wanted = deque(calls[start : start + _CALLS_PER_PLAN])
            self._held, self._made, self._readers = {}, {}, Counter()
            sources = [slot for call in wanted for slot in call.sources]
            for earlier in itertools.chain(self._roll_forward(sources, keeps=True), [None]):
                while wanted and (earlier is None or wanted[0].serial <= earlier.serial):
                    call = wanted.popleft()
                    yield call, partial(self._values, call)
                    self._release(call.sources)

    def _release(self, sources: list[Slot], others: Sequence[Slot] = ()) -> None:
        self._readers.subtract(sources)
        for slot in (*sources, *others):
            if self._readers[slot] <= 0:
                self._made.pop(slot, None)
                self._held.pop(slot, None)

    def first_birth(self, call: Call) -> int | None:
        """For a call that raised: a tag from the first NaN born in it, masked or not."""
        assert self._origins
        origins, found = self._origins, []

        def stop_at_nan(tag: int) -> None:
            if origins.trail(tag).nan:
                found.append(tag)
                raise _Found

        values, runner = self.arguments(call), self.limits.runner(call.executable)
        self.mothers[call.serial] = call
        with contextlib.suppress(_Found), precision_of(call.function):
            inputs = self._tagged(call, reruns.placed(call, values, runner), runner)
            found += [tag for each in inputs if each.tags for tag in each.tags.firsts]
            blamer = Blamer(origins, call.info(), self._project, runner, stop_at_nan)
            blamer.explain(call.function.program, inputs, None)
        return min((t for t in found if origins.trail(t).birth.kind != "given"), default=None)

    def _roll_forward(self, slots: Sequence[Slot], keeps: bool = False) -> Iterator[Call]:
        """Run the calls that `slots` need, in order, holding results only while they are needed.

        Each is yielded before it runs.
        """
        outputs, suspects = self._plan(slots, keeps)
        calls, deadline = sorted(outputs, key=lambda call: call.serial), self.limits.deadline
        seconds = sum(call.function.seconds for call in calls)
        deadline.allow_for(seconds + sum({call.function.compile_seconds for call in calls}))
        if calls and not self.limits.agree:
            deadline.check(seconds)
        for call in calls:
            yield call
            try:
                with precision_of(call.function):
                    self._run(call, outputs[call], suspects)
            except CannotExamine as reason:
                if isinstance(reason, OutOfMemory | OutOfTime) or self.limits.agree:
                    raise
                self._made.update(dict.fromkeys(outputs[call], reason))
            for slot in filter(suspects.__contains__, outputs[call]):
                self._record(slot)
            if call is not calls[-1] or keeps:
                self._release(call.sources, outputs[call])

    def _plan(self, slots: Sequence[Slot], keeps: bool) -> tuple[dict[Call, list[Slot]], set[Slot]]:
        """The results to get from each call, and those of them whose origins are wanted."""
        outputs: dict[Call, list[Slot]] = {}
        suspects: set[Slot] = set()
        makers: dict[Slot, tuple[Call | None, Call | None]] = {}
        entered: set[tuple[Call, bool]] = set()
        self._readers.update(slots if keeps else ())
        pending = [(slot, self._origins is not None) for slot in slots]
        while pending:
            slot, wants_tags = pending.pop()
            if slot not in makers:
                makers[slot], value = (slot.call, slot.recipe), slot.value
                self._held[slot] = None if getattr(value, "is_deleted", bool)() else value
            (unexplained, recipe), value = makers[slot], self._held[slot]
            is_suspect = bool(wants_tags and unexplained and _may_be_tainted(slot, value))
            call = unexplained or recipe
            if call is None or not (is_suspect or value is None):
                continue
            if call not in outputs:
                self._readers.update(call.sources)
            if slot not in outputs.setdefault(call, []):
                outputs[call].append(slot)
            suspects.update([slot] * is_suspect)
            if (call, is_suspect) not in entered:
                entered.add((call, is_suspect))
                pending += [(source, is_suspect) for source in call.sources]
        return outputs, suspects

    def _run(self, call: Call, slots: list[Slot], suspects: set[Slot]) -> None:
        sources = call.sources
        if cause := next(filter(None, map(self._consequences.get, sources)), None):
            self._consequences.update(dict.fromkeys(slots, cause))
            return
        runner, function = self.limits.runner(call.executable), call.function
        values, spare = self._place(call, runner)
        is_read = any(self._readers[slot] > 0 and self._held[slot] is None for slot in slots)
        results: list[Value] | None = None
        found: list[Tagged] | None = None
        if wanted := [slot for slot in slots if slot in suspects]:
            counts = self._known_counts(call, wanted)
            if function.is_light and (is_read or counts is None):
                results = reruns.results(call, values, runner, set())
                is_whole = all(result is not None for result in results)
                counts = runner.count(results) if is_whole else None
            elif counts is None:
                counts = reruns.counts(call, values, runner)
            dated = {i for i in self._undated.get(function, ()) if counts and any(counts[i])}
            if counts is None or dated or any(any(counts[slot.index]) for slot in wanted):
                found = self._blame(call, values, runner, counts, results, wanted)
                for index in dated:
                    self._undated[function].discard(index)
                    self.earlier += [(call, index, t) for t in [found[index].tags] if t]
                if not function.is_light and self._spoils_state(slots, found):
                    is_read = False
        if is_read and results is None:
            spare = set() if call.serial in self.birth_calls else spare
            results = reruns.results(call, values, runner, spare)
        for slot in slots:
            each = found[slot.index] if found else Tagged(())
            value = results[slot.index] if results else None
            is_missing = is_read and value is None and self._held[slot] is None
            is_unknown = is_missing or (each.value is None and slot in suspects and slot.taint)
            self._made[slot] = (
                CannotExamine(_NEEDS_CALLBACK) if is_unknown else Tagged(value, each.tags)
            )

    def _place(self, call: Call, runner: Runner) -> tuple[list[Value], set[int]]:
        """Its arguments on its devices, and the positions of those that nothing else needs."""
        values, spare = self._values(call), set()
        size = reruns.bytes_to_place(call, values, runner)
        if not call.function.is_light or runner.spans_processes:
            runner.permit(size)
        may_use_up = self._may_use_up and not call.function.is_light
        occurrences = Counter(call.sources)
        for position, source in enumerate(call.inputs):
            is_last = type(source) is Slot and self._readers[source] == occurrences[source] == 1
            is_made = type(source) is Slot and self._held.get(source) is None
            is_snapshot = (
                type(source) is Slot and not is_made and not isinstance(values[position], jax.Array)
            )
            uses_up = may_use_up and is_snapshot and values[position].nbytes > SMALL_BYTES
            values[position] = reruns.on_device(call, position, values[position], runner, uses_up)
            if uses_up:
                tags = each.tags if isinstance(each := self._made.get(source), Tagged) else None
                self._made[source] = Tagged(values[position], tags)
                source.value = self._held[source] = None
                self._has_used_up = True
            if is_last and (is_made or uses_up):
                spare.add(position)
        return values, spare

    def _replace_snapshot(self) -> None:
        """It was not the end after all, so what is left of the state stands in for the snapshot."""
        for slot, each in self._made.items():
            if isinstance(each, Tagged) and each.value is not None and slot.value is None:
                slot.value, each.value = to_host(jaxprs.buffers(each.value)[0]), None

    def _known_counts(self, call: Call, slots: list[Slot]) -> Counts | None:
        counts = [(0, 0)] * len(call.function.out_avals)
        for slot in slots:
            if slot.taint is None:
                return None
            counts[slot.index] = slot.taint.nans, slot.taint.infs
        return counts

    def _blame(
        self,
        call: Call,
        values: list[Value],
        runner: Runner,
        counts: Counts | None,
        results: list[Value] | None,
        slots: list[Slot],
    ) -> list[Tagged]:
        assert self._origins and self._pass_through
        inputs = self._tagged(call, values, runner)
        if counts and (alike := self._pass_through.alike(call, inputs, runner, counts, results)):
            return alike
        blamer = Blamer(self._origins, call.info(), self._project, runner)
        for slot in () if runner.spans_processes else slots:
            value = results[slot.index] if results else self._held.get(slot)
            if value is not None:
                blamer.as_run[call.function.program.outputs[slot.index]] = value
        inherited = self._origins.births(each.tags for each in inputs)
        is_given_nan = any(each.tags and each.tags.has_nan for each in inputs)
        if any(nans for nans, _ in counts or ()) and not is_given_nan:
            self._first_bad = self._first_bad or (call, blamer)
        found = blamer.explain(call.function.program, inputs, counts)
        if self._origins.births(each.tags for each in found) <= inherited:
            self._pass_through.note(call, inputs, runner, counts, found)
            return found
        self.mothers[call.serial] = call
        for index, each in enumerate(found):
            for birth in self._origins.births([each.tags]) - inherited:
                birth.came_out = birth.came_out or (call.bare(), index)
        if counts and not runner.spans_processes:
            self._note_drift(found, counts, runner)
        limit = _MAX_BIRTH_CALLS if call.function.is_light else 1
        if call.function.sites and len(self.birth_calls) < limit:
            self.birth_calls[call.serial] = call, values
        return found

    def _note_drift(self, found: list[Tagged], counts: Counts, runner: Runner) -> None:
        assert self._origins
        for each, (nans, _) in zip(found, counts):
            births = [birth for birth in self._origins.births([each.tags]) if any(birth.iterations)]
            if births and nans and isinstance(each.value, jax.Array | np.ndarray):
                has_drifted = runner.count([each.value])[0][0] != nans
                for birth in births:
                    birth.has_drifted |= has_drifted

    def _spoils_state(self, slots: list[Slot], found: list[Tagged]) -> bool:
        assert self._origins
        for slot in slots:
            tags = found[slot.index].tags
            is_state = slot.is_superseded or bool(slot.taint and slot.taint.is_state)
            if tags and is_state and slot.nbytes > SMALL_BYTES:
                first = tags.first(True)
                if first != NO_TAG and self._origins.trail(first).birth.kind != "given":
                    spoilt = (other for other in slots if found[other.index].tags)
                    self._consequences.update(dict.fromkeys(spoilt, Tags((first,))))
                    return True
        return False

    def _record(self, slot: Slot) -> None:
        taint = slot.taint
        if taint is None or self._origins is None:
            return
        made = self._made.get(slot) or Tagged(None, self._consequences[slot])
        if isinstance(made, CannotExamine):
            slot.explain(Failure(str(made)))
        elif made.tags is None:
            slot.explain(Failure(NOT_REPRODUCED))
        else:
            is_kept = is_small(slot.function.out_avals[slot.index])
            tags = made.tags if is_kept else Tags(made.tags.firsts)
            self._origins.hold(tags, taint)
            slot.explain(tags)

    def _values(self, call: Call) -> list[Value]:
        function = call.function
        if len(call.inputs) != len(function.in_avals):
            raise CannotExamine("its arguments are of a kind that cannot be held")
        with precision_of(function):
            return [
                reruns.typed(self._value(x), aval)
                for x, aval in zip(call.inputs, function.in_avals)
            ]

    def _value(self, source: Value) -> Value:
        value = source
        if type(source) is Slot:
            value, made = self._held.get(source, source.value), self._made.get(source)
            if isinstance(made, CannotExamine):
                raise made
            value = made.value if value is None and made else value
        if value is None or getattr(value, "is_deleted", bool)():
            raise CannotExamine(
                "an argument was donated or let go before it could be copied, "
                "or there was no memory for a copy"
            )
        return jaxprs.buffers(value)[0]

    def _tagged(self, call: Call, values: list[Value], runner: Runner) -> list[Tagged]:
        assert self._origins
        known = [self._tags(source) for source in call.inputs]
        counts = runner.count([None if tags else x for x, tags in zip(values, known)])
        inputs = []
        for value, tags, found, var in zip(values, known, counts, call.function.program.inputs):
            if tags:
                inputs.append(stacked_tags.fitted(runner, value, tags))
                continue
            birth = (
                Birth("given", None, call.info(), _name(call, var.name, value))
                if any(found)
                else None
            )
            inputs.append(Tagged(value, birth and self._origins.given(*found, birth)))
        return inputs

    def _tags(self, source: Value) -> Tags | None:
        assert self._origins
        if type(source) is not Slot:
            return None
        if isinstance(made := self._made.get(source), Tagged) and made.tags:
            return made.tags
        if (taint := source.taint) is None:
            return None
        if (tags := taint.tags) is None:
            failure = taint.failure
            raise CannotExamine(failure.reason if failure else _NOT_EXAMINED)
        if taint.root is taint:
            return tags
        first = tags.firsts[0]
        self._origins.trail(first).birth.skips_calls = True
        return self._origins.explaining(Tags((first,)), taint.nans, taint.infs)


class _Found(Exception):
    pass


def _may_be_tainted(slot: Slot, value: Value) -> bool:
    if slot.taint:
        return slot.taint.tags is None
    return slot.function.floats[slot.index] and (value is None or any(count_non_finite(value)))


def _name(call: Call, argument: str | None, value: Value) -> str | None:
    if call.function.is_named:
        return argument or "an argument"
    # A Python number is written in the source, as a literal is.
    return "an array from outside JAX" if np.ndim(value) else None
