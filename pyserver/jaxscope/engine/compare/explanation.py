"""The findings for the places where two sides part, and the hints for what follows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxscope.engine.compare.edits import Edited, likely_causes
from jaxscope.engine.compare.matching import Matching, Parting
from jaxscope.engine.compare.probes import Probe
from jaxscope.engine.compare.recording import WHOLE
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flow import maker
from jaxscope.engine.ir.places import Place, loop_names, stack_of, user_span
from jaxscope.engine.ir.program import Const, is_float
from jaxscope.engine.ir.upstream import upstream
from jaxscope.engine.nans.explanation.moments import spell_moment
from jaxscope.engine.project import Project
from jaxscope.engine.taps.labels import layer_at
from jaxscope.engine.taps.tap import Variable
from jaxscope.model.findings import Finding, Frame, Moment, Related, Span
from jaxscope.model.spelling import spell_number, spell_type
from jaxscope.model.values import Value
from jaxscope.source.edits import follow, split_lines

_VISIBLE, _SATURATED, _MUCH_GROWTH = 1e-3, 0.03, 100
_NEAR_OPS = 8
_HELP = {
    "float64": "write it in a form that needs fewer digits, or compute this line in a wider type",
    "eager": "do not rely on the last digit here; `lax.optimization_barrier` keeps two ops apart",
    "one-device": "each device has only its share here: look for a missing `psum` or `pmean`",
}


class Explainer:
    def __init__(self, matching: Matching, mode: str, moment: Moment) -> None:
        """`mode` is what it is compared with, and `moment` names the call."""
        self._matching, self._mode, self._moment = matching, mode, moment
        self._side, self._other = matching.side, matching.other
        self._backwards = Matching(matching.other, matching.side)
        self.residues: list[str] = []
        """What `findings` left out, since it should be 0 and has no digits to lose."""

    def findings(self, edits: Sequence[Edited] = ()) -> list[Finding]:
        matching, found = self._matching, {}
        is_edited = self._mode not in _HELP
        olds = self._backwards.causes() if is_edited else []
        spoilt: dict[object, None] = {}
        causes = [(parting, _span(matching, parting.probe)) for parting in matching.causes()]
        blamed = {(span.file, span.line) for _, span in causes if span}
        for parting, span in causes:
            # A difference may sink below the tolerance, and come up again further on.
            follows = any(atom in spoilt for atom in parting.probe.op.inputs)
            if span is None or (follows and not matching.is_edited(span)):
                continue
            if self._mode in ("float64", "eager") and matching.is_residue(parting):
                self.residues.append(_subject(parting.probe))
                continue
            spoilt |= self._side.probes.flow.forward(parting.probe.op.inputs)
            finding = self._with_edit(self._finding(parting, span, olds), olds, blamed)
            if edits and not finding.related and not matching.is_edited(finding.span):
                finding = self._with_likely_edits(finding, edits)
            found.setdefault((finding.file, finding.line), finding)
        return list(found.values())

    def _finding(self, parting: Parting, span: Span, olds: list[Parting]) -> Finding:
        probe, side, iterations = parting.probe, self._side, parting.seen.iterations
        message, index = self._values(parting, olds)
        place, loops = probe.op.place, loop_names(probe.op.place, side.project)
        layer = layer_at(place, None, iterations)
        moment = replace(self._moment, iterations=iterations, index=index, layer=layer, loops=loops)
        why = _rewriting(probe) if self._mode == "eager" else None
        return Finding(
            "differs",
            "warning",
            span,
            message,
            pass_="backward" if probe.kind == "gradient" else None,
            label="its inputs agree",
            notes=tuple(filter(None, [spell_moment(moment), why])),
            help=_HELP.get(self._mode),
            moment=moment,
            stack=_stack(place, span, side.project),
        )

    def _values(self, parting: Parting, olds: list[Parting]) -> tuple[str, tuple[int, ...] | None]:
        probe, side, other = parting.probe, self._side, self._other
        subject, twin, execution = (
            _subject(probe),
            self._matching.counterpart(probe),
            parting.execution,
        )
        if twin is None or execution not in other.seen(twin):
            alike = (old for old in olds if old.seen.numbers.shape == parting.seen.numbers.shape)
            twin, execution = next(((old.probe, old.execution) for old in alike), (None, 0))
        if twin is None:
            first = spell_number(parting.seen.numbers[0], 4)
            return f"{subject} begins with {first} {side.name}, and has no equal {other.name}", None
        mine, theirs = parting.seen, other.seen(twin)[execution]
        shape, aval = _shape(probe), probe.op.inputs[0].aval
        is_alike = side.recorder.first_shard_only or math.prod(shape) == math.prod(_shape(twin))
        if not is_alike or mine.numbers.shape != theirs.numbers.shape:
            types = (spell_type(p.op.inputs[0].aval.dtype.name, _shape(p)) for p in (probe, twin))
            return f"{subject} is {next(types)} {side.name}, and {next(types)} {other.name}", None
        if is_float(aval) and aval.size <= WHOLE and not side.recorder.first_shard_only:
            first, second, worst = mine.numbers, theirs.numbers, np.argmax(mine.excess(theirs))
        else:
            first, second = side.whole(probe, parting.execution), other.whole(twin, execution)
            shape, first, second = first.shape, first.ravel(), second.ravel()
            worst = _worst(first, second)
        index = tuple(map(int, np.unravel_index(worst, shape)))
        a, b = _apart(first[worst].item(), second[worst].item())
        return f"{subject} is {a} {side.name}, and {b} {other.name}", index or None

    def _with_edit(
        self, finding: Finding, olds: list[Parting], blamed: set[tuple[str, int]]
    ) -> Finding:
        """What was taken away leaves no probe here, so the other side must name it. An edit on one
        of the `blamed` lines has a finding of its own, and explains no other."""
        spans = filter(None, (_span(self._backwards, old.probe) for old in olds))
        edited = [span for span in spans if self._backwards.is_edited(span)]
        for span in edited:
            then, now = (each.project.text(span.file) for each in (self._other, self._side))
            text = split_lines(then)[span.line - 1].strip()
            here = follow(Span(span.file, span.line), then, now).span
            line = here.file, here.line
            if line == (finding.file, finding.line) or (len(edited) == 1 and line not in blamed):
                notes = (*finding.notes, f"{self._other.name}, line {span.line} was `{text}`")
                finding = replace(finding, notes=notes)
                if self._matching.is_edited(finding.span) or not self._matching.is_edited(here):
                    return finding
                seen = Related(finding.span, "the difference first shows here")
                return replace(finding, span=here, related=(seen,), stack=(), label="was edited")
        return finding

    def _with_likely_edits(self, finding: Finding, edits: Sequence[Edited]) -> Finding:
        line = split_lines(self._side.project.text(finding.file))[finding.line - 1]
        related = (
            Related(edit.span, f"{self._other.name}, this was `{edit.old_text}`")
            for edit in likely_causes(line, edits)
            if not any(f"`{edit.old_text}`" in note for note in finding.notes)
        )
        return replace(finding, related=tuple(related))

    def values(self) -> list[Value]:
        """Each variable that differs, with by how much."""
        found: dict[Variable, Value] = {}
        for probe in self._side.probes.listed:
            distances = [mine.distance(theirs) for _, mine, theirs in self._matching.pairs(probe)]
            distance = max(distances, default=0)
            if (
                (tap := probe.tap)
                and distance
                and (distance > _VISIBLE or self._matching.parting(probe))
            ):
                site, kind = tap.binding.variable.site, tap.binding.container or tap.type
                blank = Value(site.span, site.name, site.role, site.function, kind, None, None)
                value = found.get(tap.binding.variable, replace(blank, call=self._moment.call))
                name = "grad_difference" if probe.kind == "gradient" else "difference"
                found[tap.binding.variable] = replace(
                    value, **{name: max(distance, getattr(value, name) or 0)}
                )
        return sorted(found.values(), key=lambda value: (value.span.file, value.span.line))

    def growth(self) -> float | None:
        """By how much a step of a loop multiplies an error, if that is why the results differ."""
        matching = self._matching
        ends = (a.distance(b) for probe in matching.results for _, a, b in matching.pairs(probe))
        if max(ends, default=0) < _VISIBLE:
            return None
        rates = [rate for probe in self._side.probes.listed for rate in self._rate(probe)]
        return float(np.median(rates)) if rates else None

    def _rate(self, probe: Probe) -> Iterator[float]:
        points = []
        for number, mine, theirs in self._matching.pairs(probe) if probe.loops else ():
            if (distance := mine.distance(theirs)) > _SATURATED:
                break
            points += [(number, math.log(distance))] if distance and mine.epsilon else []
        if len(points) > 2 and points[-1][1] - points[0][1] > math.log(_MUCH_GROWTH):
            yield math.exp(np.polyfit(*np.transpose(points), deg=1)[0])


def _span(matching: Matching, probe: Probe) -> Span | None:
    """A variable's own line. For anything else, that of an op which made it, if edited."""
    site = probe.tap and probe.tap.binding.variable.site
    if site and probe.kind == "value" and site.role != "parameter":
        return site.span
    if probe.sum:
        return user_span(probe.sum.place, matching.side.project)
    ops = [*filter(None, map(maker, probe.op.inputs[:: -1 if site else 1])), probe.op]
    if probe.kind == "gradient" or not site:
        nearest = (x for each in matching.side.probes.inputs_of(probe) for x in each.op.inputs)
        ends = set(nearest)
        between = matching.side.probes.flow.backward(probe.op.inputs, is_end=ends.__contains__)
        ops += [op for atom in between if atom not in ends and (op := maker(atom))]
    spans = [span for op in ops if (span := user_span(op.place, matching.side.project))]
    return next(filter(matching.is_edited, spans), spans[0] if spans else site and site.span)


def _stack(place: Place, span: Span, project: Project) -> tuple[Frame, ...]:
    """An observation is made once its line has ended."""
    stack = stack_of(place, None, project)
    return (*stack[:-1], replace(stack[-1], span=span)) if stack else ()


def _subject(probe: Probe) -> str:
    if (tap := probe.tap) is None:
        return f"{'the step in ' * (probe.kind == 'update')}`result{probe.path}`"
    site, name = tap.binding.variable.site, f"`{tap.name}`"
    if site.role == "return":
        function = site.function.rpartition(".")[2]
        name = f"`result{tap.path}`" if tap.path else "the result"
        name += f" of `{function}`" * function.isidentifier()
    return f"the gradient of {name}" if probe.kind == "gradient" else name


def _shape(probe: Probe) -> tuple[int, ...]:
    """With the axes of `vmap` first."""
    lanes = zip(probe.op.inputs, probe.op.params["lanes"])
    terms = (rewrite.lanes_first(np.broadcast_to(0, x.aval.shape), own, np) for x, own in lanes)
    return np.broadcast_shapes(*(term.shape for term in terms))


def _worst(first: np.ndarray, second: np.ndarray) -> int:
    kind = np.result_type(
        np.complex64 if np.iscomplexobj(first) else np.float32,
        *[float] * (first.dtype.kind in "iu"),
    )
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(first, second, dtype=kind, casting="unsafe"))
    is_same = (first == second) | ((first != first) & (second != second))
    return int(np.argmax(np.where(is_same, 0, gaps)))


def _apart(first: complex, second: complex) -> tuple[str, str]:
    """With as many digits as it takes to tell them apart."""
    if not isinstance(first, float) or not isinstance(second, float):
        return str(first), str(second)
    spelt = ((f"{first:,.{n}g}", f"{second:,.{n}g}") for n in range(6, 18))
    return next(((a, b) for a, b in spelt if a != b), (repr(first), repr(second)))


def _rewriting(probe: Probe) -> str:
    """What XLA is known to do to the ops near it."""
    ops = [var.op for var in upstream(probe.op.inputs) if var.op][:_NEAR_OPS]

    def has(names: tuple[str, ...], of: tuple[str, ...]) -> bool:
        made = (maker(x) for op in ops if op.name in names for x in op.inputs)
        return any(inner and inner.name in of for inner in made)

    sums, cast = ("add", "sub"), ("convert_element_type",)
    if any(op.name == "div" and isinstance(op.inputs[1], Const) for op in ops):
        what = "multiply by a constant's reciprocal, in place of dividing"
    elif has(cast, cast) or any(op.outputs[0].aval.dtype.itemsize == 2 for op in ops):
        what = "keep more digits than a narrow type has, from one op to the next"
    elif has(sums, ("mul", "integer_pow", "square")):
        what = "fuse a product into a sum, with one rounding in place of two"
    else:
        what = "reorder and fuse these ops, which changes how they round"
    return f"under `jit`, XLA may {what}"
