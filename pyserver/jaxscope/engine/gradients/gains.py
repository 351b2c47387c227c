"""Finite gradients that blow up or vanish, and the line that is responsible.

Each cotangent carries the path that contributed most to it, and how much each op on that path
multiplied it. A large gradient is not yet a fault: a loss scale or a choice of units makes one too.
So it must also be large for its variable, that is, gradient times value must dwarf the loss.
Failing that, one operation must show the fault itself: a pole, or a saturated unit (`slopes.py`).
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine.gradients import slopes
from jaxscope.engine.ir.places import Phase, Place, phase_of
from jaxscope.engine.ir.program import Atom, Const, Op, Program, is_inexact, is_small
from jaxscope.engine.ir.rewrite import EagerRule, rewrite
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.taps.measurements import Observation
from jaxscope.engine.taps.summaries import PartialSummary
from jaxscope.engine.taps.tap import Tap

BLOWUP = 1e6
VANISH = 1e-10
SATURATED = 1e-8

_FAIR = 1e-6
_STEEP = math.log(10)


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
    log_excess: float = 0.0
    """The part of the gain that comes of being near a pole."""
    unit: str | None = None
    """The saturating unit, if `op` is of its derivative."""
    pull: float = 0.0
    """Then, `Ends.pull` of the cotangent that `op` was given."""

    def steps(self) -> list["Path"]:
        steps, path = [], self
        while path and path.op:
            steps.append(path)
            path = path.previous
        return steps[::-1]


@dataclass(frozen=True)
class Suspect:
    code: Literal["blowup", "vanish"]
    sizes: dict[Tap, float]
    """Of the gradients, the worst first."""
    is_extreme: bool
    """Whether the worst is so far out that any line may be blamed for it."""
    loss: float
    others: frozenset[Tap] = frozenset()
    """The parameters whose gradients are of a fair size."""
    zeros: frozenset[Tap] = frozenset()
    """The parameters that are all zero."""

    @property
    def tap(self) -> Tap:
        return next(iter(self.sizes))

    @property
    def size(self) -> float:
        return self.sizes[self.tap]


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
    scale, suspects = max(leverage[largest], loss), []
    if sizes[largest] >= BLOWUP:
        is_extreme = leverage[largest] >= BLOWUP / 10 * loss
        if is_extreme or sizes[largest] >= BLOWUP * _loss_scale(gradients):
            suspects.append(Suspect("blowup", {largest: sizes[largest]}, is_extreme, loss))
        if is_extreme:
            return suspects
    faint = {
        tap: sizes[tap]
        for tap in sorted(sizes, key=leverage.__getitem__)
        if leverage[tap] < SATURATED * scale and sizes[tap] < SATURATED * 100
    }
    if faint:
        is_extreme = leverage[smallest] < VANISH * scale and sizes[smallest] < VANISH * 100
        others = frozenset(tap for tap in sizes if leverage[tap] > _FAIR * scale)
        zeros = frozenset(tap for tap in sizes if magnitude(tap) == 0)
        suspects.append(Suspect("vanish", faint, is_extreme, loss or scale, others, zeros))
    return suspects


def _loss_scale(gradients: Sequence[tuple[Tap, PartialSummary]]) -> float:
    """It shows as the gradient of the unscaled loss, which is one number, and a power of two."""
    numbers = (
        tally.largest
        for tap, tally in gradients
        if tally.finite == 1 and tap.binding.variable.site.role != "parameter"
    )
    return max([1.0, *(number for number in numbers if math.frexp(number)[0] == 0.5)])


def may_be_one_op(suspect: Suspect, program: Program, call: CallInfo) -> bool:
    """Whether the program has an operation that could account for it alone."""
    if suspect.code == "blowup":
        return any(slopes.may_have_pole(op, call) for op in program.walk())
    return slopes.may_be_starved(program, call, suspect.sizes, suspect.others, suspect.zeros)


def parameters_of(observations: Sequence[Observation]) -> list[tuple[Tap, PartialSummary]]:
    """The gradients of the differentiated function's own parameters."""
    parameters = [
        (tap, tally)
        for tap, is_gradient, tally in observations
        if is_gradient and tap.binding.variable.site.role == "parameter"
    ]
    outermost = min((tap.binding.activation for tap, _ in parameters), default=None)
    return [pair for pair in parameters if pair[0].binding.activation == outermost]


def paths_to(
    taps: Collection[Tap],
    program: Program,
    arguments: Sequence[ArrayLike],
    call: CallInfo,
    runner: Runner,
) -> dict[Tap, Path]:
    """The path by which the cotangent came to each."""
    tracker = _PathTracker(taps, call, runner)
    rewrite(program, arguments, tracker)
    return tracker.found


def paths_through(
    program: Program,
    arguments: Sequence[ArrayLike],
    paths: Sequence[Path | None],
    call: CallInfo,
    runner: Runner,
) -> list[Path | None]:
    """The path of each result, given that of each argument. Only a cotangent has one."""
    given = [_with_path(*pair) for pair in zip(arguments, paths)]
    results, _ = rewrite(program, given, _PathTracker((), call, runner))
    return [_path_of(result) for result in results]


def strongest(paths: Iterable[Path | None]) -> Path | None:
    return max(filter(None, paths), key=lambda path: (path.size, path.hops), default=None)


@dataclass(frozen=True, slots=True)
class _Cotangent:
    array: Any
    path: Path


def _with_path(array: object, path: Path | None) -> object:
    return array if path is None else _Cotangent(array, path)


def _path_of(value: object) -> Path | None:
    return value.path if isinstance(value, _Cotangent) else None


class _PathTracker(EagerRule):
    """Each array of the backward pass is a `_Cotangent`."""

    def __init__(self, taps: Collection[Tap], call: CallInfo, runner: Runner) -> None:
        super().__init__(runner.permit)
        self._taps, self._call = taps, call
        self._phases: dict[Op, Phase] = {}
        self._units: dict[Op, str | None] = {}
        self._ends = slopes.Ends()
        self.found: dict[Tap, Path] = {}

    def array(self, value: object) -> Any:
        return value.array if isinstance(value, _Cotangent) else value

    def take(self, value: object, index: int) -> object:
        return _with_path(super().take(self.array(value), index), _path_of(value))

    def stack(self, values: Sequence[object]) -> object:
        stacked = super().stack([self.array(value) for value in values])
        return _with_path(stacked, strongest(map(_path_of, values)))

    def keep_finished(self, running: np.ndarray, old: object, new: object) -> object:
        kept = super().keep_finished(running, self.array(old), self.array(new))
        path = strongest(map(_path_of, (old, new)))
        return _with_path(kept, path and replace(path, size=largest(kept)))

    def observe(self, op: Op, inputs: list[object]) -> None:
        is_wanted = op.params["tap"] in self._taps and op.params["is_gradient"]
        if is_wanted and (path := strongest(map(_path_of, inputs))):
            self.found[op.params["tap"]] = path

    def apply(self, op: Op, inputs: list[object]) -> list[object]:
        if op not in self._phases:
            self._phases[op] = phase_of(self._call.stack + op.place.full_stack, op.name)
            self._units[op] = slopes.unit_of(op, self._call)
        arrays = [self.array(value) for value in inputs]
        outputs = super().apply(op, arrays)
        self._ends.note(op, arrays, outputs)
        if self._phases[op].pass_ != "backward":
            return outputs
        paths = [path for value in inputs if (path := _path_of(value))]
        source = (
            max(paths, key=lambda path: path.hops)
            if paths and op.name in slopes.PRODUCTS
            else strongest(paths)
        )
        if source is None and any(_is_seed(atom) for atom in op.inputs):
            source = Path(1.0)
        return [
            _Cotangent(y, self._extend(source, op, inputs, y)) if is_inexact(y) and y.size else y
            for y in outputs
        ]

    def _extend(self, source: Path | None, op: Op, inputs: list[object], output: jax.Array) -> Path:
        size = largest(output)
        if source is None:
            return Path(size)
        gain = (
            math.log(size) - math.log(source.size)
            if 0 < size < math.inf and 0 < source.size < math.inf
            else 0.0
        )
        path = Path(
            size, source.hops + 1, op, gain, tuple(self.iterations), source, self._call.caller
        )
        cotangents = [self.array(x) for x in inputs if _path_of(x) is source]
        factors = [
            (self.array(x), atom) for x, atom in zip(inputs, op.inputs) if _path_of(x) is not source
        ]
        if unit := self._units[op]:
            is_product = op.name == "mul" and cotangents and factors
            pull = self._ends.pull(unit, cotangents[0], *factors[0]) if is_product else 0.0
            return replace(path, unit=unit, pull=pull)
        if gain > _STEEP and factors and slopes.may_have_pole(op, self._call):
            excess = slopes.log_excess(factors[0][0], output, op.name == "div")
            return replace(path, log_excess=max(min(gain, excess), 0))
        return path


def largest(array: jax.Array | np.ndarray) -> float:
    if is_small(array) and getattr(array, "is_fully_addressable", True):
        return float(np.abs(np.asarray(array)).max(initial=0))
    return float(_largest_on_device(array))


_largest_on_device = jax.jit(lambda x: jnp.abs(x).max())


def _is_seed(atom: Atom) -> bool:
    """The 1 with which `grad` begins."""
    return isinstance(atom, Const) and np.ndim(atom.value) == 0 and atom.value == 1
