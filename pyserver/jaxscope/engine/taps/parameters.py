"""The model's parameters in a program: where each is used, how it is stacked, and its update."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jaxscope.engine.ir.places import Place, phase_of
from jaxscope.engine.ir.program import CONSTRAINT, OBSERVATION, Atom, Op, Program, Var
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.taps.layers import Keys, common_start
from jaxscope.engine.taps.tap import Binding, Tap

_CASTS = {"convert_element_type", CONSTRAINT}
_SUMS = {"add", "sub"}
_MOVES = {"broadcast_in_dim", "reshape", "transpose", "slice", "squeeze"}
_TOWARDS_RESULT = {*_CASTS, *_SUMS, *_MOVES, "mul", "div", "select_n", "max", "min", "clamp"}


@dataclass(frozen=True)
class Parameter:
    """One array that was differentiated."""

    observation: Op
    used_at: Place | None
    stacked_in: Keys | None
    """If a `scan` takes it a layer at a time, the keys of the pytree that is scanned."""
    update: tuple[Atom, Op] | None
    """Its value before the step, and the op that gives the next one."""

    @property
    def tap(self) -> Tap:
        return self.observation.params["tap"]


def among(gradients: Iterable[Tap]) -> set[Tap]:
    """Of the taps that have gradients, those of the differentiated functions' own arguments."""
    taps = [tap for tap in gradients if tap.binding.variable.site.role == "parameter"]
    if found := {tap for tap in taps if tap.binding.is_differentiated_argument}:
        return found
    # The function was traced first, and differentiated later.
    outermost = min((tap.binding.activation for tap in taps), default=None)
    return {tap for tap in taps if tap.binding.activation == outermost}


def find(program: Program) -> list[Parameter]:
    observations = [op for op in program.walk() if op.name == OBSERVATION]
    taps = among(op.params["tap"] for op in observations if op.params["is_gradient"])
    values = {
        op.params["tap"]: op
        for op in observations
        if op.params["tap"] in taps and not op.params["is_gradient"]
    }
    if not values:
        return []
    uses = _Uses(program)
    scans = {tap: uses.scan_over(op.inputs[0]) for tap, op in values.items()}
    under: dict[tuple[Binding, Keys], set[Op | None]] = {}
    for tap, scan in scans.items():
        for end in range(len(tap.keys) + 1):
            under.setdefault((tap.binding, tap.keys[:end]), set()).add(scan)

    def stack_of(tap: Tap) -> Keys:
        """The outermost pytree that is scanned whole, unless that only wraps another."""
        shared = common_start([other.keys for other in scans if other.binding is tap.binding])
        starts = (tap.keys[:end] for end in range(bool(shared), len(tap.keys) + 1))
        return next(keys for keys in starts if len(under[tap.binding, keys]) == 1)

    return [
        Parameter(
            op,
            uses.first(op.inputs[0]),
            stack_of(tap) if scans[tap] else None,
            uses.update_of(op.inputs[0]),
        )
        for tap, op in values.items()
    ]


def outwards(atom: Atom | None) -> Iterator[Var]:
    """It, and what it is a cast of, or was given as by each loop or branch around it."""
    while isinstance(atom, Var):
        yield atom
        atom = atom.outer if atom.op is None else atom.op.inputs[0] if _is_cast(atom.op) else None


class _Uses:
    def __init__(self, program: Program) -> None:
        self._users: dict[Atom, list[Op]] = {}
        self._results: set[Atom] = set(program.outputs)
        self._first: dict[Atom, Place] = {}
        self._scans: dict[Atom, Op] = {}
        self._learnt: set[Atom] = set()
        """What a gradient may have gone into."""
        for op in program.walk():
            self._results.update(atom for body in op.bodies for atom in body.outputs)
            is_model = phase_of(op.place.full_stack, op.name).differentiated
            if is_model or op.bodies or not self._learnt.isdisjoint(op.inputs):
                self._learnt.update(op.outputs)
            if isinstance(op.structure, Loop) and is_model:
                scanned = op.structure.split(op.inputs)[3]
                self._scans = {x: op for atom in scanned for x in outwards(atom)} | self._scans
            elif not op.bodies and op.name != OBSERVATION:
                for atom in op.inputs:
                    self._users.setdefault(atom, []).append(op)
                    for source in outwards(atom) if is_model else ():
                        self._first.setdefault(source, op.place)

    def first(self, atom: Atom) -> Place | None:
        return self._first.get(atom)

    def scan_over(self, atom: Atom) -> Op | None:
        return self._scans.get(atom)

    def update_of(self, atom: Atom) -> tuple[Atom, Op] | None:
        found = ((old, self._next_value(old)) for old in outwards(atom))
        return next(((old, op) for old, op in found if op), None)

    def _next_value(self, old: Atom) -> Op | None:
        """Of the results that add something learnt to it, the one with the fewest sums on the way.

        An average of the weights has one more, and so have the optimiser's moments.
        """
        pending: deque[tuple[Atom, bool, Op | None]] = deque([(old, False, None)])
        seen = set()
        while pending:
            atom, has_sum, last = pending.popleft()
            if has_sum and last and atom in self._results and atom in self._learnt:
                return last
            if (atom, has_sum) in seen:
                continue
            seen.add((atom, has_sum))
            for op in self._users.get(atom, ()):
                is_model = phase_of(op.place.full_stack, op.name).differentiated
                if op.name in _TOWARDS_RESULT and not is_model:
                    new, is_sum = op.outputs[0], op.name in _SUMS
                    is_step = op.name not in _MOVES and _lines_up(old, new)
                    step = new, has_sum or is_sum, op if is_step else last
                    (pending.append if is_sum else pending.appendleft)(step)
        return None


def _is_cast(op: Op) -> bool:
    return op.name in _CASTS


def _lines_up(old: Atom, new: Atom) -> bool:
    """Each device may update a copy of its own."""
    return new.aval.shape[new.aval.ndim - old.aval.ndim :] == old.aval.shape
