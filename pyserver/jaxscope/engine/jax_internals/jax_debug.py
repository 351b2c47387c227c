"""Taking over `jax.debug.breakpoint`, and learning which line each `jax.debug.print` came from."""

import functools
import io
import sys
import types
from collections.abc import Callable
from typing import Any

from jaxscope.engine.jax_internals import patches

Place = tuple[str, int]


class _Located(str):
    """A format that knows its line. JAX's caches must not take two lines' formats for one."""

    place: Place

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True and getattr(other, "place", self.place) == self.place

    __hash__ = str.__hash__


def replace_breakpoint(wrap: Callable[[Callable[..., Any]], Callable[..., object]]) -> None:
    """`wrap` takes JAX's own function to the one that the program will call."""
    patches.BREAKPOINT.apply(wrap)


def locate_prints(write: Callable[[str, Place], None]) -> None:
    """`write` takes the place of `sys.stdout.write`."""
    patches.SHOW_PRINT.apply(functools.partial(_showing, write))
    patches.DEBUG_PRINT.apply(_locating)


def _locating(function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def print_(*args: object, **kwargs: object) -> object:
        if not args or not isinstance(args[0], str):
            # `print(ordered=True)` returns the function that prints.
            result = function(*args, **kwargs)
            return _locating(result) if callable(result) else result
        caller, located = sys._getframe(1), _Located(args[0])
        located.place = caller.f_code.co_filename, caller.f_lineno
        return function(located, *args[1:], **kwargs)

    return print_


def _showing(write: Callable[[str, Place], None], stock: types.FunctionType) -> Callable[..., None]:
    def show(fmt: str, *args: object, **kwargs: object) -> None:
        if not isinstance(fmt, _Located):
            return stock(fmt, *args, **kwargs)
        # JAX's own formatting, with a `sys` that nothing else writes to.
        text = io.StringIO()
        names = {**stock.__globals__, "sys": types.SimpleNamespace(stdout=text)}
        types.FunctionType(stock.__code__, names)(fmt, *args, **kwargs)
        if text.getvalue():
            write(text.getvalue(), fmt.place)

    return show
