"""The graph's nodes and edges, and the groups that hold them, before there are any numbers.

A group is a run of consecutive ops, so collapsing any of them leaves a graph with no cycle.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxscope.engine.graph.activity import is_elementwise, loop_arity
from jaxscope.engine.graph.drafts import EdgeDraft, GroupDraft, NodeDraft, adopt, ancestors
from jaxscope.engine.graph.marking import Activation, Execution, Name
from jaxscope.engine.graph.records import CARRIED, INITIAL, node_key
from jaxscope.engine.graph.regions import Differentiated, role_of
from jaxscope.engine.graph.rules import Inside, function_name
from jaxscope.engine.graph.tidying import MAX_INPUTS, bundled_inputs, simplified
from jaxscope.engine.ir.places import Place
from jaxscope.engine.ir.program import OBSERVATION, Atom, Const, Op, Program
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.model.graph import NodeKind
from jaxscope.model.spelling import spell_number, spell_type

_HOLDS_INPUTS = ("function", "scope", "bundle")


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
        self._nodes: dict[Hashable, NodeDraft] = {}
        self._used: set[Atom] = set()
        for each in (program, *(inside.program for inside in insides.values())):
            self._used.update(each.outputs)
            for op in each.walk():
                self._used.update(op.inputs, *(body.outputs for body in op.bodies))
        self.edges: list[EdgeDraft] = []
        self.root = GroupDraft("function", home)
        self._fill(self.root, program, 0)
        top = simplified(self.root)
        if isinstance(top, NodeDraft) or top.op or top.kind == "rule":
            self.root.children = [top]
        else:
            self.root.children, self.root.title = top.children, top.title
        adopt(self.root)
        self._place_inputs([var for var in program.inputs if var in active])
        adopt(self.root)
        seeds = [atom for op in program.ops if role_of(op) for atom in op.inputs]
        for node in filter(None, map(self.node_of, [*program.outputs, *seeds])):
            node.is_output = True

    def node_of(self, atom: Hashable) -> NodeDraft | None:
        """None for a literal."""
        return self._nodes.get(self._resolve(atom))

    def groups_of_ops(self) -> dict[Op, list[GroupDraft]]:
        """The groups around each op, as far as the body that it is in."""
        groups = {}
        for item in self.root.descendants():
            if item.op and (isinstance(item, GroupDraft) or item.kind == "operation"):
                around = itertools.takewhile(lambda group: not group.op, ancestors(item))
                groups[item.op] = [*([item] if isinstance(item, GroupDraft) else []), *around]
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

    def _fill(self, group: GroupDraft, program: Program, depth: int) -> None:
        opened: list[tuple[Hashable, GroupDraft]] = []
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

    def _open(self, entry: Any, op: Op) -> GroupDraft:
        if isinstance(entry, Activation):
            title = entry.function.removesuffix(".__call__").rpartition(".")[2] + "()"
            return GroupDraft("function", entry.span, title=title, is_focus=entry.is_focus)
        if isinstance(entry, Execution):
            return GroupDraft("statement", entry.span, name=entry.binds, is_statement=True)
        if isinstance(entry, Place):
            return GroupDraft("call", self.span_of(entry), title=f"{entry.call}()".lstrip("_"))
        return GroupDraft("scope", self.span_of(op.place), title=entry.name)

    def _node(self, key: Any, kind: NodeKind, op: Op, text: str) -> NodeDraft:
        results = op.outputs if key is op else [key]
        type_ = ", ".join(_type(atom) for atom in results[:3]) + ", …" * (len(results) > 3)
        stack = "/".join(entry.name for _, entry in self._path(op.place) if _is_scope(entry))
        name = self._names[key].text if key in self._names else None
        node = NodeDraft(key, kind, self.span_of(op.place), type_, text, name, op, stack)
        self._nodes[key] = node
        return node

    def _operation(self, op: Op) -> list[NodeDraft]:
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
            EdgeDraft(atom, nodes[0], operand, is_elementwise=has_partials)
            for operand, atom in enumerate(op.inputs)
        ]
        for position, var in enumerate(op.outputs) if len(op.outputs) > 1 else ():
            if var in self._used:
                nodes.append(self._node(var, "result", op, f"{_title(op)}[{position}]"))
                self.edges.append(EdgeDraft(node_key(op), nodes[-1], 0, is_identity=True))
        return nodes

    def _rule(self, op: Op, inside: Inside) -> GroupDraft:
        """Its primitives, and then the node through which the whole gradient passes."""
        group = GroupDraft(
            "rule", self.span_of(op.place), title=f"{function_name(op)}()".lstrip("_")
        )
        self._aliases.update(zip(inside.program.inputs, inside.operands))
        self._fill(group, inside.program, len(self._path(op.place)))
        if len(group.children) == 1 and isinstance(function := group.children[0], GroupDraft):
            group.children = function.children if function.kind == "function" else [function]
            group.is_focus = function.is_focus
        group.children += (nodes := self._operation(op))
        results = enumerate(inside.program.outputs, len(op.inputs))
        self.edges += [EdgeDraft(atom, nodes[0], operand) for operand, atom in results]
        return group

    def _control_flow(self, op: Op) -> GroupDraft:
        is_cond = op.name == "cond"
        group = GroupDraft("branch" if is_cond else "loop", self.span_of(op.place), None, op.name)
        group.op = op
        bodies = op.bodies if is_cond else op.bodies[-1:]
        skipped, n_consts, n_carry = (1, len(op.inputs) - 1, 0) if is_cond else loop_arity(op)
        for body in bodies:
            for position, (var, given) in enumerate(zip(body.inputs, op.inputs[skipped:])):
                if position < n_consts:
                    self._aliases[var] = given
                    continue
                kind = "carry" if position < n_consts + n_carry else "slice"
                group.children.append(node := self._node(var, kind, op, kind))
                self.edges.append(EdgeDraft(given, node, INITIAL, is_identity=True))
                if kind == "carry":
                    result = body.outputs[position - n_consts]
                    self.edges.append(EdgeDraft(result, node, CARRIED, True, is_carried=True))
            self._fill(group, body, len(self._path(op.place)))
        for position, var in enumerate(op.outputs):
            if var in self._used:
                text = "result" if is_cond else "last carry" if position < n_carry else "stacked"
                group.children.append(node := self._node(var, "result", op, text))
                self.edges += [
                    EdgeDraft(body.outputs[position], node, number, is_identity=True)
                    for number, body in enumerate(bodies)
                ]
        return group

    def _place_inputs(self, even_if_unused: Sequence[Atom]) -> None:
        """A pytree's leaves go beside their uses, or a model's weights would bury the view."""
        homes: dict[Atom, list[GroupDraft]] = {}
        for edge in self.edges:
            atom = self._resolve(edge.source)
            if atom not in self._nodes and _literal(atom) == "·":
                around = list(ancestors(edge.target))[::-1]
                known = homes.get(atom, around)
                homes[atom] = [mine for mine, theirs in zip(known, around) if mine is theirs]
        homes = {var: homes.get(var, [self.root]) for var in even_if_unused} | homes
        names = (self._names[atom].text for atom in homes if atom in self._names)
        is_roomy = sum(map(str.isidentifier, names)) <= MAX_INPUTS
        placed: dict[GroupDraft, list[NodeDraft]] = {}
        for atom, around in homes.items():
            outside_loops = itertools.takewhile(lambda group: not group.op, around)
            home = [group for group in outside_loops if group.kind in _HOLDS_INPUTS][-1]
            kind = "constant" if isinstance(atom, Const) else "input"
            name = self._names.get(atom)
            if kind == "input" and name and name.text.isidentifier() and is_roomy:
                home = self.root
            span, text = (name.span, name.text) if name else (home.span, None)
            self._nodes[atom] = NodeDraft(atom, kind, span, _type(atom), kind, text)
            placed.setdefault(home, []).append(self._nodes[atom])
        for home, nodes in placed.items():
            home.children[:0] = bundled_inputs(nodes)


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
