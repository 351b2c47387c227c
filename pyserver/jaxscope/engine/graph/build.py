"""From a function and its arguments to its graph."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import UnionType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxscope.engine import guard
from jaxscope.engine.graph import nan_paths, regions
from jaxscope.engine.graph.activity import Cotangents, activate, is_whole
from jaxscope.engine.graph.assembly import assemble
from jaxscope.engine.graph.backward import BackwardPass
from jaxscope.engine.graph.custom_rules import primals_of
from jaxscope.engine.graph.derivatives import Pullbacks
from jaxscope.engine.graph.executables import executables_for
from jaxscope.engine.graph.forward import ForwardPass, OpFailed
from jaxscope.engine.graph.marking import Focus, marking
from jaxscope.engine.graph.measurements import Measurements
from jaxscope.engine.graph.outline import Outline
from jaxscope.engine.graph.seeds import seed
from jaxscope.engine.graph.selection import Selection, select
from jaxscope.engine.graph.zeros import stops_of
from jaxscope.engine.ir.program import OBSERVATION, Atom, CannotExamine, Program
from jaxscope.engine.ir.structure import Loop
from jaxscope.engine.jax_internals import decisions, isolation
from jaxscope.engine.jax_internals.core import Jaxpr
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.model.graph import Graph
from jaxscope.model.graph_routes import Routes
from jaxscope.model.spelling import spell_bytes

MAX_BYTES = 8 * 10**9


def graph_of_call(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    project: Project,
    focus: Focus | None = None,
    cotangent: object = None,
) -> Graph:
    """What the call differentiates, with its real cotangent, or else the call itself."""
    leaves, structure = jax.tree.flatten((tuple(args), dict(kwargs)))

    def trace(kinds: type | UnionType) -> tuple[Jaxpr, list[ArrayLike]]:
        positions = [i for i, leaf in enumerate(leaves) if _is_data(leaf, kinds)]

        def call(*arrays: jax.Array) -> list[jax.Array]:
            traced = dict(zip(positions, arrays))
            given, named = structure.unflatten([traced.get(i, x) for i, x in enumerate(leaves)])
            return [
                y for y in jax.tree.leaves(function(*given, **named)) if isinstance(y, jax.Array)
            ]

        arrays = [leaves[i] for i in positions]
        try:
            with tracing(project, focus):
                return jax.make_jaxpr(call)(*arrays), arrays
        except decisions.NEEDS_A_VALUE:
            # Copies, as the call may donate them.
            taken = decisions.record(lambda: call(*map(jnp.array, arrays)))
        with decisions.given(taken), tracing(project, focus):
            return jax.make_jaxpr(call)(*arrays), arrays

    with isolation.ours():
        try:
            jaxpr, arrays = trace(jax.Array | np.ndarray | np.floating | float)
        except Exception:
            # A number or a NumPy array may be a static argument.
            try:
                jaxpr, arrays = trace(jax.Array)
            except Exception as error:
                guard.show_traceback(error)
                raise CannotExamine(f"tracing it failed ({guard.describe_error(error)})") from error
        name = focus.name if focus else getattr(function, "__name__", "the call")
        return graph_of_jaxpr(name, jaxpr, arrays, project, focus, cotangent)


@contextlib.contextmanager
def tracing(project: Project, focus: Focus | None) -> Iterator[None]:
    """What is traced inside can be given to `graph_of_jaxpr`."""
    with regions.leaving_copies(), marking(project, focus):
        yield


def graph_of_jaxpr(
    name: str,
    jaxpr: Jaxpr,
    arguments: Sequence[ArrayLike],
    project: Project,
    focus: Focus | None,
    cotangent: object = None,
    parameters: Sequence[str] | None = None,
) -> Graph:
    """Call this inside `isolation.ours()`. `parameters` is as for `select`."""
    selection = select(jaxpr, arguments, focus, cotangent is not None, parameters)
    if not selection.inputs:
        raise CannotExamine("it has no floating-point argument to differentiate, such as 2.0")
    notes, invented = list(selection.notes), ()
    if selection.is_seeded:
        cotangents: Cotangents = [
            np.ones(y.aval.shape, y.aval.dtype) for y in selection.program.outputs
        ]
    else:
        cotangents, note, is_invented = seed(selection.program, cotangent)
        notes, invented = [*notes, note], ("cotangent",) * is_invented
    home = Span(focus.file, focus.line) if focus else Span("", 1)
    graph = _differentiate(name, selection, cotangents, project, home)
    return _finished(replace(graph, notes=(*notes, *graph.notes), invented=invented), project)


def _differentiate(
    name: str, selection: Selection, cotangents: Cotangents, project: Project, home: Span
) -> Graph:
    whole = selection.program
    program, notes = whole.without_callbacks(), []
    made = {*program.inputs, *(var for op in program.ops for var in op.outputs)}
    seeds = [(y, ct) for y, ct in zip(whole.outputs, cotangents) if ct is not None]
    if len(program.ops) < len(whole.ops):
        if any(getattr(y, "op", None) and y not in made for y, _ in seeds):
            raise CannotExamine("its result depends on a callback, which must not run again")
        notes.append("What depends on a callback is left out.")
    program.outputs = [y for y, _ in seeds]
    if (size := _bytes_kept(program)) > MAX_BYTES:
        raise CannotExamine(
            f"its values come to {spell_bytes(size)}, and a graph holds {spell_bytes(MAX_BYTES)} "
            "at most. Give smaller arguments"
        )
    active: set[Atom] = set()
    activate(program, selection.inputs, active)
    primals = primals_of(program, is_whole)
    measurements = Measurements()
    with executables_for(program) as executables, np.errstate(all="ignore"):
        pullbacks = Pullbacks(active, executables)
        # Other threads compile these while the outline is made, in the order of their use.
        ops = [op for op in program.walk() if not op.bodies and op.name != OBSERVATION]
        for op in ops:
            executables.of_op(op)
        for op in reversed(ops):
            pullbacks.prepare(op)
        outline = Outline(program, primals, active, selection.names, project, home)
        forward = ForwardPass(primals, executables, measurements)
        backward = BackwardPass(forward, pullbacks, active, outline.groups_of_ops())
        try:
            backward.run(forward.run(program, selection.arguments), [ct for _, ct in seeds])
        except OpFailed as failure:
            raise _explained(failure, outline.span_of(failure.op.place)) from failure
    computed = measurements.by_key
    unreached = {x for x in active if x in computed and computed[x].grad is None}
    stops = stops_of(program, selection.inputs, unreached, outline)
    return replace(assemble(name, outline, measurements, stops), notes=tuple(notes))


def _explained(failure: OpFailed, span: Span) -> CannotExamine:
    guard.show_traceback(failure)
    cause = f" ({guard.describe_error(failure.__cause__)})" if failure.__cause__ else ""
    return CannotExamine(f"`{failure.op.name}` at {span.file}:{span.line} {failure}{cause}")


def _bytes_kept(program: Program) -> int:
    """Every value is kept for the backward pass, and so is each of a scan's carries."""
    total = 0
    for op in program.ops:
        carried = op.structure.carry if isinstance(op.structure, Loop) and not op.is_while else 0
        for position, var in enumerate(op.outputs):
            copies = op.length if position < carried else 1
            total += copies * math.prod(var.aval.shape) * var.aval.dtype.itemsize
        total += max(map(_bytes_kept, op.bodies), default=0)
    return total


def _finished(graph: Graph, project: Project) -> Graph:
    routes, notes = Routes(graph), list(graph.notes)
    for group in graph.groups:
        if group.loop and len(group.loop.shown) < group.loop.length:
            notes.append(
                f"Inside the loop at {group.span.file}:{group.span.line}, the numbers cover "
                f"{len(group.loop.shown):,} of {group.loop.length:,} iterations, and its lines' "
                "gains are estimated from those. Its plot and the numbers outside it cover all."
            )
    places = {(item.span.file, item.span.line) for item in (*graph.nodes, *graph.groups)}
    texts = {file: project.text(file).split("\n") for file in {f for f, _ in places if f}}
    return replace(
        graph,
        notes=tuple(dict.fromkeys(notes)),
        amplifiers=routes.amplifiers(),
        path=nan_paths.main_path(graph, routes),
        lines={
            f"{file}:{line}": texts[file][line - 1].strip()
            for file, line in sorted(places)
            if file and line <= len(texts[file])
        },
        root=str(project.root),
    )


def _is_data(leaf: object, kinds: type | UnionType) -> bool:
    return isinstance(leaf, kinds) and not (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU"
    )
