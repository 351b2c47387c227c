"""Which of a stack's frames are JAX's own, and what they are doing.

A frame is known by its code object, which is taken from JAX's own function. The user's functions
and files may have any name.
"""

import contextlib
import gc
import os
import runpy
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType

import jax

from jaxscope.engine.code_lines import with_inner
from jaxscope.engine.jax_internals.core import JaxprEqn, Traceback
from jaxscope.engine.jax_internals.patching import resolve
from jaxscope.engine.jax_internals.self_tests import expect, holds

Frame = tuple[CodeType, int]
"""With the offset of its instruction."""

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_PE = "jax._src.interpreters.partial_eval"


class Functions:
    """Some of JAX's functions. No one release has all of them, but each must have one."""

    def __init__(self, *targets: str) -> None:
        """Each is as `resolve` takes it. `outer/inner` is a function defined inside another."""
        self.targets = targets
        # By identity: equal code may come from another file, and hashing it is slow.
        self._codes: dict[int, CodeType] = {}
        for target in targets:
            with contextlib.suppress(ImportError, AttributeError):
                self._codes.update((id(code), code) for code in _codes_of(target))
        self.ids = frozenset(self._codes)
        KNOWN.append(self)

    def __contains__(self, code: CodeType) -> bool:
        return id(code) in self.ids

    def __bool__(self) -> bool:
        return bool(self.ids)


def _codes_of(target: str) -> list[CodeType]:
    outer, _, inner = target.partition("/")
    codes = list(_through_wrappers(resolve(outer), outer.rpartition(":")[2]))
    if inner:
        return [code for each in codes[-1:] for code in with_inner(each) if code.co_name == inner]
    # A decorator from another file, such as the profiler's, is shared with other functions.
    return [code for code in codes if code.co_filename == codes[-1].co_filename]


def _through_wrappers(function: object, name: str) -> Iterator[CodeType]:
    while function is not None:
        if isinstance(function, FunctionType):
            yield function.__code__
            function = getattr(function, "__wrapped__", None)
        elif hasattr(function, "__wrapped__"):
            function = getattr(function, "__wrapped__")  # noqa: B009
        else:
            # JAX's caches are written in C++, and tell only the collector what they wrap.
            held = (each for each in gc.get_referents(function) if isinstance(each, FunctionType))
            function = next((each for each in held if each.__name__ == name), None)


KNOWN: list[Functions] = []
"""`jaxscope doctor` checks that none is empty."""

STAGING = Functions(
    f"{_PE}:trace_to_jaxpr",
    f"{_PE}:trace_to_jaxpr_nocache",
    f"{_PE}:trace_to_jaxpr_dynamic",
    f"{_PE}:trace_to_jaxpr_dynamic2",
)
"""Where JAX calls a function to make a jaxpr, which it may cache and reuse."""

SPLITTING = Functions(f"{_PE}:_partial_eval_jaxpr_nounits")
"""Where JAX traces the part of a jaxpr whose inputs are known."""

CALLBACKS = Functions(
    "jax._src.callback:emit_python_callback/_wrapped_callback",
    "jax._src.callback:_emit_tpu_python_callback/_wrapped_callback",
)
"""Where a compiled program calls back into Python."""

API_BOUNDARY = Functions("jax._src.traceback_util:api_boundary/reraise_with_filtered_traceback")

CONSTRUCTORS = Functions(
    *("jax._src.api:jit", "jax._src.api:jit/<lambda>", "jax._src.pjit:make_jit"),
    *("jax._src.pjit:pjit", "jax._src.api:pmap", "jax._src.pmap:pmap"),
)
"""They make a jitted or a mapped function."""

CACHE_MISSES = Functions(
    "jax._src.pjit:_cpp_pjit/cache_miss",
    "jax._src.pjit:_python_pjit_helper",
    "jax._src.api:_cpp_pmap/cache_miss",
)
"""Where a call of such a function leaves the C++ dispatcher."""

OPERATORS = Functions(
    "jax._src.numpy.array_methods:_forward_operator_to_aval/op",
    "jax._src.numpy.array_methods:_forward_method_to_aval/meth",
    "jax._src.numpy.array_methods:_defer_to_unrecognized_arg/deferring_binary_op",
)
"""They pass an array's operator or method on to a function."""

CONTROL_FLOW = Functions(
    *(f"jax:lax.{name}" for name in ("scan", "map", "while_loop", "fori_loop", "cond", "switch"))
)
WHILE_LOOP = Functions("jax:lax.while_loop")
EAGER_SHARD_MAP = Functions("jax._src.shard_map:_shard_map_impl")

DIFFERENTIATION = Functions(
    *("jax._src.api:vjp", "jax._src.api:_vjp", "jax._src.api:linearize"),
    *("jax._src.interpreters.ad:vjp", "jax._src.interpreters.ad:linearize"),
)
"""`grad` and its like run the function under one of these."""

_FIRST_FUNCTIONS = (
    getattr(runpy, "_run_module_as_main").__code__,  # noqa: B009
    getattr(threading.Thread, "_bootstrap").__code__,  # noqa: B009
)
_LIBRARIES = tuple(
    os.path.join(_JAX_FOLDER, "_src", name, "") for name in ("numpy", "nn", "scipy", "lax", "ops")
)
_CONTROL_FLOW_FOLDER = os.path.join(_JAX_FOLDER, "_src", "lax", "control_flow", "")
_CUSTOM_DERIVATIVES = jax.custom_vjp.__init__.__code__.co_filename


def is_jax_code(code: CodeType) -> bool:
    return is_jax_file(code.co_filename)


def is_jax_file(path: str) -> bool:
    return path.startswith(_JAX_FOLDER)


def is_array_function(code: CodeType) -> bool:
    """Whether it is one that users call, of `jnp`, `nn`, `scipy`, `ops` or `lax`, but no loop."""
    path = code.co_filename
    is_in_library = path.startswith(_LIBRARIES) and not path.startswith(_CONTROL_FLOW_FOLDER)
    return is_in_library and code.co_name[0] not in "_<" and code not in OPERATORS


def is_custom_derivative(code: CodeType) -> bool:
    return code.co_filename == _CUSTOM_DERIVATIVES


def is_outermost(code: CodeType) -> bool:
    """Whether a program or a thread starts here."""
    return code.co_name == "<module>" or any(code is first for first in _FIRST_FUNCTIONS)


def is_hidden_by_jax(code: CodeType) -> bool:
    """Whether JAX leaves this code out of tracebacks. Flax and Equinox register theirs too."""
    if is_jax_code(code):
        return True
    if not holds(_test_frame_filter):
        return False
    from jax._src import traceback_util

    return not traceback_util.include_filename(code.co_filename)


def can_find_staging() -> bool:
    return holds(_test_staging_frames)


def all_frames(traceback: Traceback | None) -> Iterator[Frame]:
    """Innermost first."""
    return zip(*traceback.raw_frames()) if traceback else iter(())


def traced_frames(traceback: Traceback | None, until: CodeType | None = None) -> list[Frame]:
    """Those since tracing began, or since `until` was called.

    Beyond that boundary, an old JAX has the frames of whoever first called a cached function.
    """
    found, boundaries = [], STAGING.ids
    for frame in all_frames(traceback):
        if id(frame[0]) in boundaries or frame[0] is until:
            break
        found.append(frame)
    return found


def lines_of(eqn: JaxprEqn) -> list[tuple[CodeType, int]]:
    """The lines that made an equation, within the function that its jaxpr came from."""
    frames = traced_frames(eqn.source_info.traceback)
    # An eager backward pass borrows the whole stack of the forward pass, and caches it.
    if any(is_outermost(code) for code, _ in frames):
        return []
    return [(code, Traceback.code_addr2line(code, offset)) for code, offset in frames]


def _test_frame_filter() -> None:
    """the call stack shows the frames that libraries ask JAX to hide"""
    from jax._src import traceback_util

    expect(not traceback_util.include_filename(traceback_util.__file__))
    expect(traceback_util.include_filename("train.py"))


def _test_staging_frames() -> None:
    """a breakpoint shows only the variables of its own function"""

    def body(carry: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        frame = sys._getframe(1)
        while frame and frame.f_code.co_filename != __file__ and frame.f_code not in STAGING:
            frame = frame.f_back
        expect(frame and frame.f_code in STAGING)
        return carry, None

    jax.make_jaxpr(lambda x: (jax.jit(body)(x), jax.lax.scan(body, x, length=2)))(1.0)


SELF_TESTS = (_test_frame_filter, _test_staging_frames)
