"""One op's derivative, by JAX's own rule for it or by the user's."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.compat import jaxprs
from jaxscope.engine.examine import flow, stage
from jaxscope.engine.examine.origins import is_inexact
from jaxscope.engine.examine.program import OBSERVATION, Atom, Op, Program, Var
from jaxscope.engine.graph.rules import CUSTOM

_CONSTANT = frozenset({"stop_gradient", "nondifferentiable", "floor", "ceil", "round", "sign"})
_WHOLE = CUSTOM | _CONSTANT | {"copy", "pure_callback"}

_ELEMENTWISE = flow.ELEMENTWISE | {"select_n", "copy", "stop_gradient"}
_ELEMENTWISE_IN_A_CALL = _ELEMENTWISE | {
    *("jit", "pjit", "custom_jvp_call", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
    *("is_finite", "pvary"),
}

Cotangents = list[Any | None]
"""None is a zero that is known without computing it, and that therefore meets no infinity."""


def is_whole(eqn: Any) -> bool:
    """Whether flattening must leave it as it is, or else lose its derivative."""
    return eqn.primitive.name in _WHOLE


def is_elementwise(op: Op) -> bool:
    if op.name != "custom_jvp_call":
        return op.name in _ELEMENTWISE
    return len(op.outputs) == 1 and all(
        eqn.primitive.name in _ELEMENTWISE_IN_A_CALL
        or not eqn.outvars
        or not any(v.aval.shape for v in eqn.invars)
        for eqn in jaxprs.walk(op.params["call_jaxpr"])
    )


def loop_arity(op: Op) -> tuple[int, int, int]:
    """How many of a loop's operands its body is not given, are constant, and are carried."""
    if op.name == "scan":
        return 0, *jaxprs.scan_arity(op.params)
    return op.params["cond_nconsts"], op.params["body_nconsts"], len(op.outputs)


def activate(program: Program, inputs: Iterable[Atom], active: set[Atom]) -> None:
    """Add `inputs` to `active`, with all that depends on them in a way that has a derivative."""
    active.update(inputs)
    for op in program.ops:
        if op.name == OBSERVATION or op.name in _CONSTANT or active.isdisjoint(op.inputs):
            continue
        if not op.bodies:
            active.update(var for var in op.outputs if is_inexact(var.aval))
            continue
        skipped, consts, carried = (1, 0, 0) if op.name == "cond" else loop_arity(op)
        for body in op.bodies if op.name == "cond" else op.bodies[-1:]:
            fresh = [v for v, atom in zip(body.inputs, op.inputs[skipped:]) if atom in active]
            while fresh:
                activate(body, fresh, active)
                carries = zip(body.inputs[consts : consts + carried], body.outputs)
                fresh = [var for var, result in carries if result in active and var not in active]
            carries = [*body.inputs[consts : consts + carried], *[None] * len(op.outputs)]
            for var, result, carry in zip(op.outputs, body.outputs, carries):
                if result in active or carry in active:
                    active.add(var)


def carries_with_cotangents(op: Op, entering: Cotangents, active: set[Atom]) -> list[bool]:
    """JAX gives these an array as their cotangent, even where it is known to be zero."""
    body, (_, n_consts, n_carry) = op.bodies[-1], loop_arity(op)
    carries = body.inputs[n_consts : n_consts + n_carry]
    needed = {y for y, cotangent in zip(body.outputs, entering) if cotangent is not None}
    if not needed:
        return [False] * n_carry
    needed.update(var for var, cotangent in zip(carries, entering) if cotangent is not None)
    count = 0
    while count < (count := len(needed)):
        needed.update(y for var, y in zip(carries, body.outputs) if var in needed)
        for inner in reversed(body.ops):
            if any(var in needed and var in active for var in inner.outputs):
                needed.update(inner.inputs)
    return [var in active and (var in needed or not _drops_idle_carries()) for var in carries]


@functools.cache
def _drops_idle_carries() -> bool:
    """Whether a carry that leads nowhere has no cotangent. That changed between versions."""

    def example(x: Any) -> Any:
        return jax.lax.scan(lambda c, _: ((c[0] * x, jnp.sqrt(c[0])), None), (x, x), length=2)[0][0]

    return bool(np.isfinite(jax.jit(jax.grad(example))(0.0)))


class Pullbacks:
    """Equal ops share one compiled derivative."""

    def __init__(self, active: set[Atom]) -> None:
        self._active = active
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._of_op: dict[Hashable, Callable[..., Any]] = {}

    def of_op(self, op: Op, inputs: list[Any], cotangents: Cotangents) -> tuple[Cotangents, Any]:
        """Each operand's cotangent, and its partial if the op is elementwise."""
        given = tuple(cotangent is not None for cotangent in cotangents)
        if (op, given) not in self._of_op:
            self._of_op[op, given] = self._derivative(op, given)
        leaving, partials = self._of_op[op, given](inputs, cotangents)
        return _on_host(leaving), _on_host(partials)

    def of_body(self, body: Program, inputs: list[Any], cotangents: Cotangents) -> Cotangents:
        if body not in self._compiled:
            which = self._which(body.inputs)
            self._compiled[body] = jax.jit(
                lambda xs, cts: _pull(lambda args: stage.evaluate(body, args), which, xs, cts)
            )
        return _on_host(self._compiled[body](inputs, cotangents))

    def _which(self, atoms: Sequence[Atom | Var]) -> tuple[int, ...]:
        return tuple(i for i, atom in enumerate(atoms) if atom in self._active)

    def _derivative(self, op: Op, given: tuple[bool, ...]) -> Callable[..., Any]:
        which, has_partials = self._which(op.inputs), is_elementwise(op)

        def apply(inputs: list[Any]) -> list[Any]:
            return stage.apply(op, inputs)

        def derivative(inputs: list[Any], cotangents: Cotangents) -> tuple[Any, Any]:
            leaving = _pull(apply, which, inputs, cotangents)
            if not has_partials:
                return leaving, [None] * len(inputs)
            result: Any = cotangents[0]
            spread = [jnp.broadcast_to(x, result.shape) for x in inputs]
            if op.name in CUSTOM and any(np.shape(x) != result.shape for x in inputs):
                # Its jaxpr is for these shapes alone.
                return leaving, [None] * len(inputs)
            return leaving, _pull(apply, which, spread, [jnp.ones(result.shape, result.dtype)])

        if op.name in CUSTOM:
            # No two have the same parameters, so compiling would not pay.
            return _without_constant_zeros(derivative)
        key = op.primitive, which, given, tuple(op.params.items())
        try:
            return self._compiled.get(key) or self._compiled.setdefault(key, jax.jit(derivative))
        except TypeError:
            # Old JAX allows parameters that cannot be hashed.
            return jax.jit(derivative)


def _pull(
    function: Callable[[list[Any]], list[Any]],
    which: tuple[int, ...],
    inputs: list[Any],
    cotangents: Cotangents,
) -> Cotangents:
    def restricted(chosen: dict[int, Any]) -> list[Any]:
        outputs = function([chosen.get(i, x) for i, x in enumerate(inputs)])
        return [y for y, cotangent in zip(outputs, cotangents) if cotangent is not None]

    _, pullback = jax.vjp(restricted, {i: inputs[i] for i in which})
    (leaving,) = pullback([cotangent for cotangent in cotangents if cotangent is not None])
    return [leaving.get(i) for i in range(len(inputs))]


def _without_constant_zeros(derivative: Callable[..., Any]) -> Callable[..., Any]:
    """Where a rule gives None, `vjp` gives zeros, which an infinity upstream would turn to NaN."""

    def corrected(inputs: list[Any], cotangents: Cotangents) -> tuple[Any, Any]:
        leaving, partials = derivative(inputs, cotangents)
        if all(x is None or np.any(x) for x in leaving):
            return leaving, partials
        traced = jax.make_jaxpr(lambda cts: derivative(inputs, cts)[0])(cotangents)
        body, _ = jaxprs.opened(traced)
        reached = set(map(id, body.invars))
        for eqn in body.eqns:
            if not reached.isdisjoint(map(id, eqn.invars)):
                reached.update(map(id, eqn.outvars))
        results = iter(body.outvars)
        return [x if x is None or id(next(results)) in reached else None for x in leaving], partials

    return corrected


def _on_host(arrays: Cotangents) -> Cotangents:
    return [None if array is None else np.asarray(array) for array in arrays]
