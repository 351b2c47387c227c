"""At run time: the call stack that the editor sees when compiled code stops.

From the top it has the frames recorded at trace time, the compiled calls that lead to them,
and the live Python frames that are waiting for the result.
"""

import builtins
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

from jaxscope import bundle
from jaxscope.debugger.runtime import console, snapshot
from jaxscope.debugger.runtime.snapshot import Snapshot, Unavailable
from jaxscope.engine.jax_internals import jax_frames
from jaxscope.engine.jax_internals.core import NameStackEntry, Tracer
from jaxscope.engine.taps import labels
from jaxscope.model.spelling import spell_type

_OUR_FOLDER = str(bundle.PACKAGE) + os.sep
_OUTSIDE = "outside the innermost traced function"


class Frame:
    """As much of a Python frame as debugpy reads, for a function that is no longer running."""

    def __init__(
        self,
        code: CodeType,
        line: int,
        globals_: dict[str, object],
        variables: Mapping[str, object],
    ) -> None:
        self.f_code = code
        self.f_lineno = line
        self.f_globals = globals_
        self.f_locals = _FixedVariables(variables)
        self.f_builtins = vars(builtins)
        self.f_back: Frame | FrameType | None = None
        self.f_lasti = -1
        self.f_trace = None
        self.gradients: dict[str, object] | None = None

    def show_gradients(self, gradients: dict[str, object]) -> None:
        self.gradients = gradients
        self.f_locals.setdefault("grads", gradients)


class _FixedVariables(dict[str, object]):
    """Takes new names from the Debug Console, but no change that the program would not see."""

    def __init__(self, variables: Mapping[str, object]) -> None:
        super().__init__(variables)
        self._fixed = frozenset(variables)

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._fixed and value is not self.get(name):
            # After an expression such as `(y := 2)`, pydevd would never answer if this raised.
            if sys._getframe(2).f_locals.get("is_exec", True):
                raise _refusal(name)
            console.send_event("output", {"category": "console", "output": f"{_refusal(name)}\n"})
        else:
            super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name in self._fixed:
            raise _refusal(name)
        super().__delitem__(name)


def _refusal(name: str) -> TypeError:
    return TypeError(f"`{name}` cannot be changed in traced code. Use a new name.")


@dataclasses.dataclass(frozen=True)
class RecordedFrame:
    code: CodeType
    line: int
    globals: dict[str, object]
    variables: dict[str, Snapshot]
    globals_read: dict[str, object]

    def rebuild(self, arrays: Sequence[object]) -> Frame:
        # A global that was rebound after tracing has its old value in the compiled code.
        variables = {n: v for n, v in self.globals_read.items() if self.globals.get(n) is not v}
        variables |= {name: value.rebuild(arrays) for name, value in self.variables.items()}
        return Frame(self.code, self.line, self.globals, variables)


def call_site(code: CodeType, line: int, reason: str = _OUTSIDE) -> Frame:
    """A caller inside the compiled program. We know its line, and none of its values."""
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    variables = {name: Unavailable(reason) for name in names if name.isidentifier()}
    return Frame(code, line, _globals_of(code), variables)


def name_layers(
    stack: Sequence[Frame], names: Sequence[NameStackEntry], iterations: Sequence[int]
) -> None:
    """Have each frame's name say which layer it is in, as in `__call__ · blocks[2].attn`."""
    layers = labels.layers_of_functions(names, iterations)
    for frame in stack:
        if found := [n for n, (code, _) in enumerate(layers) if code is frame.f_code]:
            label, layers = layers[found[-1]][1], layers[: found[-1]]
            if label:
                frame.f_code = frame.f_code.replace(co_name=f"{frame.f_code.co_name} · {label}")


def live(frames: Sequence[FrameType], filter_frames: bool) -> list[Frame | FrameType]:
    """Running frames. Those under an eager `grad` or `vmap` are copied, without their tracers."""
    frames = [frame for frame in frames if not is_ours(frame.f_code)]
    traced = under_transformations(frames)
    copies = [copy(frame) for frame in traced if is_shown(frame.f_code, filter_frames)]
    return [*copies, *(f for f in frames[len(traced) :] if is_shown(f.f_code, filter_frames))]


def link(frames: Sequence[Frame | FrameType], num_frames: int | None) -> Frame | FrameType:
    """Chain the frames through `f_back`, and return the top one."""
    if num_frames is not None:
        # A real frame would bring all its callers along.
        kept = frames[: max(num_frames, 1)]
        frames = [f if isinstance(f, Frame) else copy(f) for f in kept]
    for frame, caller in itertools.pairwise(frames):
        if isinstance(frame, Frame):
            frame.f_back = caller
    return frames[0]


def stack(top: FrameType | None) -> Iterator[FrameType]:
    while top is not None:
        yield top
        top = top.f_back


def under_transformations(frames: Sequence[FrameType]) -> Sequence[FrameType]:
    """The top of a stack, down to the outermost call into JAX."""
    ends = (n for n, frame in enumerate(frames, 1) if jax_frames.is_jax_code(frame.f_code))
    return frames[: max(ends, default=0)]


def hold_tracers(frames: Sequence[FrameType]) -> bool:
    """Whether the user's frames in this stack are being traced."""
    users = [f for f in under_transformations(frames) if is_shown(f.f_code, filter_frames=True)]
    return any(snapshot.take(dict(f.f_locals), concrete).holds_tracers for f in users)


def is_ours(code: CodeType) -> bool:
    return _is_our_file(code.co_filename)


@functools.cache
def _is_our_file(filename: str) -> bool:
    return os.path.realpath(filename).startswith(_OUR_FOLDER)


def is_shown(code: CodeType, filter_frames: bool) -> bool:
    return not is_ours(code) and not (filter_frames and jax_frames.is_hidden_by_jax(code))


def outside(tracer: Tracer) -> Snapshot:
    aval: Any = tracer.aval
    kind = spell_type(str(aval.dtype), aval.shape) if hasattr(aval, "dtype") else str(aval)
    return snapshot.unavailable(f"{kind} {_OUTSIDE}")


def concrete(tracer: Tracer) -> Snapshot:
    """The value behind a tracer of an eager `grad`. Other tracers have none."""
    if not hasattr(tracer, "to_concrete_value"):
        return snapshot.constant(tracer)
    value = tracer.to_concrete_value()
    return outside(tracer) if value is None else Snapshot(lambda _: value)


def copy(frame: FrameType) -> Frame:
    """A running frame's stand-in, with values in the place of tracers."""
    variables = dict(frame.f_locals)
    if frame.f_locals is not frame.f_globals and not jax_frames.is_jax_code(frame.f_code):
        variables = {n: snapshot.take(v, concrete).rebuild(()) for n, v in variables.items()}
    return Frame(frame.f_code, frame.f_lineno, frame.f_globals, variables)


def _globals_of(code: CodeType) -> dict[str, object]:
    for module in list(sys.modules.values()):
        # Not `getattr`, which would load a lazy module.
        if issubclass(type(module), type(sys)):
            namespace = object.__getattribute__(module, "__dict__")
            if namespace.get("__file__") == code.co_filename:
                return namespace
    return {}
