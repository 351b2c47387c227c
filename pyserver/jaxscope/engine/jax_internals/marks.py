"""Facts that a jaxpr does not record, kept as invisible entries in its name stacks.

JAX carries a name stack through every transformation, which is just what these facts need. A mark
prints as nothing, so `op_name` and profiles stay as they were.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from traceback import walk_stack
from types import CodeType
from typing import Any

import numpy as np
from jax._src import linear_util, source_info_util, traceback_util
from jax._src.interpreters import ad, batching

from jaxscope.bundle import PACKAGE
from jaxscope.engine.jax_internals.jax_frames import is_jax_code

Frame = tuple[CodeType, int]
Scope: Any = source_info_util.Scope
Transform: Any = source_info_util.Transform
current_source: Callable[[], Any] = source_info_util.current

_state: Any = source_info_util._source_info_context
_BOUNDARIES = frozenset({"trace_to_jaxpr_dynamic", "trace_to_jaxpr_dynamic2", "call_rule"})
# Their rules call the rules of the equations inside them.
_HIGHER_ORDER = (
    *("jit", "pjit", "scan", "while", "cond", "remat", "checkpoint", "shard_map", "xla_pmap"),
    *("custom_", "closed_call", "eval_jaxpr", "linear_call", "call_hi", "jaxscope"),
)


class Mark(Scope):
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore

    def __new__(cls, **facts: Any) -> Any:
        mark = super().__new__(cls, "")
        mark.__dict__.update(facts)
        return mark

    def __getnewargs__(self) -> tuple[()]:
        return ()

    def wrap(self, stack: list[str]) -> None:
        pass


class Derivative(Mark):
    """Work done for the derivative of `primitive`."""

    primitive: str
    with_primal: bool
    """The rule computes the primitive's own result under this mark too."""


class CustomRule(Mark):
    """Inside a function given to `custom_jvp` or `custom_vjp`."""

    rule: str
    """`jvp`, `fwd`, `bwd`, or `fun` for the function itself."""
    call_site: Any


class Lanes(Mark):
    """Under a `vmap`, whose lanes lie along `axis` of a result of this `shape`."""

    axis_name: Any
    axis: int | None = None
    shape: tuple[int, ...] = ()


@contextlib.contextmanager
def marked(mark: Mark) -> Iterator[None]:
    before = _push(mark)
    try:
        yield
    finally:
        _state.context = before


def is_plain_context() -> bool:
    """Whether no transformation is saying where the current equation comes from."""
    context = _state.context
    return context.traceback is None and not context.name_stack.stack


def frames(traceback: Any) -> list[Frame]:
    """The frames since tracing began, innermost first.

    Beyond that boundary, an old JAX has the frames of whoever first called a cached function.
    """
    found = []
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        if code.co_name in _BOUNDARIES and (is_jax_code(code) or code.co_filename == __file__):
            break
        found.append((code, offset))
    return found


def is_outside_traces(traceback: Any) -> bool:
    """Whether its frames go all the way out, to the start of the program or of a thread."""
    found = frames(traceback)
    return bool(found) and found[-1][0].co_name in ("<module>", "_run_module_as_main", "_bootstrap")


def hide_our_frames() -> None:
    """Keep our wrappers out of the user's tracebacks and of JAX's source locations."""
    traceback_util.register_exclusion(str(PACKAGE))
    source_info_util.register_exclusion(str(PACKAGE) + os.sep)
    *_, (outermost, _) = walk_stack(None)
    launcher = outermost.f_code.co_filename
    if os.path.basename(launcher) == "jaxscope":
        traceback_util.register_exclusion(launcher)


def install() -> None:
    for primitive, rule in list(ad.primitive_jvps.items()):
        if not primitive.name.startswith(_HIGHER_ORDER):
            ad.primitive_jvps[primitive] = _marking_jvp(primitive.name, rule)
    for primitive, rule in list(ad.primitive_linearizations.items()):
        if primitive.name == "sin":
            ad.primitive_linearizations[primitive] = _marking_linearization(rule)
    _mark_custom_rules()
    _mark_lanes()


def _push(mark: Mark, keep_traceback: bool = True) -> Any:
    before = _state.context
    stack = source_info_util.NameStack((*before.name_stack.stack, mark))
    _state.context = source_info_util.SourceInfo(
        before.traceback if keep_traceback else None, stack
    )
    return before


def _under(mark: Mark, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_marked(*args: Any, **kwargs: Any) -> Any:
        before = _push(mark)
        try:
            return function(*args, **kwargs)
        finally:
            _state.context = before

    return call_marked


def _marking_jvp(name: str, rule: Any) -> Callable[..., Any]:
    if getattr(rule, "func", None) in (ad.standard_jvp, ad.standard_jvp2):
        partials, primitive = rule.args
        mark = Derivative(primitive=name, with_primal=False)
        return functools.partial(rule.func, [p and _under(mark, p) for p in partials], primitive)
    return _under(Derivative(primitive=name, with_primal=True), rule)


def _marking_linearization(rule: Any) -> Callable[..., Any]:
    mark = Derivative(primitive="sin", with_primal=True)

    def linearize(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        *results, linear = _under(mark, rule)(*args, **kwargs)
        return (*results, _under(mark, linear))

    return linearize


def _mark_custom_rules() -> None:
    call_wrapped = linear_util.WrappedFun.call_wrapped

    def call_rule(function: Any, mark: Mark, args: Sequence[Any], kwargs: Any) -> Any:
        # JAX would give all of the rule's equations the line that called the custom function.
        before = _push(mark, keep_traceback=False)
        try:
            return call_wrapped(function, *args, **kwargs)
        finally:
            _state.context = before

    # JAX 0.8 names a `pmap`'s computation after it.
    @functools.wraps(call_wrapped)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        purpose = getattr(self.debug_info, "traced_for", "")
        if purpose.startswith(("custom_jvp ", "custom_vjp ")):
            mark = CustomRule(rule=purpose.split()[1], call_site=current_source().traceback)
            return call_rule(self, mark, args, kwargs)
        return call_wrapped(self, *args, **kwargs)

    linear_util.WrappedFun.call_wrapped = call


def _mark_lanes() -> None:
    process_primitive = batching.BatchTrace.process_primitive

    def process(self: Any, primitive: Any, tracers: Any, params: Any) -> Any:
        if primitive.name.startswith(_HIGHER_ORDER):
            return process_primitive(self, primitive, tracers, params)
        mark = Lanes(axis_name=self.axis_data.name)
        before = _push(mark)
        try:
            result: Any = process_primitive(self, primitive, tracers, params)
        finally:
            _state.context = before
        first: Any = result[0] if primitive.multiple_results and result else result
        if isinstance(first, batching.BatchTracer) and first._trace is self:
            mark.axis, mark.shape = first.batch_dim, np.shape(first.val)
        return result

    batching.BatchTrace.process_primitive = process  # type: ignore


def swap(old: Mark | None, new: Mark | None) -> None:
    """Add a mark, remove it, or put another of the same `owner` in its place."""
    source = _state.context
    owner = getattr(old, "owner", None)
    entries = source.name_stack.stack if old else (*source.name_stack.stack, new)
    # Not by identity: the end of a `named_scope` brings back the mark that it began with.
    swapped = (new if old and getattr(e, "owner", None) is owner else e for e in entries)
    stack = source_info_util.NameStack(tuple(entry for entry in swapped if entry is not None))
    _state.context = source_info_util.SourceInfo(source.traceback, stack)


def spell(stack: Sequence[Any]) -> str:
    return str(source_info_util.NameStack(tuple(stack)))
