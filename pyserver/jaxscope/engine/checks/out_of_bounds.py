"""`out-of-bounds`: An index is past an array's end, and the result is used."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxscope.engine.checks import authors
from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.consequences import Consequences
from jaxscope.engine.history.examined import Examined
from jaxscope.engine.ir import indexing, rewrite
from jaxscope.engine.ir.flow import CASTS, MOVES, Flow, carries_data, maker
from jaxscope.engine.ir.places import locate
from jaxscope.engine.ir.program import Atom, Const, Op, Program, is_inexact, is_integer
from jaxscope.engine.ir.trials import shifted
from jaxscope.engine.project import Project
from jaxscope.source.expressions import Expressions

_SEGMENTS = ("segment_sum", "segment_prod", "segment_min", "segment_max")
"""They are documented to drop what is out of range, and padding relies on that."""
_INDEXING = (
    *("rewriting_take", "take", "take_along_axis", "put_along_axis", "index_take", *_SEGMENTS),
    *("get", "set", "add", "subtract", "multiply", "mul", "divide", "power", "min", "max", "apply"),
    *("dynamic_slice", "dynamic_slice_in_dim", "dynamic_index_in_dim", "dynamic_update_slice"),
    *("dynamic_update_slice_in_dim", "dynamic_update_index_in_dim", "scatter", "scatter_add"),
)
_DROP, _CLIP = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.CLIP


class OutOfBounds(Check):
    urgency = 7

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._consequences = Consequences(
            self,
            "an index is out of bounds",
            _InBounds(),
            lambda op, program: is_meant(op, program, self.project),
            lambda op, hit, program: describe(op, hit.facts, program, self.project),
        )
        self._seen: set[Op] = set()

    def ops_in(self, program: Program) -> Iterable[Op]:
        return suspects(program, self.project)

    def measure(self, op: Op, inputs: list[jax.Array], outputs: list[jax.Array]) -> ArrayLike:
        return indexing.excess(op, inputs).max()

    def on_sample(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        if any(_has_cursor(op, examined.program) for op in readings if op not in self._seen):
            examined.others.onsets.wanted.add(examined.sample.function.sites)
        self._seen.update(readings)
        self._consequences.follow_up(examined, readings)

    def restart(self) -> None:
        self._consequences.restart()
        self._seen = set()


def suspects(program: Program, project: Project) -> list[Op]:
    """A float that is filled in is a NaN, which is followed as any other is."""
    return [
        op
        for op in program.walk()
        if indexing.takes_indices(op)
        and not (op.name == "gather" and _drops(op) and is_inexact(op.outputs[0].aval))
        and authors.is_asked_for(op, _INDEXING, project)
    ]


def is_meant(op: Op, program: Program, project: Project) -> bool:
    flow, atoms = Flow.of(program), indexing.index_atoms(op)
    return (
        _chooses_mode(op, project)
        or not authors.is_users_doing(op, atoms, flow, project)
        or _is_checked(atoms, flow)
        or (not indexing.is_read(op) and _is_padded(op, flow))
    )


def _drops(op: Op) -> bool:
    return op.params.get("mode") == _DROP


def _chooses_mode(op: Op, project: Project) -> bool:
    """Only the source can tell, since a mode that is chosen may be the default one."""
    if (frame := authors.written_at(op, project)) is None:
        return True
    span = project.span(*frame)
    calls = Expressions(project.text(span.file)).at(span)
    keywords = (keyword for call in calls if type(call) is ast.Call for keyword in call.keywords)
    return any(keyword.arg in ("mode", "fill_value", None) for keyword in keywords)


def _sources(atoms: Iterable[Atom], flow: Flow) -> dict[Atom, None]:
    """The indices as they were before JAX counted the negative ones from the end."""
    return flow.backward(atoms, lambda op, x: op.name in MOVES and carries_data(op, x))


def _is_checked(atoms: list[Atom], flow: Flow) -> bool:
    """Whether the caller is told which indices are valid, as it is by `checkify` or by a mask."""
    bounds = ("reduce_max", "reduce_min", "add", "concatenate", "stack", *CASTS)
    alike = flow.forward(_sources(atoms, flow), lambda op, _: op.name in bounds)
    tests = [
        op.outputs[0]
        for op, atom in flow.users_of(alike)
        if op.name in ("lt", "le", "gt", "ge") and not isinstance(atom, Const)
    ]
    flags = flow.forward(tests, lambda op, _: all(y.aval.dtype == bool for y in op.outputs))
    return not flow.results.isdisjoint(flags)


def _is_padded(op: Op, flow: Flow) -> bool:
    """Whether some indices are set past the end on purpose, as in `where(keep, i, len(x))`."""
    sources = _sources(indexing.index_atoms(op), flow)
    end = min(axis.size for axis in indexing.axes(op))
    choices = (each for each in map(maker, sources) if each and each.name in ("select_n", "pad"))
    for choice in choices:
        given = [flow.constant(x) for x in choice.inputs if carries_data(choice, x)]
        is_past = {number is not None and number >= end for number in given}
        if len(is_past) == 2 and not _is_normalising(choice):
            return True
    return False


def _is_normalising(op: Op) -> bool:
    """Whether it is JAX's `where(i < 0, i + size, i)`."""
    test = maker(op.inputs[0]) if op.name == "select_n" else None
    if not (test and test.name == "lt"):
        return False
    tested, kept = test.inputs[0], op.inputs[1]
    if isinstance(tested, Const) and isinstance(kept, Const):  # Each use of a literal is its own.
        return np.array_equal(tested.value, kept.value)
    return tested is kept


def _has_cursor(op: Op, program: Program) -> bool:
    """Whether its index comes from integers that the function steps, so may run over late."""
    flow = Flow.of(program)

    def is_counting(op: Op, atom: Atom) -> bool:
        return is_integer(atom.aval) and all(is_integer(y.aval) for y in op.outputs)

    given = flow.backward(indexing.index_atoms(op), is_counting).keys() & program.inputs
    return not flow.results.isdisjoint(flow.forward(given, is_counting).keys() - given)


def facts_of(op: Op, inputs: list[Any]) -> list[Any]:
    """How many are out of bounds, the worst and its place among `axes`, and how many are as bad."""
    given, excess = indexing.indices(op, inputs), indexing.excess(op, inputs)
    worst, each = jnp.argmax(excess), excess.max(-1)
    as_bad = jnp.sum(each == each.max())
    return [jnp.sum(each > 0), given.ravel()[worst], worst % given.shape[-1], as_bad]


def describe(op: Op, facts: list[int], program: Program, project: Project) -> dict[str, Any] | None:
    count, index, position, as_bad = facts
    axis, atoms, flow = indexing.axes(op)[position], indexing.index_atoms(op), Flow.of(program)
    is_segment = locate(op.place, None, project).called in _SEGMENTS
    if is_segment and (index < 0 or as_bad == count):
        return None
    landed = min(max(index, 0), axis.last)
    sources = _sources(atoms[position:][:1] or atoms, flow)
    is_from_end = index < 0 and any(each and _is_normalising(each) for each in map(maker, sources))
    # An old JAX adds the size to a negative constant, with no test.
    sums = (each for each in map(maker, sources) if each and each.name == "add")
    is_from_end |= index < 0 and any(flow.constant(each.inputs[1]) == axis.size for each in sums)
    index -= axis.size * is_from_end
    unit = "row" if axis.number == 0 and op.inputs[0].aval.ndim > 1 else "element"
    if _drops(op):
        effect = "read a fill value" if indexing.is_read(op) else "wrote nothing"
    elif axis.window > 1:
        effect = f"was moved to start at {landed}"
    else:
        effect = f"{'read' if indexing.is_read(op) else 'overwrote'} {unit} {landed}"
    what = f"index {index}" if axis.window == 1 else f"a slice of {axis.window} from index {index}"
    total = atoms[0].aval.size // len(indexing.axes(op)) if "dimension_numbers" in op.params else 1
    name = flow.name_of(atom for atom in sources if atom.aval.size == total)
    among = f", for {count:,} of {total:,} indices" + f" in `{name}`" * bool(name)
    has_mode = "dynamic" not in (locate(op.place, None, project).called or "")
    choice = ', or choose a `mode`, such as "clip" or "drop"' * has_mode
    return {
        "message": f"{what} into an axis of {axis.size} {effect}{among * (total > 1)}",
        "label": f"{'reads' if indexing.is_read(op) else 'writes'} "
        + ("before the start" if index < 0 else "past the end"),
        "help": f"keep the index within the axis, or make the array larger; if it is meant, "
        f"mask the result{choice}",
    }


class _InBounds:
    """What it read is another number, what was dropped is written, and what strayed is not."""

    least_change = 0.0

    def facts(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        return facts_of(op, inputs)

    def altered(self, op: Op, inputs: list[Any], outputs: list[Any], shift: Any) -> list[Any]:
        is_bad, (y,) = indexing.excess(op, inputs).max(-1) > 0, outputs
        if indexing.is_read(op):
            windows = op.params["dimension_numbers"].offset_dims if op.name == "gather" else None
            dims = [d for d in range(y.ndim) if windows is not None and d not in windows]
            return [lax.select(lax.broadcast_in_dim(is_bad, y.shape, dims), shifted(y, shift), y)]
        operand, others = inputs[0], inputs[2:]
        if op.name == "dynamic_update_slice":
            old = lax.dynamic_slice(
                operand, others, np.shape(inputs[1]), allow_negative_indices=False
            )
            update = lax.select(is_bad & (shift != 0), old, jnp.asarray(inputs[1]))
            return rewrite.apply(op, [operand, update, *others])
        given = indexing.indices(op, inputs)
        given = jnp.where((shift != 0) == _drops(op), indexing.clamped(op, given), given)
        unsorted = {"mode": _DROP, "unique_indices": False, "indices_are_sorted": False}
        return rewrite.apply(
            replace(op, params={**op.params, **unsorted}), [operand, given, *others]
        )
