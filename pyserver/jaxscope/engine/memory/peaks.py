"""The buffers that are alive at a program's peak, from a walk over its schedule."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jaxscope.engine.memory.hlo import Module, Node, Shape, Type
from jaxscope.model.profiles import Use

T = TypeVar("T")

_VIEWS = ("bitcast", "opt-barrier", "add-dependency", "copy-done", "domain")
_IN_PLACE = ("dynamic-update-slice", "scatter")
_READ_OUT_OF_STEP = (
    *("transpose", "reverse", "gather", "dot", "convolution", "reduce", "reduce-window", "pad"),
    *("concatenate", "slice", "dynamic-slice", "copy", "sort", "custom-call", "fft", "all-gather"),
)
"""They cannot write over an operand while they read it."""


@dataclass(eq=False)
class Buffer(Generic[T]):
    shape: Shape
    writer: T
    """The last that wrote to it."""
    born: int
    dies: int = 0
    last_reader: T | None = None
    use: Use = "temporary"
    is_counted: bool = True
    """Otherwise it lies where another does."""
    vacant: range = range(0)
    """When a donated argument has been read for the last time, and its result is yet to come."""


def at_peak(
    buffers: Sequence[Buffer[T]], may_replace: Callable[[Buffer[T]], bool]
) -> list[Buffer[T]]:
    """One that `may_replace` takes the place of a buffer like it, which it is the last to read."""
    counted = [each for each in buffers if each.is_counted and each.shape.bytes]
    dying: dict[tuple[int, int], list[Buffer[T]]] = {}
    for each in counted:
        if each.use == "temporary" and each.born < each.dies:
            dying.setdefault((each.dies, each.shape.bytes), []).append(each)
    for each in counted:
        if (alike := dying.get((each.born, each.shape.bytes))) and may_replace(each):
            alike.pop().dies -= 1
    changes = [0] * (max((each.dies for each in counted), default=0) + 2)
    for each in counted:
        changes[each.born] += each.shape.bytes
        changes[each.dies + 1] -= each.shape.bytes
    totals = list(itertools.accumulate(changes))
    peak = totals.index(max(totals))
    return [each for each in counted if each.born <= peak <= each.dies]


def of_module(module: Module, needed_bytes: int) -> list[Buffer[Node]]:
    """XLA may put temporaries where a result is yet to come. Its own figure shows if it did."""

    def may_replace(buffer: Buffer[Node]) -> bool:
        nodes = [buffer.writer, *module.inside(buffer.writer)]
        return not any(node.opcode in _READ_OUT_OF_STEP for node in nodes)

    alive = at_peak(buffers := _Walk(module).buffers, may_replace)
    peak = max((each.born for each in alive), default=0)
    excess = sum(each.shape.bytes for each in alive) - needed_bytes
    for each in alive:
        if needed_bytes and peak in each.vacant and each.shape.bytes < 2 * excess:
            each.is_counted, excess = False, excess - each.shape.bytes
    for each in (each for each in buffers if each.use == "result" and each.born > peak):
        if each.is_counted and 0 < each.shape.bytes < -2 * excess:
            alive.append(each)
            excess += each.shape.bytes
    return [each for each in alive if each.is_counted]


class _Walk:
    """A value is a buffer, or a list of values. A loop's body counts once."""

    def __init__(self, module: Module) -> None:
        self._module, self._now = module, 0
        self.buffers: list[Buffer[Node]] = []
        results = list(_leaves(self._run(module.entry, None)))
        given = {int(b.writer.arguments): b for b in self.buffers if b.use == "argument"}
        for position, buffer in enumerate(results):
            if argument := given.get(module.donated.get(position, -1)):
                argument.vacant = range(argument.dies + 1, buffer.born)
            buffer.use = "argument" if buffer.use == "argument" else "result"
            buffer.is_counted &= buffer.use == "argument" or position not in module.donated
        for buffer in self.buffers:
            buffer.dies = buffer.dies if buffer.use == "temporary" else self._now

    def _run(self, computation: str, given: list[Any] | None) -> Any:
        values: dict[Node, Any] = {}
        for node in self._module.computations[computation]:
            operands = [values[each] for each in node.operands]
            if node.opcode == "parameter" and given is not None:
                values[node] = given[int(node.arguments)]
                continue
            values[node] = self._value_of(node, operands)
            if node.opcode not in ("tuple", "get-tuple-element", *_VIEWS):
                for buffer in _leaves(operands):
                    buffer.dies, buffer.last_reader = self._now, node
        return values[self._module.roots[computation]]

    def _value_of(self, node: Node, operands: list[Any]) -> Any:
        if node.opcode == "tuple":
            return operands
        if node.opcode == "get-tuple-element":
            return operands[0][node.number("index")]
        if node.opcode in _VIEWS and isinstance(node.type, Shape) == isinstance(
            operands[0], Buffer
        ):
            return operands[0]
        self._now += 1
        if node.opcode == "call":
            return self._run(node.called[0], operands)
        if node.opcode == "conditional":
            branches = [self._run(name, [x]) for name, x in zip(node.called, operands[1:])]
            return self._merged(branches[0], branches[1:])
        if node.opcode == "while":
            start = self._now
            body = next(n for n in node.called if self._module.roots[n].type == node.type)
            return self._merged(operands[0], [self._run(body, operands)], start)
        if node.opcode == "sort":
            for buffer in (each for each in _leaves(operands) if each.use != "argument"):
                buffer.writer = node
            return operands[0] if isinstance(node.type, Shape) else operands
        if (target := self._updated(node)) is not None and isinstance(operands[target], Buffer):
            if operands[target].use != "argument":
                operands[target].writer = node
            return operands[target]
        return self._new(node, node.type)

    def _merged(self, value: Any, others: list[Any], since: int = 0) -> Any:
        """What a body returns is written where its loop's carry, or the first branch's, lies."""
        own = set(_leaves(value))
        for buffer in _leaves(others):
            buffer.is_counted &= buffer in own or buffer.born <= since or buffer.use == "argument"
        return value

    def _updated(self, node: Node) -> int | None:
        """The operand that it changes in place, if it does."""
        if node.opcode in _IN_PLACE:
            return 0
        if (inner := self._module.roots.get(node.instruction.calls or "")) is None:
            return None
        is_in_place = False
        while inner.opcode in ("bitcast", *_IN_PLACE):
            is_in_place |= inner.opcode in _IN_PLACE
            inner = inner.operands[0]
        return int(inner.arguments) if is_in_place and inner.opcode == "parameter" else None

    def _new(self, node: Node, kind: Type) -> Any:
        if not isinstance(kind, Shape):
            return [self._new(node, each) for each in kind]
        is_given = node.opcode == "parameter"
        buffer = Buffer(kind, node, 0 if is_given else self._now, self._now)
        buffer.use = "argument" if is_given else "temporary"
        buffer.is_counted = node.opcode != "constant" and not node.opcode.endswith("-start")
        self.buffers.append(buffer)
        return buffer


def _leaves(value: Any) -> Iterator[Buffer[Node]]:
    if isinstance(value, Buffer):
        yield value
    else:
        for each in value:
            yield from _leaves(each)
