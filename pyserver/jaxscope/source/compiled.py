"""What a code object says of the source that it was compiled from."""

import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from jaxscope.source.quiet import ignoring_warnings


def parameters_of(code: CodeType) -> tuple[str, ...]:
    """The positional ones, the keyword-only ones, and then `*args` and `**kwargs`."""
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def is_compiled_from(code: CodeType, text: str) -> bool:
    return _likeness(code) in _likenesses(text)


@lru_cache(maxsize=8)
def _likenesses(text: str) -> set[object]:
    try:
        with ignoring_warnings(module="<unknown>"):
            module = compile(text, "<unknown>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return set()
    return set(map(_likeness, _walk(module)))


def _walk(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk(constant)


def _likeness(code: CodeType) -> object:
    """Not its bytecode, which depends on what else the compiler was given."""
    lines = frozenset(line for _, _, line in code.co_lines())
    constants = tuple(repr(c) for c in code.co_consts if not isinstance(c, CodeType))
    positions = frozenset(getattr(code, "co_positions", tuple)())
    return code.co_name, code.co_firstlineno, code.co_names, constants, lines, positions
