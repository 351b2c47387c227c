"""Random families of non-finite results, against a model that knows every ancestor of each."""

from collections import defaultdict

import jax
import jax.numpy as jnp

from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.nans.origins import Tags
from jaxscope.engine.watch.lineage import MAX_AGE, MAX_RISES, Lineage
from jaxscope.engine.watch.records import Call, Slot, StandIn, Taint


@jax.jit
def step(x):
    return x


@jax.jit
def evaluate(x):
    return x


class Family:
    def __init__(self, bench):
        self.lineage, self.serial = Lineage(), 0
        self.functions = [bench.function(each, jnp.ones(9)) for each in (step, evaluate)]
        self.ancestors = {}
        """Of each result, the nearest that are tainted."""

    def result(self, function, sources, nans=0, infs=0):
        """With no counts, it is one that died unchecked."""
        self.serial += 1
        call = Call(Executable(function), list(sources), marks.current_source(), self.serial)
        call.number, slot = self.serial, Slot(call, function, 0, None, None)
        if nans or infs:
            slot.taint = Taint(call.bare(), 0, nans, infs, fed_back=[0])
        found = ([s.taint] if s.taint else self.ancestors[s] for s in sources)
        self.ancestors[slot] = {taint for taints in found for taint in taints}
        return slot

    def windows(self, rng):
        """Each window's tainted results, yet to be traced. Meanwhile, the examiner is at work."""
        slots, self.queued = [], []
        for _ in range(30):
            start = len(slots)
            for _ in range(rng.randint(1, 6)):
                sources = rng.sample(slots[-8:], min(len(slots), rng.randint(0, 2)))
                counts = rng.choice([(0, 0), (0, 1), (1, 0), (rng.randint(1, 9), 0)])
                slots.append(self.result(rng.choice(self.functions), sources, *counts))
            window = [slot for slot in slots[start:] if slot.taint]
            yield window
            new = [slot for slot in window if slot.call and rng.random() < 0.4]
            self.lineage.note_queued(new)
            self.queued += new
            while self.queued and rng.random() < 0.4:
                slot = self.queued.pop(0)
                slot.explain(Tags((0,)))
                slot.taint.verdict.is_reported = rng.random() < 0.3


def test_only_a_reported_ancestor_or_a_queued_lookalike_stands_in(bench, rng):
    family = Family(bench)
    for window in family.windows(rng):
        family.lineage.trace(window)
        queued = {slot.taint for slot in family.queued}
        for slot in window:
            taint, roots = slot.taint, {ancestor.root for ancestor in family.ancestors[slot]}
            explanation = taint.verdict.explanation
            assert (slot.call is None) == (type(explanation) is StandIn)
            if explanation and explanation.taint.is_reported:
                assert explanation.taint in roots
                assert not taint.nans or any(a.nans for a in family.ancestors[slot])
            elif explanation:
                assert explanation.taint in queued and roots & queued
                assert explanation.taint.call.function is slot.function
                assert bool(explanation.taint.nans) == bool(taint.nans)


def test_a_known_fault_explains_all_that_descends_from_it_but_for_a_rise(bench, rng):
    family, highs = Family(bench), defaultdict(list)
    for window in family.windows(rng):
        family.lineage.trace(window)
        for slot in window:
            taint, earlier = slot.taint, highs[slot.function]
            has_risen = taint.nans > max(earlier, default=0) and len(earlier) < MAX_RISES
            earlier += [taint.nans] * has_risen
            known = [
                a for a in family.ancestors[slot] if a.is_reported and (a.nans or not taint.nans)
            ]
            assert taint.is_reported == (bool(known) and not has_risen)
            if known and has_risen:
                assert taint.verdict.fallback.is_reported


def test_no_unexplained_history_grows_old_without_being_overdue(bench, rng):
    family, ages, made_in = Family(bench), {}, {}
    for number, window in enumerate(family.windows(rng)):
        family.lineage.trace(window)
        for slot in window:
            made_in[slot.taint] = number
            open_ones = [a for a in family.ancestors[slot] if slot.call and not a.is_examined]
            age = max((ages[a] + (made_in[a] != number) for a in open_ones), default=0)
            ages[slot.taint] = age
            assert family.lineage.is_overdue(slot.taint) == (age >= MAX_AGE)


def test_a_nan_that_is_written_over_a_placeholder_is_not_taken_for_one(bench, rng):
    family, fault = Family(bench), rng.randint(3, 19)
    function, nans, per_call = family.functions[0], 10_000, rng.randint(1, 5)
    slot = None
    for number in range(20):
        for _ in range(between := rng.randint(0, 30) * bool(slot)):
            slot = family.result(function, [slot])
        nans -= per_call * (between + 1) - (number == fault)
        slot = family.result(function, [slot] * bool(slot), nans)
        family.lineage.trace([slot])
        assert (slot.call is not None) == (number in (0, fault))
        family.lineage.note_queued([slot] * (slot.call is not None))
