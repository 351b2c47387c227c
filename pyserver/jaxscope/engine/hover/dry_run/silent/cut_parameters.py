"""`no-gradient` as you type: a leaf that is trained, and that no loss gives a gradient."""

import ast
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax

from jaxscope.engine.checks.no_gradient import causes
from jaxscope.engine.checks.no_gradient.causes import Cause
from jaxscope.engine.checks.wording import spell_names, warning_at
from jaxscope.engine.gradients import cuts
from jaxscope.engine.hover.dry_run.silent.differentiations import (
    Differentiation,
    Differentiations,
    Edge,
    Leaf,
)
from jaxscope.engine.ir.flow import CASTS, Flow
from jaxscope.engine.ir.places import stack_of, user_span
from jaxscope.engine.ir.program import Atom, Op, Program
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.taps.parameters import outwards
from jaxscope.model.findings import Finding, Span
from jaxscope.source.expressions import Expressions
from jaxscope.source.functions import FunctionNode, last_name

_CODE = "no-gradient"
_DIFFERENTIATE = ("grad", "value_and_grad", "filter_grad", "filter_value_and_grad")
_MAX_LEAVES = 64
"""So many of a loss's cut leaves are followed, each through all of the script."""


@dataclass
class _Loss:
    """The first execution of a differentiation."""

    of: Differentiation
    inputs: dict[int, Op] = field(default_factory=dict)
    gradients: dict[int, Op] = field(default_factory=dict)
    ops: set[Op] = field(default_factory=set)
    result: Op | None = None
    is_plain: bool = True
    """Whether it is neither inside another derivative nor around one."""


class _Suspect(NamedTuple):
    loss: _Loss
    number: int
    cause: Cause

    @property
    def leaf(self) -> Leaf:
        return self.loss.of.leaves[self.number]


def find(
    program: Program, seen: Differentiations, call: CallInfo, project: Project
) -> Iterator[Finding]:
    flow, source = Flow.of(program), _Source(project)
    losses = _losses(program, flow)
    suspects = [each for loss in losses if loss.is_plain for each in _cut_off(loss, flow, source)]
    cut = {(each.loss.of, each.number) for each in suspects}
    # What could not be followed may be learning too.
    learning = {x for own in seen.listed for n, x in enumerate(own.leaves) if (own, n) not in cut}
    callers = {own.caller for own in seen.listed}
    has_seen_all = bool(suspects) and seen.has_seen_all and len(callers) >= source.derivatives
    has_seen_all = has_seen_all and not (seen.has_uncalled and source.chooses_its_loss)
    lines: dict[tuple[str, int], list[_Suspect]] = defaultdict(list)
    for each in suspects:
        if has_seen_all or each.cause.kind == "closure":
            place = each.cause.place
            span = user_span(place.place, project) if isinstance(place, Op) else place
            is_idle = not any(_may_be_same(each.leaf, other) for other in learning)
            if span and is_idle and _is_sure(each, cut, source) and _is_trained(each, flow):
                lines[span.file, span.line].append(each)
    return filter(None, (_finding(group, call, project) for group in lines.values()))


def _losses(program: Program, flow: Flow) -> list[_Loss]:
    found: dict[Differentiation, _Loss] = {}
    under_way: list[_Loss] = []
    for op in program.walk():
        edge = next((entry for entry in op.place.stack if isinstance(entry, Edge)), None)
        if edge is None:
            for loss in under_way:
                loss.ops.add(op)
            continue
        if edge.of not in found:
            under_way.append(found.setdefault(edge.of, _Loss(edge.of)))
        loss = found[edge.of]
        transforms = (e for e in op.place.full_stack if isinstance(e, marks.Transform))
        loss.is_plain &= all(each.name == "vmap" for each in transforms)
        for other in (other for other in under_way if other is not loss):
            loss.is_plain = other.is_plain = False
        if edge.role == "aux":
            flow.results.add(op.inputs[0])
        elif edge.role == "input":
            loss.inputs.setdefault(edge.leaf, op)
        else:
            under_way = [other for other in under_way if other is not loss]
            if edge.role == "loss":
                loss.result = loss.result or op
            else:
                loss.gradients.setdefault(edge.leaf, op)
    return list(found.values())


def _cut_off(loss: _Loss, flow: Flow, source: "_Source") -> Iterator[_Suspect]:
    if loss.result is None:
        return
    within = flow.around[loss.result]
    reasons = cuts.Cuts(flow, loss.result.inputs[0], within, loss.ops.__contains__)
    found = ((n, op, cut) for n, op in loss.inputs.items() if (cut := reasons.of(op.outputs[0])))
    for _, (number, op, cut) in zip(range(_MAX_LEAVES), found):
        if cut.kind == "unused" and (reader := _outer_reader(op.inputs[0], reasons)):
            yield _Suspect(loss, number, Cause("closure", reader))
        elif cut.kind == "unused":
            yield _Suspect(loss, number, Cause("unused", source.parameter(loss.of, number) or op))
        elif cut.op and cut.kind in ("flat", "dropped"):
            yield _Suspect(loss, number, Cause(cut.kind, cut.op, cuts.spell(cut.op)))


def _outer_reader(atom: Atom, reasons: cuts.Cuts) -> Op | None:
    return next(filter(None, map(reasons.first_reader, (atom, *outwards(atom)))), None)


def _may_be_same(leaf: Leaf, other: Leaf) -> bool:
    """Another loss may be given only a part of the tree."""
    return leaf.type == other.type and all(
        a == b for a, b in zip(leaf.path[::-1], other.path[::-1])
    )


def _is_sure(each: _Suspect, cut: set[tuple[Differentiation, int]], source: "_Source") -> bool:
    """Only the first steps were followed, and a later one may take another branch."""
    kind, place, own = each.cause.kind, each.cause.place, each.loss.of
    if kind == "closure":
        return True
    if kind == "flat":
        return isinstance(place, Op) and not source.has_branch(place, own)
    if kind == "unused":
        used = [x for n, x in enumerate(own.leaves) if (own, n) not in cut]
        if not used or not source.is_only_made(_own_key(each.leaf, used)):
            return False
    return not source.has_any_branch(each.loss)


def _own_key(leaf: Leaf, used: list[Leaf]) -> object:
    """That of the largest part of the tree which holds it, and nothing that is used."""
    for end, key in enumerate(leaf.path, 1):
        if all((x.argument, x.path[:end]) != (leaf.argument, leaf.path[:end]) for x in used):
            return getattr(key, "key", getattr(key, "name", None))
    return None


def _is_trained(each: _Suspect, flow: Flow) -> bool:
    """Whether something that is made from its gradient is added to it."""
    if (gradient := each.loss.gradients.get(each.number)) is None:
        return False
    old, step = gradient.inputs[0], flow.forward(gradient.outputs)

    def keeps(op: Op, _: Atom) -> bool:
        return op.name in (*CASTS, "copy", "mul") and op not in each.loss.ops

    originals = flow.backward((old, *outwards(old)), lambda op, _: op.name == "copy")
    itself = flow.forward(originals, keeps)
    return any(
        op.name in ("add", "sub") and any(x in step and x is not atom for x in op.inputs)
        for op, atom in flow.users_of(itself)
        if op not in each.loss.ops
    )


def _finding(group: list[_Suspect], call: CallInfo, project: Project) -> Finding | None:
    cause, names = group[0].cause, list(dict.fromkeys(map(_name, group)))
    (why, label, help), is_many = causes.WORDS[cause.kind], len(names) > 1
    why = why.format(op=cause.called, them="them" if is_many else "it")
    subject = spell_names(names) if all(names) else "the parameters" if is_many else "a parameter"
    if all(names) and len(names) >= _MAX_LEAVES:
        subject = f"`{names[0]}` and many more"
    message = f"{subject} {'get' if is_many else 'gets'} no gradient: {why}"
    if not isinstance(cause.place, Op):
        return Finding(_CODE, "warning", cause.place, message, label=label, help=help)
    finding = warning_at(_CODE, cause.place, call, project, message, label=label, help=help)
    if finding and cause.kind == "flat":
        fix = causes.straight_through(finding.span, project.text(finding.file))
        return replace(finding, fix=fix)
    return finding


def _name(each: _Suspect) -> str:
    names, path = each.loss.of.names, jax.tree_util.keystr(each.leaf.path)
    if names and (name := names[each.leaf.argument]):
        return name + path
    # NNX differentiates a module's state, and builds the module again inside.
    state = re.fullmatch(r"\.states\[0\](.*)\.value", path)
    return re.sub(r"\['(\w+)'\]", r".\1", state[1]).lstrip(".") if state else path


class _Source:
    """What the user's files say of code that the dry run did not come to."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._losses: dict[Differentiation, bool] = {}

    @functools.cached_property
    def _nodes(self) -> dict[str, list[ast.AST]]:
        files = self._project.loaded_files()
        return {file: list(ast.walk(ast.parse(self._project.text(file)))) for file in files}

    @functools.cached_property
    def derivatives(self) -> int:
        """How many lines ask for a gradient."""
        return len(
            {
                (file, each.lineno)
                for file, nodes in self._nodes.items()
                for node in nodes
                for each in (getattr(node, "func", None), *getattr(node, "decorator_list", ()))
                if each and not isinstance(each, ast.Call) and last_name(each) in _DIFFERENTIATE
            }
        )

    @functools.cached_property
    def _words(self) -> Counter[object]:
        fields = {ast.Constant: "value", ast.Attribute: "attr", ast.keyword: "arg"}
        nodes = (node for nodes in self._nodes.values() for node in nodes)
        return Counter(getattr(node, fields[type(node)]) for node in nodes if type(node) in fields)

    @functools.cached_property
    def chooses_its_loss(self) -> bool:
        """Whether some `grad` is given a variable, which may later hold another function."""
        nodes = [node for nodes in self._nodes.values() for node in nodes]
        defined = {node.name for node in nodes if isinstance(node, FunctionNode)}
        calls = (node for node in nodes if isinstance(node, ast.Call) and node.args)
        return any(
            not isinstance(call.args[0], ast.Lambda) and last_name(call.args[0]) not in defined
            for call in calls
            if last_name(call.func) in _DIFFERENTIATE
        )

    def is_only_made(self, key: object) -> bool:
        """Other code may set or use one that is named again, or picked by a number."""
        return isinstance(key, str) and self._words[key] == 1

    @functools.cached_property
    def _branching(self) -> dict[tuple[str, int], bool]:
        """By line, whether its innermost function has a branch that does more than raise."""

        def is_branch(node: ast.AST) -> bool:
            is_check = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
            return isinstance(node, ast.If | ast.IfExp | ast.Match | ast.While) and not is_check

        found = {}
        for file, nodes in self._nodes.items():
            for node in (node for node in nodes if isinstance(node, FunctionNode | ast.Lambda)):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                has_one = any(map(is_branch, ast.walk(node)))
                found |= {(file, line): has_one for line in lines}
        return found

    def has_branch(self, op: Op, own: Differentiation) -> bool:
        """In the functions that lead from the loss to it."""
        stack = [(f.span.file, f.span.line) for f in stack_of(op.place, None, self._project)]
        inside = stack[stack.index(own.caller) + 1 :] if own.caller in stack else stack
        return any(map(self._branching.get, inside))

    def has_any_branch(self, loss: _Loss) -> bool:
        if loss.of not in self._losses:
            self._losses[loss.of] = any(self.has_branch(op, loss.of) for op in loss.ops)
        return self._losses[loss.of]

    def parameter(self, own: Differentiation, number: int) -> Span | None:
        if not (own.function and (name := own.names[own.leaves[number].argument])):
            return None
        file, first = own.function.co_filename, own.function.co_firstlineno
        nodes = (n for n in self._nodes.get(file, ()) if isinstance(n, ast.arg) and n.arg == name)
        node = min((n for n in nodes if n.lineno >= first), key=lambda n: n.lineno, default=None)
        return node and Expressions(self._project.text(file)).span(file, node)
