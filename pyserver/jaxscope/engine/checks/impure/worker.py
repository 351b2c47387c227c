"""The process that traces a running program's functions again, on the CPU, and can do no harm."""

import builtins
import contextlib
import faulthandler
import io
import logging
import os
import pickle
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np

from jaxscope import workers
from jaxscope.engine import guard
from jaxscope.engine.checks.impure import restoring
from jaxscope.engine.checks.impure.jaxpr_diff import JaxprSummary
from jaxscope.engine.checks.impure.observer import Observer
from jaxscope.engine.checks.impure.retracer import Attempt, Retracer, Verdict
from jaxscope.engine.code_lines import line_at
from jaxscope.engine.jax_internals import retracing
from jaxscope.engine.loading import harmless
from jaxscope.engine.taps import frame_events
from jaxscope.model.findings import Span

READY = b"jaxscope: ready\n"
"""Python may print anything as it starts. After this line, only answers come."""


@dataclass(frozen=True)
class Job:
    """A function to trace, and the process that it came from as it was at that moment."""

    pickled: bytes
    """Its `Repeat`, its `Context`, and the `Evidence` of its first trace or None."""
    first: JaxprSummary | None
    """With none, it is traced just once, and the answer is that trace's summary."""
    is_exact: bool
    seconds: float
    files: dict[str, tuple[str, str]]
    """As `UserFiles.read` gives them."""
    options: dict[str, object]
    path: list[str]
    folder: str
    environment: dict[str, str]
    generators: tuple[Any, Any]
    """The states of `random` and `np.random`."""


Answer = Verdict | JaxprSummary | str
"""A string is the reason why there is none."""


def serve() -> None:
    jobs, answers = workers.take_standard_streams()
    files = _Files()
    observer = Observer(files, lambda _: None, lambda *_: None)
    observer.install()
    _contain_effects()
    answers.write(b"\n" + READY)
    with contextlib.suppress(EOFError):
        while True:
            faulthandler.cancel_dump_traceback_later()
            answers.flush()
            job: Job = pickle.load(jobs)
            # Its thread needs no lock of Python's, so it ends any loop.
            faulthandler.dump_traceback_later(job.seconds, exit=True, file=2)
            files.texts = job.files
            observer.forget_files()
            pickle.dump(_answer(job, observer), answers)


def _answer(job: Job, observer: Observer) -> Answer:
    stage = "rebuilding its state"
    try:
        _become_like_the_program(job)
        with restoring.loaded(job.pickled) as (repeat, context, evidence):
            stage = "the second trace"
            # Not sooner, since a library may draw from them as it is imported.
            random.setstate(job.generators[0])
            np.random.set_state(job.generators[1])
            with context.entered(), repeat.outside_its_caller(), frame_events.following(observer):
                retracer = Retracer(observer, repeat)
                if job.first is None:
                    return retracer.summary_now().as_data()
                return retracer.judge(Attempt(evidence, job.first), job.is_exact)
    except harmless.Refused as refusal:
        return f"a second trace would {refusal}"
    except restoring.Unavailable.Used as what:
        return f"it uses {what}"
    except BaseException as error:
        guard.show_traceback(error)
        return f"{stage} raised {guard.describe_error(error)}"


def _become_like_the_program(job: Job) -> None:
    sys.path[:] = job.path
    with contextlib.suppress(OSError):
        os.chdir(job.folder)
    shared = (pair for pair in job.environment.items() if not pair[0].startswith(("JAX_", "XLA_")))
    os.environ.update(shared)
    retracing.set_options(job.options)


def _contain_effects() -> None:
    """Output and new files are dropped, so that tracing can go on. All else is refused."""
    logging.disable()
    sys.dont_write_bytecode = True
    time.sleep = lambda _: None
    builtins.open = io.open = _discarding_writes(io.open)
    harmless.install()


def _discarding_writes(open_: Callable[..., Any]) -> Callable[..., Any]:
    def open_or_discard(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_written = not isinstance(file, int) and "r" not in mode
        return open_(os.devnull if is_written else file, mode.replace("x", "w"), *args, **kwargs)

    return open_or_discard


class _Files:
    def __init__(self) -> None:
        self.texts: dict[str, tuple[str, str]] = {}

    def is_users(self, filename: str) -> bool:
        return filename in self.texts

    def read(self, filename: str) -> tuple[str, str]:
        return self.texts[filename]

    def locate(self, code: CodeType, offset: int) -> Span | None:
        found = self.texts.get(code.co_filename)
        return found and Span(found[0], line_at(code, offset))
