"""Random programs against a model that keeps a NumPy copy of everything."""

import gc
import threading
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxscope.engine.watch import check_queue, liveness
from waiting import until

STEPS = 150


@jax.jit
def mix(x, y):
    return x / 2 + y


@jax.jit
def root(x):
    return jnp.sqrt(x)


@jax.jit
def step(w, m, batch):
    return w / 2 + m, m / 2 + batch, w.sum()


@partial(jax.jit, donate_argnums=(0, 1))
def donating_step(w, m, batch):
    return w / 2 + m, m / 2 + batch, w.sum()


class Program:
    """Each action is a line that a user might write, or something that the threads might do."""

    def __init__(self, bench, rng, lowest):
        self.bench, self.rng, self.lowest = bench, rng, lowest
        self.buffer = np.zeros(5, np.float32)
        self.given = {}
        """By serial, a copy of each call's arguments."""
        self.results = []
        self.arrays = [self.fresh(), self.fresh()]
        self.states = {each: [self.fresh(), self.fresh()] for each in (step, donating_step)}
        self.train(donating_step)

    def fresh(self):
        return jnp.array([self.rng.uniform(self.lowest, 9) for _ in range(5)], jnp.float32)

    def call(self, function, *arguments):
        given = [np.array(x) for x in arguments]
        results = self.bench.call(function, *arguments)
        self.given[self.bench.ledger.serial] = given
        self.results += map(weakref.ref, results)
        return results

    def any_array(self):
        is_state = self.rng.random() < 0.1
        return self.rng.choice(
            self.rng.choice(list(self.states.values())) if is_state else self.arrays
        )

    def compute(self):
        self.arrays += self.call(mix, self.any_array(), self.any_array())

    def take_root(self):
        self.arrays += self.call(root, self.any_array())

    def train(self, function=None):
        function = function or self.rng.choice(list(self.states))
        for _ in range(self.rng.randint(1, 4)):
            self.buffer[:] = self.rng.uniform(0, 9)
            batch = self.rng.choice([self.buffer, self.rng.choice(self.arrays)])
            self.states[function] = self.call(function, *self.states[function], batch)[:2]

    def drop(self):
        self.arrays.pop(self.rng.randrange(len(self.arrays)))
        self.arrays += [self.fresh()] * (not self.arrays)

    def close(self):
        self.bench.ledger.close()

    def act(self):
        actions = [
            self.compute,
            self.take_root,
            self.train,
            self.drop,
            self.close,
            self.bench.check_one,
        ]
        self.rng.choices(actions, [4, 1, 4, 5, 1, 1])[0]()

    def alive(self):
        made = {id(ref()) for ref in self.results}
        arrays = [*self.arrays, *(x for state in self.states.values() for x in state)]
        return [x for x in arrays if id(x) in made]


@pytest.fixture(autouse=True)
def any_number_of_windows_may_wait(monkeypatch):
    """The thread that would wait is the one that checks."""
    monkeypatch.setattr(check_queue, "MAX_WINDOWS", 1000)


def test_any_call_that_may_be_examined_can_be_given_its_arguments_again(bench, rng):
    program, count = Program(bench, rng, lowest=-1), 0
    for _ in range(STEPS):
        program.act()
        # Looking for a result takes its bundle apart, so most steps must go without.
        if rng.random() < 0.1 and (call := bench.ledger.producer_of(rng.choice(program.alive()))):
            for found, given in zip(
                bench.roll_forward().arguments(call), program.given[call.serial]
            ):
                np.testing.assert_array_equal(found, given)
            count += 1
    assert count


def test_a_live_result_is_tainted_just_if_it_is_not_finite(bench, rng):
    program = Program(bench, rng, lowest=-1)
    for _ in range(5):
        for _ in range(STEPS // 5):
            program.act()
        bench.check_all()
        for array in program.alive():
            slot, nans = bench.ledger.find(array), int(np.isnan(np.array(array)).sum())
            assert (slot.taint.nans if slot and slot.taint else 0) == nans
            assert bool(slot and slot.call) == bool(nans), "only a NaN keeps its history"


def test_a_healthy_programs_results_are_all_let_go_once_they_are_checked(bench, rng):
    program = Program(bench, rng, lowest=0)
    for _ in range(STEPS):
        program.act()
    bench.check_all()
    gc.collect(0)
    assert {id(x) for ref in program.results if (x := ref()) is not None} == set(
        map(id, program.alive())
    )


def test_a_result_that_the_next_call_consumes_dies_when_the_program_drops_it(bench, rng):
    state, batch = [jnp.ones(5), jnp.ones(5)], jnp.ones(5)
    for _ in range(STEPS):
        is_held = bench.ledger.serial == 0 or not bench.ledger.window.calls
        before = list(map(weakref.ref, state))
        state = bench.call(step, *state, batch)[:2]
        # The first of a window are what it is computed from, and a closing one holds the last.
        assert is_held or not bench.ledger.window.calls or not any(r() is not None for r in before)
        if rng.random() < 0.1:
            bench.check_all()


def test_the_ledger_can_tell_what_the_program_has_dropped(bench):
    (kept,) = bench.call(root, jnp.full(5, 4.0))
    bench.call(root, jnp.full(5, 9.0))
    slots = bench.ledger.window.slots
    assert list(map(liveness.is_only_ours, slots)) == [False, True]
    assert slots[0].value is kept and slots[1].value[0] == 3
    inputs = [kept, *[jnp.ones(5)] * 2]
    assert liveness.move_to_host([(inputs, n) for n in range(3)]) == [(inputs, 0)]
    assert inputs[0] is kept and type(inputs[1]) is np.ndarray and inputs[1] is inputs[2]


def feed(bench, calls, held):
    """Returns the most batches that were alive at once."""
    most = 0
    for n in range(calls):
        batch = jax.device_put(np.full(2**10, n, np.float32))
        held.add(batch_id := id(batch))
        weakref.finalize(batch, held.discard, batch_id)
        bench.call(root, batch)
        most = max(most, len(held))
    return most


def test_the_program_waits_for_a_checker_that_lags(bench, monkeypatch):
    monkeypatch.setattr(check_queue, "MAX_WINDOWS", 3)
    most = []
    program = threading.Thread(target=lambda: most.append(feed(bench, 1000, set())))
    program.start()
    while program.is_alive():
        # It checks nothing until it has to.
        until(lambda: bench.queue.seconds_to_wait() > 0 or not program.is_alive())
        bench.check_one()
    assert 3 * 32 < most[0] <= 5 * 32 and not bench.ledger.has_left_out_calls


def test_a_checker_that_is_stuck_holds_no_more_than_the_cap(make_bench, monkeypatch):
    monkeypatch.setattr(check_queue, "_SECONDS_WHEN_FULL", 0)
    bench = make_bench(max_bytes=2**20)
    assert feed(bench, 1000, set()) * 2**12 < 2**20
    assert bench.ledger.has_left_out_calls
    bench.check_all()
    (bad,) = bench.call(root, -jnp.ones(2**10))
    bench.check_all()
    assert bench.ledger.find(bad).taint.nans == 2**10
