"""The watcher's parts in this process, on real arrays, with no hook in JAX and no thread."""

import os
import random
from pathlib import Path

import jax
import pytest

from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.project import Project
from jaxscope.engine.watch.check_queue import CheckQueue
from jaxscope.engine.watch.checker import Checker
from jaxscope.engine.watch.events import Events
from jaxscope.engine.watch.examiner import Examiner
from jaxscope.engine.watch.ledger import Ledger
from jaxscope.engine.watch.numbering import Numbering
from jaxscope.engine.watch.records import Window
from jaxscope.engine.watch.roll_forward import RollForward

SEED = int(os.environ.get("JAXSCOPE_TEST_SEED", "0"))
PROGRAMS = int(os.environ.get("JAXSCOPE_TEST_PROGRAMS", "20"))


class Bench:
    """It tells a ledger of calls as the dispatcher's hooks do, and checks when it is told to."""

    def __init__(self, max_bytes=2**26):
        self.project, self.events = Project(Path(__file__).parent, ()), Events()
        self.examiner, self.queue = Examiner(None, lambda: None), CheckQueue(max_bytes)
        numbering = Numbering(self.project, lambda: (None, None))
        self.ledger = Ledger(
            self.project,
            numbering,
            max_bytes,
            self.events,
            self.examiner,
            self.queue,
            lambda _: None,
        )
        self._checker = Checker(self.ledger, max_bytes, self.events, lambda slots: [])
        self._executables = {}

    def function(self, jitted, *arguments):
        traced = jitted.trace(*arguments)
        donated = [leaf.donated for leaf in jax.tree.leaves(traced.args_info)]
        return self.ledger.new_function(traced.jaxpr, jitted.__name__, donated)

    def call(self, jitted, *arguments):
        """Only a first call takes the slow path. It returns a list."""
        arguments, saved = list(arguments), None
        if jitted not in self._executables:
            function = self.function(jitted, *arguments)
            rerun = lambda *values: jax.tree.leaves(jitted(*values))  # noqa: E731
            self._executables[jitted] = Executable(function, rerun, is_on_host=True)
            saved = self.ledger.before_call(function, arguments)
        results = jax.block_until_ready(jax.tree.leaves(jitted(*arguments)))
        self.ledger.after_call(self._executables[jitted], arguments, results, saved, None)
        return results

    def check_one(self):
        """Returns the window that it checked, if one was waiting."""
        while self.queue.has_windows:
            if isinstance(window := self.queue.get(), Window):
                self.events.window_closed.emit(window)
                self._checker.check(window)
                self.queue.note_checked()
                return window
        return None

    def check_all(self):
        self.ledger.close()
        while self.check_one():
            pass

    def roll_forward(self):
        return RollForward(self.project, self.examiner.limits(locks_devices=False))


@pytest.fixture
def make_bench():
    return Bench


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture(params=range(SEED, SEED + PROGRAMS))
def rng(request):
    return random.Random(request.param)
