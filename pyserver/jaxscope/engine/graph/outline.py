"""The graph's nodes and edges, and the groups that hold them, before there are any numbers.

A group is a run of consecutive ops, so collapsing any of them leaves a graph with no cycle.
"""

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxscope.engine.compat import marks
from jaxscope.engine.examine.places import Place
from jaxscope.engine.examine.program import OBSERVATION, Atom, Const, Op, Program
from jaxscope.engine.graph.activity import is_elementwise, loop_arity
from jaxscope.engine.graph.marking import Activation, Execution, Name
from jaxscope.engine.graph.regions import Differentiated, role_of
from jaxscope.engine.graph.rules import Inside, function_name
from jaxscope.engine.graph.sweep import CARRIED, INITIAL, node_key
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.model.graph import GroupKind, NodeKind
from jaxscope.model.spelling import spell_number, spell_type

_MAX_CHILDREN = 30
_MAX_INPUTS = 8
_HOLDS_INPUTS = ("function", "scope", "bundle")


@dataclass(eq=False)
class Twig:
    """A node."""

    key: Hashable
    kind: NodeKind
    span: Span
    type: str
    text: str
    name: str | None = None
    op: Op | None = None
    stack: str = ""
    parent: "Branch | None" = None
    is_output: bool = False


@dataclass(eq=False)
class Branch:
    """A group."""

    kind: GroupKind
    span: Span
    name: str | None = None
    title: str | None = None
    is_focus: bool = False
    is_statement: bool = False
    op: Op | None = None
    children: list["Branch | Twig"] = field(default_factory=list)
    parent: "Branch | None" = None

    def descendants(self) -> Iterator["Branch | Twig"]:
        for child in self.children:
            yield child
            if isinstance(child, Branch):
                yield from child.descendants()


@dataclass(frozen=True)
class Wire:
    """An edge."""

    source: Atom
    target: Twig
    operand: int
    is_identity: bool = False
    is_elementwise: bool = False
    is_carried: bool = False


def ancestors(item: Branch | Twig) -> Iterator[Branch]:
    """Innermost first."""
    while item.parent:
        yield (item := item.parent)


class Outline:
    def __init__(
        self,
        program: Program,
        insides: Mapping[Op, Inside],
        active: set[Atom],
        names: Mapping[Atom, Name],
        project: Project,
        home: Span,
    ) -> None:
        """`home` stands for the line of whatever has none."""
        self._insides, self._names, self._project, self._home = insides, names, project, home
        self._paths: dict[Place, list[tuple[Hashable, Any]]] = {}
        self._spans: dict[marks.Frame, Span] = {}
        self._aliases: dict[Atom, Atom] = {}
        self._twigs: dict[Hashable, Twig] = {}
        self._used: set[Atom] = set()
        for each in (program, *(inside.program for inside in insides.values())):
            self._used.update(each.outputs)
            for op in each.walk():
                self._used.update(op.inputs, *(body.outputs for body in op.bodies))
        self.wires: list[Wire] = []
        self.root = Branch("function", home)
        self._fill(self.root, program, 0)
        top = _simplified(self.root)
        if isinstance(top, Twig) or top.op or top.kind == "rule":
            self.root.children = [top]
        else:
            self.root.children, self.root.title = top.children, top.title
        _adopt(self.root)
        self._place_inputs([var for var in program.inputs if var in active])
        _adopt(self.root)
        seeds = [atom for op in program.ops if role_of(op) for atom in op.inputs]
        for twig in filter(None, map(self.twig_of, [*program.outputs, *seeds])):
            twig.is_output = True

    def twig_of(self, atom: Hashable) -> Twig | None:
        """None for a literal."""
        return self._twigs.get(self._resolve(atom))

    def groups_of_ops(self) -> dict[Op, list[Branch]]:
        """The groups around each op, as far as the body that it is in."""
        groups = {}
        for item in self.root.descendants():
            if item.op and (isinstance(item, Branch) or item.kind == "operation"):
                around = itertools.takewhile(lambda group: not group.op, ancestors(item))
                groups[item.op] = [*([item] if isinstance(item, Branch) else []), *around]
        return groups

    def span_of(self, place: Place) -> Span:
        for current in place.outwards():
            for frame in current.frames():
                if self._project.owner(frame[0].co_filename) == "user":
                    if frame not in self._spans:
                        self._spans[frame] = self._project.span(*frame)
                    return self._spans[frame]
        return self._home

    def _resolve(self, atom: Any) -> Any:
        while atom in self._aliases:
            atom = self._aliases[atom]
        return atom

    def _path(self, place: Place | None) -> list[tuple[Hashable, Any]]:
        """What it is inside, outermost first, each with a key that tells executions apart."""
        if place is None:
            return []
        if place not in self._paths:
            path = list(self._path(place.parent))
            for entry in place.stack:
                if isinstance(entry, Differentiated):
                    path = []
                elif isinstance(entry, Activation | Execution) or _is_scope(entry):
                    path.append(((id(place.parent), id(entry)), entry))
            self._paths[place] = [*path, (place, place)] if place.call else path
        return self._paths[place]

    def _fill(self, group: Branch, program: Program, depth: int) -> None:
        opened: list[tuple[Hashable, Branch]] = []
        for op in program.ops:
            if op.name == OBSERVATION or role_of(op):
                continue
            path = self._path(op.place)[depth:]
            same = itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], zip(opened, path))
            del opened[sum(1 for _ in same) :]
            for key, entry in path[len(opened) :]:
                branch = self._open(entry, op)
                (opened[-1][1] if opened else group).children.append(branch)
                opened.append((key, branch))
            inner = opened[-1][1] if opened else group
            if op in self._insides:
                inner.children.append(self._rule(op, self._insides[op]))
            else:
                inner.children += [self._control_flow(op)] if op.bodies else self._operation(op)

    def _open(self, entry: Any, op: Op) -> Branch:
        if isinstance(entry, Activation):
            title = entry.function.removesuffix(".__call__").rpartition(".")[2] + "()"
            return Branch("function", entry.span, title=title, is_focus=entry.is_focus)
        if isinstance(entry, Execution):
            return Branch("statement", entry.span, name=entry.binds, is_statement=True)
        if isinstance(entry, Place):
            return Branch("call", self.span_of(entry), title=f"{entry.call}()".lstrip("_"))
        return Branch("scope", self.span_of(op.place), title=entry.name)

    def _twig(self, key: Any, kind: NodeKind, op: Op, text: str) -> Twig:
        results = op.outputs if key is op else [key]
        type_ = ", ".join(_type(atom) for atom in results[:3]) + ", …" * (len(results) > 3)
        stack = "/".join(entry.name for _, entry in self._path(op.place) if _is_scope(entry))
        name = self._names[key].text if key in self._names else None
        twig = Twig(key, kind, self.span_of(op.place), type_, text, name, op, stack)
        self._twigs[key] = twig
        return twig

    def _operation(self, op: Op) -> list[Twig]:
        operands = [_literal(self._resolve(atom)) for atom in op.inputs[:5]]
        operands += [str(op.params["y"])] if op.name == "integer_pow" else []
        is_plain = set(operands) <= {"·"} or len(op.inputs) > 5
        text = _title(op) + ("" if is_plain else f"({', '.join(operands)})")
        twigs = [self._twig(node_key(op), "operation", op, text)]
        has_partials = is_elementwise(op)
        self.wires += [
            Wire(atom, twigs[0], operand, is_elementwise=has_partials)
            for operand, atom in enumerate(op.inputs)
        ]
        for position, var in enumerate(op.outputs) if len(op.outputs) > 1 else ():
            if var in self._used:
                twigs.append(self._twig(var, "result", op, f"{_title(op)}[{position}]"))
                self.wires.append(Wire(node_key(op), twigs[-1], 0, is_identity=True))  # type: ignore
        return twigs

    def _rule(self, op: Op, inside: Inside) -> Branch:
        """Its primitives, and then the node through which the whole gradient passes."""
        group = Branch("rule", self.span_of(op.place), title=f"{function_name(op)}()".lstrip("_"))
        self._aliases.update(zip(inside.program.inputs, inside.operands))
        self._fill(group, inside.program, len(self._path(op.place)))
        if len(group.children) == 1 and isinstance(function := group.children[0], Branch):
            group.children = function.children if function.kind == "function" else [function]
            group.is_focus = function.is_focus
        group.children += (twigs := self._operation(op))
        results = enumerate(inside.program.outputs, len(op.inputs))
        self.wires += [Wire(atom, twigs[0], operand) for operand, atom in results]
        return group

    def _control_flow(self, op: Op) -> Branch:
        is_cond = op.name == "cond"
        group = Branch("branch" if is_cond else "loop", self.span_of(op.place), None, op.name)
        group.op = op
        bodies = op.bodies if is_cond else op.bodies[-1:]
        skipped, n_consts, n_carry = (1, len(op.inputs) - 1, 0) if is_cond else loop_arity(op)
        for body in bodies:
            for position, (var, given) in enumerate(zip(body.inputs, op.inputs[skipped:])):
                if position < n_consts:
                    self._aliases[var] = given
                    continue
                kind = "carry" if position < n_consts + n_carry else "slice"
                group.children.append(twig := self._twig(var, kind, op, kind))
                self.wires.append(Wire(given, twig, INITIAL, is_identity=True))
                if kind == "carry":
                    result = body.outputs[position - n_consts]
                    self.wires.append(Wire(result, twig, CARRIED, True, is_carried=True))
            self._fill(group, body, len(self._path(op.place)))
        for position, var in enumerate(op.outputs):
            if var in self._used:
                text = "result" if is_cond else "last carry" if position < n_carry else "stacked"
                group.children.append(twig := self._twig(var, "result", op, text))
                self.wires += [
                    Wire(body.outputs[position], twig, number, is_identity=True)
                    for number, body in enumerate(bodies)
                ]
        return group

    def _place_inputs(self, even_if_unused: Sequence[Atom]) -> None:
        """A pytree's leaves go beside their uses, or a model's weights would bury the view."""
        homes: dict[Atom, list[Branch]] = {}
        for wire in self.wires:
            atom = self._resolve(wire.source)
            if atom not in self._twigs and _literal(atom) == "·":
                around = list(ancestors(wire.target))[::-1]
                known = homes.get(atom, around)
                homes[atom] = [mine for mine, theirs in zip(known, around) if mine is theirs]
        homes = {var: homes.get(var, [self.root]) for var in even_if_unused} | homes
        names = (self._names[atom].text for atom in homes if atom in self._names)
        is_roomy = sum(map(str.isidentifier, names)) <= _MAX_INPUTS
        placed: dict[Branch, list[Twig]] = {}
        for atom, around in homes.items():
            outside_loops = itertools.takewhile(lambda group: not group.op, around)
            home = [group for group in outside_loops if group.kind in _HOLDS_INPUTS][-1]
            kind = "constant" if isinstance(atom, Const) else "input"
            name = self._names.get(atom)
            if kind == "input" and name and name.text.isidentifier() and is_roomy:
                home = self.root
            span, text = (name.span, name.text) if name else (home.span, None)
            self._twigs[atom] = Twig(atom, kind, span, _type(atom), kind, text)
            placed.setdefault(home, []).append(self._twigs[atom])
        for home, twigs in placed.items():
            home.children[:0] = _bundled_inputs(twigs)


def _simplified(group: Branch) -> Branch | Twig:
    """A group with one child says nothing that the child cannot."""
    if group.kind == "loop":
        group.children = [inner for child in group.children for inner in _unwrapped(child, group)]
    group.children = [_simplified(c) if isinstance(c, Branch) else c for c in group.children]
    group.children = [inner for child in group.children for inner in _around_loop(child)]
    is_lone_focus = group.is_focus and not any(isinstance(c, Branch) for c in group.children)
    if len(group.children) != 1 or group.op or is_lone_focus:
        group.children = _bundled(group.children)
        return group
    (child,) = group.children
    if group.name and not (group.name == "return" and child.name):
        child.name = group.name
    if isinstance(child, Branch):
        child.title = child.title if child.op else group.title or child.title
        child.span = group.span if group.is_statement and not child.op else child.span
        child.is_statement |= group.is_statement
        child.is_focus |= group.is_focus
    return child


def _unwrapped(child: Branch | Twig, loop: Branch) -> list[Branch | Twig]:
    """The function that is a loop's body needs no box of its own."""
    others = (other for other in loop.children if other is not child)
    is_whole = all(isinstance(other, Twig) and other.op is loop.op for other in others)
    if not (is_whole and isinstance(child, Branch) and child.kind == "function"):
        return [child]
    loop.is_focus |= child.is_focus
    return child.children


def _around_loop(child: Branch | Twig) -> list[Branch | Twig]:
    """Nor does the statement that starts a loop."""
    if not (isinstance(child, Branch) and child.kind == "statement") or child.is_focus:
        return [child]
    last = child.children[-1]
    if not (isinstance(last, Branch) and last.kind == "loop") or len(child.children) > 4:
        return [child]
    last.name = child.name
    return child.children


def _bundled(children: list[Branch | Twig]) -> list[Branch | Twig]:
    """A Python loop's passes become groups, and so do runs of what is still too many."""
    if len(children) > _MAX_CHILDREN:
        lines = [(child.span.file, child.span.line, child.name) for child in children]
        counts = Counter(line for line in lines if line[2])
        first, passes = counts.most_common(1)[0] if counts else (None, 0)
        starts = [index for index, line in enumerate(lines) if line == first]
        if 1 < passes < len(children) / 2:
            ends = [*starts[1:], min(2 * starts[-1] - starts[-2], len(children))]
            middle = [
                _bundle(_bundled(children[start:end]), f"pass {number}")
                for number, (start, end) in enumerate(zip(starts, ends))
            ]
            children = [*children[: starts[0]], *middle, *children[ends[-1] :]]
    covered = 1
    total = len(children)
    while len(children) > _MAX_CHILDREN:
        size = 10 if len(children) <= 10 * _MAX_CHILDREN else 20
        covered *= size
        children = [
            _bundle(children[i : i + size], f"steps {start}–{min(start + covered, total) - 1}")
            for i, start in zip(range(0, len(children), size), itertools.count(0, covered))
        ]
    return children


def _bundle(children: list[Branch | Twig], title: str) -> Branch | Twig:
    if len(children) == 1:
        return children[0]
    return Branch("bundle", children[-1].span, children[-1].name, title, children=children)


def _bundled_inputs(twigs: list[Twig]) -> list[Branch | Twig]:
    if len(twigs) <= _MAX_INPUTS:
        return list(twigs)
    by_variable: dict[str, list[Branch | Twig]] = {}
    for twig in twigs:
        by_variable.setdefault(re.split(r"[\[.]", twig.name or twig.kind)[0], []).append(twig)
    return [
        Branch("bundle", some[0].span, name, f"{len(some)} arrays", children=_bundled(some))
        if len(some) > 1
        else some[0]
        for name, some in by_variable.items()
    ]


def _adopt(group: Branch) -> None:
    for child in group.children:
        child.parent = group
        if isinstance(child, Branch):
            _adopt(child)


def _is_scope(entry: Any) -> bool:
    return isinstance(entry, marks.Scope) and not isinstance(entry, marks.Mark)


def _type(atom: Atom) -> str:
    return spell_type(atom.aval.dtype.name, atom.aval.shape)


def _literal(atom: Atom) -> str:
    if not isinstance(atom, Const) or atom.aval.shape or not isinstance(atom.value, np.ndarray):
        return "·"
    number = atom.value.item()
    return spell_number(number, 4) if isinstance(number, float) else str(number)


def _title(op: Op) -> str:
    name = function_name(op)
    return f"{name.lstrip('_')} (own rule)" if name else op.name
