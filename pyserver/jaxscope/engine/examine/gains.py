"""Finite gradients that blow up or vanish, and the line that is responsible.

Each cotangent carries the path that contributed most to it, and how much each op on that path
multiplied it. A large gradient is not yet a fault: a loss scale or a choice of units makes one too.
So it must also be large for its variable, that is, gradient times value must dwarf the loss.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.examine.interpreter import Cell, Interpreter
from jaxscope.engine.examine.statistics import Observation, Tally
from jaxscope.engine.ir.places import Place, phase_of
from jaxscope.engine.ir.program import Atom, Const, Op, Program, is_inexact, is_small
from jaxscope.engine.ir.running import Runner
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.taps.tap import Tap

BLOWUP = 1e6
VANISH = 1e-10

# Of two operands, one is the cotangent. Elsewhere all are, and the largest counts.
_PRODUCTS = {"mul", "div", "dot_general", "conv_general_dilated", "triangular_solve"}


@dataclass(frozen=True, slots=True)
class Path:
    size: float
    """The cotangent's largest element."""
    hops: int = 0
    op: Op | None = None
    log_gain: float = 0.0
    iterations: tuple[int, ...] = ()
    previous: "Path | None" = None
    caller: Place | None = None

    def steps(self) -> list["Path"]:
        steps, path = [], self
        while path and path.op:
            steps.append(path)
            path = path.previous
        return steps[::-1]


@dataclass(frozen=True)
class Suspect:
    code: Literal["blowup", "vanish"]
    tap: Tap
    size: float


def find_suspects(
    observations: Sequence[Observation], magnitude: Callable[[Tap], float | None]
) -> list[Suspect]:
    """The differentiated function's parameters whose gradients are out of all proportion."""
    gradients = [(tap, tally) for tap, is_gradient, tally in observations if is_gradient]
    parameters = parameters_of(observations)
    if not parameters or any(tally.nan or tally.inf for _, tally in gradients):
        return []
    outermost = parameters[0][0].binding.activation
    sizes = {tap: tally.largest for tap, tally in parameters}
    # The gradient of what that function returns, times its value, is the scale of the loss.
    returned = [
        (tally.largest, magnitude(tap) or 0.0)
        for tap, tally in gradients
        if tap.binding.activation == outermost and tap.binding.variable.site.role == "return"
    ]
    loss = max((gradient * value for gradient, value in returned), default=0.0)
    leverage = {tap: size * (magnitude(tap) or 1.0) for tap, size in sizes.items()}
    largest, smallest = (
        max(leverage, key=leverage.__getitem__),
        min(leverage, key=leverage.__getitem__),
    )
    if sizes[largest] >= BLOWUP and leverage[largest] >= BLOWUP / 10 * loss:
        return [Suspect("blowup", largest, sizes[largest])]
    if (
        leverage[smallest] < VANISH * max(leverage[largest], loss)
        and sizes[smallest] < VANISH * 100
    ):
        return [Suspect("vanish", smallest, sizes[smallest])]
    return []


def parameters_of(observations: Sequence[Observation]) -> list[tuple[Tap, Tally]]:
    """The gradients of the differentiated function's own parameters."""
    parameters = [
        (tap, tally)
        for tap, is_gradient, tally in observations
        if is_gradient and tap.binding.variable.site.role == "parameter"
    ]
    outermost = min((tap.binding.activation for tap, _ in parameters), default=None)
    return [pair for pair in parameters if pair[0].binding.activation == outermost]


def path_to(
    tap: Tap, program: Program, arguments: Sequence[Any], call: CallInfo, runner: Runner
) -> Path | None:
    """The path by which the cotangent came to `tap`."""
    tracker = GainTracker(tap, call, runner)
    tracker.run(program, [Cell(value) for value in arguments])
    return tracker.found


class GainTracker(Interpreter[Path]):
    def __init__(self, tap: Tap, call: CallInfo, runner: Runner) -> None:
        super().__init__(runner.permit)
        self._tap, self._caller = tap, call.caller
        self._outer = call.stack
        self._is_backward: dict[Op, bool] = {}
        self.found: Path | None = None

    def observation(self, op: Op, inputs: list[Cell[Path]]) -> None:
        if op.params["tap"] is self._tap and op.params["is_gradient"]:
            self.found = self.stack(inputs)

    def stack(self, cells: Sequence[Cell[Path]]) -> Path | None:
        paths = [cell.extra for cell in cells if cell.extra]
        return max(paths, key=lambda path: (path.size, path.hops), default=None)

    def track(self, op: Op, inputs: list[Cell[Path]], outputs: list[Any]) -> list[Cell[Path]]:
        if op not in self._is_backward:
            self._is_backward[op] = (
                phase_of(self._outer + op.place.full_stack, op.name).pass_ == "backward"
            )
        if not self._is_backward[op]:
            return [Cell(output) for output in outputs]
        paths = [cell.extra for cell in inputs if cell.extra]
        source = (
            max(paths, key=lambda path: path.hops)
            if paths and op.name in _PRODUCTS
            else self.stack(inputs)
        )
        if source is None and any(_is_seed(atom) for atom in op.inputs):
            source = Path(1.0)
        return [
            Cell(y, self._extend(source, op, y) if is_inexact(y) and y.size else None)
            for y in outputs
        ]

    def _extend(self, source: Path | None, op: Op, output: Any) -> Path:
        size = largest(output)
        if source is None:
            return Path(size)
        gain = (
            math.log(size) - math.log(source.size)
            if 0 < size < math.inf and 0 < source.size < math.inf
            else 0.0
        )
        return Path(size, source.hops + 1, op, gain, tuple(self.iterations), source, self._caller)


def largest(array: Any) -> float:
    if is_small(array) and getattr(array, "is_fully_addressable", True):
        return float(np.abs(np.asarray(array)).max(initial=0))
    return float(_largest_on_device(array))


_largest_on_device = jax.jit(lambda x: jnp.abs(x).max())


def _is_seed(atom: Atom) -> bool:
    """The 1 with which `grad` begins."""
    return isinstance(atom, Const) and np.ndim(atom.value) == 0 and atom.value == 1
