"""Seeing what a compiled program hands to the host's callbacks, and what they return."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax._src import dispatch

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import patches
from jaxscope.engine.jax_internals.core import Params, PyTreeDef

FEATURE = "following callbacks"
WITH_RESULTS = ("pure_callback", "io_callback")
ALL = (*WITH_RESULTS, "buffer_callback", "debug_callback", "debug_print")


class CallbackListener(Protocol):
    def called_back(self, function: Any, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """On any thread. `function` is the equation's `callback`, or None for a print."""


def install(listener: CallbackListener) -> None:
    def notifying(call: Callable[..., Any], has_results: bool) -> Callable[..., Any]:
        @functools.wraps(call)
        def call_and_notify(*operands: object, **params: object) -> object:
            if not has_results:
                # First, as the callback may well end the program when it sees a NaN.
                with guard.guarded(FEATURE):
                    listener.called_back(None, operands, ())
            before, guard.thread.is_in_callback = guard.thread.is_in_callback, True
            results = ()
            try:
                return (results := call(*operands, **params))
            finally:
                guard.thread.is_in_callback = before
                if has_results:
                    with guard.guarded(FEATURE):
                        listener.called_back(params["callback"], operands, results)

        return call_and_notify

    patches.PURE_CALLBACK.apply(lambda call: notifying(call, has_results=True))
    patches.IO_CALLBACK.apply(lambda call: notifying(call, has_results=True))
    patches.DEBUG_CALLBACK.apply(lambda call: notifying(call, has_results=False))


def keys_of_operands(params: Params) -> list[set[str]]:
    """For each of a callback's operands, the keys and fields that lead to it, if they are known."""
    function = params.get("callback")
    closed = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    tree = closed.get("in_tree", getattr(function, "in_tree", None))
    leaves = enumerate(_keys_of_leaves(tree) if tree is not None else ())
    return [keys for position, keys in leaves if position not in closed.get("static_args", ())]


def _keys_of_leaves(tree: PyTreeDef) -> list[set[str]]:
    """Unflattening would run the user's code."""
    if (node := tree.node_data()) is None:
        return [set()]
    children = tree.children()
    names = node[1] if node[0] is dict else getattr(node[0], "_fields", [None] * len(children))
    return [
        keys | {name} if isinstance(name, str) else keys
        for name, child in zip(names, children)
        for keys in _keys_of_leaves(child)
    ]


def latest_token() -> Any:
    """Of this thread's latest call that has effects, which may have no result to wait for."""
    return next(reversed(dispatch.runtime_tokens.output_runtime_tokens.values()), None)
