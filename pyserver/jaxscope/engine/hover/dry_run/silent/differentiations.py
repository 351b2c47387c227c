"""A stand-in for `vjp`. It calls the function as it is, between marks, and makes up gradients.

A real derivative would cost as much again, and lose the `stop_gradient`s and the custom rules.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxscope.engine.gradients.cuts import STOP
from jaxscope.engine.hover.dry_run.unknown import Skip, known
from jaxscope.engine.ir.program import is_inexact
from jaxscope.engine.jax_internals import marks, pullbacks
from jaxscope.engine.jax_internals.core import JaxprEqn, Tracer
from jaxscope.engine.loading import frames

Role = Literal["input", "loss", "aux", "gradient"]


class Leaf(NamedTuple):
    argument: int
    path: tuple[Any, ...]
    type: object


@dataclass(eq=False)
class Differentiation:
    leaves: list[Leaf]
    forms: list[object]
    """Of each argument: its structure and its shapes."""
    caller: tuple[str, int] | None
    function: CodeType | None = None
    """The first of the user's that it called."""
    names: tuple[str | None, ...] = ()
    """Of that function's parameter for each argument."""


class Edge(marks.Mark):
    """An equation of our own, by which an array enters or leaves a differentiation."""

    of: Differentiation
    role: Role
    leaf: int


def is_whole(eqn: JaxprEqn) -> bool:
    """Whether flattening would lose an edge, or what says that a derivative is meant."""
    name = eqn.primitive.name
    return name in ("copy", STOP) or name.startswith(("custom_", "call_hi", "nondifferentiable"))


class Differentiations:
    def __init__(self) -> None:
        self.listed: list[Differentiation] = []
        self.has_seen_all = False
        """Whether the script was followed to its end."""
        self.has_uncalled = False
        """Whether it has a function that it was not seen to call."""
        self._unnamed: Differentiation | None = None

    def vjp(
        self, _: pullbacks.Vjp, function: Callable[..., Any], *primals: object, **options: object
    ) -> tuple[object, ...]:
        flat, structure = jax.tree_util.tree_flatten_with_path(primals)
        arrays = [jnp.asarray(known(x)) for _, x in flat]
        leaves = [Leaf(p[0].idx, p[1:], (x.shape, x.dtype)) for (p, _), x in zip(flat, arrays)]
        own = Differentiation(leaves, list(map(_form, primals)), _users_line())
        self.listed.append(own)

        def edge(role: Role, x: Any, leaf: int = 0) -> Any:
            with marks.marked(Edge(of=own, role=role, leaf=leaf)):
                return (lax.neg_p if role == "gradient" else lax.copy_p).bind(x)

        def pull_back(_: object) -> object:
            return structure.unflatten(
                edge("gradient", x, n) if is_inexact(x) else np.zeros(x.shape, jax.dtypes.float0)
                for n, x in enumerate(arrays)
            )

        inputs = [edge("input", x, n) if is_inexact(x) else x for n, x in enumerate(arrays)]
        self._unnamed = own
        try:
            result = known(function(*structure.unflatten(inputs)))
        finally:
            self._unnamed = None
        result, *aux = result if options.get("has_aux") else (result,)
        for x in jax.tree.leaves(aux):
            if isinstance(x, Tracer):
                edge("aux", x)
        if isinstance(result, Tracer) and not np.shape(result):
            edge("loss", result)
        return result, jax.tree_util.Partial(pull_back), *aux

    def note_call(self, code: CodeType, given: dict[str, object]) -> None:
        own, self._unnamed = self._unnamed, None
        if own:
            forms = {name: _form(value) for name, value in given.items()}
            own.function = code
            for form in own.forms:
                alike = [name for name, each in forms.items() if each == form]
                own.names += (alike[0] if len(alike) == 1 else None,)


def _form(value: object) -> object:
    try:
        leaves, structure = jax.tree.flatten(value)
        return str(structure), [getattr(leaf, "shape", ()) for leaf in leaves]
    except (Exception, Skip):
        return None


def _users_line() -> tuple[str, int] | None:
    frame = sys._getframe(1)
    while frame and frame.f_code.co_filename not in frames.sliced_files:
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None
