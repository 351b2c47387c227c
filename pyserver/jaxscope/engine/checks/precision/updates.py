"""Updates that are too small for their weights, while the loss still has far to fall."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.checks.wording import spell_names
from jaxscope.engine.history.examined import Examined, Steps
from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.program import Op
from jaxscope.engine.ir.roundings import digits, epsilon, widened
from jaxscope.engine.ir.trials import Trial
from jaxscope.engine.taps import parameters
from jaxscope.engine.taps.objectives import Objective
from jaxscope.engine.taps.summaries import FINITE, NORM, SUM, ZEROS
from jaxscope.engine.taps.tap import Tap
from jaxscope.model.spelling import spell_number

_STILL, _MOVE, _LEAST_GAIN = 0.9, 0.01, 0.005
"""So much of a parameter stands still. Moving it by the second would gain the third of the loss."""
_MANY_STEPS, _SHARE_OF_RUN = 20, 0.25
"""A schedule may begin or end at a rate of almost 0."""


@dataclass
class Stall:
    """Of one loss's parameters."""

    last_move: int = 0
    still_steps: set[int] = field(default_factory=set)
    """The first and the last since."""
    found: tuple[Op, dict[str, Any]] | None = None
    is_tried: bool = False

    @property
    def steps(self) -> int:
        return max(self.still_steps) - min(self.still_steps) + 1 if self.still_steps else 0

    @property
    def has_lasted(self) -> bool:
        return self.steps >= max(_MANY_STEPS, _SHARE_OF_RUN * max(self.still_steps, default=0))

    def note(self, objective: Objective, steps: Steps) -> list[Tap]:
        """Returns those that stand still in the last of these steps, unless they have converged."""
        gains, still = np.zeros(len(steps.numbers)), []
        for tap in objective.gradients:
            updates, value, slope = steps.updates(tap), steps.rows(tap), steps.rows(tap, True)
            if updates is not None and value is not None and slope is not None:
                is_still = updates[..., ZEROS].sum(1) >= _STILL * updates[..., FINITE].sum(1)
                is_still &= slope[:, ZEROS] < slope[:, FINITE] / 2
                gains += is_still * _MOVE * value[:, NORM] * slope[:, NORM]
                still += [tap] * bool(is_still[-1])
        loss = steps.rows(objective.loss_tap)
        assert loss is not None
        size = np.abs(loss[:, SUM]) / np.maximum(loss[:, FINITE], 1)
        # A slope that promises more than all of the loss has its minimum nearer than that move.
        is_stalled = (gains > _LEAST_GAIN * size) & (gains < size)
        numbers = np.array(steps.numbers)
        self.last_move = max(self.last_move, numbers[~is_stalled].max(initial=0))
        since = sorted(n for n in {*self.still_steps, *numbers.tolist()} if n > self.last_move)
        self.still_steps = {*since[:1], *since[-1:]}
        return still if is_stalled[-1] else []

    def explain(self, objective: Objective, still: list[Tap], examined: Examined) -> None:
        """They may as well be frozen, or have had their step skipped."""
        self.is_tried, updates = True, objective.updates(Flow.of(examined.program))
        kinds = {
            updates[tap]: list(parameters.outwards(objective.parameters[tap].inputs[0]))[
                -1
            ].aval.dtype
            for tap in still
            if tap in updates
        }
        if not kinds:
            return
        arguments, runner = examined.sample.arguments, examined.runner
        hits = Trial(examined.program, list(kinds), _Absorbed(kinds), arguments, runner).hits
        if names := [tap.name for tap in still if updates.get(tap) in hits]:
            op, hit = next(iter(hits.items()))
            (_, weight, update), kind = hit.facts, np.dtype(kinds[op])
            wider = (
                "float32, and cast them for the forward pass"
                if kind.itemsize < 4
                else "units near 1"
            )
            self.found = (
                op,
                {
                    "message": f"the updates of {spell_names(names)} are rounded away: about "
                    f"{spell_number(update)} on weights of {spell_number(weight)} is past "
                    f"the last of {kind}'s {digits(kind)} digits",
                    "label": "leaves the weights as they were",
                    "help": f"keep the weights in {wider}",
                },
            )


class _Absorbed:
    least_change = None

    def __init__(self, kinds: dict[Op, Any]) -> None:
        self._kinds = kinds

    def facts(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        first, second = (jnp.abs(widened(x)) for x in inputs)
        weight, update = jnp.maximum(first, second), jnp.minimum(first, second)
        is_lost = (update > 0) & (update < epsilon(self._kinds[op]) * weight)
        return [is_lost.mean() > 0.5, weight.mean(), update.mean()]

    def altered(self, op: Op, inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
        return outputs
