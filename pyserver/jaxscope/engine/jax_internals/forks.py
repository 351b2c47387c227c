"""What can be known of JAX in a process that forks, without taking any lock."""

from collections.abc import Callable

from jax._src import xla_bridge

from jaxscope.engine.jax_internals import calls


def has_started_backend() -> bool:
    """From then on XLA has threads, and whatever needs them hangs in a forked child."""
    return bool(xla_bridge._backends)


def on_next_call(action: Callable[[], None]) -> None:
    """Even of a call that is not watched: the slow path and the fast one both leave a trace."""
    usual = calls._thread

    class Telling(calls._ThreadState):
        def __setattr__(self, name: str, value: object) -> None:
            calls._thread = usual
            setattr(usual, name, value)
            action()

    calls._thread = Telling()
