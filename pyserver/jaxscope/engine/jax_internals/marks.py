"""Facts that a jaxpr does not record, kept as invisible entries in its name stacks.

JAX carries a name stack through every transformation, which is just what these facts need. A mark
prints as nothing, so `op_name` and profiles stay as they were.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from traceback import walk_stack
from typing import Any

import numpy as np
from jax._src import linear_util, source_info_util, traceback_util
from jax._src.interpreters import ad, batching

from jaxscope.bundle import PACKAGE
from jaxscope.engine.jax_internals import jax_frames, patches
from jaxscope.engine.jax_internals.core import (
    NameStackEntry,
    Params,
    Primitive,
    SourceInfo,
    Traceback,
)

Frame = jax_frames.Frame
Scope: Any = source_info_util.Scope
Transform = source_info_util.Transform
current_source: Callable[[], SourceInfo] = source_info_util.current

_state = source_info_util._source_info_context
# These stand for a function only while JAX transforms it, or are ours.
_NEVER_MARKED = ("custom_", "remat", "call_hi", "jaxscope")


class Mark(Scope):
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore

    def __new__(cls, **facts: object) -> Any:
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
    call_site: Traceback | None


class Lanes(Mark):
    """Under a `vmap`, whose lanes lie along `axis` of a result of this `shape`."""

    axis_name: Hashable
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


def frames(traceback: Traceback | None) -> list[Frame]:
    """The frames since tracing, or a custom rule, began. Innermost first."""
    return jax_frames.traced_frames(traceback, _call_rule.__code__)


def is_outside_traces(traceback: Traceback | None) -> bool:
    """Whether its frames go all the way out, to the start of the program or of a thread."""
    found = frames(traceback)
    return bool(found) and jax_frames.is_outermost(found[-1][0])


@contextlib.contextmanager
def as_source(source: SourceInfo) -> Iterator[None]:
    """The equations that are bound inside come from there."""
    with source_info_util.user_context(source.traceback, name_stack=source.name_stack):
        yield


def hide_our_frames() -> None:
    """Keep our wrappers out of the user's tracebacks and of JAX's source locations."""
    traceback_util.register_exclusion(str(PACKAGE))
    source_info_util.register_exclusion(str(PACKAGE) + os.sep)
    *_, (outermost, _) = walk_stack(None)
    launcher = outermost.f_code.co_filename
    if os.path.basename(launcher) == "jaxscope":
        traceback_util.register_exclusion(launcher)


def install(runs_jaxprs: Callable[[str], bool]) -> None:
    """A primitive that `runs_jaxprs` gets no mark: its rules call those of the equations inside."""

    @functools.cache
    def is_marked(name: str) -> bool:
        return not (name.startswith(_NEVER_MARKED) or runs_jaxprs(name))

    for primitive in list(ad.primitive_jvps):
        if is_marked(primitive.name):
            mark = functools.partial(_marking_jvp, primitive.name)
            patches.JVP_RULES.apply_to_rule(primitive, mark)
    for primitive in list(ad.primitive_linearizations):
        if primitive.name == "sin":
            patches.LINEARIZATION_RULES.apply_to_rule(primitive, _marking_linearization)
    patches.CUSTOM_RULE.apply(_marking_custom_rules)
    patches.MARK_LANES.apply(functools.partial(_marking_lanes, is_marked))


def _push(mark: Mark, keep_traceback: bool = True) -> SourceInfo:
    before = _state.context
    stack = source_info_util.NameStack((*before.name_stack.stack, mark))
    _state.context = SourceInfo(before.traceback if keep_traceback else None, stack)
    return before


def _under(mark: Mark, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_marked(*args: object, **kwargs: object) -> object:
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


def _marking_linearization(rule: Callable[..., Any]) -> Callable[..., Any]:
    mark = Derivative(primitive="sin", with_primal=True)

    def linearize(*args: object, **kwargs: object) -> tuple[object, ...]:
        *results, linear = _under(mark, rule)(*args, **kwargs)
        return (*results, _under(mark, linear))

    return linearize


def _marking_custom_rules(call_wrapped: Callable[..., object]) -> Callable[..., object]:
    # JAX 0.8 names a `pmap`'s computation after it.
    @functools.wraps(call_wrapped)
    def call(self: linear_util.WrappedFun, *args: object, **kwargs: object) -> object:
        purpose = getattr(self.debug_info, "traced_for", "")
        if purpose.startswith(("custom_jvp ", "custom_vjp ")):
            mark = CustomRule(rule=purpose.split()[1], call_site=current_source().traceback)
            return _call_rule(mark, functools.partial(call_wrapped, self, *args, **kwargs))
        return call_wrapped(self, *args, **kwargs)

    return call


def _call_rule(mark: CustomRule, rule: Callable[[], object]) -> object:
    # JAX would give all of the rule's equations the line that called the custom function.
    before = _push(mark, keep_traceback=False)
    try:
        return rule()
    finally:
        _state.context = before


def _marking_lanes(
    is_marked: Callable[[str], bool], process_primitive: Callable[..., Any]
) -> Callable[..., object]:
    def process(
        self: batching.BatchTrace, primitive: Primitive, tracers: Sequence[object], params: Params
    ) -> object:
        if not is_marked(primitive.name):
            return process_primitive(self, primitive, tracers, params)
        mark = Lanes(axis_name=self.axis_data.name)
        before = _push(mark)
        try:
            result = process_primitive(self, primitive, tracers, params)
        finally:
            _state.context = before
        first = result[0] if primitive.multiple_results and result else result
        if isinstance(first, batching.BatchTracer) and first._trace is self:
            mark.axis, mark.shape = first.batch_dim, np.shape(first.val)
        return result

    return process


def swap(old: Mark | None, new: Mark | None) -> None:
    """Add a mark, remove it, or put another of the same `owner` in its place."""
    source = _state.context
    owner = getattr(old, "owner", None)
    entries = source.name_stack.stack if old else (*source.name_stack.stack, new)
    # Not by identity: the end of a `named_scope` brings back the mark that it began with.
    swapped = (new if old and getattr(e, "owner", None) is owner else e for e in entries)
    stack = source_info_util.NameStack(tuple(entry for entry in swapped if entry is not None))
    _state.context = SourceInfo(source.traceback, stack)


def spell(stack: Sequence[NameStackEntry]) -> str:
    return str(source_info_util.NameStack(tuple(stack)))
