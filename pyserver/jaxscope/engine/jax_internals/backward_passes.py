"""Acting before and around the transposition of each linear jaxpr."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.interpreters import ad

from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.core import Jaxpr, Primitive, Var
from jaxscope.engine.jax_internals.patching import Patch, Wrap


def before(primitive: Primitive, change: Callable[[Jaxpr, set[Var]], Jaxpr]) -> None:
    """For a jaxpr that has `primitive`. `change` is also given the inputs whose cotangents JAX
    updates in place, in ways that an ordinary cotangent would replace."""

    def changing(backward_pass: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(backward_pass)
        def transpose(
            jaxpr: Jaxpr, stack: object, consts: object, primals: Sequence[object], cts: object
        ) -> object:
            if any(eqn.primitive is primitive for eqn in jaxpr.eqns):
                kind = getattr(ad, "RefAccum", ())
                in_place = {v for v, x in zip(jaxpr.invars, primals) if isinstance(x, kind)}
                jaxpr = change(jaxpr, in_place)
            return backward_pass(jaxpr, stack, consts, primals, cts)

        return transpose

    _apply(changing, patches.OLD_TAP_BACKWARD, patches.TAP_BACKWARD)


def around(run: Callable[[Callable[[], object]], object]) -> None:
    """`run` is given the transposition to carry out, and returns its result."""

    def surrounding(backward_pass: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(backward_pass)
        def transpose(*args: object, **kwargs: object) -> object:
            return run(functools.partial(backward_pass, *args, **kwargs))

        return transpose

    _apply(surrounding, patches.OLD_STOP_BACKWARD, patches.STOP_BACKWARD)


def _apply(wrap: Wrap, *candidates: Patch) -> None:
    """JAX 0.7 has two. Before, it has only the first, which later just calls the second."""
    for patch in filter(Patch.exists, candidates):
        if "backward_pass3" not in inspect.unwrap(patch.current()).__code__.co_names:
            patch.apply(wrap)


def total(cotangents: Sequence[Any]) -> jax.Array:
    """Any of them may be a symbolic zero."""
    return ad.instantiate_zeros(functools.reduce(ad.add_tangents, cotangents))
