"""Which of a stack's frames are JAX's own, and what they are doing.

Private modules are imported inside functions, so that one that moves fails its self-test only.
"""

import itertools
import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import jax

from jaxscope.engine.jax_internals.self_tests import expect, holds

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def is_jax_code(code: CodeType) -> bool:
    return is_jax_file(code.co_filename)


def is_jax_file(path: str) -> bool:
    return path.startswith(_JAX_FOLDER)


def is_hidden_by_jax(code: CodeType) -> bool:
    """Whether JAX leaves this code out of tracebacks. Flax and Equinox register theirs too."""
    if is_jax_code(code):
        return True
    if not holds(_test_frame_filter):
        return False
    from jax._src import traceback_util

    return not traceback_util.include_filename(code.co_filename)


def is_staging_code(code: CodeType) -> bool:
    """Whether this is where JAX calls a function to make a jaxpr, which it may cache and reuse."""
    name = code.co_name.lstrip("_")
    # The `nounits` functions do partial evaluation, which runs what it can at once.
    return name.startswith("trace_to_jaxpr") and "nounits" not in name and is_jax_code(code)


def is_callback_code(code: CodeType) -> bool:
    """Whether this is where a compiled program calls back into Python."""
    return code.co_name == "_wrapped_callback" and is_jax_code(code)


def can_find_staging() -> bool:
    return holds(_test_staging_frames)


def lines_of(eqn: Any) -> list[tuple[CodeType, int]]:
    """The stack that made an equation, within the function that its jaxpr came from."""
    lines = list(itertools.takewhile(lambda line: not is_staging_code(line[0]), traceback_of(eqn)))
    # An eager backward pass borrows the whole stack of the forward pass, and caches it.
    is_borrowed = any(code.co_name in ("<module>", "_bootstrap") for code, _ in lines)
    return [] if is_borrowed else lines


def traceback_of(eqn: Any) -> Iterator[tuple[CodeType, int]]:
    traceback = eqn.source_info.traceback
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        yield code, traceback.code_addr2line(code, offset)


def _test_frame_filter() -> None:
    """the call stack shows the frames that libraries ask JAX to hide"""
    from jax._src import traceback_util

    expect(not traceback_util.include_filename(traceback_util.__file__))
    expect(traceback_util.include_filename("train.py"))


def _test_staging_frames() -> None:
    """a breakpoint shows only the variables of its own function"""

    def body(carry: Any, _: Any = None) -> Any:
        frame = sys._getframe(1)
        while frame and frame.f_code.co_filename != __file__ and not is_staging_code(frame.f_code):
            frame = frame.f_back
        expect(frame and is_staging_code(frame.f_code))
        return carry, None

    jax.make_jaxpr(lambda x: (jax.jit(body)(x), jax.lax.scan(body, x, length=2)))(1.0)


SELF_TESTS = (
    _test_frame_filter,
    _test_staging_frames,
)
