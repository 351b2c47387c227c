"""Marking NumPyro's work on a distribution with the line that built it.

A model only declares its distributions. NumPyro computes their densities after it has returned,
so no frame of the user's is left in those equations.
"""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jaxscope.engine.import_hook import when_imported
from jaxscope.engine.jax_internals import marks, patches
from jaxscope.engine.jax_internals.core import Traceback

_built: dict[int, tuple[weakref.ref[object], "Built"]] = {}
"""By identity, and not on the object, which the program may pickle or copy."""
_followed: weakref.WeakSet[type] = weakref.WeakSet()


class Built(marks.Mark):
    """A library's work on an object."""

    traceback: Traceback | None
    """Of the call that built the object."""
    kind: str
    """The name of its class."""


def install() -> None:
    when_imported("numpyro.distributions.distribution", _follow_distributions)
    when_imported("numpyro.infer.elbo", _follow_divergences)


def is_marking(frame: marks.Frame) -> bool:
    """Whether this is the frame in which a `Built` mark begins."""
    return frame[0] is _MARKING


def _follow_distributions(module: ModuleType) -> None:
    base = module.Distribution

    # It has returned before the constructor checks its arguments, so it is in no traceback.
    def new(cls: Any, /, *args: object, **kwargs: object) -> object:
        distribution = super(base, cls).__new__(cls)
        # A copy, or a pytree that is put together again, is made with no arguments.
        if args or kwargs:
            _note(distribution)
        return distribution

    patches.NEW_DISTRIBUTION.apply(lambda _: staticmethod(new))


def _follow_divergences(_: ModuleType) -> None:
    patches.KL_DIVERGENCE.apply(_marking)


def _note(distribution: object) -> None:
    key, kind, forget = id(distribution), type(distribution), _built.pop
    mark = Built(traceback=marks.current_source().traceback, kind=kind.__name__)
    _built[key] = weakref.ref(distribution, lambda _: forget(key, None)), mark
    owner = next(base for base in kind.__mro__ if "log_prob" in vars(base))
    if owner not in _followed and owner.__module__.startswith("numpyro."):
        _followed.add(owner)
        patches.LOG_PROB.apply(lambda own: functools.wraps(own)(_marking(own)), subclass=owner)


def _marking(function: Callable[..., object]) -> Callable[..., object]:
    def work_on(distribution: object, /, *args: object, **kwargs: object) -> object:
        known = _built.get(id(distribution))
        if known is None:
            return function(distribution, *args, **kwargs)
        with marks.marked(known[1]):
            return function(distribution, *args, **kwargs)

    return work_on


_MARKING = _marking(print).__code__
