"""Walking from an operation's operands back to what they were computed from."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from jaxscope.engine.ir.program import Atom, Op, Var

_SEARCHED_OPS = 60


def upstream(
    atoms: Sequence[Atom],
    iterations: tuple[int, ...] = (),
    passes: Callable[[Op], bool] = lambda op: True,
) -> Iterator[Var]:
    """The variables that `atoms` were computed from, nearest first, through ops that pass."""
    pending, seen = deque(atoms), set()
    while pending and len(seen) < _SEARCHED_OPS:
        atom = pending.popleft()
        if isinstance(atom, Var) and atom not in seen:
            seen.add(atom)
            yield atom
            if atom.op:
                pending.extend(atom.op.inputs if passes(atom.op) else ())
            elif atom.carried and iterations and iterations[-1] != atom.carried[1]:
                pending.append(atom.carried[0])
            elif atom.outer:
                pending.append(atom.outer)
