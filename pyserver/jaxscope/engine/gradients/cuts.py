"""Why a value has no gradient, where the program alone shows it."""

from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.flow import CASTS, Flow
from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.ir.program import Atom, Op, Program, is_inexact
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.core import Jaxpr

STOP = "stop_gradient"
_FLAT = ("round", "floor", "ceil", "sign", STOP)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Cut(NamedTuple):
    kind: Literal["flat", "stopped", "aside", "dropped", "unused"]
    """Its ways to the loss all have an op whose derivative is zero, or some have a `stop_gradient`.
    Or it has none: it is a flag or only reaches other results, or what is computed from it is
    dropped, or nothing is."""
    op: Op | None = None
    """The op whose derivative is zero, or the last that is computed from it."""

    @property
    def is_meant(self) -> bool:
        return self.kind in ("stopped", "aside")


def with_stops(jaxpr: Jaxpr) -> Program:
    """Any other program has its `stop_gradient`s taken out."""
    return flatten(jaxpr, is_whole=lambda eqn: eqn.primitive.name == STOP)


def is_in_model(op: Op) -> bool:
    phase = phase_of(op.place.full_stack, op.name)
    return phase.differentiated and phase.pass_ != "backward"


class Cuts:
    """Of one loss, in a program `with_stops`."""

    def __init__(
        self,
        flow: Flow,
        loss: Atom,
        within: Collection[Op] = (),
        is_inside: Callable[[Op], bool] = is_in_model,
    ) -> None:
        """The loss is computed in the loops `within`, by the ops that `is_inside` accepts."""
        self._flow, self._within, self._is_inside = flow, within, is_inside
        self._feeds = flow.backward([loss], within=within)
        self._unstopped = flow.backward([loss], lambda op, _: op.name != STOP, within)
        self._smooth = flow.backward([loss], has_derivative, within)

    def of(self, atom: Atom) -> Cut | None:
        """None if a gradient can reach it."""
        if atom in self._smooth:
            return None
        return self._blocked(atom) if atom in self._feeds else self._astray(atom)

    def first_reader(self, atom: Atom) -> Op | None:
        """Of the ops by which a gradient could reach it."""
        itself = self._flow.forward([atom], lambda *_: False, self._within)
        users = (op for op, _ in self._flow.users_of(itself) if self._is_inside(op))
        return next((op for op in users if any(y in self._smooth for y in op.outputs)), None)

    def _blocked(self, atom: Atom) -> Cut:
        flow = self._flow
        reached = flow.forward([atom], has_derivative, self._within)
        ends = [
            (op, x)
            for op, x in flow.users_of(reached)
            if not has_derivative(op, x) and any(y in self._feeds for y in op.outputs)
        ]
        if stop := next((op for op, _ in ends if op.name == STOP), None):
            return Cut("stopped", stop)
        if not ends or atom not in self._unstopped:
            return Cut("stopped", ends[0][0] if ends else None)
        itself = flow.forward([atom], lambda op, _: op.name in CASTS, self._within)
        if all(x in itself and self._reads_a_flag(op) for op, x in ends):
            return Cut("aside", ends[0][0])
        return Cut("flat", next(op for op, _ in ends if self._unstopped.keys() & op.outputs))

    def _reads_a_flag(self, op: Op) -> bool:
        """A mask or a table of indices may be kept as floats, among the parameters."""
        has_constant = any(self._flow.constant(x) is not None for x in op.inputs)
        return op.name == "convert_element_type" or (op.name in _COMPARISONS and has_constant)

    def _astray(self, atom: Atom) -> Cut:
        flow = self._flow
        reached = flow.forward([atom], lambda op, _: self._is_inside(op), self._within)
        ops = [op for op, _ in flow.users_of(reached) if self._is_inside(op)]
        if not ops:
            return Cut("unused")
        onward = flow.forward(y for op in ops for y in op.outputs)
        is_meant = not flow.results.isdisjoint(onward) or any(op.name == STOP for op in ops)
        own = [op for op in ops if phase_of(op.place.full_stack, op.name).pass_ == "forward"]
        return Cut("aside" if is_meant else "dropped", (own or ops)[-1])


def has_derivative(op: Op, atom: Atom) -> bool:
    """A custom rule may give any op one."""
    if any(isinstance(entry, marks.CustomRule) for entry in op.place.full_stack):
        return True
    is_smooth = op.name not in _FLAT and not op.bodies and _is_inexact(atom)
    return is_smooth and any(map(_is_inexact, op.outputs))


def spell(op: Op) -> str:
    """Completes "it stops at ..."."""
    if op.name in _COMPARISONS:
        return "a comparison"
    return "a cast to integers" if op.name == "convert_element_type" else f"`{op.name}`"


def _is_inexact(atom: Atom) -> bool:
    return hasattr(atom.aval, "dtype") and is_inexact(atom.aval)
