"""The part of a call that is to be drawn, with its real arguments and cotangent.

Once differentiated, a jaxpr has lost its custom rules and its `stop_gradient`s, and its cotangents
belong to no primitive. So while the call is traced, each `vjp` leaves a dead copy of its function
behind, whose results are multiplied by the cotangent. That copy goes through whatever `vmap`,
`scan` or `shard_map` is around it, and running the call up to it gives its arguments.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np
from jax import lax

from jaxscope.engine.graph.custom_rules import function_name, function_of
from jaxscope.engine.graph.marking import ArrayName, FunctionCall
from jaxscope.engine.ir.places import Place, phase_of
from jaxscope.engine.ir.program import OBSERVATION, Atom, Op, Program, Var, is_inexact
from jaxscope.engine.jax_internals import jaxprs, marks, pullbacks, trace_stack
from jaxscope.engine.jax_internals.core import Jaxpr, Tracer
from jaxscope.engine.taps import removal
from jaxscope.model.findings import Span

T = TypeVar("T")


class Differentiated(marks.Mark):
    """The copy of a function that the call differentiates."""


class Boundary(marks.Mark):
    """An equation of our own, at the edge of that copy."""

    role: str
    """`input`, `seed` or `gradient`."""


@dataclass(eq=False)
class Region:
    program: Program
    """Its outputs are where the cotangent enters."""
    active: list[Var]
    """The inputs that are differentiated."""
    probe: Op
    """Stands in the call for it, and is given its arguments."""
    results: list[Atom] = field(default_factory=list)
    """What the call itself makes of it: its gradients, or else what it returns."""
    is_nested: bool = False


@contextlib.contextmanager
def leaving_copies() -> Iterator[None]:
    with pullbacks.intercepted(_Copier().vjp):
        yield


class _Copier:
    def __init__(self) -> None:
        self._thread, self._is_busy = threading.get_ident(), False

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """A derivative inside another is part of that one's graph."""
        before, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = before

    def vjp(
        self,
        vjp: pullbacks.Vjp,
        function: Callable[..., object],
        *primals: object,
        **options: object,
    ) -> tuple[object, ...]:
        if self._is_busy or threading.get_ident() != self._thread or not trace_stack.is_tracing():
            return vjp(function, *primals, **options)
        with self.busy():
            jaxpr, rebuild = _trace_once(function, primals)
            plain = removal.strip(jaxpr)
            result, pullback, *rest = vjp(
                lambda *args: rebuild(pullbacks.evaluate(plain, jax.tree.leaves(args))),
                *primals,
                **options,
            )

        def pull_and_copy(cotangent: object) -> object:
            with self.busy():
                gradients = pullback(cotangent)
                with marks.marked(Differentiated()):
                    inputs = [_boundary("input", lax.copy_p.bind, x) for x in _leaves(primals)]
                    outputs = rebuild(pullbacks.evaluate(jaxpr, inputs))
                    _seed(outputs[0] if options.get("has_aux") else outputs, cotangent, gradients)
            return gradients

        return result, jax.tree_util.Partial(pull_and_copy), *rest


def _trace_once(
    function: Callable[..., object], primals: Sequence[object]
) -> tuple[Jaxpr, Callable[[Sequence[jax.Array]], Any]]:
    """Its jaxpr, and a way to put the jaxpr's results back among those that are not arrays."""
    seen: list[Any] = []

    def arrays(*args: object) -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function(*args))
        is_traced = [isinstance(leaf, Tracer) for leaf in leaves]
        seen[:] = structure, [None if flag else x for flag, x in zip(is_traced, leaves)]
        return list(itertools.compress(leaves, is_traced))

    def rebuild(results: Sequence[jax.Array]) -> Any:
        remaining = iter(results)
        return seen[0].unflatten([next(remaining) if x is None else x for x in seen[1]])

    return jax.make_jaxpr(arrays)(*primals), rebuild


def _leaves(tree: object) -> list[Any]:
    return [jax.numpy.asarray(x) if np.isscalar(x) else x for x in jax.tree.leaves(tree)]


def _boundary(role: str, function: Callable[..., T], *args: object) -> T:
    with marks.marked(Boundary(role=role)):
        return function(*args)


def _seed(outputs: object, cotangent: object, gradients: object) -> None:
    name = ArrayName("", Span("", 0))
    for output, given in zip(_leaves(outputs), _leaves(cotangent)):
        if is_inexact(output):
            # Under `vmap`, a product lines up the lanes of the two.
            _boundary("seed", lambda y, ct: pullbacks.label(y * ct, name), output, given)
    for gradient in filter(is_inexact, _leaves(gradients)):
        _boundary("gradient", pullbacks.label, gradient, name)


def role_of(op: Op) -> str | None:
    return next((e.role for e in op.place.full_stack if isinstance(e, Boundary)), None)


def cut_copies(program: Program, is_nested: bool = False) -> list[Region]:
    """Take them out of `program`, in which each leaves its probe."""
    regions, kept = [], []
    for mark, run in itertools.groupby(program.ops, lambda op: _mark_of(op, _is_copy)):
        ops = list(run)
        if mark is None:
            kept += ops
            regions += [r for op in ops for body in op.bodies for r in cut_copies(body, True)]
            continue
        roles = {op: role_of(op) for op in ops}
        copies = [op for op in ops if roles[op] == "input" and op.name == "copy"]
        own = [op for op in ops if roles[op] in (None, "seed")]
        seeds = [op.inputs[0] for op in own if roles[op] and op.name == OBSERVATION]
        region = _region(own, seeds, {op.outputs[0]: op.inputs[0] for op in copies})
        region.active = [op.outputs[0] for op in copies if is_inexact(op.outputs[0].aval)]
        region.results = [op.inputs[0] for op in ops if roles[op] == "gradient" and not op.outputs]
        region.is_nested = is_nested
        regions.append(region)
        kept.append(region.probe)
    program.ops = kept
    return regions


def cut_focus(program: Program, is_nested: bool = False) -> list[Region]:
    """Each execution of the function in focus, to be differentiated by itself."""
    regions, kept = [], []
    for mark, run in itertools.groupby(program.ops, _execution_of_focus):
        kept += (ops := list(run))
        if mark is None:
            regions += [r for op in ops for body in op.bodies for r in cut_focus(body, True)]
        elif outputs := _returned(ops):
            regions.append(region := _region(ops, outputs, {}))
            region.results = [atom for atom in outputs if is_inexact(atom.aval)]
            region.is_nested = is_nested
            kept.append(region.probe)
    program.ops = kept
    return regions


def _returned(ops: list[Op]) -> list[Atom]:
    if _is_rule_of_focus(ops[0]):
        return list(ops[0].outputs)
    returns = [op for op in ops if op.name == OBSERVATION and _is_result(op)]
    # Those of a recursive call lie deeper.
    depth = min((len(op.place.full_stack) for op in returns), default=0)
    return [op.inputs[0] for op in returns if len(op.place.full_stack) == depth]


def focus_inside(bodies: Iterable[Jaxpr]) -> FunctionCall | None:
    """A call of the function in focus, at any depth."""
    inside = (inner for jaxpr in bodies for inner in jaxprs.walk(jaxpr))
    entries = (entry for inner in inside for entry in Place.of(inner.source_info).stack)
    return next(filter(_is_focus, entries), None)


def is_only_in_rules(program: Program) -> bool:
    """Whether the function in focus runs, and only as part of a derivative."""
    stacks = (op.place.full_stack for op in program.walk() if _mark_of(op, _is_focus))
    phases = {phase_of(stack, "") for stack in stacks}
    return bool(phases) and all(p.differentiated or p.pass_ == "backward" for p in phases)


def has_focus(region: Region) -> bool:
    return any(map(_execution_of_focus, region.program.walk()))


def is_under_vmap(region: Region) -> bool:
    stack = region.probe.place.full_stack
    outside = itertools.takewhile(lambda entry: not _is_copy(entry), stack)
    return any(isinstance(entry, marks.Transform) and entry.name == "vmap" for entry in outside)


def _is_copy(entry: object) -> bool:
    return isinstance(entry, Differentiated)


def _is_focus(entry: object) -> TypeGuard[FunctionCall]:
    return isinstance(entry, FunctionCall) and entry.is_focus


def _execution_of_focus(op: Op) -> Hashable | None:
    return _mark_of(op, _is_focus) or (op if _is_rule_of_focus(op) else None)


def _is_rule_of_focus(op: Op) -> bool:
    """Whether it is a call of the function in focus, which has a derivative of its own."""
    function = function_of(op)
    focus = None if function is None else focus_inside([function])
    return focus is not None and focus.function.rpartition(".")[2] == function_name(op)


def _is_result(op: Op) -> bool:
    return getattr(op.params.get("tap"), "is_result", False)


def _mark_of(op: Op, is_wanted: Callable[[object], bool]) -> tuple[int, int] | None:
    """A jitted function that is called twice has the same marks both times, under two places."""
    for place in reversed(list(op.place.outwards())):
        for entry in filter(is_wanted, place.stack):
            return id(place.parent), id(entry)
    return None


def _region(ops: list[Op], outputs: list[Atom], copied: dict[Var, Atom]) -> Region:
    made = {var for op in ops for var in op.outputs}
    used = (atom for op in ops if op.name != OBSERVATION for atom in op.inputs)
    free = (atom for atom in (*copied, *used, *outputs) if isinstance(atom, Var))
    inputs = [var for var in dict.fromkeys(free) if var not in made]
    params = {"tap": None, "is_gradient": False, "lanes": []}
    probe = Op(OBSERVATION, None, params, [copied.get(v, v) for v in inputs], [], ops[0].place)
    return Region(Program(inputs, ops, outputs), [v for v in inputs if is_inexact(v.aval)], probe)
