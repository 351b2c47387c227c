"""One executable, with the line, the pass and the layer of each of its instructions."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.ir.places import InLoop, Place, phase_of, user_span
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.memory import holders, peaks
from jaxscope.engine.memory.hlo import CONTAINERS, Module, Node
from jaxscope.engine.memory.holders import Held
from jaxscope.engine.profile.equations import Equations, without_numbers
from jaxscope.engine.project import Project
from jaxscope.engine.taps.labels import Label, label_of, scopes_of
from jaxscope.engine.watch.records import Function
from jaxscope.source.listings import Line, split_scopes

Pass = Literal["forward", "backward", "recomputed"]

_FREE = (
    "parameter",
    "constant",
    "bitcast",
    "broadcast",
    "reshape",
    "tuple",
    "get-tuple-element",
    "iota",
)
_COSTLY = re.compile(r"exp|log|tanh?$|sine|cosine|power|erf|atan2|.?sqrt|cbrt|gather|scatter")
_COSTLY_TIMES = 8


class Origin(NamedTuple):
    line: Line | None
    """None where only the line that called the program is known."""
    pass_: Pass = "forward"
    label: Label = Label("", (), ())
    loops: tuple[InLoop, ...] = ()
    scopes: tuple[str, ...] = ()

    def layer_at(self, turn: int) -> str:
        """For its instruction's execution of this number, from 0."""
        iterations: list[int | None] = [None] * len(self.loops)
        for position, loop in reversed(list(enumerate(self.loops))):
            if not loop.length:
                break
            turn, index = divmod(turn, loop.length)
            iterations[position] = loop.length - 1 - index if loop.reverse else index
        return self.label.at(iterations)


class Program:
    def __init__(self, executable: Executable, equations: Equations, project: Project) -> None:
        self.executable, self._equations, self._project = executable, equations, project
        self.function: Function = executable.function
        self.text: str = executable.compiled.as_text() or ""
        self.module = Module(self.text, lambda _: None)
        self._origins: dict[Node, Origin | None] = {}
        self._shares: dict[str, dict[Origin, float]] = {}

    @cached_property
    def home(self) -> Line | None:
        """Where its function is defined, if that is the user's."""
        path, line = defined_at(jaxprs.opened(self.function.jaxpr)[0].debug_info)
        return (self._project.display(path), line) if self._project.owner(path) == "user" else None

    def find(self, instruction: str, kernel: str) -> Node | None:
        """A GPU's kernel has its fusion's name, with underscores for dots."""
        node = self.module.nodes.get(instruction)
        is_bundle = node is None or node.opcode in CONTAINERS
        return (is_bundle and kernel and self._by_kernel.get(kernel)) or node

    @cached_property
    def _by_kernel(self) -> dict[str, Node]:
        return {re.sub(r"\W", "_", name): node for name, node in self.module.nodes.items()}

    def shares_of(self, node: Node | None) -> dict[Origin, float]:
        """A fusion's time is split by how many elements each line's instructions compute."""
        if node is None:
            return {Origin(self.home): 1.0}
        if (name := node.instruction.name) not in self._shares:
            weights: Counter[Origin] = Counter()
            for inner in self._fused(node):
                if (weight := _weight(inner)) and (origin := self._origin(inner)):
                    weights[origin] += weight
            near = filter(None, map(self._origin, holders.neighbours(node, self.module, False)))
            weights = weights or Counter([next(near, Origin(self.home))])
            self._shares[name] = {origin: n / weights.total() for origin, n in weights.items()}
        return self._shares[name]

    def _fused(self, node: Node) -> Iterator[Node]:
        for inner in self.module.inside(node) or [node]:
            yield from self._fused(inner) if inner is not node else [node]

    def _origin(self, node: Node) -> Origin | None:
        if node not in self._origins:
            self._origins[node] = self._read(node)
        return self._origins[node]

    def _read(self, node: Node) -> Origin | None:
        place = self.place_of(node)
        if place is None or (span := user_span(place, self._project)) is None:
            return None
        is_rematted = any(entry.name == "rematted_computation" for entry in place.full_stack)
        is_backward = phase_of(place.full_stack, "").pass_ == "backward"
        stack = without_numbers(node.instruction.op_name.partition(";")[0])
        return Origin(
            (span.file, span.line),
            "backward" if is_backward else "recomputed" if is_rematted else "forward",
            _label(place),
            tuple(entry for entry in place.stack_with_loops if isinstance(entry, InLoop)),
            tuple(split_scopes(stack)[:-1]),
        )

    def place_of(self, node: Node) -> Place | None:
        return self._equations.place_of(node.instruction.op_name)

    def held(self, caller: Line) -> list[tuple[Held, Node | None]]:
        """What is alive at its peak, each with the instruction that computed it."""
        found: list[tuple[Held, Node | None]] = []
        for buffer in peaks.of_module(self.module, holders.needed_bytes(self.executable.compiled)):
            if buffer.use == "argument":
                # A library's wrapper has names of its own for them.
                name = holders.argument_name(buffer.writer) if self.home else None
                found.append((Held(self.home or caller, buffer.shape, "argument", name), None))
                continue
            source = holders.source_of(buffer, self.module, lambda node: bool(self._origin(node)))
            origin = source and self._origin(source)
            line = (origin and origin.line) or self.home or caller
            found.append(
                (Held(line, buffer.shape, holders.use_of(buffer, source, self.module)), source)
            )
        return found


def _label(place: Place) -> Label:
    """Outside a model's layers, the named scope or the pass through a Python loop."""
    label = label_of(place.stack_with_loops)
    passes = "loop" * bool(label.passes) + "".join(f"[{number}]" for number in label.passes)
    return label._replace(template=label.template or scopes_of(place.full_stack) or passes)


def _weight(node: Node) -> int:
    if node.opcode in _FREE:
        return 0
    sizes = [node.size, *(operand.size for operand in node.operands)]
    if node.opcode in ("dot", "convolution"):
        # For (m, k) by (k, n), this is m × k × n.
        return max(math.isqrt(math.prod(sizes[:3])), 1)
    size = max(sizes) if node.opcode.startswith("reduce") else node.size
    return max(size, 1) * (_COSTLY_TIMES if _COSTLY.match(node.opcode) else 1)
