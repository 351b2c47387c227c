"""How finely a program's variables are measured: by layer, by iteration, and by `vmap` lane."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxscope.engine.ir.places import Place, Shards, phase_of
from jaxscope.engine.ir.program import OBSERVATION, Op, Program
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.ir.upstream import upstream
from jaxscope.engine.jax_internals.core import NameStackEntry
from jaxscope.engine.taps import labels, parameters
from jaxscope.engine.taps.layers import InLayer
from jaxscope.engine.taps.measurements import Instance, Instances
from jaxscope.engine.taps.tap import Tap
from jaxscope.model.values import MAX_INSTANCES

STEPS, LEAD_UP_STEPS = 96, 48
"""So many of a training loop's iterations are measured, and so many more before a fault."""
NEVER = np.iinfo(np.int32).max
"""An iteration that no loop reaches."""

_SHORT_LOOP = 16
_FIRST_STEPS = 8


@dataclass(eq=False)
class StepLoop:
    """One whose iterations are the steps of a timeline."""

    op: Op
    is_training: bool
    """Otherwise nothing in the program is differentiated, and it may be only a part of a step."""
    lanes: int
    """Of the outermost `vmap` around it."""
    first: Op
    """An observation in it."""
    number: int
    """Among the program's."""


@dataclass(eq=False)
class Observed:
    """One observation op, and what its numbers are kept apart by."""

    op: Op
    loops: tuple[Op, ...]
    """Those around it, outermost first."""
    positions: tuple[int, ...]
    """Of each of those, and then of itself, among the ops beside it."""
    stack: tuple[NameStackEntry, ...]
    callers: tuple[InLayer, ...]
    repeat: int | None = 0
    """Among those with the same callers. None for a gradient that could be any of theirs."""
    steps: StepLoop | None = None
    axes: tuple[Op, ...] = ()
    """The loops whose iterations are its instances."""
    _instances: dict[tuple[Op, ...], Instances] = field(default_factory=dict)

    @property
    def tap(self) -> Tap:
        return self.op.params["tap"]

    @property
    def is_gradient(self) -> bool:
        return self.op.params["is_gradient"]

    @cached_property
    def label(self) -> labels.Label:
        return labels.label_of(self.stack)

    def instances(self, axes: tuple[Op, ...]) -> Instances:
        """One for each of these loops' `iterations` together, the last loop's changing first."""
        if axes not in self._instances:
            scopes = labels.scopes_of(self.stack)
            each = (iterations(loop).tolist() if loop in axes else [None] for loop in self.loops)
            self._instances[axes] = Instances(
                self._instance(numbers, scopes) for numbers in itertools.product(*each)
            )
        return self._instances[axes]

    def _instance(self, numbers: tuple[int | None, ...], scopes: str) -> Instance:
        over_layers = self.over_layers
        signs = (-1 if loop.structure.reverse else 1 for loop in self.loops)  # type: ignore
        order = (sign * (number or 0) for sign, number in zip(signs, numbers))
        others = (n for n, is_layer in zip(numbers, over_layers) if n is not None and not is_layer)
        return Instance(
            (self.tap.binding, self.callers, self.repeat),
            tuple(number for number in numbers if number is not None),
            (*itertools.chain(*zip(self.positions, order)), self.positions[-1]),
            self.label.at(numbers),
            scopes,
            (*self.label.passes, *others),
        )

    @property
    def over_layers(self) -> tuple[bool, ...]:
        return (*self.label.over_layers, *[False] * len(self.loops))[: len(self.loops)]


class Layout:
    def __init__(self, program: Program, caller: Place | None) -> None:
        outer = caller.stack if caller else ()
        self.observed = [_observed(*found, outer) for found in _observations(program, (), ())]
        self.parameters = parameters.find(program)
        self.step_loops = self._find_step_loops(program, outer)
        self._number_repeats()
        executions = {(o.tap.binding, o.callers, o.repeat or 0) for o in self.observed}
        passes = Counter(binding.variable for binding, _, _ in executions)
        for each in self.observed:
            each.axes = _axes(each, passes[each.tap.binding.variable])

    def _find_step_loops(self, program: Program, outer: Sequence[NameStackEntry]) -> list[StepLoop]:
        inside: dict[Op | None, list[Observed]] = {}
        for each in self.observed:
            inside.setdefault(each.loops[0] if each.loops else None, []).append(each)
        has_gradients = any(each.is_gradient for each in self.observed)
        # A sampler's or a solver's loop may differentiate too, in the midst of a step.
        if any(each.is_gradient for each in inside.pop(None, ())):
            return []
        found = []
        for op, observed in inside.items():
            assert op
            if phase_of((*outer, *op.place.full_stack), op.name).differentiated:
                continue
            is_long = op.is_while or op.length > _SHORT_LOOP
            is_over_layers = any(each.over_layers[0] for each in observed)
            is_training = self._trains(op)
            if is_training or (is_long and not has_gradients and not is_over_layers):
                loop = StepLoop(op, is_training, _lanes(observed), observed[0].op, len(found))
                found.append(loop)
                for each in observed:
                    each.steps = loop
        return found

    def _trains(self, loop: Op) -> bool:
        """Whether it carries what it differentiates, as a loop over microbatches does not."""
        carried = {var for var in loop.bodies[-1].inputs if var.carried}
        inside = set(loop.bodies[-1].walk())
        values = (p.observation for p in self.parameters if p.observation in inside)
        return any(not carried.isdisjoint(upstream(op.inputs)) for op in values)

    def _number_repeats(self) -> None:
        """One statement may use a cached trace many times. Gradients come last first."""
        alike: dict[object, tuple[list[Observed], list[Observed]]] = {}
        for each in self.observed:
            alike.setdefault((each.tap, each.callers), ([], []))[each.is_gradient].append(each)
        for values, gradients in alike.values():
            for number, each in enumerate(values):
                each.repeat = number
            is_matched = len(values) in (0, len(gradients))
            for number, each in enumerate(reversed(gradients)):
                each.repeat = number if is_matched else 0 if len(values) == 1 else None


def iterations(loop: Op) -> np.ndarray:
    """Those that are measured apart as instances."""
    return _spread(loop.length or MAX_INSTANCES, MAX_INSTANCES)


def steps(length: int | None, fault: int | None) -> np.ndarray:
    """Those that are measured apart as steps. There are always as many, filled up with `NEVER`."""
    if length is None:
        chosen = set(range(STEPS))
    elif length <= STEPS:
        chosen = set(range(length))
    else:
        chosen = {*range(_FIRST_STEPS), *_spread(length, STEPS - _FIRST_STEPS).tolist()}
    if fault is not None:
        chosen.update(range(max(fault + 1 - LEAD_UP_STEPS, 0), fault + 1))
    return np.array([*sorted(chosen), *[NEVER] * (STEPS + LEAD_UP_STEPS - len(chosen))], np.int32)


def _spread(length: int, count: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, count)).round().astype(np.int32)


def _observations(
    program: Program, loops: tuple[Op, ...], positions: tuple[int, ...]
) -> Iterator[tuple[Op, tuple[Op, ...], tuple[int, ...]]]:
    """A `while_loop`'s test has none, as nothing that it measures could leave it."""
    for position, op in enumerate(program.with_branches()):
        if op.name == OBSERVATION:
            yield op, loops, (*positions, position)
        elif isinstance(op.structure, Loop) and op.bodies and op.structure.length != 0:
            yield from _observations(op.bodies[-1], (*loops, op), (*positions, position))


def _observed(
    op: Op, loops: tuple[Op, ...], positions: tuple[int, ...], outer: Sequence[NameStackEntry]
) -> Observed:
    """A gradient is observed where the variable is used, but belongs where that was bound."""
    binding = op.params["tap"].binding
    around = tuple(
        itertools.takewhile(
            lambda entry: not (isinstance(entry, InLayer) and entry.trace == binding.trace),
            op.place.stack_with_loops,
        )
    )
    return Observed(
        op, loops, positions, (*outer, *around, *binding.stack), labels.callers_of(around)
    )


def _axes(observed: Observed, passes: int) -> tuple[Op, ...]:
    """All of its loops if there is room. Else those over layers, or failing them the innermost."""
    steps = observed.steps
    is_in_training = bool(steps and steps.is_training)
    loops = [loop for loop in observed.loops if loop.is_while or loop.length > 1]
    if not is_in_training and passes * _size(loops) <= MAX_INSTANCES:
        return tuple(loops)
    layers = itertools.compress(observed.loops, observed.over_layers)
    layers = [loop for loop in layers if not (steps and loop is steps.op)]
    while _size(layers) > MAX_INSTANCES:
        layers.pop()
    return tuple(layers if layers or passes > 1 or is_in_training else loops[-1:])


def _size(loops: Sequence[Op]) -> float:
    return math.prod(loop.length or math.inf for loop in loops)


def _lanes(observed: Sequence[Observed]) -> int:
    """A `vmap` around the loop is the outermost of every observation in it."""
    terms = [pair for o in observed for pair in zip(o.op.inputs, o.op.params["lanes"])]
    is_sharded = any(isinstance(e, Shards) for o in observed for e in o.op.place.full_stack)
    if is_sharded or not all(lanes for _, lanes in terms):
        return 0
    sizes = {atom.aval.shape[lanes[-1]] for atom, lanes in terms if lanes[-1] is not None}
    return sizes.pop() if len(sizes) == 1 else 0
