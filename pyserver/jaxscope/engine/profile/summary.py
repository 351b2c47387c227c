"""From the windows that were recorded to the run's `step` and `lines`."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

from jaxscope.engine import guard
from jaxscope.engine.memory import holders
from jaxscope.engine.memory.hlo import Node
from jaxscope.engine.memory.holders import Held
from jaxscope.engine.profile import savings, timing
from jaxscope.engine.profile.equations import without_numbers
from jaxscope.engine.profile.programs import Program
from jaxscope.engine.profile.recorder import Recorder
from jaxscope.engine.profile.timing import Timing
from jaxscope.engine.profile.windows import Window, Windows
from jaxscope.engine.project import Project
from jaxscope.model.packing import pack
from jaxscope.model.profiles import Holder, LineCost, Stack, Step
from jaxscope.model.runs import Run
from jaxscope.model.spelling import spell_bytes, spell_seconds
from jaxscope.source.listings import Line

_MAX_HOLDERS, _MAX_STACKS, _MAX_HLO_CHARACTERS = 6, 3000, 2**25
_TOLERANCE = 0.1
_NOTES = {
    "first": "its first call was measured, as it had too few to settle, and that may be slower",
    "theirs": "this is from the trace that the program took itself",
}


def summarise(run: Run, recorder: Recorder, project: Project, may_compile: bool) -> Run:
    """The run is as it was if nothing was measured."""
    program_of = cache(lambda executable: Program(executable, recorder.equations, project))
    measured = ((w, timing.measure(w, program_of)) for w in _ranked(recorder.windows))
    window, times = next(((w, t) for w, t in measured if t and t.programs), (None, None))
    if window is None or times is None:
        return run
    main = max(times.programs, key=times.programs.__getitem__)
    if window.step and main.function.is_named and main.executable is not window.step:
        # This window counted the calls of a lesser function, such as an evaluation step.
        own = (w for w in _ranked(recorder.windows) if w.step is main.executable)
        recounted = replace(window, step=main.executable, plain_seconds=None)
        others = [*(w for w in own if w.kind == "steady"), recounted]
        measured = ((w, timing.measure(w, program_of)) for w in others)
        window, times = next(((w, t) for w, t in measured if t and t.programs), (window, times))
    largest = max(times.programs, key=lambda each: holders.needed_bytes(each.executable.compiled))
    held = largest.held(next(iter(timing.callers_of(window, largest.executable)), ("", 0)))
    named = main if main.function.is_named else window.step
    devices = main.executable.compiled.xla_executable.local_devices()
    step = Step(
        named.function.name if window.step and named else "",
        times.steps,
        times.seconds,
        devices[0].platform,
        len(devices),
        holders.needed_bytes(largest.executable.compiled),
        _stacks(times),
        hlo=_annotated(main, times, held if main is largest else []),
    )
    lines = _lines(times, holders.by_line((each for each, _ in held), largest.function.jaxpr))
    step = replace(step, notes=tuple(_notes(step, lines, window, times)))
    if may_compile and (function := recorder.callables.get(largest.function)):
        places = ((node and largest.place_of(node), each) for each, node in held)
        saved = [
            (place, each.shape.bytes) for place, each in places if place and each.use == "saved"
        ]
        fed_back = recorder.fed_back[largest.function]
        with guard.warning_on_failure("no saving of memory was tried"):
            found = savings.of_step(largest, function, saved, fed_back, project)
            step = replace(step, savings=() if largest.function.template.is_pmap else tuple(found))
    return replace(run, step=step, lines=lines)


def _ranked(windows: Windows) -> list[Window]:
    """First the best window of the step on which the program spent the most time."""
    best: dict[object, Window] = {}
    for window in sorted(
        windows.closed, key=lambda w: (w.kind != "first", not w.ends_early, w.steps)
    ):
        best[window.step] = window

    def total_seconds(window: Window) -> float:
        steps = timing.steps_in(window) if window.step else window.calls.total()
        # Eager ops between the calls of a compiled step have a window that is just like its own.
        weight = 1 if window.step else 0.5
        return weight * (window.end - window.start) / steps * windows.calls[window.step]

    return [*sorted(best.values(), key=total_seconds, reverse=True), *windows.closed]


def _lines(times: Timing, held: dict[Line, list[Holder]]) -> tuple[LineCost, ...]:
    passes: dict[Line, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    layers: dict[Line, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (origin, layer), seconds in times.work.items():
        assert origin.line
        passes[origin.line][origin.pass_] += seconds
        if layer:
            layers[origin.line][layer] += seconds
    waiting = defaultdict(float, times.waiting)
    found = (
        LineCost(
            *line,
            seconds=sum(passes[line].values()) + waiting[line],
            peak_bytes=sum(holder.bytes for holder in held.get(line, ())),
            forward=passes[line]["forward"],
            backward=passes[line]["backward"],
            recomputed=passes[line]["recomputed"],
            waiting=waiting[line],
            blocks=times.blocked[line] > times.python[line],
            shared=times.shared[line],
            layers={name: layers[line][name] for name in sorted(layers[line], key=_naturally)},
            holders=tuple(held.get(line, ())[:_MAX_HOLDERS]),
        )
        for line in dict.fromkeys([*passes, *waiting, *held])
    )
    return tuple(sorted(found, key=lambda each: (-each.seconds, -each.peak_bytes)))


def _naturally(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _stacks(times: Timing) -> tuple[Stack, ...]:
    """Layers stand in for named scopes, which few libraries make."""
    found: dict[tuple[tuple[str, ...], Line], float] = defaultdict(float)
    for (origin, layer), seconds in times.work.items():
        assert origin.line
        parts = [part for part in re.split(r"[./ ]", layer) if part]
        missing = [part for part in parts if not any(part in scope for scope in origin.scopes)]
        # JAX's own jitted functions come last, and their line says more.
        scopes = list(origin.scopes)
        while len(scopes) > 1 and scopes[-1].startswith("jit("):
            scopes.pop()
        found[(*(scopes or ["op by op"]), *missing), origin.line] += seconds
    for line, seconds in times.waiting.items():
        found[("idle",), line] += seconds
    return tuple(
        Stack(names, *line, seconds)
        for (names, line), seconds in sorted(found.items(), key=lambda item: -item[1])[:_MAX_STACKS]
    )


def _annotated(program: Program, times: Timing, held: list[tuple[Held, Node | None]]) -> str | None:
    sizes: Counter[Node | None] = Counter()
    for each, node in held:
        outer = node and program.module.callers.get(node.instruction.computation)
        sizes[outer if outer and outer.opcode == "fusion" else node] += each.shape.bytes

    def annotate(found: re.Match[str]) -> str:
        node = program.module.nodes.get(found[2])
        facts = (
            [spell_seconds(times.instructions[node])] if node and node in times.instructions else []
        )
        facts += [f"{spell_bytes(sizes[node])} at the peak"] if node and sizes[node] else []
        return f"{found[1]}/* {', '.join(facts)} */ {found[0].lstrip()}" if facts else found[0]

    if len(program.text) > _MAX_HLO_CHARACTERS:
        return None
    return pack(
        re.sub(r"(?m)^( +)(?:ROOT )?%?([\w.-]+) = ", annotate, without_numbers(program.text))
    )


def _notes(step: Step, lines: tuple[LineCost, ...], window: Window, times: Timing) -> list[str]:
    notes = [_NOTES[window.kind]] if window.kind in _NOTES else []
    if times.slowdown > 1 + 2 * _TOLERANCE:
        notes.append(
            f"the profiler made the step {times.slowdown:.1f}× slower, so times are scaled back"
        )
    if times.is_cut:
        notes.append("the call is long, so the shares in its beginning stand for all of it")
    if (known := sum(each.seconds for each in lines)) < (1 - _TOLERANCE) * step.seconds:
        notes.append(f"{spell_seconds(step.seconds - known)} of each step leads to no line")
    held = sum(each.peak_bytes for each in lines)
    if abs(rest := step.peak_bytes - held) > max(_TOLERANCE * step.peak_bytes, 2**20):
        gaps = (
            f"{spell_bytes(abs(rest))} of the peak is no line's, as XLA leaves gaps between arrays"
        )
        notes.append(
            gaps if rest > 0 else "the lines add up to more than the peak, as XLA overlaps some"
        )
    if step.devices > 1:
        notes.append("times are those of the busiest device, and sizes those on each")
    return notes
