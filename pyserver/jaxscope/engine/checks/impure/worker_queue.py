"""Sending jobs to the worker, from a thread of our own so that the program does not wait."""

import contextlib
import os
import pickle
import random
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from jaxscope import workers
from jaxscope.engine import guard
from jaxscope.engine.checks.impure.copying import CannotCopy, Copy, copy_of
from jaxscope.engine.checks.impure.evidence import Evidence
from jaxscope.engine.checks.impure.jaxpr_diff import JaxprSummary
from jaxscope.engine.checks.impure.observer import UserFiles
from jaxscope.engine.checks.impure.worker import READY, Answer, Job
from jaxscope.engine.jax_internals import retracing
from jaxscope.engine.jax_internals.traces import FEATURE

_IDLE_SECONDS = 60.0
_MAX_WAITING_BYTES = 2**28


def is_switched_off() -> bool:
    return os.environ.get("JAXSCOPE_NO_FORK", "0") not in ("", "0")


def new_job(
    repeat: retracing.RepeatedTrace,
    files: UserFiles,
    seconds: float,
    first: tuple[Evidence, JaxprSummary] | None = None,
) -> tuple[Job, Copy]:
    """With the program's state of this moment. Raises `CannotCopy`."""
    evidence, summary = first or (None, None)
    context = retracing.TraceContext.current()
    copy = copy_of((repeat, context, evidence), files.is_users)
    try:
        folder = os.getcwd()
    except OSError:
        raise CannotCopy("the working directory is gone") from None
    job = Job(
        copy.data,
        summary,
        copy.is_exact,
        seconds,
        files={filename: files.read(filename) for filename in copy.files},
        options=retracing.current_options(),
        path=[entry for entry in sys.path if type(entry) is str],
        folder=folder,
        environment=dict(os.environ),
        generators=(random.getstate(), np.random.get_state(legacy=False)),
    )
    return job, copy


@dataclass(frozen=True, eq=False)
class _Task:
    job: Job | str
    on_answer: Callable[[Answer], None]
    is_wanted: Callable[[], bool]


class WorkerQueue:
    """Each job is answered once, and in order. The worker lives only while jobs keep coming."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._tasks: deque[_Task] = deque()
        """The first may be under way."""
        self._changed = threading.Condition()
        self._is_serving = self._is_ready = False
        self._pipes: tuple[BinaryIO, BinaryIO] | None = None
        self._devices = 1

    def submit(
        self,
        job: Job | str,
        on_answer: Callable[[Answer], None],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """A string is its own answer. A job that is not wanted when its turn comes gets ""."""
        with self._changed:
            waiting = sum(len(t.job.pickled) for t in self._tasks if isinstance(t.job, Job))
            if waiting > _MAX_WAITING_BYTES:
                job = "too many functions were waiting for their second trace"
            if isinstance(job, str) and not self._tasks:
                return on_answer(job)
            self._tasks.append(_Task(job, on_answer, is_wanted))
            self._changed.notify_all()
            if self._is_serving:
                return
            self._is_serving = True
        try:
            # On the program's thread, which must not find a child that it did not start.
            with contextlib.suppress(OSError):
                self._devices = retracing.device_count()
                self._start()
        finally:
            try:
                guard.start_thread("retracing", self._serve)
            except RuntimeError:  # Python refuses new threads while it shuts down.
                self._serve(idle_seconds=0)

    def wait(self) -> None:
        """Until all is answered. Each job has its own time limit."""
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks)

    def is_busy(self) -> bool:
        return bool(self._tasks)

    def _serve(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        if hasattr(signal, "pthread_sigmask") and idle_seconds:
            # The program may have asked to die of a broken pipe, but not of ours.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._tasks, idle_seconds):
                    self._is_serving = False
                    return self._stop()
                task = self._tasks[0]
            answer = task.job
            if isinstance(answer, Job):
                answer = self._ask(answer) if task.is_wanted() else ""
            with self._changed, guard.guarded(FEATURE):
                self._tasks.popleft()
                self._changed.notify_all()
                task.on_answer(answer)

    def _ask(self, job: Job) -> Answer:
        started = time.monotonic()
        try:
            jobs, answers = self._pipes or self._start()
            self._is_ready = self._is_ready or READY in answers
            started = time.monotonic()
            unsent = memoryview(pickle.dumps(job))
            while unsent:
                # Past the buffer, which a forked child would flush too.
                unsent = unsent[os.write(jobs.fileno(), unsent) :]
            return pickle.load(answers)
        except Exception as error:
            has_begun = self._is_ready
            self._stop()
            if not has_begun:
                return f"no worker could be started ({guard.describe_error(error)})"
            if time.monotonic() - started >= job.seconds:
                return f"the second trace took more than {job.seconds:.0f} s"
            return "the second trace ended its process"

    def _start(self) -> tuple[BinaryIO, BinaryIO]:
        environment = dict(os.environ)
        workers.use_cpu(environment)
        environment.pop("XLA_FLAGS", None)
        # A set's order is then the same in each worker.
        environment.update(JAX_NUM_CPU_DEVICES=str(self._devices), PYTHONHASHSEED="0")
        self._pipes = workers.start_detached("engine.checks.impure.worker:serve", environment)
        return self._pipes

    def _stop(self) -> None:
        """The worker ends when its input does."""
        pipes, self._pipes, self._is_ready = self._pipes, None, False
        for pipe in pipes or ():
            with contextlib.suppress(OSError):
                pipe.close()
