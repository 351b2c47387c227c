"""What is compared in a program: its variables, their gradients, and its results."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import jax
import numpy as np

from jaxscope.engine.ir.flow import MOVES, Flow, carries_data, maker
from jaxscope.engine.ir.places import Shards
from jaxscope.engine.ir.program import (
    OBSERVATION,
    Atom,
    Op,
    Program,
    Var,
    is_float,
    is_inexact,
    shape_dtype,
)
from jaxscope.engine.ir.roundings import epsilon
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.taps.tap import Tap

Kind = Literal["value", "gradient", "result", "update", "step"]
"""An update is a result less the argument that it replaces. A step is an op's unnamed result."""

_LONG_WHILE = 100


@dataclass(eq=False)
class Probe:
    kind: Kind
    op: Op
    """An observation."""
    loops: tuple[Op, ...]
    """Those around it, outermost first."""
    positions: tuple[float, ...]
    """Of each of those, and then of itself, in the order of execution."""
    path: str = ""
    """Of a result or its update."""
    sum: Op | None = None
    """What made an update."""
    repeat: int = 0
    """Among those of the same variable and leaf."""
    source: "Probe" = field(init=False)
    """The first that observes the same array, and is recorded for both."""

    @property
    def tap(self) -> Tap | None:
        return self.op.params["tap"]

    @property
    def executions(self) -> int | None:
        """At most, unless a `while_loop` decides."""
        is_counted = not any(loop.is_while for loop in self.loops)
        return math.prod(loop.length for loop in self.loops) if is_counted else None

    @cached_property
    def is_on_each_device(self) -> bool:
        return any(isinstance(entry, Shards) for entry in self.op.place.full_stack)

    def clock(self, iterations: Sequence[int]) -> tuple[float, ...]:
        """It sorts by when it ran."""
        turns = (-n if loop.structure.reverse else n for loop, n in zip(self.loops, iterations))  # type: ignore
        return (*(x for pair in zip(self.positions, turns) for x in pair), self.positions[-1])


class Probes:
    def __init__(
        self,
        program: Program,
        paths: Sequence[str],
        is_wanted: Callable[[Probe], bool],
        has_step: Callable[[Op], bool] = lambda _: False,
    ) -> None:
        """It adds observations to `program`. `paths` are those of its results."""
        self._added: dict[Op, tuple[Kind, str]] = {}
        self._sums: dict[Op, Op] = {}
        self._add_steps(program, has_step)
        flow = Flow(program)
        for path, result in zip(paths, program.outputs):
            program.ops.append(self._observing(program, [result], "result", path))
            if update := _update_of(result, program, flow):
                program.ops.append(self._observing(program, [result, update[0]], "update", path))
                self._sums[program.ops[-1]] = update[1]
        self.program = program.without_callbacks()
        self.flow = Flow(self.program)
        self.listed: list[Probe] = []
        self._on: dict[Atom, list[Probe]] = defaultdict(list)
        sources: dict[object, Probe] = {}
        repeats: Counter[object] = Counter()
        found = sorted(self._find(self.program, (), ()), key=lambda probe: probe.positions)
        for probe in filter(is_wanted, found):
            tap, key = probe.tap, (probe.kind == "update", probe.loops, *probe.op.inputs)
            is_given = key in sources or probe.op.inputs[0] in self.program.inputs
            if (
                tap
                and probe.kind == "value"
                and tap.binding.variable.site.role == "parameter"
                and is_given
            ):
                continue
            probe.source, own = (
                sources.setdefault(key, probe),
                tap and (tap.binding.variable, tap.path, probe.kind),
            )
            probe.repeat = repeats[own]
            repeats[own] += 1
            self.listed.append(probe)
            for atom in probe.op.inputs if tap else ():
                self._on[atom].append(probe)

    def _add_steps(self, program: Program, has_step: Callable[[Op], bool]) -> None:
        ops = []
        for op in program.ops:
            ops.append(op)
            for body in op.bodies:
                self._add_steps(body, has_step)
            if op.outputs and has_step(op):
                ops += [self._observing(program, [y], "step", "") for y in op.outputs]
        program.ops = ops

    def _observing(self, program: Program, atoms: list[Atom], kind: Kind, path: str) -> Op:
        made = maker(atoms[0]) or program.ops[-1]
        params = {"tap": None, "is_gradient": True, "lanes": [()] * len(atoms)}
        op = Op(OBSERVATION, None, params, atoms, [], made.place)
        self._added[op] = kind, path
        return op

    def _find(
        self, program: Program, loops: tuple[Op, ...], positions: tuple[float, ...]
    ) -> Iterator[Probe]:
        ops = list(program.with_branches())
        index = {op: position for position, op in enumerate(ops)}
        for op in ops:
            if isinstance(op.structure, Loop) and op.structure.length != 0 and op.bodies:
                yield from self._find(op.bodies[-1], (*loops, op), (*positions, index[op]))
            elif op.name == OBSERVATION and _has_numbers(op.inputs[0]):
                kind, path = self._added.get(
                    op, ("gradient" if op.params["is_gradient"] else "value", "")
                )
                # A gradient is observed at the end of its jaxpr, long after its last term is made.
                made = max(index.get(maker(x), -1) for x in op.inputs)  # type: ignore
                position = made + index[op] / len(ops) if kind == "gradient" else index[op]
                yield Probe(kind, op, loops, (*positions, position), path, self._sums.get(op))

    def inputs_of(self, probe: Probe) -> list[Probe]:
        """The nearest variables and gradients that it is computed from."""

        def are_before(atom: Atom) -> list[Probe]:
            others = self._on.get(atom, [])
            return others[: others.index(probe)] if probe in others else others

        atoms = self.flow.backward(
            (probe.sum or probe.op).inputs, is_end=lambda atom: bool(are_before(atom))
        )
        return list(dict.fromkeys(each for atom in atoms for each in are_before(atom)))

    def epsilon(self, probe: Probe) -> float:
        """That of the coarsest floats on the way to it."""
        atom = probe.op.inputs[0]
        own = epsilon(atom.aval.dtype if is_inexact(atom.aval) else np.float32)
        return max([own, *(size for size, reached in self._coarse.items() if atom in reached)])

    def steps_before(self, probe: Probe) -> int:
        """The iterations of the longest loop that it comes from."""
        atom = probe.op.inputs[0]
        return max((n for n, reached in self._looped.items() if atom in reached), default=1)

    @cached_property
    def _coarse(self) -> dict[float, dict[Atom, None]]:
        floats: dict[float, list[Var]] = defaultdict(list)
        made = (y for op in self.program.walk() for y in op.outputs)
        for var in filter(_has_numbers, (*self.program.inputs, *made)):
            if is_inexact(var.aval):
                floats[epsilon(var.aval.dtype)].append(var)
        return {size: self.flow.forward(atoms) for size, atoms in floats.items() if len(floats) > 1}

    @cached_property
    def _looped(self) -> dict[int, dict[Atom, None]]:
        results: dict[int, list[Var]] = defaultdict(list)
        for op in self.program.walk():
            if isinstance(op.structure, Loop):
                results[op.length or _LONG_WHILE] += op.outputs
        return {length: self.flow.forward(atoms) for length, atoms in results.items()}


def _update_of(result: Atom, program: Program, flow: Flow) -> tuple[Var, Op] | None:
    """The argument that it adds to, and the last sum. A small step is lost in the weights' size."""

    def passes(op: Op, atom: Atom) -> bool:
        is_moved = op.name in MOVES and carries_data(op, atom)
        return (is_moved or op.name in ("add", "sub")) and atom.aval.size >= result.aval.size

    if not (_has_numbers(result) and is_float(result.aval)):
        return None
    sources, kind = flow.backward([result], passes), shape_dtype(result.aval)
    given = [x for x in program.inputs if x in sources and shape_dtype(x.aval) == kind]
    sums = [op for op in map(maker, sources) if op and op.name in ("add", "sub")]
    return (given[0], sums[0]) if len(given) == 1 and sums else None


def _has_numbers(atom: Atom) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return dtype is not None and dtype != jax.dtypes.float0 and atom.aval.size > 0
