"""Optimised HLO as a graph of instructions."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from jaxscope.source.listings import Instruction, UsersFile, read_hlo

_NOISE = re.compile(r"\{[^{}]*\}|/\*.*?\*/")
_TOKEN = re.compile(r"[()]|(\w+)\[([^\]]*)\]")
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|(?:true|false)_computation)=%?([\w.-]+)")
_DTYPES = {"pred": "bool"}
CONTAINERS = ("while", "call", "conditional")


class Shape(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8 * (self.dtype == "pred")) // 8

    def __str__(self) -> str:
        name = _DTYPES.get(self.dtype) or re.sub(r"^s(?=\d)", "i", self.dtype)
        return f"{name}[{','.join(map(str, self.dims))}]"


Type = Shape | list["Type"]


def shapes_of(kind: Type) -> Iterator[Shape]:
    if isinstance(kind, Shape):
        yield kind
    else:
        for each in kind:
            yield from shapes_of(each)


@dataclass(eq=False)
class Node:
    instruction: Instruction
    type: Type
    operands: list["Node"]
    arguments: str
    """What stands between its brackets."""
    attributes: str
    users: list["Node"] = field(default_factory=list)

    @property
    def opcode(self) -> str:
        return self.instruction.opcode

    @cached_property
    def size(self) -> int:
        return sum(shape.size for shape in shapes_of(self.type))

    @cached_property
    def called(self) -> list[str]:
        branches = re.search(r"branch_computations=\{(.*?)\}", self.attributes)
        return re.findall(r"[\w.-]+", branches[1]) if branches else _CALLED.findall(self.attributes)

    def number(self, attribute: str) -> int:
        found = re.search(rf"\b{attribute}=(\d+)", self.attributes)
        return int(found[1]) if found else 0


class Module:
    def __init__(self, text: str, users_file: UsersFile) -> None:
        header = text.partition("\n")[0]
        self.name = re.split(r"[ ,]", header)[1]
        self.nodes: dict[str, Node] = {}
        self.computations: dict[str, list[Node]] = {}
        """Each in the order in which it is scheduled."""
        self.roots: dict[str, Node] = {}
        self.callers: dict[str, Node] = {}
        for instruction in read_hlo(text, users_file)[1]:
            self._add(instruction)
        entry = re.search(r"^ENTRY %?([\w.-]+)", text, re.MULTILINE)
        self.entry = entry[1] if entry else next(reversed(self.computations))
        aliases = re.findall(r"\{(\d*)\}: \((\d+), \{\}", header)
        self.donated = {int(result or 0): int(argument) for result, argument in aliases}
        """By position, each result that takes the place of an argument, and that argument."""

    def _add(self, instruction: Instruction) -> None:
        head, _, rest = instruction.text.partition(" = ")
        kind, _, rest = rest.partition(f" {instruction.opcode}(")
        end = _closing(rest)
        names = re.findall(r"%([\w.-]+)", rest[:end]) if instruction.opcode != "constant" else []
        operands = [self.nodes[name] for name in names if name in self.nodes]
        node = self.nodes[instruction.name] = Node(
            instruction, _type(kind), operands, rest[:end], rest[end:]
        )
        self.computations.setdefault(instruction.computation, []).append(node)
        if "ROOT " in head:
            self.roots[instruction.computation] = node
        self.callers.update(dict.fromkeys(node.called, node))
        for operand in operands:
            operand.users.append(node)

    def inside(self, node: Node) -> list[Node]:
        """Of a fusion."""
        return self.computations.get(node.instruction.calls or "", [])


def _closing(text: str) -> int:
    depth = 0
    for bracket in re.finditer(r"[()]", text):
        if (depth := depth + (1 if bracket[0] == "(" else -1)) < 0:
            return bracket.start()
    return len(text)


def _type(text: str) -> Type:
    open_tuples: list[list[Type]] = [[]]
    for token in _TOKEN.finditer(_NOISE.sub("", text)):
        if token[0] == "(":
            open_tuples.append([])
        elif token[0] == ")":
            done = open_tuples.pop()
            open_tuples[-1].append(done)
        else:
            open_tuples[-1].append(Shape(token[1], tuple(map(int, re.findall(r"\d+", token[2])))))
    return open_tuples[0][0] if open_tuples[0] else []
