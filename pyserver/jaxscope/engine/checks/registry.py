"""Finding the checks in this package, and telling each of what happens in the run."""

import contextlib
import importlib
import sys
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxscope.engine import guard
from jaxscope.engine.checks.base import Check, Context, kinds
from jaxscope.engine.checks.call_sites import as_written, unwrap
from jaxscope.engine.checks.compilations import Compilations
from jaxscope.engine.history.examined import Examined, OtherCalls
from jaxscope.engine.ir.program import CannotExamine, Op, Program
from jaxscope.engine.jax_internals import entries
from jaxscope.engine.project import Project
from jaxscope.engine.taps import removal
from jaxscope.engine.taps.meter import Gauge
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.records import Function, Sample
from jaxscope.engine.watch.reruns import precision_of
from jaxscope.model.findings import Finding
from jaxscope.model.spelling import spell_type


class Checks:
    def __init__(
        self,
        project: Project,
        findings: Findings,
        is_thorough: Callable[[], bool],
        is_replay: bool,
        save: Callable[[Sample, Finding], None],
    ) -> None:
        self._findings, self._save, self._has_news = findings, save, False
        self._seen: weakref.WeakSet[Function] = weakref.WeakSet()
        self.compilations = Compilations(project)
        _import_checks()
        self._checks = [
            kind(
                Context(
                    project,
                    self.compilations,
                    is_thorough,
                    is_replay,
                    partial(self._report, kind),
                    self._withdraw,
                )
            )
            for kind in kinds
        ]

    def start(self) -> None:
        entries.listen(self.compilations)
        for check in self._checks:
            if type(check).on_trace is not Check.on_trace:
                entries.listen(_OnTrace(check))
        self._tell(lambda check: check.start())

    def on_function(self, function: Function) -> None:
        with guard.guarded(self.compilations.feature):
            self.compilations.count_calls_of(function)
        self._tell(lambda check: check.on_function(function))

    def on_error(self, error: BaseException) -> None:
        self._tell(lambda check: check.on_error(error))

    def restart(self) -> None:
        self._seen.clear()
        self._tell(lambda check: check.restart())

    def poll(self, is_last: bool = False) -> bool:
        """True if the findings have changed since it was last called."""
        self._tell(lambda check: check.poll(is_last))
        has_news, self._has_news = self._has_news, False
        return has_news

    def gauges(self, program: Program) -> list[Gauge]:
        if self not in program.compiled:
            program.compiled[self] = gauges = []
            self._tell(
                lambda check: gauges.extend(
                    Gauge((op,), _Measure(check)) for op in check.ops_in(program)
                )
            )
        return program.compiled[self]

    def on_program(self, sample: Sample) -> None:
        if sample.function not in self._seen:
            self._seen.add(sample.function)
            with precision_of(sample.function):
                self._consult(lambda check: check.on_program(sample))

    def on_sample(self, examined: Examined) -> None:
        readings: dict[Check, dict[Op, float]] = {check: {} for check in self._checks}
        for gauge, reading in examined.statistics.readings.items():
            if isinstance(gauge.measure, _Measure):
                readings[gauge.measure.check][gauge.ops[0]] = reading
        self._consult(lambda check: check.on_sample(examined, readings[check]))

    def conclude(self, others: OtherCalls) -> None:
        self._consult(lambda check: check.conclude(others))

    def _consult(self, event: Callable[[Check], object]) -> None:
        """A call that cannot be examined has no statistics either, and the report says so."""
        for check in self._checks:
            if check.feature not in guard.failures:
                with guard.guarded(check.feature), contextlib.suppress(CannotExamine):
                    event(check)

    def _tell(self, event: Callable[[Check], object]) -> None:
        for check in self._checks:
            with guard.guarded(check.feature):
                event(check)

    def _report(
        self, kind: type[Check], finding: Finding, place: int, sample: Sample | None
    ) -> None:
        # They are no one call's, and come after what is.
        if self._findings.add(finding, (sys.maxsize - kind.urgency, place), kind.follows):
            self._has_news = True
            if sample and len(sample.arguments) == len(sample.function.in_avals):
                self._save(sample, finding)

    def _withdraw(self, finding: Finding) -> None:
        self._findings.withdraw(finding)
        self._has_news = True


class _OnTrace(entries.EntryListener):
    def __init__(self, check: Check) -> None:
        self._check, self.feature = check, check.feature

    def after_trace(self, entry: entries.DispatchEntry) -> None:
        project = self._check.project
        function = unwrap(as_written(entry, project).function)[0]
        is_users = function and project.owner(function.__code__.co_filename) == "user"
        if function and is_users and entry.jaxpr is not None:
            self._check.on_trace(function, removal.strip(entry.jaxpr))


class _Measure:
    """A check's `measure`, whose failure must not cost the call its statistics."""

    def __init__(self, check: Check) -> None:
        self.check = check

    def __call__(self, op: Op, inputs: list[jax.Array], outputs: list[jax.Array]) -> ArrayLike:
        with guard.guarded(self.check.feature):
            arrays = [[jnp.asarray(x) for x in group] for group in (inputs, outputs)]
            reading = jnp.asarray(self.check.measure(op, *arrays))
            if reading.size != 1:
                kind = spell_type(reading.dtype.name, reading.shape)
                raise TypeError(f"`measure` must give one number, and gave {kind} for `{op.name}`")
            return reading.reshape(())
        return 0


def _import_checks() -> None:
    """A check that needs several files is a package, with its class in `check.py`."""
    folder = Path(__file__).parent
    for path in sorted((*folder.glob("[!_.]*.py"), *folder.glob("*/check.py"))):
        name = ".".join(path.relative_to(folder).with_suffix("").parts)
        with guard.guarded(f"loading checks/{path.relative_to(folder).as_posix()}"):
            importlib.import_module(f"{__package__}.{name}")
