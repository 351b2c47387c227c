"""The lanes of a `vmap`, such as seeds, in which a loop gives NaN. One of them is blamed."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.places import lane_axis
from jaxscope.engine.ir.program import Atom, Op, Var
from jaxscope.engine.jax_internals import isolation
from jaxscope.engine.nans.origins import Birth, Tagged

if TYPE_CHECKING:
    from jaxscope.engine.nans.blame import Blamer

_MAX_RESULTS = 4


def note(blamer: "Blamer", loop: Op, carry: Sequence[Tagged], stacked: Sequence[Tagged]) -> None:
    births = blamer.origins.births(each.tags for each in (*carry, *stacked))
    births = {b for b in births if b.call is blamer.call and b.iterations}
    results = loop.bodies[-1].outputs
    as_run = [_as_run(blamer, *pair) for pair in zip(loop.outputs[len(carry) :], stacked)]
    real = list(_nans_by_lane(blamer, results[len(carry) :], as_run, births, is_stacked=True))
    rows = real or list(_nans_by_lane(blamer, results[len(carry) :], stacked, births, True))
    ends = [row.any(0) for row in rows]
    ends += [] if real else _nans_by_lane(blamer, results, carry, births, False)
    if len({flags.shape for flags in ends}) != 1:
        return
    spoilt: dict[int, int | None] = dict.fromkeys(np.flatnonzero(np.any(ends, 0)).tolist())
    if rows and not loop.structure.reverse:  # type: ignore
        flags = np.any(rows, 0)
        spoilt |= {lane: int(flags[:, lane].argmax()) for lane in spoilt if flags[:, lane].any()}
    # The finding names one lane anyway.
    for birth in births if len(spoilt) > 1 else ():
        birth.spoilt_lanes = spoilt, ends[0].size


def _as_run(blamer: "Blamer", stacked: Var, again: Tagged) -> Tagged:
    """With the program's own array, if the call returned it. `vmap` puts the lanes first there."""
    for atom, value in blamer.as_run.items() if again.tags else ():
        op = atom.op if isinstance(atom, Var) else None
        if op and op.name == "transpose" and op.inputs[0] is stacked:
            order = tuple(np.argsort(op.params["permutation"]).tolist())
            with isolation.ours():
                return Tagged(value.transpose(order), again.tags)
    return Tagged(None)


def _nans_by_lane(
    blamer: "Blamer",
    atoms: Sequence[Atom],
    values: Sequence[Tagged],
    births: set[Birth],
    is_stacked: bool,
) -> Iterator[np.ndarray]:
    """Of a few results whose NaNs are all from `births`. A stacked one keeps its first axis."""
    found = 0
    for atom, each in zip(atoms, values):
        if not (isinstance(atom, Var) and atom.op and each.tags and each.tags.has_nan):
            continue
        own = {blamer.origins.trail(tag).birth for tag in each.tags.firsts}
        axis = lane_axis(atom.op.place.full_stack, atom.aval.shape)
        if own <= births and axis is not None and found < _MAX_RESULTS:
            found += 1
            kept = (0, axis + 1) if is_stacked else (axis,)
            others = tuple(n for n in range(each.value.ndim) if n not in kept)
            yield blamer.runner.launch(
                atom.op.compiled,
                ("NaN lanes", others),
                lambda x, others=others: ((), jnp.isnan(x).any(others), None),
                each.value,
                is_brief=True,
            )[1]
