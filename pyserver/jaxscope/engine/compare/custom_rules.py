"""Holding each custom derivative of the user's against the derivative of its own body."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.capture.restoring import Restored
from jaxscope.engine.compare import float64, tracing
from jaxscope.engine.compare.probes import Probe
from jaxscope.engine.compare.recording import Disturbance, Recorder
from jaxscope.engine.ir.program import OBSERVATION, is_float
from jaxscope.engine.jax_internals import custom_calls, isolation, tap_primitives
from jaxscope.engine.jax_internals.core import Tracer
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Related, Span
from jaxscope.source.functions import parse
from jaxscope.source.roles import function_of

_TOLERANCE = 1e-3
"""A rule for an iterative body may give the derivative of its limit."""
_OFF_KINKS = 1e-7


@dataclass(eq=False)
class _Argument:
    """It stands in an observation for a tap."""

    is_essential: bool = True


@dataclass(eq=False)
class Use:
    """The first call of a function that has a rule."""

    function: Any
    tree: Any
    leaves: list[Any] = field(default_factory=list)


@contextlib.contextmanager
def noting(project: Project, observes: bool) -> Iterator[dict[object, Use]]:
    uses: dict[object, Use] = {}

    def wrap(original: Callable[..., object]) -> Callable[..., object]:
        def call(function: Any, *args: object, **kwargs: object) -> object:
            code = _code_of(function.fun)
            if code and code not in uses and project.owner(code.co_filename) == "user":
                bound = inspect.signature(function.fun).bind(*args, **kwargs)
                bound.apply_defaults()
                leaves, tree = jax.tree.flatten(bound.args)
                uses[code] = Use(function, tree, list(map(_observed, leaves)) if observes else [])
            return original(function, *args, **kwargs)

        return call

    with custom_calls.wrapped(wrap):
        yield uses


def _observed(leaf: object) -> object:
    if not isinstance(leaf, Tracer):
        return leaf
    tap_primitives.observe(leaf, (argument := _Argument(),))
    return argument


def check(call: Restored, project: Project) -> list[Finding]:
    """At the arguments that the call first gives each."""
    with noting(project, observes=True) as uses:
        traced = tracing.trace(call)
    program = traced.program.without_callbacks()
    observations = (op for op in program.walk() if op.name == OBSERVATION)
    probes = [Probe("value", op, (), ()) for op in observations]
    recorder = Recorder(program, traced.arguments, traced.runner, "compiled")
    # With no loops said to be around it, a probe has one row, which ends up as the last execution.
    recorded = recorder.record(probes, [0], Disturbance(), is_whole=True)
    values = {
        probe.op.params["tap"]: next(iter(rows.values())).numbers[
            (0,) * len(probe.op.params["lanes"][0])
        ]
        for probe, rows in recorded.items()
        if rows
    }
    found = []
    for use in uses.values():
        try:
            leaves = [values[x] if isinstance(x, _Argument) else x for x in use.leaves]
            with isolation.ours(), isolation.double_precision(True):
                finding = _check(use, leaves, project)
        except Exception as error:
            why = "it did not run" if isinstance(error, KeyError) else guard.describe_error(error)
            message = f"the rule of `{use.function.fun.__name__}` was not checked: {why}"
            finding = Finding("unchecked", "info", _span(use.function.fun, project), message)
        found += filter(None, [finding])
    return found


def _check(use: Use, leaves: list[Any], project: Project) -> Finding | None:
    function, random = use.function, np.random.default_rng(0)
    owners = [
        n
        for n, arg in enumerate(use.tree.unflatten(range(len(leaves))))
        for _ in jax.tree.leaves(arg)
    ]
    positions = [
        n
        for n, x in enumerate(leaves)
        if owners[n] not in function.nondiff_argnums
        and isinstance(x, jax.Array | np.ndarray | np.generic)
        and is_float(x)
    ]
    points = [float64.widened(leaves[n]) for n in positions]
    points = [
        x + _OFF_KINKS * (jnp.abs(x) + _OFF_KINKS) * random.normal(size=x.shape) for x in points
    ]

    def pullback(callee: Callable[..., object]) -> tuple[list[jax.Array], Any]:
        def flat(*floats: jax.Array) -> list[jax.Array]:
            given = dict(zip(positions, floats))
            args = use.tree.unflatten([given.get(n, x) for n, x in enumerate(leaves)])
            return [y for y in map(jnp.asarray, jax.tree.leaves(callee(*args))) if is_float(y)]

        return jax.vjp(flat, *points)

    (results, by_rule), (_, by_body) = pullback(function), pullback(function.fun)
    # An identity is there only to change the gradient, as by clipping or reversing it.
    if all(any(np.array_equal(y, x) for x in points) for y in results):
        return None
    cotangents = [jnp.asarray(random.normal(size=y.shape), y.dtype) for y in results]
    names = list(inspect.signature(function.fun).parameters)
    for position, *slopes in zip(positions, by_rule(cotangents), by_body(cotangents)):
        ruled, true = (np.asarray(slope, float) for slope in slopes)
        # Where the body has no derivative, the rule is there to give one. Zeros say "frozen".
        is_known = np.isfinite(true)
        if not (ruled.any() and true[is_known].any()):
            continue
        gaps = np.where(is_known, np.abs(ruled - true), 0)
        if not gaps.max() <= _TOLERANCE * np.abs(true[is_known]).max():
            index = np.unravel_index(np.argmax(gaps), gaps.shape)
            name = names[min(owners[position], len(names) - 1)]
            return _finding(function, name, ruled[index], true[index], index, project)
    return None


def _finding(
    function: Any, name: str, ruled: float, true: float, index: tuple[Any, ...], project: Project
) -> Finding:
    rule = getattr(function, "bwd", None) or function.jvp
    is_users = (code := _code_of(rule)) and project.owner(code.co_filename) == "user"
    body, own = _span(function.fun, project), function.fun.__name__
    element = f", at element {list(map(int, index))}" * bool(index)
    return Finding(
        "differs",
        "warning",
        _span(rule, project) if is_users else body,
        f"the rule of `{own}` gives {ruled:.6g} for `{name}`, where the derivative of its body "
        f"gives {true:.6g}",
        pass_="backward",
        notes=(f"in float64, for a random cotangent{element}",),
        help="correct the rule; if it is meant to differ, silence this line",
        related=(Related(body, f"the body of `{own}`"),) if is_users else (),
    )


def _code_of(function: object) -> Any:
    return getattr(inspect.unwrap(function), "__code__", None)  # type: ignore


def _span(function: object, project: Project) -> Span:
    code = _code_of(function)
    file = project.display(code.co_filename)
    found = function_of(parse(project.text(file)), code)
    return Span(file, found.node.lineno if found else code.co_firstlineno)
