"""One comparison, from the saved call to the report."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.capture.restoring import Restorer
from jaxscope.engine.compare import custom_rules, float64, tracing
from jaxscope.engine.compare.edits import edited_lines, idle_edits
from jaxscope.engine.compare.explanation import Explainer
from jaxscope.engine.compare.matching import Matching
from jaxscope.engine.compare.probes import Probe, Probes
from jaxscope.engine.compare.recording import SLOTS, Recorder, Way
from jaxscope.engine.compare.sides import FIRST_EXECUTIONS, Side
from jaxscope.engine.compare.tracing import OnOneDevice, Traced, Tracer
from jaxscope.engine.ir.places import locate, user_span
from jaxscope.engine.ir.program import OBSERVATION, CannotExamine, Op
from jaxscope.engine.loading import harmless
from jaxscope.engine.project import Project
from jaxscope.model.captures import CaptureError
from jaxscope.model.findings import Finding, Moment, Severity, Span
from jaxscope.model.replays import ReplayRequest, ReplayResult
from jaxscope.model.runs import Run
from jaxscope.model.spelling import spell_count
from jaxscope.source.edits import follow

_MAX_CLOSER_LOOKS = 12


def compare_call(request: ReplayRequest) -> ReplayResult:
    """Once in a process."""
    jax.config.update("jax_enable_compilation_cache", False)
    harmless.install()
    try:
        return ReplayResult(Comparison(request, Tracer(Path(request.root))).run())
    except (CaptureError, CannotExamine) as reason:
        return ReplayResult(Run(""), str(reason))
    except Exception as error:
        guard.show_traceback(error)
        return ReplayResult(Run(""), f"jaxscope failed ({guard.describe_error(error)})")


class Comparison:
    def __init__(self, request: ReplayRequest, tracer: Tracer) -> None:
        self._request, self._tracer, self._mode = request, tracer, request.compared_with or ""
        self._restorer = Restorer(request, is_marking=bool(request.other_texts))
        self._project = tracer.project_of(request)
        self._capture = self._restorer.capture
        self._notices: list[Finding] = []

    def run(self) -> Run:
        """Raises `CaptureError` and `CannotExamine`."""
        if self._mode == "float64" and jax.default_backend() == "tpu":
            raise CaptureError("a TPU has no float64. Set JAX_PLATFORMS=cpu, and try again")
        with self._restorer.restored() as call:
            with (
                self._tracer.tapping(self._project),
                custom_rules.noting(self._project, False) as uses,
            ):
                traced = tracing.trace(call)
            has_rules = uses and self._mode == "float64"
            wrong_rules = custom_rules.check(call, self._project) if has_rules else []
        self._note_gaps(self._restorer, traced)
        is_retraced = self._mode not in ("float64", "eager")
        sides = (
            self._two_programs(traced) if is_retraced else self._two_ways(traced, lambda _: True)
        )
        self._restorer.apply_options()
        explainer = self._compare(*sides)
        now, then = (side.project for side in sides)
        findings = explainer.findings(edited_lines(self._capture.sources, then, now))
        if self._mode == "eager" and not findings:
            # Observing its variables may have kept XLA from fusing them.
            bare = self._compare(*self._two_ways(traced, lambda probe: probe.kind == "result"))
            findings = bare.findings()
        findings = (*findings, *wrong_rules, *self._notices)
        values = tuple(explainer.values())
        files = {*self._capture.sources, *(each.span.file for each in (*findings, *values))}
        return Run(
            "",
            status="finished",
            jax=jax.__version__,
            findings=findings,
            values=values,
            sources={file: text for file in sorted(files) if (text := self._project.text(file))},
            comparison=self._verdict(sides, findings, explainer),
        )

    def _two_ways(self, traced: Traced, is_wanted: Callable[[Probe], bool]) -> tuple[Side, Side]:
        program = replace(traced.program, ops=list(traced.program.ops), compiled={})
        probes, is_wide = Probes(program, traced.paths, is_wanted), self._mode == "float64"

        def side(name: str, way: Way, is_disturbed: bool) -> Side:
            recorder = Recorder(probes.program, traced.arguments, traced.runner, way)
            return Side(name, self._project, probes, recorder, is_disturbed)

        if not is_wide:
            return side("under `jit`", "compiled", True), side("op by op", "eager", True)
        for op in filter(float64.stays_narrow, probes.program.walk()):
            if op.name != OBSERVATION and (span := user_span(op.place, self._project)):
                name = locate(op.place, None, self._project).called or op.name
                self._notice(f"`{name}` was not widened: it keeps its own precision", span, "info")
        return side("as written", "compiled", False), side("in float64", "float64", True)

    def _two_programs(self, traced: Traced) -> tuple[Side, Side]:
        is_sharding = self._mode == "one-device"
        request = replace(self._request, texts={**self._request.texts, **self._request.other_texts})
        if is_sharding:
            restorer, project = OnOneDevice(request), self._project
        else:
            restorer = Restorer(request, self._restorer, is_marking=True)
            project = self._tracer.project_of(request)
        names = "now", f"in {self._mode}"
        try:
            with restorer.restored() as call, self._tracer.tapping(project):
                other = tracing.trace(call)
        except CaptureError as error:
            raise CaptureError(f"{'on one device' if is_sharding else names[1]}, {error}") from None
        self._note_gaps(restorer, other)
        types = [_types_on_each_device(each) for each in (traced, other)]
        if isinstance(restorer, OnOneDevice):
            if restorer.devices == 1:
                raise CaptureError(
                    "the call has no mesh of several devices to take away. Compare it another way"
                )
            names = f"on {restorer.devices} devices", "on one"
        else:
            self._note_idle(idle_edits((project, restorer), (self._project, self._restorer)))

        def side(name: str, own: Project, theirs: Project, traced: Traced) -> Side:
            def is_wanted(probe: Probe) -> bool:
                """What is split among the devices has nothing to be compared with."""
                if not (is_sharding and probe.tap and probe.is_on_each_device):
                    return True
                return probe.kind == "value" and _key(probe.op) in types[0] & types[1]

            def is_edited(op: Op) -> bool:
                """What an edited line computes may have become a variable on the other side."""
                span = None if own is theirs else user_span(op.place, own)
                texts = (each.text(span.file) for each in (own, theirs)) if span else ()
                return bool(span and follow(Span(span.file, span.line), *texts).stale)

            probes = Probes(traced.program, traced.paths, is_wanted, is_edited)
            recorder = Recorder(
                probes.program, traced.arguments, traced.runner, "compiled", is_sharding
            )
            return Side(name, own, probes, recorder)

        if alone := sorted(set(traced.paths) ^ set(other.paths)):
            self._notice(
                f"`result{alone[0]}` was not compared: only one side returns it", None, "info"
            )
        first = side(names[0], self._project, project, traced)
        return first, side(names[1], project, self._project, other)

    def _compare(self, side: Side, other: Side) -> Explainer:
        """In a long loop, it closes in on the first iteration that differs."""
        wanted, tried = FIRST_EXECUTIONS, set()
        while True:
            side.record(wanted)
            other.record(wanted)
            matching = Matching(side, other)
            gaps = ((each.agreed, each.execution) for each in matching.causes())
            gap = next((gap for gap in gaps if gap[1] - gap[0] > 1 and gap not in tried), None)
            if gap is None or len(tried) == _MAX_CLOSER_LOOKS:
                break
            tried.add(gap)
            wanted = np.linspace(gap[0] + 1, gap[1], SLOTS).astype(int).tolist()
        if not matching.results:
            raise CaptureError(
                "the two sides return no array in common, so nothing can be compared"
            )
        return Explainer(matching, self._mode, Moment(self._capture.name, self._capture.number))

    def _note_gaps(self, restorer: Restorer, traced: Traced) -> None:
        program = traced.program
        if len(program.without_callbacks().outputs) < len(program.outputs):
            self._notice(
                "some results were not compared: they depend on a callback", None, "warning"
            )
        for doubt in dict.fromkeys((*restorer.account.setbacks, *restorer.account.doubts)):
            self._notice(f"an edit may not have taken effect: {doubt}", None, "warning")

    def _note_idle(self, edits: list[Span]) -> None:
        if edits:
            more = f", with {len(edits) - 1} more," * (len(edits) > 1)
            message = (
                f"the edit at {edits[0].file}:{edits[0].line}{more} was not compared: it does not "
                "run in this call, and both sides get the saved arguments"
            )
            self._notice(message, edits[0], "info")

    def _notice(self, message: str, span: Span | None, severity: Severity) -> None:
        site = self._capture.site or Span(next(iter(self._capture.sources)), 1)
        if all(notice.message != message for notice in self._notices):
            self._notices.append(
                Finding("unchecked", severity, span or Span(site.file, site.line), message)
            )

    def _verdict(
        self, sides: tuple[Side, Side], findings: tuple[Finding, ...], explainer: Explainer
    ) -> str:
        call, names = self._capture.title, f"{sides[0].name} and {sides[1].name}"
        taps = filter(None, (probe.tap for probe in sides[0].probes.listed))
        variables = spell_count(len({tap.binding.variable for tap in taps}), "variable")
        if causes := sum(finding.code == "differs" for finding in findings):
            return f"{call} differs {names}, at {spell_count(causes, 'line')}"
        if growth := explainer.growth():
            rate = f"errors grow by {growth:.3g}× a step"
            return f"{call} differs {names}: {rate}, and no line is at fault"
        residue = (
            f", which is all there is to {explainer.residues[0]}" if explainer.residues else ""
        )
        same = f"the same results {names}, but for rounding{residue}"
        return f"{call} gives {same}; {variables} compared"


def _key(op: Op) -> tuple[Span, str, str]:
    tap = op.params["tap"]
    return tap.binding.variable.site.span, tap.path, tap.type


def _types_on_each_device(traced: Traced) -> set[tuple[Span, str, str]]:
    return {_key(op) for op in traced.program.walk() if op.name == OBSERVATION}
