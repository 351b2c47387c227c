"""The text of StableHLO and HLO, with its metadata turned into the source of each line."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

Line = tuple[str, int]
UsersFile = Callable[[str], str | None]
"""Spells a file that the metadata names, or gives None if it is not the user's."""

_STRING = r'"(?:[^"\\]|\\.)*"'
_METADATA = re.compile(rf'(?:, )?metadata=\{{((?:{_STRING}|[^}}"])*)\}}')
_INSTRUCTION = re.compile(r"\s+(?:/\*.*?\*/ )?(?:ROOT )?%?([\w.-]+) = .*?\s([a-z][\w-]*)\(")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_LOCATION = re.compile(rf' loc\((?:{_STRING}|[^()"]|\((?:{_STRING}|[^()"])*\))*\)')


@dataclass(frozen=True)
class Listing:
    text: str
    sources: Any = ()
    """Lists of the user's `[file, line]`, innermost first."""
    rows: Any = ()
    """For each line of the text, its index in `sources`. The first is the empty list."""

    @staticmethod
    def of(text: str, lines: Iterable[Sequence[Line]]) -> "Listing":
        indices: dict[tuple[Line, ...], int] = {(): 0}
        rows = [indices.setdefault(tuple(chain), len(indices)) for chain in lines]
        return Listing(text, list(indices), rows)


@dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    op_name: str
    lines: tuple[Line, ...]
    computation: str
    calls: str | None
    """For a fusion, the computation that it stands for."""
    text: str
    """Without its metadata."""


def read_hlo(text: str, users_file: UsersFile) -> tuple[Listing, list[Instruction]]:
    """Keeps each `op_name`, and drops the tables of frames, which change with every edit."""
    tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
    frames = _Frames(tables, cache(users_file))
    table, computation = None, ""
    shown: list[tuple[str, tuple[Line, ...]]] = []
    instructions = []
    for row in text.split("\n"):
        number, _, rest = row.partition(" ")
        if row in tables:
            table = tables[row]
        elif table is not None and number.isdecimal() and len(number) < 10:
            table[int(number)] = rest
        elif found := _INSTRUCTION.match(row):
            metadata = _METADATA.search(row)
            lines = frames.lines(metadata[1]) if metadata else ()
            named = metadata and re.search(f"op_name=({_STRING})", metadata[1])
            bare = row[: metadata.start()] + row[metadata.end() :] if metadata else row
            if metadata:
                kept = f", metadata={{{named[0]}}}" if named else ""
                row = row[: metadata.start()] + kept + row[metadata.end() :]
            calls = re.search(r"calls=%?([\w.-]+)", row) if found[2] == "fusion" else None
            op_name = _unquote(named[1]) if named else ""
            instructions.append(
                Instruction(
                    found[1], found[2], op_name, lines, computation, calls and calls[1], bare
                )
            )
            shown.append((row, lines))
        elif row or (shown and shown[-1][0]):
            table = None
            computation = found[1] if (found := _COMPUTATION.match(row)) else computation
            shown.append((row, ()))
    listing = Listing.of("\n".join(row for row, _ in shown), (lines for _, lines in shown))
    return listing, instructions


class _Frames:
    def __init__(self, tables: dict[str, dict[int, str]], users_file: UsersFile) -> None:
        self._tables, self._users_file = tables, users_file
        self._known: dict[int, tuple[Line, ...]] = {}

    def lines(self, metadata: str) -> tuple[Line, ...]:
        if file := re.search(f"source_file=({_STRING})", metadata):
            return self._line(file[1], _number(metadata, "source_line"))
        frame = _number(metadata, "stack_frame_id")
        if frame not in self._known:
            self._known[frame] = self._outwards(frame)
        return self._known[frame]

    def _outwards(self, frame: int) -> tuple[Line, ...]:
        frames, lines = self._tables["StackFrames"], ()
        # The first frame has no parent, so it shows what this XLA adds to a parent's number.
        shift = _number(frames.get(1, ""), "parent_frame_id")
        while frame in frames:
            place = self._tables["FileLocations"].get(
                _number(frames[frame], "file_location_id"), ""
            )
            file = self._tables["FileNames"].get(_number(place, "file_name_id"), '""')
            lines += self._line(file, _number(place, "line"))
            frame = min(_number(frames[frame], "parent_frame_id") - shift, frame - 1)
        return lines

    def _line(self, quoted: str, line: int) -> tuple[Line, ...]:
        file = self._users_file(_unquote(quoted))
        return ((file, line),) if file and line else ()


def read_stablehlo(text: str, users_file: UsersFile) -> Listing:
    """Takes text that was printed with locations, and leaves them out."""
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    @cache
    def lines_of(location: str) -> tuple[Line, ...]:
        lines: tuple[Line, ...] = ()
        for quoted, line, alias in re.findall(rf"({_STRING})(?::(\d+))?|(#loc\d*)", location):
            if alias:
                lines += lines_of(aliases.get(alias, ""))
            elif line and (file := users_file(_unquote(quoted, base=16))):
                lines += ((file, int(line)),)
        return lines

    rows = [row for row in text.rstrip().split("\n") if not row.startswith("#loc")]
    locations = (_LOCATION.findall(row) for row in rows)
    return Listing.of(
        "\n".join(_LOCATION.sub("", row) for row in rows),
        (lines_of(found[-1]) if found else () for found in locations),
    )


def split_scopes(stack: str) -> list[str]:
    """Split at each slash that is outside parentheses."""
    segments, depth = [""], 0
    for token in re.split(r"([()/])", stack):
        depth += (token == "(") - (token == ")")
        if token == "/" and depth <= 0:
            segments.append("")
        else:
            segments[-1] += token
    return segments


def _number(text: str, key: str) -> int:
    found = re.search(rf"\b{key}=(\d{{1,9}})", text)
    return int(found[1]) if found else 0


def _unquote(quoted: str, base: int = 8) -> str:
    """HLO writes a byte outside ASCII in octal, and MLIR in hexadecimal."""
    if "\\" not in quoted:
        return quoted[1:-1]
    escape = rb"\\(?:([0-3][0-7]{2})|(.))" if base == 8 else rb"\\(?:([0-9A-F]{2})|(.))"

    def unescape(found: re.Match[bytes]) -> bytes:
        return bytes([int(found[1], base)]) if found[1] else _ESCAPES.get(found[2], found[2])

    data = re.sub(escape, unescape, quoted[1:-1].encode(errors="replace"))
    return data.decode(errors="replace")
