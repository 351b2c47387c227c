"""`with jaxscope.watch() as run:`."""

import sys
from pathlib import Path
from types import TracebackType

from jaxscope.cli.terminal import run_text
from jaxscope.engine.stretches import Stretch, Stretches
from jaxscope.model.findings import Finding
from jaxscope.model.runs import Run

__all__ = ["Finding", "Watch", "watch"]


def watch(*, trace_twice: bool = False) -> "Watch":
    """Watch the JAX calls of a `with` block, as `jaxscope run` watches a program's.

        with jaxscope.watch() as run:
            train()
        for finding in run.findings:
            print(finding.file, finding.line, finding.message)

    `trace_twice` also looks for side effects that were frozen into compiled functions.
    """
    return Watch(trace_twice)


class Watch:
    """One watched block. `str` gives its report."""

    def __init__(self, trace_twice: bool = False) -> None:
        self._trace_twice = trace_twice
        self._stretches: Stretches | None = None
        self._stretch: Stretch | None = None
        self._run: Run | None = None

    def __enter__(self) -> "Watch":
        if self._stretches:
            raise RuntimeError("this watch has been used. Call `jaxscope.watch()` for each block.")
        self._stretches = Stretches.of_process(Path.cwd(), sys.argv)
        self._stretch = self._stretches.begin(self._trace_twice, after_unwatched_calls=True)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stretch, self._stretch = self._stretch, None
        assert self._stretches and stretch
        self._run = self._stretches.end(stretch, error)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Most important first. Inside the block, this waits for the calls so far."""
        return self._account().findings

    def __str__(self) -> str:
        run = self._account()
        assert self._stretches
        return run_text(run, self._stretches.session.project.root)

    def _account(self) -> Run:
        if self._stretches and self._stretch:
            return self._stretches.so_far(self._stretch)
        if self._stretches is None:
            raise RuntimeError("nothing was watched. Write `with jaxscope.watch() as run:`.")
        if self._run is None:
            raise RuntimeError("examining this block was interrupted, so its findings are unknown.")
        return self._run
