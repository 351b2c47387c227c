"""`out-of-bounds` as you type: one index, known while tracing, that nothing masks."""

import ast
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxscope.engine.checks import out_of_bounds
from jaxscope.engine.checks.wording import warning_at
from jaxscope.engine.ir import indexing
from jaxscope.engine.ir.flow import CASTS, Flow
from jaxscope.engine.ir.places import user_span
from jaxscope.engine.ir.program import Atom, Const, Op, Program, is_integer
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding
from jaxscope.source.expressions import Expressions
from jaxscope.source.functions import last_name

_FOLDED: dict[str, Callable[..., Any]] = {
    "lt": operator.lt,
    "add": operator.add,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "concatenate": lambda *parts: np.concatenate(parts),
}
"""With casts, these are what JAX makes of a number between brackets."""
_MAX_DEPTH = 8


def find(program: Program, call: CallInfo, project: Project) -> Iterator[Finding]:
    lines = set()
    for op in program.walk():
        if not (indexing.takes_indices(op) and (facts := _facts(op))):
            continue
        span = user_span(op.place, project)
        if span not in lines and _is_fault(op, program, project):
            lines.add(span)
            if fields := out_of_bounds.describe(op, facts, program, project):
                code = out_of_bounds.OutOfBounds.code
                yield from filter(None, [warning_at(code, op, call, project, **fields)])


def _facts(op: Op) -> list[int] | None:
    """As `describe` takes them. Many indices at once may be padding, so only a run judges them."""
    axes, atoms = indexing.axes(op), indexing.index_atoms(op)
    if sum(atom.aval.size for atom in atoms) != len(axes):
        return None
    given = [n for atom in atoms for n in _or_unknown(_folded(atom), atom.aval.size)]
    for position, (axis, index) in enumerate(zip(axes, given)):
        if index is not None and axis.window == 1 and not 0 <= index <= axis.last:
            return [1, index, position, 1]
    return None


def _or_unknown(numbers: np.ndarray | None, size: int) -> list[int | None]:
    return [None] * size if numbers is None else numbers.tolist()


def _folded(atom: Atom, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """Flat."""
    if not (is_integer(atom.aval) or atom.aval.dtype == bool) or atom.aval.size > _MAX_DEPTH:
        return None
    if isinstance(atom, Const):
        return np.asarray(atom.value, atom.aval.dtype).ravel()
    if not (depth and (op := atom.op) and op.name in (*CASTS, *_FOLDED)) or op.name == "transpose":
        return None
    inputs = [_folded(x, depth - 1) for x in op.inputs]
    if any(x is None for x in inputs) or (op.name == "select_n" and len(inputs) != 3):
        return None
    result = _FOLDED.get(op.name, np.asarray)(*inputs).astype(atom.aval.dtype)
    return result if result.size == atom.aval.size else None


def _is_fault(op: Op, program: Program, project: Project) -> bool:
    flow = Flow.of(program)
    return (
        bool(out_of_bounds.suspects(Program([], [op]), project))
        # A branch or a `while_loop` may be there to keep it from running.
        and all(each.length for each in flow.around[op])
        and not out_of_bounds.is_meant(op, program, project)
        and not _is_masked(op, flow)
        and _is_used(op, flow, project)
    )


def _is_masked(op: Op, flow: Flow) -> bool:
    """Whether it may be, anywhere on its way."""
    reached = flow.forward(op.outputs)
    gathered = flow.forward(op.outputs, lambda op, _: op.name in (*CASTS, "concatenate", "stack"))
    for user, atom in flow.users_of(reached):
        others = [x for x in user.inputs if x not in reached]
        if user.name == "select_n" and user.inputs[0] not in reached:
            return True
        if user.name in ("mul", "and", "dot_general") and any(_is_mask(x, flow) for x in others):
            return True
        is_part = user.name in ("slice", "dynamic_slice", "gather")
        if is_part and atom in gathered and atom.aval.size > op.outputs[0].aval.size:
            return True
    return False


def _is_mask(atom: Atom, flow: Flow) -> bool:
    def only_moves(op: Op, _: Atom) -> bool:
        return op.name in (*CASTS, "slice", "dynamic_slice", "gather", "pad", "concatenate", "sub")

    return any(
        x.aval.dtype == bool or (isinstance(x, Const) and not np.all(x.value))
        for x in flow.backward([atom], only_moves)
    )


def _is_used(op: Op, flow: Flow, project: Project) -> bool:
    """What Python does with it, such as printing it, leaves no equation."""
    itself = flow.forward(op.outputs, lambda op, _: op.name in CASTS)
    if any(user.name not in CASTS for user, _ in flow.users_of(itself)):
        return True
    if (span := user_span(op.place, project)) is None:
        return False
    source = Expressions(project.text(span.file))
    if span.column is None:  # Python 3.10 knows only the line.
        nodes = [
            n for n in source.parents if isinstance(n, ast.Subscript) and n.lineno == span.line
        ]
        return bool(nodes) and all(_is_taken(_with_method(n, source), source) for n in nodes)
    reads = (n for n in source.parents if isinstance(n, ast.Subscript | ast.Call))
    return any(_is_taken(n, source) for n in reads if source.span(span.file, n) == span)


def _with_method(node: ast.Subscript, source: Expressions) -> ast.AST:
    """All of `x.at[i].set(v)`."""
    is_at = last_name(node.value) == "at" and isinstance(source.parents[node], ast.Attribute)
    return source.parents[source.parents[node]] if is_at else node


def _is_taken(node: ast.AST, source: Expressions) -> bool:
    parent = source.parents[node]
    if isinstance(parent, ast.Call | ast.FormattedValue):
        return True
    # An index that varies may be tested in Python, before what it read is used.
    slices = [n.slice for n in ast.walk(node) if isinstance(n, ast.Subscript)]
    if not slices or any(isinstance(n, ast.Name) for each in slices for n in ast.walk(each)):
        return False
    if isinstance(parent, ast.Assign) and isinstance(target := parent.targets[0], ast.Name):
        names = (n for n in source.parents if isinstance(n, ast.Name) and n.id == target.id)
        return any(isinstance(name.ctx, ast.Load) for name in names)
    return not isinstance(parent, ast.Expr)
