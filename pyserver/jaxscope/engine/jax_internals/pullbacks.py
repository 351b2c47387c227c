"""Seeing each reverse-mode differentiation that a trace makes, with its function still whole."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax._src import api, api_util, core, linear_util
from jax.experimental.xla_metadata import set_xla_metadata

from jaxscope.engine.jax_internals import jaxprs, patches, tap_primitives
from jaxscope.engine.jax_internals.core import Jaxpr

Vjp = Callable[..., tuple[Any, ...]]
"""With the signature of `jax.vjp`."""

_numbers = itertools.count()


@contextlib.contextmanager
def intercepted(replacement: Callable[..., tuple[Any, ...]]) -> Iterator[None]:
    """`grad`, `vjp` and `jacrev` call `replacement(vjp, function, *primals, **options)`."""
    patch = patches.OLD_VJP if patches.OLD_VJP.exists() else patches.VJP
    original = patch.current()

    def vjp(function: Any, *primals: Any, **options: Any) -> Any:
        if not isinstance(function, linear_util.WrappedFun):
            return replacement(original, function, *primals, **options)
        return replacement(wrapping, function.call_wrapped, *primals, **options)

    def wrapping(function: Any, *primals: Any, **options: Any) -> Any:
        info = api_util.debug_info("vjp", function, primals, {})
        return original(linear_util.wrap_init(function, debug_info=info), *primals, **options)

    with patch.applied(lambda _: vjp), patches.PUBLIC_VJP.applied(lambda _: api.vjp):
        yield


def past_the_caches() -> contextlib.AbstractContextManager[Any]:
    """Inside, every function is traced anew, and the program's own traces stay as they are."""
    return set_xla_metadata(jaxscope_graph=str(next(_numbers)))


def in_caches_of_its_own(name: str) -> contextlib.AbstractContextManager[Any]:
    """What is traced inside is used again only under the same name."""
    return set_xla_metadata(jaxscope_caches=name)


def evaluate(jaxpr: Jaxpr, arguments: Sequence[Any]) -> list[Any]:
    return core.eval_jaxpr(*jaxprs.opened(jaxpr), *arguments)


def label(array: object, name: object) -> None:
    """Observe it in the current trace, even if it is a constant."""
    tap_primitives.observe_p.bind(array, taps=(name,), transposition=None, lanes=())
