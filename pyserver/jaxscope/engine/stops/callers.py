"""Which note of a caller's variables belongs to an equation that has stops inside."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxscope.engine.jax_internals import building, jax_frames, name_stacks
from jaxscope.engine.jax_internals.core import Atom, Jaxpr, JaxprEqn, Var
from jaxscope.engine.stops.stop_primitive import Role, VmapAxes, stop_p
from jaxscope.engine.taps.layers import InLayer


@dataclasses.dataclass(frozen=True)
class Caller:
    note: Any
    lanes: VmapAxes
    is_known: tuple[bool, ...]
    """For each operand of the note."""
    atoms: tuple[Atom, ...]
    """Those that are."""

    def spread(self, arrays: Sequence[Any]) -> list[Any]:
        """Given those of `atoms`, one for each operand."""
        known = iter(arrays)
        return [next(known) if is_known else None for is_known in self.is_known]


class Callers:
    """Those of one body."""

    def __init__(self, body: Jaxpr) -> None:
        self._eqns = body.eqns
        self._notes = [
            (n, eqn)
            for n, eqn in enumerate(body.eqns)
            if eqn.primitive is stop_p and eqn.params["role"] is Role.CALLER
        ]
        made = enumerate(body.eqns if self._notes else ())
        self._made = {var: n for n, eqn in made for var in eqn.outvars}
        self._by_statement: dict[frozenset[int], list[JaxprEqn]] = {}

    def of(self, position: int, before: list[JaxprEqn]) -> Caller | None:
        """What must be computed sooner than it was is added to `before`."""
        eqn = self._eqns[position]
        sites = jax_frames.lines_of(eqn) if self._notes else ()
        later = (
            note for n, note in self._notes if n > position and note.params["point"].made(sites)
        )
        stack = eqn.source_info.name_stack.stack
        statement = frozenset(id(each) for each in stack if isinstance(each, InLayer))
        if name_stacks.is_under("transpose", stack):
            # It has the marks of the forward pass, whose note came earlier.
            notes = self._by_statement.get(statement, ())
            note = notes[0] if statement and len(notes) == 1 else None
        elif (note := next(later, None)) is not None:
            notes = self._by_statement.setdefault(statement, [])
            notes += [note] * all(note is not other for other in notes)
        if note is None:
            return None
        atoms = [self._by_then(atom, position, before) for atom in note.invars]
        known = tuple(atom for atom in atoms if atom is not None)
        is_known = tuple(atom is not None for atom in atoms)
        return Caller(note.params["point"], note.params["lanes"], is_known, known)

    def _by_then(self, atom: Atom, position: int, before: list[JaxprEqn]) -> Atom | None:
        """A key's data is read only when the note is made."""
        if not isinstance(atom, Var) or self._is_ready(atom, position):
            return atom
        maker = self._eqns[self._made[atom]]
        is_ready = all(self._is_ready(operand, position) for operand in maker.invars)
        if maker.primitive.name != "random_unwrap" or not is_ready:
            return None
        before.append(maker.replace(outvars=[building.like(atom)]))
        return before[-1].outvars[0]

    def _is_ready(self, atom: Atom, position: int) -> bool:
        return not isinstance(atom, Var) or self._made.get(atom, -1) < position
