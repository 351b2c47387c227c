"""`broadcast`: A column and a row make a table that nothing asked for."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from jaxscope.engine.checks import authors
from jaxscope.engine.checks.base import Check
from jaxscope.engine.checks.wording import warning_at
from jaxscope.engine.ir.flow import CASTS, Flow, maker
from jaxscope.engine.ir.places import locate, split_lanes, user_span
from jaxscope.engine.ir.program import Atom, Op, Program
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Sample
from jaxscope.model.findings import Edit, Finding, Fix
from jaxscope.source.expressions import Expressions

_OPERATORS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div}
_BINARY = {*_OPERATORS, "max", "min", "pow", "eq", "ne", "lt", "le", "gt", "ge", "and", "or"}
_ELEMENTWISE = _BINARY | {
    *("neg", "abs", "sign", "square", "integer_pow", "sqrt", "rsqrt", "exp", "exp2", "expm1"),
    *("log", "log1p", "logistic", "tanh", "sin", "cos", "erf", "lgamma", "round", "floor", "ceil"),
    *("not", "is_finite", "select_n", "clamp", "convert_element_type", "stop_gradient"),
}
_KEEPING_DIMS = ("sum", "mean", "max", "min", "amax", "amin", "std", "var", "norm", "logsumexp")


class _Table(NamedTuple):
    op: Op
    column: Atom
    row: Atom
    """As it was before JAX gave it another axis."""
    length: int
    axes: tuple[int, ...]
    """Of the result, those that the user's code sees: none of `vmap`'s."""


class Broadcast(Check):
    urgency = 6

    def on_program(self, sample: Sample) -> None:
        for finding in find(sample.function.program, sample.info, self.project):
            self.report(finding, sample.info.serial, sample)


def find(program: Program, call: CallInfo, project: Project) -> Iterator[Finding]:
    """It needs no values."""
    tables = [table for op in program.walk() if (table := _table(op, project))]
    flow = Flow.of(program) if tables else None
    for table in tables:
        assert flow
        if not _is_asked_for(table, flow, project) and _is_only_totalled(table, tables, flow):
            yield from filter(None, [_finding(table, flow, call, project)])


def _table(op: Op, project: Project) -> _Table | None:
    if op.name not in _BINARY or len({x.aval.shape for x in (*op.inputs, *op.outputs)}) < 3:
        return None
    shape = op.outputs[0].aval.shape
    axes = split_lanes(op.place.full_stack, range(len(shape)), shape).within
    if len(axes) < 2 or not all(x.aval.ndim for x in op.inputs) or not authors.is_forward(op):
        return None
    for column, row in (op.inputs, op.inputs[::-1]):
        sizes, length = [(column.aval.shape[d], row.aval.shape[d]) for d in axes], shape[axes[-1]]
        if length > 1 and sizes[-1] == (1, length) and (length, 1) in sizes:
            given = _as_given(row, op, project)
            if given.aval.shape.count(1) < [size for _, size in sizes].count(1):
                return _Table(op, _as_given(column, op, project), given, length, axes)
    return None


def _as_given(atom: Atom, op: Op, project: Project) -> Atom:
    """Before the same call of JAX's made it fit the other operand."""
    call = authors.written_at(op, project)
    while (
        (made := maker(atom)) and made.name in CASTS and authors.written_at(made, project) == call
    ):
        atom = made.inputs[0]
    return atom


def _is_asked_for(table: _Table, flow: Flow, project: Project) -> bool:
    """Whether the code makes the column itself, as `x[:, None]` does, or pairs `x` with `x`."""
    here = locate(table.op.place, None, project)

    def is_same_array(op: Op, atom: Atom) -> bool:
        return op.name in (*CASTS, "slice") and atom.aval.size == op.outputs[0].aval.size

    def is_column(op: Op, atom: Atom) -> bool:
        is_moved = op.name == "transpose" or (op.name in CASTS and atom.aval.shape[-1:] == (1,))
        return atom.aval.size >= table.length and (op.name in _ELEMENTWISE or is_moved)

    column, row = (flow.backward([x], is_same_array).keys() for x in (table.column, table.row))
    if here.span is None or column & row:
        return True
    for op in filter(None, map(maker, flow.backward([table.column], is_column))):
        is_lower = op.name in CASTS and not is_column(op, op.inputs[0])
        if is_lower and op.inputs[0].aval.size >= table.length:
            there = locate(op.place, None, project)
            if here.library and there.span == here.span:
                return True
            is_near = there.span and (there.span.file, there.span.line) == (
                here.span.file,
                here.span.line,
            )
            is_slip = not is_near and _is_squared_error(table.op, flow)
            if there.called not in _KEEPING_DIMS and not is_slip:
                return True
    return False


def _is_squared_error(op: Op, flow: Flow) -> bool:
    """Nobody wants the mean of that over all pairs, wherever the column was made."""
    squares = list(filter(authors.is_forward, flow.users.get(op.outputs[0], ())))
    totals = [user for user, _ in flow.users_of(y for each in squares for y in each.outputs)]
    is_squared = all(each.name in ("square", "integer_pow") for each in squares)
    return op.name == "sub" and is_squared and {each.name for each in totals} == {"reduce_sum"}


def _is_only_totalled(table: _Table, tables: list[_Table], flow: Flow) -> bool:
    """A table that is wanted meets another, or its rows are used. One that is not ends in a mean,
    which is why no shape gives it away."""
    size = table.op.outputs[0].aval.size
    accidental = flow.forward(t.op.outputs[0] for t in tables)

    def is_inside(atom: Atom) -> bool:
        return atom.aval.size > size // table.length**2

    reached = flow.forward(table.op.outputs, lambda op, x: is_inside(x) and authors.is_forward(op))
    for op, atom in flow.users_of(filter(is_inside, reached)):
        if not authors.is_forward(op) or op.name in (*CASTS, "reduce_sum"):
            continue
        is_whole = atom.aval.size >= size
        if op.name not in (_ELEMENTWISE if is_whole else _OPERATORS):
            return False
        others = (x for x in op.inputs if x.aval.size >= size and x not in accidental)
        if is_whole and not all(_is_repeated(x, flow) for x in others):
            return False
    return not all(map(is_inside, reached))


def _is_repeated(atom: Atom, flow: Flow) -> bool:
    sources = flow.backward([atom], lambda op, _: op.name in CASTS)
    return any(x.aval.size < atom.aval.size for x in sources)


def _finding(table: _Table, flow: Flow, call: CallInfo, project: Project) -> Finding | None:
    op = table.op
    result = tuple(op.outputs[0].aval.shape[d] for d in table.axes)
    side = next(n for n, x in enumerate(op.inputs) if x.aval.shape[table.axes[-1]] == 1)
    column, row = (tuple(x.aval.shape[d] for d in table.axes) for x in op.inputs[:: 1 - 2 * side])
    while row[0] == 1:
        row = row[1:]
    names = (flow.name_of([atom]) for atom in (table.column, table.row))
    first, second = (
        f"`{n}` of shape {s}" if n else f"shape {s}" for n, s in zip(names, (column, row))
    )
    return warning_at(
        Broadcast.code,
        op,
        call,
        project,
        f"{first} and {second} broadcast to {result}, so every element meets every other",
        label=f"makes a table of {' × '.join(map(str, result))}",
        help="drop the column's last axis with `[..., 0]`; if the table is meant, write the row "
        "with `[None, :]`",
        fix=_fix(op, side, project) if column[:-1] == row else None,
    )


def _fix(op: Op, side: int, project: Project) -> Fix | None:
    span, frame = user_span(op.place, project), authors.written_at(op, project)
    if span is None or frame is None or project.span(*frame) != span:
        return None
    source, kind = Expressions(project.text(span.file)), _OPERATORS.get(op.name)
    nodes = [n for n in source.at(span) if isinstance(n, ast.BinOp) and type(n.op) is kind]
    if len(nodes) != 1:
        return None
    node = (nodes[0].left, nodes[0].right)[side]
    edit = Edit(source.span(span.file, node), f"{source.operand(node)}[..., 0]")
    return Fix("Drop the column's last axis", (edit,))
