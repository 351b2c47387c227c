"""Following up a sampled call's gradient that is out of all proportion, back to its first step."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from jaxscope.engine.gradients import explanation, gains
from jaxscope.engine.gradients.gains import Suspect
from jaxscope.engine.history.onsets import EARLIER, Onsets
from jaxscope.engine.ir.program import CannotExamine, Op
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.project import Project
from jaxscope.engine.taps.measurements import Observation
from jaxscope.engine.taps.value_table import ValueTable
from jaxscope.engine.watch.findings import Findings
from jaxscope.engine.watch.jaxpr_facts import Sites
from jaxscope.engine.watch.records import Call, Sample, Value
from jaxscope.engine.watch.resources import Limits, attempt
from jaxscope.model.findings import Finding

_QUICK_PATH_SECONDS = 0.3
"""If following a path takes longer, an earlier call is judged by its gradient's size alone."""


class GradientSizes:
    def __init__(
        self,
        project: Project,
        values: ValueTable,
        findings: Findings,
        onsets: Onsets,
        measure: Callable[[Sample, Limits], list[Observation]],
        on_finding: Callable[[Sample, Finding], None],
    ) -> None:
        self._project, self._values, self._findings = project, values, findings
        self._onsets, self._measure, self._on_finding = onsets, measure, on_finding
        self.restart()

    def restart(self) -> None:
        self._followed: dict[tuple[Sites, str], float] = {}
        """By a function's variables and a code, the size of the last suspect followed up."""
        self._blamed: set[tuple[Sites, str]] = set()

    def check(
        self, sample: Sample, observations: list[Observation], limits: Limits, is_thorough: bool
    ) -> None:
        """Following a suspect is slow, so unless it `is_thorough` most repeats are passed over."""
        program = sample.function.program
        for suspect in self._suspects(observations):
            key = sample.function.sites, suspect.code
            before = self._followed.get(key)
            is_new = before is None or _is_much_worse(suspect, before)
            if not is_thorough and (key in self._blamed or not is_new):
                continue
            # An exact zero is ordinary, as under a layer that starts at zero, but for a loop's.
            is_ordinary = suspect.size == 0 and not any(map(_is_counted_loop, program.walk()))
            is_faint = is_ordinary or not suspect.is_extreme
            if not is_faint or (is_new and gains.may_be_one_op(suspect, program, sample.info)):
                self._followed[key] = suspect.size
                self._follow(sample, suspect, limits)

    def _suspects(self, observations: list[Observation]) -> list[Suspect]:
        # A backward call has no values of its own.
        values = {tap: t.largest for tap, is_gradient, t in observations if not is_gradient}
        return gains.find_suspects(
            observations, lambda tap: values[tap] if tap in values else self._values.magnitude(tap)
        )

    def _follow(self, sample: Sample, suspect: Suspect, limits: Limits) -> None:
        key, start = (sample.function.sites, suspect.code), time.monotonic()
        if not (finding := self._explain(sample, suspect, limits)):
            return
        if key not in self._blamed and (sample.call.number or 1) > 1:
            is_quick = time.monotonic() - start < _QUICK_PATH_SECONDS
            sample, finding = self._first(sample, suspect, finding, limits, is_quick)
        self._blamed.add(key)
        if self._findings.add(finding, (sample.info.serial, 0), follows="its function"):
            self._on_finding(sample, finding)

    def _explain(self, sample: Sample, suspect: Suspect, limits: Limits) -> Finding | None:
        program, runner = sample.function.program, limits.runner(sample.call.executable)
        paths = attempt(
            lambda: gains.paths_to(suspect.sizes, program, sample.arguments, sample.info, runner)
        )
        return explanation.explain(suspect, paths, sample.info, self._project)

    def _first(
        self, sample: Sample, suspect: Suspect, finding: Finding, limits: Limits, is_quick: bool
    ) -> tuple[Sample, Finding]:
        def like(earlier: Sample, explains: bool) -> Finding | None:
            for other in self._suspects(self._measure(earlier, limits)):
                if other.code == suspect.code and other.is_extreme >= suspect.is_extreme:
                    found = self._explain(earlier, other, limits) if explains else finding
                    return found if found and found.line == finding.line else None
            return None

        def has_it(call: Call, arguments: list[Value]) -> bool:
            return like(Sample.of(call, arguments), is_quick) is not None

        with contextlib.suppress(CannotExamine):
            onset = self._onsets.first(sample.call, has_it)
            first, found = sample, finding
            if onset.call.serial != sample.call.serial:
                first = Sample.of(onset.call, self._onsets.arguments(onset.call))
                found = like(first, True)
            if found:
                return first, _with_note(found, onset.note)
        return sample, _with_note(finding, EARLIER)


def _is_counted_loop(op: Op) -> bool:
    return isinstance(op.structure, Loop) and not op.is_while


def _with_note(finding: Finding, note: str | None) -> Finding:
    return replace(finding, notes=(*finding.notes, note)) if note else finding


def _is_much_worse(suspect: Suspect, size: float) -> bool:
    is_blowup = suspect.code == "blowup"
    return suspect.size > 100 * size if is_blowup else 0 < suspect.size < (size or 1) / 100
