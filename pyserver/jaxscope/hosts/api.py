"""`with jaxscope.watch() as run:`."""

import sys
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from jaxscope.cli.terminal import run_text
from jaxscope.engine import guard
from jaxscope.engine.session.live import Live, spell_reason
from jaxscope.engine.session.sections import Section, Sections
from jaxscope.engine.session.stopping import Stopped
from jaxscope.hosts.late_printer import LatePrinter
from jaxscope.model import history
from jaxscope.model.findings import SEVERITIES, Finding, Severity, is_at_least
from jaxscope.model.history import Record
from jaxscope.model.runs import Run
from jaxscope.model.store import Store
from jaxscope.model.values import Value

__all__ = ["Finding", "Stopped", "Watch", "watch"]


def watch(*, trace_twice: bool = False, stop_on: Severity | None = None) -> "Watch":
    """Watch the JAX calls of a `with` block, as `jaxscope run` watches a program's.

        with jaxscope.watch() as run:
            train()
        for finding in run.findings:
            print(finding.file, finding.line, finding.message)

    `trace_twice` also looks for side effects that were frozen into compiled functions.
    `stop_on` ends the block with `jaxscope.Stopped` at the first finding of that severity or worse.
    """
    return Watch(trace_twice, stop_on)


class Watch:
    """One watched block. `str` gives its report."""

    def __init__(self, trace_twice: bool = False, stop_on: Severity | None = None) -> None:
        if stop_on not in (None, *SEVERITIES):
            raise ValueError(f"`stop_on` is {stop_on!r}. Choose from: {', '.join(SEVERITIES)}.")
        self._trace_twice = trace_twice
        self._stop_on: Severity | None = stop_on
        self._live: Live | None = None
        self._printer = LatePrinter()
        self._sections: Sections | None = None
        self._section: Section | None = None
        self._run: Run | None = None

    def __enter__(self) -> "Watch":
        if self._sections:
            raise RuntimeError("this watch has been used. Call `jaxscope.watch()` for each block.")
        self._sections = Sections.of_process(Path.cwd(), sys.argv)
        self._section = self._sections.begin(
            self._trace_twice, after_unwatched_calls=True, keeps_numbers=True
        )
        session, is_inner = self._sections.session, self._sections.is_latest_within_another
        self._stop_on = self._stop_on or (None if is_inner else session.stop_on)
        write = (lambda _: None) if is_inner else self._printer.write
        self._live = Live(session, self._stop_on, _spell, write, self._section.findings.listed)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        section, self._section = self._section, None
        assert self._sections and section and self._live
        self._live.close()
        self._printer.close()
        self._run = self._sections.end(section, error)
        first = next((f for f in self._run.findings if is_at_least(f, self._stop_on)), None)
        if isinstance(error, Stopped) and first:
            error.args = (spell_reason(first),)
        elif error is None and first:
            raise Stopped(spell_reason(first))

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Most important first. Inside the block, this waits for the calls so far."""
        return self._account().findings

    @property
    def values(self) -> tuple[Value, ...]:
        """Each variable's statistics, as the report's `values` are."""
        return self._with_statistics().values

    @property
    def history(self) -> list[Record]:
        """The rows of `jaxscope report --history`, as `pandas.DataFrame` takes them."""
        return list(history.records(self._with_statistics()))

    @property
    def metrics(self) -> dict[int, dict[str, float]]:
        """By sampled step, a flat dict of numbers, as `wandb.log` takes it."""
        return history.metrics(self._with_statistics())

    def _with_statistics(self) -> Run:
        run = self._account()
        assert self._sections
        if run.deferred:
            from jaxscope.replay.deferred import completed

            run, problems = completed(run, Store(self._sections.session.project.root))
            for problem in problems:
                guard.warn(f"warning: {problem}")
            self._run = self._run and replace(run, deferred={})
        return run

    def __str__(self) -> str:
        run = replace(self._account(), values=())
        assert self._sections
        return run_text(run, self._sections.session.project.root)

    def _account(self) -> Run:
        if self._sections and self._section:
            self._printer.is_muted = True
            try:
                return self._sections.so_far(self._section)
            finally:
                self._printer.is_muted = False
        if self._sections is None:
            raise RuntimeError("nothing was watched. Write `with jaxscope.watch() as run:`.")
        if self._run is None:
            raise RuntimeError("examining this block was interrupted, so its findings are unknown.")
        return self._run


def _spell(finding: Finding, _: Run) -> str:
    return f"jaxscope: {spell_reason(finding)}"
