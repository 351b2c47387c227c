"""Going back to the first call that had a fault, and saying so when that is a guess."""

import jax
import jax.numpy as jnp
import pytest

from jaxscope.engine.history import onsets
from jaxscope.engine.history.deciding_nans import DecidingNans
from jaxscope.engine.history.onsets import EARLIER, NOT_ALL_EARLIER, Onsets
from jaxscope.engine.ir.runner import Deadline
from jaxscope.engine.watch.faults import Faults
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.records import Sample
from jaxscope.engine.watch.resources import Limits
from jaxscope.engine.watch.sinks import Sinks
from jaxscope.source.settings import Settings


@jax.jit
def choose(t):
    return t + 1, jnp.argmax(jnp.log(jnp.arange(3.0) + t))


def record(bench, unkept=0):
    """Twenty calls, each of which is given its own number."""
    kept, t = Onsets(2**20, bench.roll_forward), jnp.float32(1)
    bench.events.window_closed.append(kept.note_window)
    for number in range(1, 21):
        t, _ = bench.call(choose, t)
        if number == unkept:
            bench.check_all()
            kept.clear()
    bench.check_all()
    return kept


@pytest.mark.parametrize(
    ("faulty", "seconds", "unkept", "onset"),
    [
        ({3, *range(15, 21)}, 60, 0, (3, None)),
        ({3, *range(15, 21)}, -1, 0, (15, NOT_ALL_EARLIER)),
        ({3, *range(15, 21)}, 60, 5, (15, NOT_ALL_EARLIER)),
        (range(15, 21), 60, 0, (15, None)),
        (range(15, 21), 60, 16, (17, EARLIER)),
        (range(1, 21), -1, 0, (1, None)),
    ],
)
def test_a_call_is_called_the_first_only_if_all_before_it_were_seen(
    bench, monkeypatch, faulty, seconds, unkept, onset
):
    monkeypatch.setattr(onsets, "SCAN_SECONDS", seconds)
    kept = record(bench, unkept)
    found = kept.first(kept.calls()[-1], lambda _, arguments: int(arguments[0]) in faulty)
    assert (found.call.number, found.note) == onset


def test_a_deciding_nan_that_cannot_be_followed_up_is_listed_as_skipped(bench):
    kept, examiner = record(bench), bench.examiner
    faults = Faults(bench.project, Findings(bench.project, Settings()), examiner, bench.events)
    sinks = Sinks(bench.project, faults, examiner, bench.ledger.callbacks)
    deciding = DecidingNans(sinks, kept, examiner, lambda *_: True, lambda _: True, lambda _: True)
    sample, deadline = Sample.of(kept.calls()[-1], [jnp.float32(-1)]), Deadline(60)
    deadline.expire()
    assert not deciding.follow_up(sample, Limits(deadline))
    assert "examine-seconds" in sinks.skipped["choose"]
