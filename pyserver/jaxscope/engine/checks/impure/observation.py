"""Following one trace's statements, to see what they do with state that outlives the trace.

Nothing of the program's is run or changed. Whatever may matter becomes a `Suspect` or a `Read`,
and is followed through local variables, to see whether it flows into a traced value.
"""

import ast
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from jaxscope.engine.checks.impure import libraries, nondeterminism, state
from jaxscope.engine.checks.impure.changes import Change, Changes
from jaxscope.engine.checks.impure.evidence import Evidence, Kind, Read, Suspect
from jaxscope.engine.checks.impure.locations import Location, Resolved, Variables
from jaxscope.engine.checks.impure.reads import new_read
from jaxscope.engine.checks.impure.state import OlderObjects
from jaxscope.engine.checks.impure.statements import (
    AccessPath,
    Iteration,
    ParsedCall,
    ParsedStatement,
    called_name,
    path_of,
)
from jaxscope.engine.objects import CONTAINERS, is_a
from jaxscope.model.findings import Frame

_MAX_PASSES = 64
"""Of one statement in one trace. A long Python loop repeats itself."""
_MAX_VALUES = 2000
_MAX_SUBJECT = 40
_MUTABLE = (*CONTAINERS, *state.GENERATORS, np.ndarray)

Taint = set[Suspect | Read]


@dataclass(eq=False)
class Activation:
    """One execution of a function's body."""

    frame: FrameType
    body: dict[int, ParsedStatement]
    is_memo: bool
    statement: ParsedStatement | None = None
    taint: Taint = field(default_factory=set)
    """What the running statement depends on."""
    variables: dict[str, Taint] = field(default_factory=dict)
    branches: list[tuple[ParsedStatement, Taint]] = field(default_factory=list)
    pending: list[Change] = field(default_factory=list)
    changes_before: int = 0
    consumes_iterator: bool = False
    stack: tuple[Frame, ...] | None = None
    made: list[Suspect] = field(default_factory=list)
    """With those of the functions that it called."""


class Observation:
    def __init__(
        self,
        evidence: Evidence,
        roots: list[Any],
        stack_of: Callable[[FrameType], tuple[Frame, ...]],
        is_users: Callable[[str], bool],
    ) -> None:
        self.evidence, self._stack_of, self._is_users = evidence, stack_of, is_users
        self.may_hide_state = False
        """Whether it could reach code or an object whose effects are not seen here."""
        self.reads: dict[tuple[Any, ...], Read] = {}
        self.read_log: list[Read] = []
        """In order, so that an inner trace can tell which were its own."""
        self.passes: Counter[ParsedStatement] = Counter()
        self.activations: list[Activation] = []
        self._outsides = [OlderObjects(roots)]
        self._changes = Changes()
        self._suspects: dict[Any, Suspect] = {}
        self._loops = 0

    def begin_loop(self, roots: list[Any] | None) -> None:
        """What a loop's body finds is outside to it, though the trace around it made it."""
        self._loops += 1
        if roots is not None:
            self._outsides.append(OlderObjects(roots))

    def end_loop(self) -> None:
        self._loops -= 1
        self._outsides.pop()
        self._changes.settle(len(self._outsides))

    def finish(self) -> None:
        self._changes.settle(0)
        self._note_reachable(self._outsides[0])
        changed = self._changes.lasting(self.reads)
        # What the function computes with comes before what it only keeps count of.
        found = dict.fromkeys([*changed, *self._suspects.values()])
        self.evidence.suspects = sorted(found, key=lambda suspect: not suspect.flows)

    def enter(self, frame: FrameType, body: dict[int, ParsedStatement], is_memo: bool) -> None:
        is_memo |= bool(self.activations) and self.activations[-1].is_memo
        self.activations.append(Activation(frame, body, is_memo))

    def line(self, line: int) -> None:
        activation = self.activations[-1]
        statement = activation.body.get(line)
        if statement is not activation.statement:
            names = Variables(activation.frame, self._outsides)
            self._end_statement(activation, names)
            if statement and self.passes[statement] < _MAX_PASSES:
                self.passes[statement] += 1
                self._begin_statement(activation, statement, names)

    def leave(self, result: object) -> None:
        activation = self.activations[-1]
        statement, taint = activation.statement, activation.taint
        try:
            self._end_statement(activation, Variables(activation.frame, self._outsides))
        finally:
            self.activations.pop()
        caller = self.activations[-1] if self.activations else None
        for suspect in activation.made if activation.is_memo else ():
            suspect.is_evident = suspect.kind == "tracer"
        if statement and statement.returns:
            if caller is None or (taint and state.holds_tracer(result)):
                _mark_flowing(taint)
            else:
                caller.taint |= taint
        if caller and caller.statement:
            caller.made += activation.made
            if nondeterminism.has_no_order(result):
                self._returned_set(caller, activation.frame.f_code.co_name)

    def _begin_statement(
        self, activation: Activation, statement: ParsedStatement, names: Variables
    ) -> None:
        line = statement.node.lineno
        activation.branches = [
            (head, taint)
            for head, taint in activation.branches
            if head.node.lineno < line <= head.governs_until
        ]
        activation.statement, activation.changes_before = statement, len(self._changes.log)
        activation.taint = set().union(*(taint for _, taint in activation.branches))
        for path in statement.reads:
            self._read(activation, path, names)
        for call in statement.calls:
            self._call(activation, call, names)
        for iteration in statement.iterations:
            self._iterate(activation, iteration, names)
        for path in statement.writes:
            self._write(activation, path, names)

    def _end_statement(self, activation: Activation, names: Variables) -> None:
        statement, taint = activation.statement, activation.taint
        if statement is None:
            return
        pending, activation.pending = activation.pending, []
        by_callees = self._changes.log[activation.changes_before :]
        for change in pending:
            # A function that it called has answered for the change already.
            is_explained = change.includes(by_callees)
            # Seeding counts even if it changes nothing: what is drawn next is then no surprise.
            is_seeding = change.suspect.kind == "store" and change.is_of_generator
            if is_seeding or (not is_explained and change.has_happened()):
                self._note_change(activation, change)
        for path in statement.writes:
            self._bind(activation, path, names)
        for call in statement.calls if isinstance(statement.node, ast.Expr) else ():
            if call.callee.steps and type(names.value(call.callee.root)) in (list, dict):
                self._bind(activation, call.callee, names)
        if statement.governs_until and taint:
            activation.branches.append((statement, taint))
        activation.statement, activation.consumes_iterator = None, False

    def _read(self, activation: Activation, path: AccessPath, names: Variables) -> None:
        assert activation.statement
        inherited = activation.variables.get(path.root, set())
        is_sorted = path.root in activation.statement.sorts
        activation.taint |= _without_sets(inherited) if is_sorted else inherited
        resolved = names.resolve(path)
        self._note_reachable([resolved.value])
        location = resolved.location
        if location is None or location.depth or is_a(resolved.value, ModuleType):
            return
        key = (*location.key, resolved.method)
        if key not in self.reads and (read := new_read(resolved, path, activation.statement.file)):
            self.reads[key], read.stack = read, self._stack(activation)
        if read := self.reads.get(key):
            self.read_log.append(read)
            activation.taint.add(read)

    def _note_reachable(self, values: Iterable[object]) -> None:
        self.may_hide_state = self.may_hide_state or any(
            libraries.may_hide_state(value, self._is_users) for value in values
        )

    def _call(self, activation: Activation, call: ParsedCall, names: Variables) -> None:
        callee = names.resolve(call.callee)
        if source := nondeterminism.source_of(callee, call.node, names):
            self._suspect(activation, source, call.node, call.is_certain)
            if source == "clock":
                self.evidence.clocks.append((names.globals, call.callee.root))
            return
        receiver, method = nondeterminism.receiver_of(callee), called_name(call.node)
        if is_a(receiver, _MUTABLE):
            subject = callee.text if callee.rest else callee.text.rpartition(".")[0] or callee.text
            self._expect(activation, receiver, names, call.node, subject)
        elif method == "__next__":
            self._consume(activation, replace(callee, rest=()), names, call.node, call.is_certain)
        given = [*call.node.args, *(keyword.value for keyword in call.node.keywords)]
        for argument in filter(None, map(path_of, given)):
            resolved = names.resolve(argument)
            if callee.value is next:
                self._consume(activation, resolved, names, call.node, call.is_certain)
            elif is_a(resolved.value, state.GENERATORS) and not resolved.rest:
                self._expect(activation, resolved.value, names, call.node, resolved.text)

    def _iterate(self, activation: Activation, iteration: Iteration, names: Variables) -> None:
        if nondeterminism.is_unordered(iteration.node, names):
            self._suspect_set(activation, iteration)
        elif nondeterminism.may_be_unordered(iteration.node, names):
            self._suspect_set(activation, replace(iteration, keeps_order=False))
        elif path := path_of(iteration.node):
            self._consume(activation, names.resolve(path), names, iteration.node, True)
            if not path.steps and names.is_global(path.root):
                self._iterate_global(activation, iteration, path.root, names)

    def _iterate_global(
        self, activation: Activation, iteration: Iteration, name: str, names: Variables
    ) -> None:
        """As in `COLUMNS = list(set(...))`, which keeps the set's order."""
        assert activation.statement
        definition = activation.statement.file.definition_of(name)
        for origin in definition.iterations if definition else ():
            if origin.keeps_order and nondeterminism.is_unordered(origin.node, names):
                self._suspect_set(activation, iteration, origin.node)

    def _returned_set(self, caller: Activation, function: str) -> None:
        assert caller.statement
        for iteration in caller.statement.iterations:
            if called_name(iteration.node) == function:
                self._suspect_set(caller, iteration)

    def _suspect_set(
        self, activation: Activation, iteration: Iteration, origin: ast.expr | None = None
    ) -> None:
        assert activation.statement
        suspect = self._suspect(activation, "set", origin or iteration.node, iteration.keeps_order)
        suspect.iterated = activation.statement.file, iteration.node, activation.frame.f_globals

    def _write(self, activation: Activation, path: AccessPath, names: Variables) -> None:
        statement, resolved = activation.statement, names.resolve(path, to_write=True)
        assert statement
        accumulates = any(
            (read.root, read.steps) == (path.root, path.steps) for read in statement.reads
        )
        kind = "counter" if accumulates else "store"
        if resolved.rest and is_a(resolved.value, _MUTABLE):
            subject = _spell(path.node)
            self._expect(activation, resolved.value, names, statement.node, subject, kind)
        elif not resolved.rest and resolved.location:
            suspect = self._new(activation, kind, statement.node, resolved.text)
            activation.pending.append(Change(suspect, resolved.location, is_store=True))

    def _expect(
        self,
        activation: Activation,
        value: Any,
        names: Variables,
        node: ast.stmt | ast.expr,
        subject: str,
        kind: Kind = "container",
    ) -> None:
        """The statement may change this object."""
        if location := names.location_of(value):
            kind = "generator" if is_a(value, state.GENERATORS) else kind
            is_reset = called_name(node) in ("seed", "setstate", "set_state", "setdefault", "clear")
            suspect = self._new(activation, "store" if is_reset else kind, node, subject)
            activation.pending.append(Change(suspect, location, is_store=False))

    def _consume(
        self,
        activation: Activation,
        resolved: Resolved,
        names: Variables,
        node: ast.expr,
        is_evident: bool,
    ) -> None:
        """An iterator's position cannot be read, so advancing it is taken from the text."""
        is_iterator = not resolved.rest and nondeterminism.is_iterator(resolved.value)
        if is_iterator and names.location_of(resolved.value):
            self._suspect(activation, "iterator", node, is_evident).subject = resolved.text
            activation.consumes_iterator = True

    def _note_change(self, activation: Activation, change: Change) -> None:
        if change.is_store:
            self._outsides[0].exclude(change.location.read())
        if any(outer.consumes_iterator for outer in self.activations[:-1]):
            return
        if change.is_of_generator and change.suspect.kind == "store":
            # A generator that is seeded from the clock only passes the clock's value on.
            seeds = (s for s in activation.taint if isinstance(s, Suspect) and s.kind == "clock")
            change.suspect = next(seeds, change.suspect)
        suspect = self._changes.add(change)
        activation.taint.add(suspect)
        activation.made.append(suspect)
        # Filling an entry that was missing, after a test, is how a memo looks.
        activation.is_memo |= change.suspect.kind == "store" and _tests(activation, change.location)

    def _bind(self, activation: Activation, path: AccessPath, names: Variables) -> None:
        statement, taint = activation.statement, activation.taint
        assert statement
        if not (taint or statement.calls or path.root in activation.variables):
            return
        resolved = names.resolve(path)
        if state.holds_tracer(resolved.value):
            _mark_flowing(taint)
            taint = set()
        elif statement.calls and len(self.evidence.values) < _MAX_VALUES:
            seen = state.snapshot(resolved.value, through_objects=False)
            self.evidence.values.append((statement.file.span(statement.node), seen))
        if path.steps:
            taint = taint | activation.variables.get(path.root, set())
        activation.variables[path.root] = (
            _without_sets(taint) if path.root in statement.sorts else taint
        )

    def _suspect(
        self, activation: Activation, kind: Kind, node: ast.expr, is_evident: bool
    ) -> Suspect:
        suspect = self._new(activation, kind, node, _spell(node))
        suspect.is_evident = is_evident
        suspect = self._suspects.setdefault(suspect.key, suspect)
        activation.taint.add(suspect)
        activation.made.append(suspect)
        return suspect

    def _new(
        self, activation: Activation, kind: Kind, node: ast.stmt | ast.expr, subject: str
    ) -> Suspect:
        assert activation.statement
        span, stack = activation.statement.file.span(node), self._stack(activation)
        return Suspect(kind, span, subject, in_loop=self._loops > 0, stack=stack)

    def _stack(self, activation: Activation) -> tuple[Frame, ...]:
        if activation.stack is None:
            activation.stack = self._stack_of(activation.frame)
        return activation.stack


def _tests(activation: Activation, location: Location) -> bool:
    """Whether the function has branched on what is at this location, or catches its absence."""
    is_tested = any(
        isinstance(item, Read) and item.location.read() is location.read()
        for _, taint in activation.branches
        for item in taint
    )
    return is_tested or not {"KeyError", "AttributeError", "hasattr", "setdefault"}.isdisjoint(
        activation.frame.f_code.co_names
    )


def _mark_flowing(taint: Taint) -> None:
    for item in taint:
        item.flows = True


def _without_sets(taint: Taint) -> Taint:
    return {item for item in taint if not (isinstance(item, Suspect) and item.kind == "set")}


def _spell(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= _MAX_SUBJECT else text[: _MAX_SUBJECT - 1] + "…"
