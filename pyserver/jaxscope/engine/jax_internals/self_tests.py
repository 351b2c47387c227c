"""Testing an assumption about JAX's internals when the debugger first needs it."""

import threading
from collections.abc import Callable

import jax

from jaxscope.engine import guard

_verdicts: dict[Callable[[], None], bool] = {}
_testing = threading.Lock()


def holds(test: Callable[[], None]) -> bool:
    """Run a self-test, once. Its docstring says what the user loses if it fails."""
    with _testing:
        if test not in _verdicts:
            # A new thread is outside the user's traces, meshes and other settings.
            thread = threading.Thread(target=_run_test, args=[test], name="jaxscope self-test")
            thread.start()
            thread.join()
        return _verdicts[test]


def _run_test(test: Callable[[], None]) -> None:
    _verdicts[test] = False
    try:
        guard.thread.ours = True
        with jax.disable_jit(False):
            test()
        _verdicts[test] = True
    except Exception as error:
        report(test, error)


def report(test: Callable[[], None], error: Exception) -> None:
    consequence = f"with JAX {jax.__version__}, {test.__doc__}"
    guard.warn_once(consequence, error, "A newer jaxscope may support it.")


def expect(condition: object) -> None:
    if not condition:
        raise RuntimeError("JAX's internals have changed")
