"""Which of one side's probes agree with the other side, and which were the first not to."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxscope.engine.compare.probes import Probe
from jaxscope.engine.compare.sides import Seen, Side, size_of
from jaxscope.model.findings import Span
from jaxscope.source.edits import follow

_MAX_TRIED = 50
_FEW, _NOTHING, _SINGLE = 16, 1e-4, float(np.finfo(np.float32).eps)


class Parting(NamedTuple):
    """The first recorded execution of a probe that has no equal on the other side."""

    probe: Probe
    execution: int
    seen: Seen
    agreed: int
    """The recorded execution before it, or -1."""

    @property
    def clock(self) -> tuple[float, ...]:
        return self.probe.clock(self.seen.iterations)


class Matching:
    """A probe is held against its counterpart. If it has none, any equal array will do, and so a
    variable may be renamed, moved or extracted."""

    def __init__(self, side: Side, other: Side) -> None:
        self.side, self.other = side, other
        self._partings: dict[Probe, Parting | None] = {}

    def is_edited(self, span: Span) -> bool:
        texts = (each.project.text(span.file) for each in (self.side, self.other))
        return follow(Span(span.file, span.line), *texts).stale

    def counterpart(self, probe: Probe) -> Probe | None:
        if self.side.probes is self.other.probes:
            return probe
        if (tap := probe.tap) is None:
            return self._by_name.get((probe.kind, probe.path), [None])[0]
        alike = self._by_name.get(_name(probe), [])
        span = tap.binding.variable.site.span
        texts = (each.project.text(span.file) for each in (self.side, self.other))
        line = follow(Span(span.file, span.line), *texts).span.line
        here = [
            each for each in alike if each.tap and each.tap.binding.variable.site.span.line == line
        ]
        return next(iter(here), None)

    @cached_property
    def _by_name(self) -> dict[object, list[Probe]]:
        found = defaultdict(list)
        for probe in self.other.probes.listed:
            found[_name(probe)].append(probe)
        return found

    def pairs(self, probe: Probe) -> Iterator[tuple[int, Seen, Seen]]:
        """The executions that it and its counterpart both have, with arrays of one size."""
        twin = self.counterpart(probe)
        theirs = self.other.seen(twin) if twin else {}
        for number, mine in sorted(self.side.seen(probe).items()):
            if number in theirs and theirs[number].numbers.shape == mine.numbers.shape:
                yield number, mine, theirs[number]

    def parting(self, probe: Probe) -> Parting | None:
        if probe not in self._partings:
            self._partings[probe] = self._find_parting(probe)
        return self._partings[probe]

    def _find_parting(self, probe: Probe) -> Parting | None:
        # An edited line may have been split in two, and then its name holds only a part.
        site = probe.tap.binding.variable.site if probe.tap and probe.kind == "value" else None
        is_split = site is not None and self.is_edited(site.span) and self._is_bound_again(probe)
        verdicts = [
            (n, mine, mine.agrees(theirs) or (is_split and self._has_equal(mine, is_step=True)))
            for n, mine, theirs in self.pairs(probe)
        ]
        if not verdicts:
            rows = sorted(self.side.seen(probe).items())
            is_result = probe.kind == "result"
            verdicts = ((n, seen, not is_result and self._has_equal(seen)) for n, seen in rows)
        agreed = -1
        for number, seen, agrees in verdicts:
            if not agrees:
                return Parting(probe, number, seen, agreed)
            agreed = number
        return None

    def is_residue(self, parting: Parting) -> bool:
        """Whether it is what rounding leaves of a zero, or of a gap that a loop has closed."""
        peak = 0.0
        for number, mine, theirs in self.pairs(parting.probe):
            size, true = size_of(mine.numbers), size_of(theirs.numbers)
            peak = max(peak, true)
            if number < parting.execution or mine.agrees(theirs):
                continue
            is_zero = true < _NOTHING * size and size <= _FEW * mine.epsilon * self.side.scale
            is_closed = size_of(mine.numbers - theirs.numbers) <= _FEW * _SINGLE * peak
            if not (
                mine.epsilon
                and np.isfinite(mine.numbers + theirs.numbers).all()
                and (is_zero or is_closed)
            ):
                return False
        return parting.execution in self.other.seen(parting.probe)

    def _is_bound_again(self, probe: Probe) -> bool:
        name = _name(probe)
        return sum(_name(p) == name for p in self.side.probes.listed) > len(self._by_name[name])

    def _has_equal(self, seen: Seen, is_step: bool = False) -> bool:
        """A step is what one of the other side's edited lines computes on its way."""
        rows, sizes = self._by_length.get((len(seen.numbers), is_step), ([], np.zeros(0)))
        nearest = np.argsort(np.abs(sizes - size_of(seen.numbers)))[:_MAX_TRIED]
        return any(seen.agrees(rows[n]) for n in nearest)

    @cached_property
    def _by_length(self) -> dict[tuple[int, bool], tuple[list[Seen], np.ndarray]]:
        found = defaultdict(list)
        for probe in self.other.probes.listed:
            for seen in self.other.seen(probe).values() if probe.source is probe else ():
                for is_step in {False, probe.kind == "step"}:
                    found[len(seen.numbers), is_step].append(seen)
        return {
            n: (rows, np.array([size_of(s.numbers) for s in rows])) for n, rows in found.items()
        }

    @cached_property
    def results(self) -> list[Probe]:
        """Those that both sides have."""
        own = (probe for probe in self.side.probes.listed if probe.kind in ("result", "update"))
        return [probe for probe in own if self.counterpart(probe)]

    def causes(self) -> list[Parting]:
        """Those whose inputs agreed, in order. Only what leads on to a result that differs counts:
        another way to compute something parts from the old one, and then meets it again."""
        pending = [probe for probe in self.results if self.parting(probe)]
        visited, found = set(pending), []
        while pending:
            parting = self.parting(probe := pending.pop())
            assert parting
            inputs = list(filter(None, map(self.parting, self.side.probes.inputs_of(probe))))
            if not any(each.clock < parting.clock for each in inputs):
                found.append(parting)
            pending += [each.probe for each in inputs if each.probe not in visited]
            visited.update(each.probe for each in inputs)
        return sorted(found, key=lambda parting: parting.clock)


def _name(probe: Probe) -> object:
    if (tap := probe.tap) is None:
        return probe.kind, probe.path
    site = tap.binding.variable.site
    return (
        probe.kind,
        site.span.file,
        site.function,
        tap.name,
        tap.type,
        probe.repeat,
        probe.executions,
    )
