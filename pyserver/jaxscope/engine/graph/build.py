"""From a function and its arguments to its graph."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.compat import decisions, isolation, jaxprs
from jaxscope.engine.examine.flatten import flatten
from jaxscope.engine.examine.origins import is_inexact
from jaxscope.engine.examine.program import OBSERVATION, Atom, CannotExamine, Program
from jaxscope.engine.graph import regions
from jaxscope.engine.graph.assembly import assemble
from jaxscope.engine.graph.activity import Cotangents, activate, is_whole, loop_arity
from jaxscope.engine.graph.invention import invent
from jaxscope.engine.graph.marking import Focus, Name, marking
from jaxscope.engine.graph.outline import Outline
from jaxscope.engine.graph.rules import insides_of
from jaxscope.engine.graph.sweep import StepFailed, Sweep
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.model.graph import Graph
from jaxscope.model.graph_routes import Routes
from jaxscope.model.spelling import spell_bytes, spell_count, spell_type

MAX_BYTES = 8 * 10**9


class NotReached(CannotExamine):
    """The call never runs the function in focus."""


def graph_of_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    project: Project,
    focus: Focus | None = None,
    cotangent: Any = None,
) -> Graph:
    """What the call differentiates, with its real cotangent, or else the call itself."""
    leaves, structure = jax.tree.flatten((tuple(args), dict(kwargs)))

    def trace(kinds: Any) -> tuple[Any, list[Any]]:
        positions = [i for i, leaf in enumerate(leaves) if _is_data(leaf, kinds)]

        def call(*arrays: Any) -> list[Any]:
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
    jaxpr: Any,
    arguments: Sequence[Any],
    project: Project,
    focus: Focus | None,
    cotangent: Any = None,
    is_focus_itself: bool = False,
) -> Graph:
    """Call this inside `isolation.ours()`."""
    program = flatten(jaxpr, is_whole=is_whole)
    arguments = [_on_one_device(x, var) for x, var in zip(arguments, program.inputs)]
    names = _names_in(program)
    every_copy = regions.cut_copies(program)
    copies = [copy for copy in every_copy if not focus or regions.has_focus(copy)]
    if is_focus_itself and sum(is_inexact(atom.aval) for atom in program.outputs) == 1:
        # A loss that takes a gradient inside, as against a training step.
        copies = []
    is_real = bool(copies) and cotangent is None
    found, notes = copies if is_real else [], []
    if focus and not (is_real or is_focus_itself):
        found = regions.cut_focus(program)
        if every_copy and cotangent is None and regions.is_only_in_rules(program):
            found, is_real = every_copy, True
            notes.append(f"`{focus.name}` is inside one node, so this is the graph around it.")
        elif not found:
            program, found = _inside_a_rule(jaxpr, focus)
            names = _names_in(program)
            notes.append(
                f"`{focus.name}` runs inside a function that has its own rule. It is "
                "differentiated alone here, and the rule may treat it otherwise."
            )
    active = [var for var in program.inputs if is_inexact(var.aval)]
    if found:
        visit = regions.visit(program, arguments, found)
        program, arguments, active = visit.region.program, visit.arguments, visit.region.active
        names |= _names_in(program)
        notes += _notes_on(visit, len(found))
    if not active:
        raise CannotExamine("it has no floating-point argument to differentiate, such as 2.0")
    cotangents: Cotangents = [
        np.ones(y.aval.shape, y.aval.dtype) for y in program.outputs if is_real
    ]
    invented: tuple[str, ...] = ()
    if not is_real:
        cotangents, note, is_invented = _seed(program, cotangent)
        notes, invented = [*notes, note], ("cotangent",) * is_invented
    home = Span(focus.file, focus.line) if focus else Span("", 1)
    graph = _differentiate(name, program, arguments, active, cotangents, names, project, home)
    return _finished(replace(graph, notes=(*notes, *graph.notes), invented=invented), project)


def _inside_a_rule(jaxpr: Any, focus: Focus) -> tuple[Program, list[regions.Region]]:
    """A solver with a derivative of its own calls the user's function inside that one op."""
    program = flatten(
        jaxpr, is_whole=lambda eqn: is_whole(eqn) and not regions.focus_inside(eqn.params)
    )
    regions.cut_copies(program)
    if found := regions.cut_focus(program):
        return program, found
    raise NotReached(f"the call does not run `{focus.name}`")


def _differentiate(
    name: str,
    whole: Program,
    arguments: Sequence[Any],
    inputs: Sequence[Atom],
    cotangents: Cotangents,
    names: Mapping[Atom, Name],
    project: Project,
    home: Span,
) -> Graph:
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
    activate(program, inputs, active)
    insides = insides_of(program, is_whole)
    outline = Outline(program, insides, active, names, project, home)
    sweep = Sweep(active, insides, outline.groups_of_ops())
    try:
        sweep.run(program, arguments, [ct for _, ct in seeds])
    except StepFailed as failure:
        guard.show_traceback(failure)
        span = outline.span_of(failure.op.place)
        cause = f" ({guard.describe_error(failure.__cause__)})" if failure.__cause__ else ""
        raise CannotExamine(
            f"`{failure.op.name}` at {span.file}:{span.line} {failure}{cause}"
        ) from failure
    return replace(assemble(name, outline, sweep), notes=tuple(notes))


def _bytes_kept(program: Program) -> int:
    """Every value is kept for the backward pass, and so is each of a scan's carries."""
    total = 0
    for op in program.ops:
        carried = loop_arity(op)[2] if op.name == "scan" else 0
        for position, var in enumerate(op.outputs):
            copies = op.params["length"] if position < carried else 1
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
        path=routes.main_path(),
        lines={
            f"{file}:{line}": texts[file][line - 1].strip()
            for file, line in sorted(places)
            if file and line <= len(texts[file])
        },
        root=str(project.root),
    )


def _seed(program: Program, cotangent: Any) -> tuple[Cotangents, str, bool]:
    """Each output's cotangent, what to say of them, and whether they are made up."""
    floats = [i for i, atom in enumerate(program.outputs) if is_inexact(atom.aval)]
    if not floats:
        raise CannotExamine("it has no floating-point result to differentiate")
    given = [1] if cotangent is None else jax.tree.leaves(cotangent)
    if len(given) not in (1, len(floats)):
        raise CannotExamine(
            f"it has {spell_count(len(floats), 'floating-point result')}, "
            f"and the cotangent has {spell_count(len(given), 'array')}"
        )
    cotangents: Cotangents = [None] * len(program.outputs)
    for position, leaf in zip(floats, given):
        aval = program.outputs[position].aval
        leaf = invent([leaf])[0] if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
        if np.ndim(leaf) and np.shape(leaf) != aval.shape:
            raise CannotExamine(
                f"its result is {spell_type(aval.dtype.name, aval.shape)}, "
                f"and the cotangent has the shape {list(np.shape(leaf))}"
            )
        cotangents[position] = np.broadcast_to(np.asarray(leaf, aval.dtype), aval.shape)
    subject = "its first floating-point result" if len(given) < len(floats) else "its result"
    if cotangent is not None:
        is_invented = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in given)
        origin = "invented: random numbers" if is_invented else "as you gave it"
        return cotangents, f"The cotangent of {subject} is {origin}.", is_invented
    if program.outputs[floats[0]].aval.shape:
        return cotangents, f"The cotangent is invented: ones, for the sum of {subject}.", True
    return cotangents, f"The gradient of {subject}.", False


def _notes_on(visit: regions.Visit, count: int) -> Iterator[str]:
    if count > 1:
        which = "first that gave a NaN or an infinity" if visit.is_faulty else "first"
        yield f"The call comes to it in {count} places, and this is the {which}."
    if visit.iterations:
        yield f"This is iteration {', '.join(map(str, visit.iterations))} of the loop around it."
    if regions.is_under_vmap(visit.region):
        yield "An array that lanes or shards share has the sum of their gradients."


def _names_in(program: Program) -> dict[Atom, Name]:
    """Each array's first name."""
    observations = (op for op in program.walk() if op.name == OBSERVATION and op.inputs)
    pairs = [(op.inputs[0], op.params["tap"]) for op in observations]
    return {atom: tap for atom, tap in pairs[::-1] if isinstance(tap, Name) and tap.text}


def _is_data(leaf: Any, kinds: Any) -> bool:
    return isinstance(leaf, kinds) and not (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU"
    )


def _on_one_device(value: Any, var: Atom) -> Any:
    if jnp.issubdtype(var.aval.dtype, jax.dtypes.prng_key):
        return jaxprs.as_argument(np.asarray(jaxprs.buffers(value)[0]), var.aval)
    return np.asarray(value, var.aval.dtype)
