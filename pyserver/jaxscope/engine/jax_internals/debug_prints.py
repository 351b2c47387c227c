"""Learning which line each `jax.debug.print` came from, when it prints."""

import functools
import io
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
from jax._src import debugging

Place = tuple[str, int]


class _Located(str):
    """A format that knows its line. JAX's caches must not take two lines' formats for one."""

    place: Place

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True and getattr(other, "place", self.place) == self.place

    __hash__ = str.__hash__


def install(write: Callable[[str, Place], None]) -> None:
    """`write` takes the place of `sys.stdout.write`."""
    stock_print: Any = jax.debug.print
    stock_show: Any = debugging._format_print_callback

    def locating(function: Any) -> Any:
        @functools.wraps(function)
        def print_(*args: Any, **kwargs: Any) -> Any:
            if not args or not isinstance(args[0], str):
                # `print(ordered=True)` returns the function that prints.
                result = function(*args, **kwargs)
                return locating(result) if callable(result) else result
            caller, located = sys._getframe(1), _Located(args[0])
            located.place = caller.f_code.co_filename, caller.f_lineno
            return function(located, *args[1:], **kwargs)

        return print_

    def show(fmt: str, *args: Any, **kwargs: Any) -> None:
        if not isinstance(fmt, _Located):
            return stock_show(fmt, *args, **kwargs)
        # JAX's own formatting, with a `sys` that nothing else writes to.
        text = io.StringIO()
        names = {**stock_show.__globals__, "sys": types.SimpleNamespace(stdout=text)}
        types.FunctionType(stock_show.__code__, names)(fmt, *args, **kwargs)
        if text.getvalue():
            write(text.getvalue(), fmt.place)

    debugging._format_print_callback = show
    jax.debug.print = locating(stock_print)
