"""A primitive that is only an effect, which JAX's transformations carry along with its operands.

Unlike a callback, it stays whole under `vmap`, and runs once under `remat`.
"""

from collections.abc import Sequence
from typing import Any

from jax._src import ad_util, core, debugging
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax.typing import ArrayLike

from jaxscope.engine.jax_internals.core import Effect, JaxprEqn, Params, Primitive, Trace, Var


def debug_effect(ordered: bool) -> Effect:
    return debugging.ordered_debug_effect if ordered else debugging.debug_effect


class EffectPrimitive(Primitive):
    """One of its parameters is `ordered`. A subclass says what the others come to mean."""

    multiple_results = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.def_impl(lambda *arrays, **params: self.run(arrays, params) or [])
        self.def_effectful_abstract_eval(lambda *_, ordered, **__: ([], {debug_effect(ordered)}))
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose
        pe.partial_eval_jaxpr_custom_rules[self] = _never_recompute

    def run(self, arrays: Sequence[ArrayLike], params: Params) -> None:
        """In eager code."""
        raise NotImplementedError

    def batched(self, params: Params, size: int, axes: tuple[int | None, ...]) -> Params:
        """Its parameters when a `vmap` has added these axes to its operands."""
        raise NotImplementedError

    def linearized(self, params: Params) -> Params | None:
        """Its parameters among the tangents, or None if it stays with the primal values."""
        raise NotImplementedError

    def transposed(self, operands: Sequence[ArrayLike | None], params: Params) -> None:
        """The backward pass has met it. Tangents, which follow its own operands, are None."""
        raise NotImplementedError

    def bind_with_trace(self, trace: Trace, args: Sequence[Any], *rest: Any) -> list[Any]:  # type: ignore
        params = rest[-1]
        if isinstance(trace, core.EvalTrace):
            self.run(args, params)
        elif isinstance(trace, batching.BatchTrace):
            pairs = [trace.to_batch_info(x) for x in args]
            params = self.batched(params, trace.axis_data.size, tuple(axis for _, axis in pairs))
            self._bind_in(trace.parent_trace, [x for x, _ in pairs], params)
        elif isinstance(trace, ad.JVPTrace | ad.LinearizeTrace):
            pairs = [trace.to_primal_tangent_pair(x) for x in args]
            is_constant = all(type(tangent) is ad_util.Zero for _, tangent in pairs)
            if is_constant or self.linearized(params) is None:
                self._bind_in(trace.parent_trace, [x for x, _ in pairs], params)
            else:
                super().bind_with_trace(trace, args, *rest)
        elif type(trace).__module__.startswith("jax._src."):  # others have no rule for us
            super().bind_with_trace(trace, args, *rest)
        return []

    def _bind_in(self, trace: Trace | None, operands: Sequence[object], params: Params) -> None:
        with core.set_current_trace(trace):
            self.bind(*operands, **params)

    def _jvp(
        self, primals: Sequence[object], tangents: Sequence[object], **params: object
    ) -> tuple[list[object], list[object]]:
        # The tangents are there only to put the equation in the part that gets transposed.
        anchors = [tangent for tangent in tangents if type(tangent) is not ad_util.Zero]
        return self.bind(*primals, *anchors, **self.linearized(params) or params), []

    def _transpose(self, _: object, *operands: Any, **params: object) -> list[None]:
        self.transposed([None if ad.is_undefined_primal(x) else x for x in operands], params)
        return [None] * len(operands)


def _never_recompute(
    _: object, unknown: Sequence[bool], instantiated: Sequence[bool], eqn: JaxprEqn
) -> tuple[Any, ...]:
    if not any(unknown):
        return eqn, None, [], [], []
    needed = [v for v, has in zip(eqn.invars, instantiated) if not has and type(v) is Var]
    return None, eqn, [], [], needed
