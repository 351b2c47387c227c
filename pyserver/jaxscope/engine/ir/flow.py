"""Where each of a program's values goes, and where it came from, through loops and branches."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxscope.engine.ir.program import CALLBACK, CONSTRAINT, OBSERVATION, Atom, Const, Op, Program
from jaxscope.engine.ir.structure import Loop

RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", CONSTRAINT})
"""Their results hold their operand's elements, and all of them."""
CASTS = RESHAPES | {"convert_element_type"}
MOVES = CASTS | {
    *("slice", "dynamic_slice", "gather", "concatenate", "split", "stack", "unstack", "pad"),
    *("rev", "tile", "select_n", "scatter", "dynamic_update_slice"),
}
"""Each element of their results is one of an operand's."""

Passes = Callable[[Op, Atom], bool]
"""Whether to go through an op, by way of this operand."""


class _Link(NamedTuple):
    atom: Atom
    leaves: Op | None
    """The loop or branch out of whose body it leads, if only to the next iteration."""


def _always(op: Op, atom: Atom) -> bool:
    return True


class Flow:
    """A loop or a branch counts as a user only of what decides its course."""

    def __init__(self, program: Program) -> None:
        self.users: dict[Atom, list[Op]] = defaultdict(list)
        self.taps: dict[Atom, list[Any]] = defaultdict(list)
        """Those whose value it is."""
        self.around: dict[Op, tuple[Op, ...]] = {}
        """The loops and branches that each op is in, outermost first."""
        self.results: set[Atom] = set(program.outputs)
        """With what callbacks are given."""
        self._operands: dict[Op, list[Atom]] = {}
        self._onward: dict[Atom, list[_Link]] = defaultdict(list)
        self._back: dict[Atom, list[_Link]] = defaultdict(list)
        self._add(program, ())

    @classmethod
    def of(cls, program: Program) -> "Flow":
        if cls not in program.compiled:
            program.compiled[cls] = cls(program)
        return program.compiled[cls]

    def _add(self, program: Program, around: tuple[Op, ...]) -> None:
        for op in program.ops:
            self.around[op] = around
            if op.name == OBSERVATION:
                if not op.params["is_gradient"]:
                    self.taps[op.inputs[0]].append(op.params["tap"])
                continue
            self._operands[op] = self._link_bodies(op) if op.bodies else op.inputs
            self.results.update(op.inputs if op.name == CALLBACK else ())
            for atom in self._operands[op]:
                self.users[atom].append(op)
            for body in op.bodies:
                self._add(body, (*around, op))

    def _link_bodies(self, op: Op) -> list[Atom]:
        """Returns what decides its course."""
        if not isinstance(loop := op.structure, Loop):
            for body in op.bodies:
                self._link(op.inputs[1:], body.inputs, None)
                self._link(body.outputs, op.outputs, op)
            return op.inputs[:1]
        body, (test_consts, consts, carry, xs) = op.bodies[-1], loop.split(op.inputs)
        carried = body.inputs[loop.consts :][: loop.carry]
        self._link([*consts, *carry, *xs], body.inputs, None)
        self._link(body.outputs, carried, op)
        self._link(body.outputs, op.outputs, op)
        if not op.is_while:
            return []
        self._link([*test_consts, *carried], op.bodies[0].inputs, None)
        return op.bodies[0].outputs

    def _link(self, sources: Iterable[Atom], targets: Iterable[Atom], leaves: Op | None) -> None:
        for source, target in zip(sources, targets):
            self._onward[source].append(_Link(target, leaves))
            self._back[target].append(_Link(source, leaves))

    def forward(
        self, atoms: Iterable[Atom], passes: Passes = _always, within: Collection[Op] = ()
    ) -> dict[Atom, None]:
        """They and what is computed from them, nearest first, in one iteration of `within`."""

        def onward(atom: Atom) -> Iterator[Atom]:
            yield from (x for x, leaves in self._onward.get(atom, ()) if leaves not in within)
            for op in self.users.get(atom, ()):
                yield from op.outputs if op not in within and passes(op, atom) else ()

        return _reached(atoms, onward)

    def backward(
        self,
        atoms: Iterable[Atom],
        passes: Passes = _always,
        within: Collection[Op] = (),
        is_end: Callable[[Atom], bool] = lambda _: False,
    ) -> dict[Atom, None]:
        """They and what they are computed from, likewise."""

        def back(atom: Atom) -> Iterator[Atom]:
            if is_end(atom):
                return
            yield from (x for x, leaves in self._back.get(atom, ()) if leaves not in within)
            if (op := maker(atom)) and op not in within:
                yield from (x for x in self._operands[op] if passes(op, x))

        return _reached(atoms, back)

    def users_of(self, atoms: Iterable[Atom]) -> Iterator[tuple[Op, Atom]]:
        return ((op, atom) for atom in atoms for op in self.users.get(atom, ()))

    def name_of(self, atoms: Iterable[Atom]) -> str | None:
        """The first variable of the user's that holds one of them."""
        taps = (tap for atom in atoms for tap in self.taps.get(atom, ()))
        named = (tap for tap in taps if tap.binding.variable.site.role != "return")
        return next((tap.name for tap in named), None)

    def constant(self, atom: Atom) -> Any:
        """The one number that fills it, if the source gave that."""
        sources = self.backward([atom], lambda op, _: op.name in CASTS)
        is_plain = all(op is None or op.name in CASTS for op in map(maker, sources))
        consts = [x for x in sources if isinstance(x, Const)]
        if is_plain and len(consts) == 1 and consts[0].aval.size == 1:
            return np.asarray(consts[0].value).item()
        return None


def maker(atom: Atom) -> Op | None:
    return None if isinstance(atom, Const) else atom.op


def carries_data(op: Op, atom: Atom) -> bool:
    """Of one of `MOVES`: whether this operand gives elements, and does not choose among them."""
    if op.name == "select_n":
        return atom in op.inputs[1:]
    if op.name.startswith("scatter"):
        return atom is not op.inputs[1]
    counts = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
    return atom in op.inputs[: counts.get(op.name)]


def _reached(
    start: Iterable[Atom], neighbours: Callable[[Atom], Iterable[Atom]]
) -> dict[Atom, None]:
    seen = dict.fromkeys(start)
    pending = deque(seen)
    while pending:
        for atom in neighbours(pending.popleft()):
            if atom not in seen:
                seen[atom] = None
                pending.append(atom)
    return seen
