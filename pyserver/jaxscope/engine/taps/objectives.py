"""The losses that a program differentiates, each with its parameters."""

from collections import defaultdict
from dataclasses import dataclass

from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import OBSERVATION, Atom, Op, Program
from jaxscope.engine.taps import parameters
from jaxscope.engine.taps.tap import Tap


@dataclass(frozen=True, eq=False)
class Objective:
    """One execution of a function of the user's that is differentiated, and gives a number."""

    loss: Op
    parameters: dict[Tap, Op]
    """These, like `loss`, are observations of values."""
    gradients: dict[Tap, Op]
    """Of those parameters that the backward pass reaches."""

    @property
    def loss_tap(self) -> Tap:
        return self.loss.params["tap"]

    def updates(self, flow: Flow) -> dict[Tap, Op]:
        """For each parameter, the last op that adds to it something made from a gradient."""
        learnt = flow.forward(x for op in self.gradients.values() for x in op.inputs)
        order, found = {op: position for position, op in enumerate(flow.around)}, {}
        for tap in self.gradients:
            sums = sums_with(self.parameters[tap].inputs[0], flow)
            if sums := [op for op in sums if op.outputs[0] in learnt]:
                found[tap] = max(sums, key=order.__getitem__)
        return found


def sums_with(parameter: Atom, flow: Flow) -> list[Op]:
    """The ops outside the model that add something to it."""
    casts = flow.forward(
        parameters.outwards(parameter), lambda op, _: op.name == "convert_element_type"
    )
    return [
        op
        for op, x in flow.users_of(casts)
        if op.name in ("add", "sub") and op.outputs[0].aval.shape == x.aval.shape
        if not phase_of(op.place.full_stack, op.name).differentiated
    ]


def find(program: Program) -> list[Objective]:
    if Objective not in program.compiled:
        program.compiled[Objective] = _find(program)
    return program.compiled[Objective]


def _find(program: Program) -> list[Objective]:
    observed: tuple[dict[Tap, Op], dict[Tap, Op]] = {}, {}
    for op in program.walk():
        if op.name == OBSERVATION:
            observed[op.params["is_gradient"]].setdefault(op.params["tap"], op)
    values, gradients = observed
    # A function that was traced first, and differentiated later, saw no tangent.
    late = {t.binding for t in parameters.among(gradients) if not t.has_tangent}
    arguments: dict[int, dict[Tap, Op]] = defaultdict(dict)
    losses: dict[int, Op] = {}
    for tap, op in values.items():
        binding = tap.binding
        is_direct = binding.is_differentiated_argument and tap.has_tangent
        if tap.is_inexact and (is_direct or binding in late):
            arguments[binding.activation][tap] = op
        is_first = binding.variable.site.role == "return" and tap.position == 0
        if is_first and tap.is_inexact and tap.size == 1:
            losses[binding.activation] = op
    return [
        Objective(losses[key], own, {tap: gradients[tap] for tap in own if tap in gradients})
        for key, own in arguments.items()
        if key in losses
    ]
