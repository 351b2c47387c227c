"""The graph of a function that need never have run. Its file's top level does not run either."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.graph.build import MAX_BYTES, graph_of_jaxpr, tracing
from jaxscope.engine.graph.marking import Focus
from jaxscope.engine.graph.random_values import NORMAL, POSITIVE, random_values
from jaxscope.engine.hover import meshes
from jaxscope.engine.hover.abstract import abstract, is_traced
from jaxscope.engine.hover.arguments import Candidate, Given, Sources
from jaxscope.engine.hover.explicit import read_arguments
from jaxscope.engine.hover.failures import explain
from jaxscope.engine.hover.staging import Staged
from jaxscope.engine.ir.program import CannotExamine, shape_dtype
from jaxscope.engine.jax_internals import decisions, isolation
from jaxscope.engine.loading.scopes import Scope
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.engine.project import Project
from jaxscope.model.graph import Graph, magnitude
from jaxscope.model.spelling import spell_bytes
from jaxscope.source.functions import Function, parse
from jaxscope.source.traces import Answer, Failure, Request, spell_origins, spell_signature
from jaxscope.source.typed_arguments import BadArguments

_MAX_CANDIDATES = 200
_TAKES_ANYTHING = parse("def cotangent(*values): ...").functions[0]


class NoGraph(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def graph_of_source(
    request: Request, project: Project, focus: Focus, cotangent: str | None
) -> Graph:
    workspace = Workspace(request)
    with workspace.entered():
        try:
            with meshes.entered(request.layout), isolation.ours():
                return _graph(request, workspace, project, focus, cotangent)
        except (CannotExamine, NoGraph, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise NoGraph(explain(error, request.limits)) from error


def read_cotangent(text: str, scope: Scope) -> object:
    advice = "Write it as in --cotangent '[1.0, 0.0]'"
    try:
        values = read_arguments(text, _TAKES_ANYTHING, scope).get("values", ())
    except BadArguments as error:
        raise CannotExamine(f"the cotangent cannot be read: {error}. {advice}") from None
    if any(isinstance(leaf, str | bytes) for leaf in jax.tree.leaves(values)):
        raise CannotExamine(f"the cotangent has text in place of a number. {advice}")
    return _with_arrays(values)


def _graph(
    request: Request, workspace: Workspace, project: Project, focus: Focus, text: str | None
) -> Graph:
    sources = Sources.start(request, workspace)
    assert sources
    script, function, chosen = sources.script, sources.function, sources.written
    if sources.is_hopeless:
        message = "it looks like the program's entry point or training loop"
        raise NoGraph(
            Failure("source", message, "Pick a function that it calls, such as the loss.")
        )
    scope = script.scope_around(function)
    cotangent = None if text is None else read_cotangent(text, scope)
    failures = []
    if chosen is None:
        attempts = ((candidate, {}) for candidate in sources.found(request.recorded))
    else:
        attempts = _as_typed(sources, chosen, function, scope)
    for candidate, typed in itertools.islice(attempts, _MAX_CANDIDATES):
        target = sources.callable_for(candidate)
        values = {name: given.value for name, given in candidate.given.items()}
        try:
            staged = _staged(target, function, values, typed, project, focus)
        except Exception as error:
            failures.append(explain(error, request.limits))
            if failures[-1].kind != "arguments":
                raise
            sources.feedback.note(error)
            continue
        graph = _with_values(staged, typed, project, focus, cotangent)
        described = candidate.describe(function)
        signature = f"`{spell_signature(focus.name, Answer(arguments=described))}`."
        origins = spell_origins(described)
        if not chosen or set(graph.invented) - {"cotangent"}:
            origins = origins.replace("Arguments", "Shapes")
        return replace(graph, notes=(f"{signature} {origins}", *candidate.notes, *graph.notes))
    raise NoGraph(failures[0] if failures else Failure("arguments", "nothing says what it takes"))


def _staged(
    target: Callable[..., object],
    function: Function,
    values: dict[str, object],
    typed: dict[str, object],
    project: Project,
    focus: Focus,
) -> Staged:
    try:
        with tracing(project, focus):
            return Staged(target, function, values, grad=False)
    except decisions.NEEDS_A_VALUE:
        leaves = jax.tree.leaves(typed)
        if function.is_jitted or not typed or any(map(is_traced, leaves)):
            raise
    real = jax.tree.map(lambda kind, x: jnp.asarray(x) if is_traced(kind) else x, values, typed)
    positional = [
        real.pop(name) for name in itertools.takewhile(real.__contains__, function.positional)
    ]
    taken = decisions.record(lambda: target(*positional, **real))
    with decisions.given(taken), tracing(project, focus):
        return Staged(target, function, values, grad=False)


def _as_typed(
    sources: Sources, text: str, function: Function, scope: Scope
) -> Iterator[tuple[Candidate, dict[str, object]]]:
    """A list of numbers is first taken for an array, and then for a list."""
    candidates = list(sources.chosen(text))
    typed = read_arguments(text, function, scope)
    arrays = {
        name: array
        for name, value in typed.items()
        if name not in function.static and (array := _with_arrays(value)) is not value
    }
    if arrays:
        given = {name: Given(abstract(value), "explicit") for name, value in arrays.items()}
        yield Candidate(candidates[0].given | given), typed | arrays
    yield from ((candidate, typed) for candidate in candidates)


def _with_arrays(value: object) -> object:
    """The same object if it has no list of numbers."""

    def is_numbers(item: object) -> bool:
        leaves = jax.tree.leaves(item) if type(item) is list else []
        try:
            return bool(leaves) and np.asarray(item).dtype.kind in "biufc"
        except (ValueError, TypeError):
            return False

    leaves, structure = jax.tree.flatten(value, is_leaf=is_numbers)
    if not any(map(is_numbers, leaves)):
        return value
    return structure.unflatten([np.asarray(x) if is_numbers(x) else x for x in leaves])


def _with_values(
    staged: Staged, typed: dict[str, object], project: Project, focus: Focus, cotangent: object
) -> Graph:
    known = {
        name + jax.tree_util.keystr(path): leaf
        for name, value in typed.items()
        for path, leaf in jax.tree_util.tree_flatten_with_path(value)[0]
        if not is_traced(leaf)
    }
    names = staged.input_names
    types = [shape_dtype(aval) for aval in staged.jaxpr.in_avals]
    if (size := sum(math.prod(t.shape) * t.dtype.itemsize for t in types)) > MAX_BYTES:
        raise CannotExamine(f"its arguments come to {spell_bytes(size)}. Give smaller ones")
    missing = tuple(name for name in names if name not in known)

    def attempt(positive: bool) -> Graph:
        made_up = random_values(types, positive)
        arguments = [known.get(name, value) for name, value in zip(names, made_up)]
        graph = graph_of_jaxpr(
            focus.name, staged.jaxpr, arguments, project, focus, cotangent, names
        )
        if not missing:
            return graph
        variables = dict.fromkeys(name.split("[")[0].split(".")[0] for name in missing)
        kind = POSITIVE if positive else NORMAL
        note = f"The values of `{'`, `'.join(variables)}` are invented: {kind}."
        return replace(graph, invented=(*missing, *graph.invented), notes=(note, *graph.notes))

    graph = attempt(positive=False)
    if missing and _is_faulty(graph) and not _is_faulty(second := attempt(positive=True)):
        # The logarithm of a negative number that we made up is no fault of the user's.
        return second
    return graph


def _is_faulty(graph: Graph) -> bool:
    ends = (node for node in graph.nodes if node.is_output or node.kind == "input")
    return any(math.inf in (magnitude(node.value), magnitude(node.grad)) for node in ends)
