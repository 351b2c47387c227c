"""Following non-finite elements through one call, from where they are born to its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxscope.engine.examine.interpreter import Body, Cell, Interpreter
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.places import Phase, locate, phase_of
from jaxscope.engine.ir.program import Const, Op, Program
from jaxscope.engine.nans import flow
from jaxscope.engine.nans.origins import (
    ELEMENT_MASK,
    NO_TAG,
    Birth,
    CallInfo,
    Origins,
    Step,
    Tags,
    Trail,
    first_of_each_trail,
    is_inexact,
    non_finite,
    same_trail,
)
from jaxscope.engine.project import Project
from jaxscope.model.findings import Pass
from jaxscope.model.spelling import spell_type

_KEPT_ELEMENTS = 4096
_KEPT_ARGUMENT_ELEMENTS = 4096
_ITERATIONS_BEFORE_SHORTCUT = 24
_PASSES: tuple[Pass, ...] = ("forward", "tangent", "backward")
# With these the user places a value. They do not compute it.
_PLACING = {None, "where", "select", "select_n", "nan_to_num", "piecewise", "full", "full_like"}


@dataclass
class _Arguments:
    iterations: tuple[int, ...]
    values: dict[str, Any]
    unique: bool
    """The function was called once in this iteration, so its backward pass has these too."""


class Blamer(Interpreter[Tags]):
    def __init__(
        self,
        origins: Origins,
        call: CallInfo,
        project: Project,
        deadline: float,
        on_birth: Callable[[int], None] | None = None,
    ) -> None:
        """With `on_birth`, no iteration is skipped, and it is given a tag from each birth."""
        super().__init__(deadline)
        self.origins, self.call, self.on_birth = origins, call, on_birth
        self._project = project
        self._constants: dict[Const, Cell[Tags]] = {}
        self._arguments: dict[str, _Arguments] = {}

    def constant(self, constant: Const, op: Op | None) -> Cell[Tags]:
        if constant not in self._constants:
            name = "an array that the function closes over" if np.size(constant.value) > 1 else None
            tags = self.origins.given(constant.value, Birth("given", op, self.call, name))
            self._constants[constant] = Cell(constant.value, tags)
        return self._constants[constant]

    def take(self, extra: Tags, index: int) -> Tags | None:
        tags = extra[index, ...]
        return tags if (tags != NO_TAG).any() else None

    def stack(self, cells: Sequence[Cell[Tags]]) -> Tags | None:
        if all(cell.extra is None for cell in cells):
            return None
        clean = np.full(np.shape(cells[0].value), NO_TAG)
        return np.stack([clean if cell.extra is None else cell.extra for cell in cells])

    def loop_body(self, body: Program) -> Body[Tags]:
        return Body(self, body) if self.on_birth else _SkippingBody(self, body)

    def observation(self, op: Op, inputs: list[Cell[Tags]]) -> None:
        tap = op.params["tap"]
        site = tap.binding.variable.site
        if op.params["is_gradient"] or site.role != "parameter":
            return
        function, name, now = (
            site.function.rpartition(".")[2],
            site.name + tap.path,
            tuple(self.iterations),
        )
        seen = self._arguments.get(function)
        if seen is None or seen.iterations != now or name in seen.values:
            seen = self._arguments[function] = _Arguments(
                now, {}, not seen or seen.iterations != now
            )
        small = np.size(inputs[0].value) <= _KEPT_ARGUMENT_ELEMENTS
        seen.values[name] = (inputs[0].value, op.params["lanes"][0]) if small else None

    def track(self, op: Op, inputs: list[Cell[Tags]], outputs: list[Any]) -> list[Cell[Tags]]:
        cells = []
        for position, output in enumerate(outputs):
            host = non_finite(output)
            tags = None if host is None else self._explain(op, inputs, position, host)
            cells.append(Cell(output, tags))
        return cells

    def _explain(self, op: Op, inputs: list[Cell[Tags]], position: int, output: np.ndarray) -> Tags:
        tags = flow.inherit(op, inputs, position, output)
        phase = self.phase(op)
        born = ~np.isfinite(output) & (tags == NO_TAG)
        is_nan = np.isnan(output)
        for tag in first_of_each_trail(tags):
            trail, mask = self.origins.trail(tag), same_trail(tags, tag)
            if trail.birth.kind != "given":
                for nan in (False, True):
                    self._go_on(op, inputs, phase, trail, tags, mask & (is_nan == nan), nan)
            elif not trail.nan:
                self._bear(op, inputs, output, tags, mask & is_nan, "computed", trail.birth)
                if self._is_out_of_support(op):
                    self._bear(op, inputs, output, tags, mask & ~is_nan, "computed", None)
            elif op.name not in flow.MOVES and op.name != "convert_element_type":
                self._bear(op, inputs, output, tags, mask, "data", trail.birth)
            elif self._is_failure_value(op, trail.birth):
                self._bear_unless_passed_on(op, inputs, output, tags, mask)
        self._bear(op, inputs, output, tags, born, "computed", None)
        return tags

    def phase(self, op: Op) -> Phase:
        outer = self.call.stack
        return phase_of(outer + op.place.full_stack, op.name)

    def _go_on(
        self,
        op: Op,
        inputs: list[Cell[Tags]],
        phase: Phase,
        trail: Trail,
        tags: Tags,
        mask: Any,
        nan: bool,
    ) -> None:
        pass_ = _PASSES[max(_PASSES.index(trail.pass_), _PASSES.index(phase.pass_))]
        if (nan == trail.nan and pass_ == trail.pass_) or not mask.any():
            return
        first = np.flatnonzero(mask)[:1]
        operands = tuple(values[0] for values in _operands_at(op, inputs, tags.shape, first))
        kind = "became NaN" if nan and not trail.nan else "entered derivative"
        step = Step(kind, op, self.call, operands, _meets_only_zeros(op, inputs, mask))
        start = self.origins.extend(trail, step, nan, pass_)
        tags[mask] = start + (tags[mask] & ELEMENT_MASK)

    def _is_failure_value(self, op: Op, given: Birth) -> bool:
        """Whether a library chose a NaN of its own making, as its way to report a failure."""
        if op.name != "select_n" or given.name is not None:
            return False
        location = locate(op.place, self.call.caller, self._project)
        return location.library is not None or location.called not in _PLACING

    def _is_out_of_support(self, op: Op) -> bool:
        if op.name != "select_n":
            return False
        location = locate(op.place, self.call.caller, self._project)
        return any("/scipy/stats/" in file for file in location.jax_files)

    def _bear_unless_passed_on(
        self, op: Op, inputs: list[Cell[Tags]], output: np.ndarray, tags: Tags, mask: Any
    ) -> None:
        """`where(isnan(x), nan, x)` only hands on the NaN that `x` had."""
        for cell in inputs[1:]:
            if cell.extra is not None:
                earlier = mask & (cell.extra < tags)
                tags[earlier] = np.broadcast_to(cell.extra, tags.shape)[earlier]
                mask = mask & ~earlier
        self._bear(op, inputs, output, tags, mask, "computed", None)

    def _bear(
        self,
        op: Op,
        inputs: list[Cell[Tags]],
        output: np.ndarray,
        tags: Tags,
        mask: Any,
        kind: Any,
        parent: Birth | None,
    ) -> None:
        elements = np.flatnonzero(mask)
        if not elements.size:
            return
        phase, now = self.phase(op), tuple(self.iterations)
        kept = elements[:_KEPT_ELEMENTS]
        birth = Birth(
            kind, op, self.call, None, parent, now, output.shape, output.dtype, elements.size
        )
        birth.elements, birth.results = kept, output.ravel()[kept]
        birth.operands = _operands_at(op, inputs, output.shape, kept)
        birth.ranges = [] if birth.operands else [_range(cell.value) for cell in inputs[:3]]
        birth.arguments = {
            function: dict(seen.values)
            for function, seen in self._arguments.items()
            if seen.iterations == now and (seen.unique or phase.pass_ != "backward")
        }
        is_nan = np.isnan(output)
        for nan in (False, True):
            chosen = mask & (is_nan == nan)
            if chosen.any():
                start = self.origins.add(Trail(birth, nan, phase.pass_of_birth))
                tags[chosen] = start + np.flatnonzero(chosen)
                if self.on_birth:
                    self.on_birth(start + int(np.flatnonzero(chosen)[0]))


class _SkippingBody(Body[Tags]):
    """Runs compiled, and goes op by op only through the iterations that have something to tell."""

    def __init__(self, interpreter: Blamer, program: Program) -> None:
        super().__init__(interpreter, program)
        self._origins = interpreter.origins
        self._interpreted = 0
        self._template: list[Cell[Tags]] | None = None

    def run(self, inputs: list[Cell[Tags]]) -> list[Cell[Tags]]:
        outputs = rewrite.run_compiled(self.program, [cell.value for cell in inputs])
        if outputs is not None:
            hosts = [non_finite(output) for output in outputs]
            if all(host is None for host in hosts):
                return [Cell(output) for output in outputs]
            if self._template and (alike := tags_alike(self._template, outputs, hosts)):
                self._template = alike
                return alike
        cells = super().run(inputs)
        self._interpreted += 1
        # Once iterations only pass on what they were given, the rest need not be looked into.
        settled = self._interpreted >= _ITERATIONS_BEFORE_SHORTCUT
        self._template = cells if settled and self._births(cells) <= self._births(inputs) else None
        return cells

    def _births(self, cells: list[Cell[Tags]]) -> set[Birth]:
        return self._origins.births(cell.extra for cell in cells)


def tags_alike(
    template: list[Cell[Tags]], outputs: Sequence[Any], hosts: Sequence[np.ndarray | None]
) -> list[Cell[Tags]] | None:
    """Give `outputs` the origins of `template`, unless they show something that it does not."""
    cells = []
    for model, output, host in zip(template, outputs, hosts):
        if host is None:
            cells.append(Cell(output))
            continue
        if model.extra is None:
            return None
        known = np.asarray(model.value)
        if not np.isnan(host).any() and np.isinf(host).sum() > np.isinf(known).sum():
            return None
        tags = np.full(host.shape, NO_TAG)
        for test in (np.isinf, np.isnan):
            now, before = test(host), test(known)
            if now.any():
                if not before.any():
                    return None
                tags[now] = np.where(before, model.extra, model.extra[before].min())[now]
        cells.append(Cell(output, tags))
    return cells


def _operands_at(
    op: Op, inputs: list[Cell[Tags]], shape: tuple[int, ...], elements: Any
) -> list[Any]:
    if op.name not in flow.ELEMENTWISE:
        return []
    return [np.broadcast_to(np.asarray(cell.value), shape).flat[elements] for cell in inputs]


def _meets_only_zeros(op: Op, inputs: list[Cell[Tags]], mask: Any) -> bool:
    zeros = [np.asarray(cell.value) == 0 for cell in inputs if is_inexact(cell.value)]
    if op.name in flow.ELEMENTWISE:
        return any(np.broadcast_to(zero, mask.shape)[mask].all() for zero in zeros)
    # Which elements meet is not known here, so a zero anywhere is given the benefit of the doubt.
    return op.name in flow.MOVES or any(zero.any() for zero in zeros)


def _range(value: Any) -> tuple[str, float, float]:
    spelt = spell_type(value.dtype.name, np.shape(value))
    try:
        host = np.asarray(value)
        host = (np.abs(host) if np.iscomplexobj(host) else host).astype(np.float64)
        return spelt, float(host.min()), float(host.max())
    except (TypeError, ValueError):
        return spelt, np.nan, np.nan
