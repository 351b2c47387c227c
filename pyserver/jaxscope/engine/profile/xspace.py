"""The profiler's `XSpace`, which is a protocol buffer.

`jax.profiler.ProfileData` would read it, but the oldest JAX lacks that.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_EVENTS = 400_000
"""Of one thread or stream. A long loop has millions, and the first of them stand for the rest."""


class Event(NamedTuple):
    name: str
    start: float
    end: float
    """In seconds."""
    stats: dict[str, Any]


@dataclass
class Plane:
    name: str
    lines: list[tuple[str, list[Event]]]
    stats: dict[str, Any]
    cut_at: float = float("inf")
    """From this time on, some events were not read."""


def read(data: bytes) -> list[Plane]:
    return [_plane(value) for number, value in _fields(data) if number == 1]


def started(planes: list[Plane]) -> float:
    """In seconds since the epoch. Events are timed from then."""
    return max(plane.stats.get("profile_start_time", 0) for plane in planes) * 1e-9


def _plane(data: bytes) -> Plane:
    parts = list(_fields(data))
    events, stats = (
        {entry.get(1, 0): dict(_fields(entry[2])) for entry in _messages(parts, number)}
        for number in (4, 5)
    )
    # A TPU's event has the whole instruction for a name, and the short one to display.
    names = {key: _text(each.get(4) or each.get(2, b"")) for key, each in events.items()}
    stat_names = {key: _text(each.get(2, b"")) for key, each in stats.items()}
    own = dict(_stat(value, stat_names) for number, value in parts if number == 6)
    plane = Plane(_text(dict(parts).get(2, b"")), [], own)
    for line in (list(_fields(value)) for number, value in parts if number == 3):
        about, found = dict(line), []
        origin = about.get(3, 0) * 1e-9
        for value in itertools.islice((v for number, v in line if number == 4), MAX_EVENTS):
            found.append(_event(value, origin, names, stat_names))
        if len(found) == MAX_EVENTS:
            plane.cut_at = min(plane.cut_at, found[-1].end)
        plane.lines.append((_text(about.get(2, b"")), found))
    return plane


def _event(data: bytes, origin: float, names: dict[int, str], stat_names: dict[int, str]) -> Event:
    numbers, stats = {}, {}
    for number, value in _fields(data):
        if number == 4:
            stats.update([_stat(value, stat_names)])
        else:
            numbers[number] = value
    start = origin + numbers.get(2, 0) * 1e-12
    return Event(names.get(numbers.get(1, 0), ""), start, start + numbers.get(3, 0) * 1e-12, stats)


def _stat(data: bytes, names: dict[int, str]) -> tuple[str, Any]:
    stat = dict(_fields(data))
    # A string may be given as the number of a statistic that has it for a name.
    text = names.get(stat[7]) if 7 in stat else _text(stat[5]) if 5 in stat else None
    return names.get(stat.get(1, 0), ""), stat.get(3, stat.get(4)) if text is None else text


def _messages(parts: list[tuple[int, Any]], wanted: int) -> Iterator[dict[int, Any]]:
    return (dict(_fields(value)) for number, value in parts if number == wanted)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each is an integer, or bytes."""
    position, end = 0, len(data)
    while position < end:
        key, position = _integer(data, position)
        if key & 7 == 0:
            value, position = _integer(data, position)
        else:
            size, position = (
                _integer(data, position) if key & 7 == 2 else (8 if key & 7 == 1 else 4, position)
            )
            value, position = data[position : position + size], position + size
        yield key >> 3, value


def _integer(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) > 127:
        value, shift, position = value | (byte & 127) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1
