"""The statements of a held call in the order in which they ran, to step through in both ways.

The call is pure, so each place in it can be reached by running it again from its arguments.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property

from jaxscope.debugger.runtime.statement_marks import StatementRun
from jaxscope.engine.ir.places import InLoop, phase_of
from jaxscope.engine.ir.program import OBSERVATION, Op, Program
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.jax_internals import name_stacks
from jaxscope.engine.jax_internals.core import NameStackEntry

Iterations = tuple[int, ...]
_Visit = tuple[Op, Iterations]


@dataclasses.dataclass(frozen=True)
class Instant:
    """Just before an op, as seen from the statement at some depth among those that made it."""

    op: Op
    iterations: Iterations
    outer: tuple[NameStackEntry, ...]
    """The name stack under which the program was called."""
    depth: int | None = None

    @property
    def names(self) -> tuple[NameStackEntry, ...]:
        return *self.outer, *self.op.place.stack_with_loops

    @property
    def statements(self) -> list[StatementRun]:
        """Outermost first."""
        return [run for run, _, _ in self._chain[: self.depth]]

    @property
    def loops(self) -> int:
        return sum(isinstance(entry, InLoop) for entry in self.names)

    @cached_property
    def is_backward(self) -> bool:
        return phase_of((*self.outer, *self.op.place.full_stack), self.op.name).pass_ == "backward"

    @property
    def executions(self) -> list[Hashable]:
        """What tells this time through each of its statements from any other."""
        return [
            (id(run), self.iterations[:n], is_back) for run, n, is_back in self._chain[: self.depth]
        ]

    @cached_property
    def _chain(self) -> list[tuple[StatementRun, int, bool]]:
        """Each with the number of loops around it, and whether it is itself run backwards."""
        found, loops, is_transposed = {}, 0, False
        for entry in self.names:
            loops += isinstance(entry, InLoop)
            if isinstance(entry, StatementRun):
                # Transposing repeats parts of a stack.
                is_back = found[entry.owner][2] if entry.owner in found else is_transposed
                found[entry.owner] = entry, loops, is_back
            is_transposed |= name_stacks.is_under("transpose", (entry,))
        return list(found.values())


@dataclasses.dataclass
class Choices:
    """What a run of the call decided, in the iterations that it went through op by op."""

    branches: dict[_Visit, Program] = dataclasses.field(default_factory=dict)
    lengths: dict[_Visit, int] = dataclasses.field(default_factory=dict)


class Course:
    def __init__(self, program: Program, choices: Callable[[Instant], Choices]) -> None:
        self._choices = choices
        self._places: dict[Op, tuple[Op | None, Program, int]] = {}
        """The op around each, its body, and its position there."""
        owners = [(None, program), *((op, body) for op in program.walk() for body in op.bodies)]
        for owner, body in owners:
            if not (owner and owner.is_while and body is owner.bodies[0]):
                self._places |= {op: (owner, body, n) for n, op in enumerate(body.ops)}

    def has(self, op: Op | None) -> bool:
        return op is None or (op in self._places and self.has(self._places[op][0]))

    def in_backward_pass(self, instant: Instant) -> Instant:
        """A derivative is computed in part beside its forward op, and belongs where it is used."""
        every = (
            dataclasses.replace(instant, op=op) for op in self._places if not _taps_gradient(op)
        )
        alike = (
            each
            for each in every
            if each.is_backward and [*map(id, each.statements)] == [*map(id, instant.statements)]
            if each.loops == instant.loops and not each.op.bodies
        )
        return instant if instant.is_backward else next(alike, instant)

    def order_of(self, instant: Instant) -> list[int]:
        """A key that sorts instants by time."""
        op, numbers, key = instant.op, list(instant.iterations), []
        while op is not None:
            op, _, position = self._places[op]
            key.append(position)
            if op and isinstance(op.structure, Loop):
                key.append(-numbers.pop() if op.structure.reverse else numbers.pop())
        return key[::-1]

    def after(self, now: Instant, wanted: Callable[[Instant], bool]) -> Iterator[Instant]:
        """The beginnings of the `wanted` statements, from the next one on."""
        walk = _Walk(self, now, wanted, 1)
        before = now.executions
        for each in walk.instants(
            itertools.chain(walk.through([now.op], now.iterations), walk.onwards())
        ):
            yield from filter(wanted, _beginnings(each, before))
            before = each.executions

    def before(self, now: Instant, wanted: Callable[[Instant], bool]) -> Iterator[Instant]:
        """The same, back from the one before this."""
        walk = _Walk(self, now, wanted, -1)
        instants = itertools.chain([now], walk.instants(walk.onwards()), [None])
        for each, earlier in itertools.pairwise(instants):
            assert each
            for found in reversed(_beginnings(each, earlier.executions if earlier else [])):
                if wanted(found) and found.executions != now.executions:
                    yield found


class _Walk:
    """It goes only into the loops and branches that have a statement that is wanted."""

    def __init__(
        self, course: Course, start: Instant, wanted: Callable[[Instant], bool], direction: int
    ) -> None:
        self._course, self._start, self._wanted, self._direction = course, start, wanted, direction
        self._enters: dict[Op, bool] = {}

    def instants(self, visits: Iterable[_Visit]) -> Iterator[Instant]:
        """But for the taps of arguments, and of gradients, which all come at the end."""
        every = (
            Instant(*visit, self._start.outer) for visit in visits if not _taps_gradient(visit[0])
        )
        return (each for each in every if (runs := each.statements) and not runs[-1].is_entry)

    def onwards(self) -> Iterator[_Visit]:
        op, iterations = self._start.op, self._start.iterations
        while op is not None:
            op, body, position = self._course._places[op]
            yield from self.through(self._rest(body.ops, position), iterations)
            if op and isinstance(op.structure, Loop):
                *outer, number = iterations
                iterations = tuple(outer)
                numbers = self._numbers(op, iterations) if self._is_entered(op) else [number]
                yield from self._rounds(op, iterations, self._rest(numbers, numbers.index(number)))

    def through(self, ops: Iterable[Op], iterations: Iterations) -> Iterator[_Visit]:
        for op in ops:
            if not self._is_entered(op):
                yield op, iterations
            elif isinstance(op.structure, Loop):
                yield from self._rounds(
                    op, iterations, self._numbers(op, iterations)[:: self._direction]
                )
            elif taken := self._choices_in(op, iterations).branches.get((op, iterations)):
                yield from self.through(taken.ops[:: self._direction], iterations)

    def _rounds(self, loop: Op, iterations: Iterations, numbers: Iterable[int]) -> Iterator[_Visit]:
        for number in numbers:
            yield from self.through(loop.bodies[-1].ops[:: self._direction], (*iterations, number))

    def _rest(self, items: Sequence, position: int) -> Sequence:
        return items[position + 1 :] if self._direction > 0 else items[:position][::-1]

    def _numbers(self, loop: Op, iterations: Iterations) -> Sequence[int]:
        """In the order in which they ran."""
        if loop.is_while:
            return range(self._choices_in(loop, iterations).lengths.get((loop, iterations), 0))
        return range(loop.length)[:: -1 if loop.structure.reverse else 1]  # pyright: ignore

    def _choices_in(self, op: Op, iterations: Iterations) -> Choices:
        return self._course._choices(Instant(op, iterations, self._start.outer))

    def _is_entered(self, op: Op) -> bool:
        if op not in self._enters:
            own = Instant(op, (), self._start.outer).executions
            inside = self.instants((each, ()) for body in op.bodies for each in body.walk())
            found = (start for each in inside for start in _beginnings(each, own))
            self._enters[op] = any(map(self._wanted, found))
        return self._enters[op]


def _taps_gradient(op: Op) -> bool:
    return op.name == OBSERVATION and op.params["is_gradient"]


def _beginnings(instant: Instant, before: list[Hashable]) -> list[Instant]:
    """Those of its statements that were not under way before it, outermost first."""
    own = instant.executions
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(own, before)))
    return [dataclasses.replace(instant, depth=depth + 1) for depth in range(shared, len(own))]
