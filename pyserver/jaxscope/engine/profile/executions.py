"""When each HLO instruction ran, on a CPU, a GPU or a TPU, and its share of the time."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxscope.engine.profile.xspace import Event, Plane

Interval = tuple[float, float]


class Execution(NamedTuple):
    module: str
    program: object
    """It tells apart modules of one name."""
    instruction: str
    device: object
    start: float
    end: float
    kernel: str = ""
    """On a GPU, for where `instruction` is only the command buffer that launched it."""


def of_planes(planes: Sequence[Plane]) -> list[Execution]:
    """An accelerator's planes are read as XProf reads them, and then the host's are left out."""
    gpus = [
        each for plane in planes if plane.name.startswith("/device:GPU:") for each in _gpu(plane)
    ]
    tpus = [
        each
        for plane in planes
        if re.fullmatch(r"/device:TPU:\d+", plane.name)
        for each in _tpu(plane)
    ]
    return gpus or tpus or [each for plane in planes for each in _cpu(plane)]


def _events(plane: Plane, is_wanted: Callable[[str], bool] = lambda _: True) -> Iterator[Event]:
    return (event for name, events in plane.lines if is_wanted(name) for event in events)


def _cpu(plane: Plane) -> Iterator[Execution]:
    """An instruction that hands its work to a pool ends with another event, on any thread."""
    ends = {e.stats.get("_c"): e.end for e in _events(plane) if e.name.startswith("end: ")}
    ends.pop(None, None)
    for _, start, end, stats in _events(plane):
        if "hlo_op" in stats:
            end = max(end, ends.get(stats.get("_p"), end))
            module, device = stats.get("hlo_module", ""), stats.get("device_ordinal")
            yield Execution(module, stats.get("program_id"), stats["hlo_op"], device, start, end)


def _gpu(plane: Plane) -> Iterator[Execution]:
    """Only a stream's line has kernels. The others are derived from those."""
    for name, start, end, stats in _events(plane, lambda line: line.startswith("Stream")):
        # Nested instructions are given as a path, of which the last is the kernel's own.
        instruction = str(stats.get("hlo_op", "")).rpartition("::")[2]
        module, program = stats.get("hlo_module", ""), stats.get("program_id")
        yield Execution(module, program, instruction, plane.name, start, end, name)


def _tpu(plane: Plane) -> Iterator[Execution]:
    """An op's module is that whose event, on another line, encloses it."""
    modules = sorted(_events(plane, "XLA Modules".__eq__), key=lambda event: event.start)
    starts = [event.start for event in modules]
    for name, start, end, _ in _events(plane, "XLA Ops".__eq__):
        module = modules[max(bisect.bisect_right(starts, start) - 1, 0)].name if modules else ""
        instruction = name.removeprefix("%").partition(" = ")[0]
        yield Execution(
            re.sub(r"\(\d+\)$", "", module), module, instruction, plane.name, start, end
        )


def share_time(
    executions: Sequence[Execution], is_container: Sequence[bool], window: Interval
) -> tuple[list[float], list[Interval]]:
    """The seconds of each, and the gaps in which none ran.

    Those that run at once share the time equally, so that it adds up to the clock's. A loop or a
    call gets only what nothing inside it takes.
    """
    edges = [(e.start, True, n) for n, e in enumerate(executions)]
    edges += [(e.end, False, n) for n, e in enumerate(executions)]
    running: tuple[dict[int, None], dict[int, None]] = {}, {}
    seconds, gaps, (now, end) = [0.0] * len(executions), [], window
    for time, is_start, number in sorted(edges, key=lambda edge: (edge[0], not edge[1])):
        if (time := min(time, end)) > now:
            sharing = running[False] or list(running[True])[-1:]
            for each in sharing:
                seconds[each] += (time - now) / len(sharing)
            gaps += [] if sharing else [(now, time)]
            now = time
        if is_start:
            running[is_container[number]][number] = None
        else:
            del running[is_container[number]][number]
    return seconds, [*gaps, *[(now, end)] * (end > now)]
