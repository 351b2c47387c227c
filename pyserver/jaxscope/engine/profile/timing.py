"""Sharing out a window's time: the device's among instructions, and its idleness among lines."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.memory.hlo import CONTAINERS, Node
from jaxscope.engine.profile import executions, xspace
from jaxscope.engine.profile.executions import Execution, Interval
from jaxscope.engine.profile.programs import Origin, Program
from jaxscope.engine.profile.windows import Window
from jaxscope.source.listings import Line

_LEAST_SLOWDOWN = 1.05
_DISPATCH_SECONDS = 2e-4
"""A shorter gap between two instructions of a program is the runtime's own."""


def _tally() -> dict[Any, float]:
    return defaultdict(float)


@dataclass
class Timing:
    """In seconds for each step."""

    steps: int
    seconds: float = 0.0
    is_cut: bool = False
    slowdown: float = 1.0
    """By the profiler. It has been taken out of all the times."""
    work: dict[tuple[Origin, str], float] = field(default_factory=_tally)
    """By origin and layer. Each origin has a line."""
    shared: dict[Line, float] = field(default_factory=_tally)
    blocked: dict[Line, float] = field(default_factory=_tally)
    python: dict[Line, float] = field(default_factory=_tally)
    instructions: dict[Node, float] = field(default_factory=_tally)
    programs: dict[Program, float] = field(default_factory=_tally)

    @property
    def waiting(self) -> dict[Line, float]:
        return {
            line: self.blocked[line] + self.python[line] for line in {*self.blocked, *self.python}
        }


def steps_in(window: Window) -> int:
    """Op by op, a step is what most lines do once."""
    if window.step:
        return sum(count for (each, _), count in window.calls.items() if each is window.step)
    return Counter(window.calls.values()).most_common(1)[0][0]


def callers_of(window: Window, executable: Executable) -> dict[Line, int]:
    return {line: n for (each, line), n in window.calls.items() if each is executable and line}


def measure(window: Window, program_of: Callable[[Executable], Program]) -> Timing | None:
    """None if the trace has no instruction in it."""
    planes = xspace.read(window.data)
    zero = xspace.started(planes) if planes else 0.0
    start, end = window.start - zero, window.end - zero
    found = _on_busiest_device([e for e in executions.of_planes(planes) if e.start >= start])
    programs = _match(found, window, program_of)
    if window.ends_early:
        own = (
            e.end
            for e, p in zip(found, programs)
            if not window.step or (p and p.executable is window.step)
        )
        end = max(own, default=start)
    if not found or end <= start:
        return None
    seen = min(end, window.cut_at - zero, *(plane.cut_at for plane in planes))
    nodes = [p and p.find(e.instruction, e.kernel) for e, p in zip(found, programs)]
    is_container = [bool(node and node.opcode in CONTAINERS) for node in nodes]
    seconds, gaps = executions.share_time(found, is_container, (start, seen))
    gaps = _without_short_ones(gaps, found, seconds)
    traced = (end - start) / (steps := steps_in(window))
    slowdown = traced / (window.plain_seconds or traced)
    slowdown = slowdown if slowdown > _LEAST_SLOWDOWN else 1.0
    timing = Timing(steps, traced / slowdown, seen < end, slowdown)
    # What had not ended when the profiler stopped left no event, and looks like a gap.
    scale = timing.seconds / (sum(seconds) or 1) if timing.is_cut else 1 / (steps * slowdown)
    _add_work(timing, window, programs, nodes, [each * scale for each in seconds])
    if not timing.is_cut:
        _add_idleness(timing, window, [(a + zero, b + zero) for a, b in gaps], scale)
    return timing


def _on_busiest_device(found: list[Execution]) -> list[Execution]:
    busy = _tally()
    for each in found:
        busy[each.device] += each.end - each.start
    device = max(busy, key=busy.__getitem__, default=None)
    return sorted((each for each in found if each.device == device), key=lambda each: each.start)


def _match(
    found: list[Execution], window: Window, program_of: Callable[[Executable], Program]
) -> list[Program | None]:
    """Modules of one name first appear in the trace in the order in which they were called."""
    called: dict[str, list[Program]] = defaultdict(list)
    for executable in dict.fromkeys(each for each, _ in window.calls if each.compiled):
        called[(program := program_of(executable)).module.name].append(program)
    matched: dict[tuple[str, object], Program | None] = {}
    for key in dict.fromkeys((each.module, each.program) for each in found):
        left = called[key[0]]
        matched[key] = left.pop(0) if len(left) > 1 else next(iter(left), None)
    return [matched[each.module, each.program] for each in found]


def _without_short_ones(
    gaps: list[Interval], found: list[Execution], seconds: list[float]
) -> list[Interval]:
    """Their time goes to the instruction that was being launched."""
    starts, long = [each.start for each in found], []
    for start, end in gaps:
        number = bisect.bisect_left(starts, end)
        is_inside = 0 < number < len(found) and found[number - 1].program == found[number].program
        if is_inside and end - start < _DISPATCH_SECONDS and not _repeats(found, number):
            seconds[number] += end - start
        else:
            long.append((start, end))
    return long


def _repeats(found: list[Execution], number: int) -> bool:
    """Whether a call of the first program begins here."""
    return found[number][:3] == found[0][:3]


def _add_work(
    timing: Timing,
    window: Window,
    programs: list[Program | None],
    nodes: list[Node | None],
    seconds: list[float],
) -> None:
    by_node: dict[tuple[Program, Node | None], list[float]] = defaultdict(list)
    for program, node, time in zip(programs, nodes, seconds):
        if program:
            by_node[program, node].append(time)
    for (program, node), times in by_node.items():
        total, shares = sum(times), program.shares_of(node)
        timing.programs[program] += total
        if node:
            timing.instructions[node] += total
        is_shared = len({origin.line for origin in shares}) > 1
        for origin, share in shares.items():
            if origin.line is None:
                callers = callers_of(window, program.executable)
                for line, count in callers.items():
                    timing.work[origin._replace(line=line), ""] += (
                        total * count / sum(callers.values())
                    )
                continue
            timing.shared[origin.line] += total * share * is_shared
            is_scanned = any(origin.label.over_layers)
            for turn, time in enumerate(times if is_scanned else [total]):
                timing.work[origin, origin.layer_at(turn)] += time * share


def _add_idleness(timing: Timing, window: Window, gaps: list[Interval], scale: float) -> None:
    """A wait for an array is to blame for as much of the next gap as Python could have worked
    through meanwhile. The rest is the fault of the lines that Python was seen to run."""
    waits = sorted(window.waits, key=lambda wait: wait[1])
    ends, times = [wait[1] for wait in waits], [time for time, _ in window.looks]
    unseen, seen = 0.0, Counter[Line]()
    first = 0
    for start, end in gaps:
        left, last = end - start, bisect.bisect_right(ends, end)
        for began, ended, line in waits[first:last]:
            blamed = min(max(min(start, ended) - began, 0), left)
            timing.blocked[line] += blamed * scale
            left -= blamed
        # After a mere blink, the same waits answer for the next gap.
        first = last if end - start > _DISPATCH_SECONDS else first
        looks = window.looks[bisect.bisect_left(times, start) : bisect.bisect_right(times, end)]
        unseen += 0 if looks else left
        for _, line in looks:
            timing.python[line] += left * scale / len(looks)
            seen[line] += 1
    seen = seen or Counter(line for _, line in window.calls if line)
    for line, count in seen.items():
        timing.python[line] += unseen * scale * count / seen.total()
