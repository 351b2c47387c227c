"""The graph's nodes and edges, and the groups that hold them, before there are any numbers.

A group is a run of consecutive ops, so collapsing any of them leaves a graph with no cycle.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from jaxscope.engine.graph.activity import is_elementwise, operands_of
from jaxscope.engine.graph.custom_rules import Primal, function_name
from jaxscope.engine.graph.grouping import MAX_INPUTS, bundled_inputs, simplified
from jaxscope.engine.graph.marking import ArrayName, FunctionCall, StatementRun
from jaxscope.engine.graph.measurements import CARRIED, INITIAL, node_key
from jaxscope.engine.graph.outline_items import (
    OutlineEdge,
    OutlineGroup,
    OutlineNode,
    adopt,
    ancestors,
)
from jaxscope.engine.graph.regions import Differentiated, role_of
from jaxscope.engine.ir.places import Place, user_span
from jaxscope.engine.ir.program import OBSERVATION, Atom, Const, Op, Program
from jaxscope.engine.ir.structure import Branch
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.model.graph import NodeKind
from jaxscope.model.spelling import spell_number, spell_type

_HOLDS_INPUTS = ("function", "scope", "bundle")

_Entry = FunctionCall | StatementRun | marks.Scope | Place
"""What becomes a group. A place stands for a call of a jitted function."""


class Outline:
    def __init__(
        self,
        program: Program,
        primals: Mapping[Op, Primal],
        active: set[Atom],
        names: Mapping[Atom, ArrayName],
        project: Project,
        home: Span,
    ) -> None:
        """`home` stands for the line of whatever has none."""
        self._primals, self._names, self._project, self._home = primals, names, project, home
        self._paths: dict[Place, list[tuple[Hashable, _Entry]]] = {}
        self._aliases: dict[Hashable, Atom] = {}
        self._nodes: dict[Hashable, OutlineNode] = {}
        self._used: set[Atom] = set()
        for each in (program, *(primal.program for primal in primals.values())):
            self._used.update(each.outputs)
            for op in each.walk():
                self._used.update(op.inputs, *(body.outputs for body in op.bodies))
        self.edges: list[OutlineEdge] = []
        self.root = OutlineGroup("function", home)
        self._fill(self.root, program, 0)
        top = simplified(self.root)
        if isinstance(top, OutlineNode) or top.op or top.kind == "rule":
            self.root.children = [top]
        else:
            self.root.children, self.root.title = top.children, top.title
        adopt(self.root)
        self._place_inputs([var for var in program.inputs if var in active])
        adopt(self.root)
        seeds = [atom for op in program.ops if role_of(op) for atom in op.inputs]
        for node in filter(None, map(self.node_of, [*program.outputs, *seeds])):
            node.is_output = True

    def node_of(self, atom: Atom | Op) -> OutlineNode | None:
        """None for a literal."""
        return self._nodes.get(self._resolve(atom))

    def groups_of_ops(self) -> dict[Op, list[OutlineGroup]]:
        """The groups around each op, as far as the body that it is in."""
        groups = {}
        for item in self.root.descendants():
            if item.op and (isinstance(item, OutlineGroup) or item.kind == "operation"):
                around = itertools.takewhile(lambda group: not group.op, ancestors(item))
                groups[item.op] = [*([item] if isinstance(item, OutlineGroup) else []), *around]
        return groups

    def span_of(self, place: Place) -> Span:
        return user_span(place, self._project) or self._home

    def _resolve(self, atom: Atom | Op) -> Atom | Op:
        while atom in self._aliases:
            atom = self._aliases[atom]
        return atom

    def _path(self, place: Place | None) -> list[tuple[Hashable, _Entry]]:
        """What it is inside, outermost first, each with a key that tells executions apart."""
        if place is None:
            return []
        if place not in self._paths:
            path = list(self._path(place.parent))
            for entry in place.stack:
                if isinstance(entry, Differentiated):
                    path = []
                elif isinstance(entry, FunctionCall | StatementRun) or _is_scope(entry):
                    path.append(((id(place.parent), id(entry)), entry))
            self._paths[place] = [*path, (place, place)] if place.call else path
        return self._paths[place]

    def _fill(self, group: OutlineGroup, program: Program, depth: int) -> None:
        opened: list[tuple[Hashable, OutlineGroup]] = []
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
            if op in self._primals:
                inner.children.append(self._rule(op, self._primals[op]))
            else:
                inner.children += [self._control_flow(op)] if op.bodies else self._operation(op)

    def _open(self, entry: _Entry, op: Op) -> OutlineGroup:
        if isinstance(entry, FunctionCall):
            title = entry.function.removesuffix(".__call__").rpartition(".")[2] + "()"
            return OutlineGroup("function", entry.span, title=title, is_focus=entry.is_focus)
        if isinstance(entry, StatementRun):
            return OutlineGroup("statement", entry.span, name=entry.binds, is_statement=True)
        if isinstance(entry, Place):
            return OutlineGroup("call", self.span_of(entry), title=f"{entry.call}()".lstrip("_"))
        return OutlineGroup("scope", self.span_of(op.place), title=entry.name)

    def _node(self, key: Atom | Op, kind: NodeKind, op: Op, text: str) -> OutlineNode:
        results = key.outputs if isinstance(key, Op) else [key]
        type_ = ", ".join(_type(atom) for atom in results[:3]) + ", …" * (len(results) > 3)
        entries = (entry for _, entry in self._path(op.place) if not isinstance(entry, Place))
        stack = "/".join(entry.name for entry in entries if _is_scope(entry))
        name = self._names[key].text if not isinstance(key, Op) and key in self._names else None
        node = OutlineNode(key, kind, self.span_of(op.place), type_, text, name, op, stack)
        self._nodes[key] = node
        return node

    def _operation(self, op: Op) -> list[OutlineNode]:
        operands = [_literal(self._resolve(atom)) for atom in op.inputs[:5]]
        operands += [str(op.params["y"])] if op.name == "integer_pow" else []
        is_plain = set(operands) <= {"·"} or len(op.inputs) > 5
        # As `jnp.zeros` gives.
        is_full = op.name == "broadcast_in_dim" and not is_plain
        text = ("full" if is_full else _title(op)) + (
            "" if is_plain else f"({', '.join(operands)})"
        )
        nodes = [self._node(node_key(op), "operation", op, text)]
        has_partials = is_elementwise(op)
        self.edges += [
            OutlineEdge(atom, nodes[0], operand, is_elementwise=has_partials)
            for operand, atom in enumerate(op.inputs)
        ]
        for position, var in enumerate(op.outputs) if len(op.outputs) > 1 else ():
            if var in self._used:
                nodes.append(self._node(var, "result", op, f"{_title(op)}[{position}]"))
                self.edges.append(OutlineEdge(node_key(op), nodes[-1], 0, is_identity=True))
        return nodes

    def _rule(self, op: Op, primal: Primal) -> OutlineGroup:
        """Its primitives, and then the node through which the whole gradient passes."""
        group = OutlineGroup(
            "rule", self.span_of(op.place), title=f"{function_name(op)}()".lstrip("_")
        )
        self._aliases.update(zip(primal.program.inputs, (op.inputs[i] for i in primal.operands)))
        self._fill(group, primal.program, len(self._path(op.place)))
        if len(group.children) == 1 and isinstance(function := group.children[0], OutlineGroup):
            group.children = function.children if function.kind == "function" else [function]
            group.is_focus = function.is_focus
        group.children += (nodes := self._operation(op))
        results = enumerate(primal.program.outputs, len(op.inputs))
        self.edges += [OutlineEdge(atom, nodes[0], operand) for operand, atom in results]
        return group

    def _control_flow(self, op: Op) -> OutlineGroup:
        is_branch = isinstance(op.structure, Branch)
        group = OutlineGroup(
            "branch" if is_branch else "loop", self.span_of(op.place), None, op.name
        )
        group.op = op
        bodies, operands, n_consts, n_carry = operands_of(op)
        for body in bodies:
            for position, (var, given) in enumerate(zip(body.inputs, operands)):
                if position < n_consts:
                    self._aliases[var] = given
                    continue
                kind = "carry" if position < n_consts + n_carry else "slice"
                group.children.append(node := self._node(var, kind, op, kind))
                self.edges.append(OutlineEdge(given, node, INITIAL, is_identity=True))
                if kind == "carry":
                    result = body.outputs[position - n_consts]
                    self.edges.append(OutlineEdge(result, node, CARRIED, True, is_carried=True))
            self._fill(group, body, len(self._path(op.place)))
        for position, var in enumerate(op.outputs):
            if var in self._used:
                text = "result" if is_branch else "last carry" if position < n_carry else "stacked"
                group.children.append(node := self._node(var, "result", op, text))
                self.edges += [
                    OutlineEdge(body.outputs[position], node, number, is_identity=True)
                    for number, body in enumerate(bodies)
                ]
        return group

    def _place_inputs(self, even_if_unused: Sequence[Atom]) -> None:
        """A pytree's leaves go beside their uses, or a model's weights would bury the view."""
        homes: dict[Atom, list[OutlineGroup]] = {}
        for edge in self.edges:
            atom = self._resolve(edge.source)
            if not isinstance(atom, Op) and atom not in self._nodes and _literal(atom) == "·":
                around = list(ancestors(edge.target))[::-1]
                known = homes.get(atom, around)
                homes[atom] = [mine for mine, theirs in zip(known, around) if mine is theirs]
        homes = {var: homes.get(var, [self.root]) for var in even_if_unused} | homes
        names = (self._names[atom].text for atom in homes if atom in self._names)
        is_roomy = sum(map(str.isidentifier, names)) <= MAX_INPUTS
        placed: dict[OutlineGroup, list[OutlineNode]] = {}
        for atom, around in homes.items():
            outside_loops = itertools.takewhile(lambda group: not group.op, around)
            home = [group for group in outside_loops if group.kind in _HOLDS_INPUTS][-1]
            kind = "constant" if isinstance(atom, Const) else "input"
            name = self._names.get(atom)
            if kind == "input" and name and name.text.isidentifier() and is_roomy:
                home = self.root
            span, text = (name.span, name.text) if name else (home.span, None)
            self._nodes[atom] = OutlineNode(atom, kind, span, _type(atom), kind, text)
            placed.setdefault(home, []).append(self._nodes[atom])
        for home, nodes in placed.items():
            home.children[:0] = bundled_inputs(nodes)


def _is_scope(entry: object) -> bool:
    return isinstance(entry, marks.Scope) and not isinstance(entry, marks.Mark)


def _type(atom: Atom) -> str:
    return _spelt_type(atom.aval.dtype, atom.aval.shape)


@functools.lru_cache(1024)
def _spelt_type(dtype: np.dtype, shape: tuple[int, ...]) -> str:
    return spell_type(dtype.name, shape)


def _literal(atom: Atom | Op) -> str:
    if not isinstance(atom, Const) or atom.aval.shape or not isinstance(atom.value, np.ndarray):
        return "·"
    number = atom.value.item()
    return spell_number(number, 4) if isinstance(number, float) else str(number)


def _title(op: Op) -> str:
    name = function_name(op)
    return f"{name.lstrip('_')} (own rule)" if name else op.name
