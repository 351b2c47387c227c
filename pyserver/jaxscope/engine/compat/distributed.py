"""Learning that this process is one of a `jax.distributed` job, without waiting for the others."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from jax._src import distributed

from jaxscope.engine import guard
from jaxscope.model.runs import Part

_KEY = "jaxscope/job"
_TIMEOUT_MS = 5000


def install(proposed_job: str, on_join: Callable[[Part], None]) -> None:
    initialize = distributed.State.initialize

    def join(state: Any) -> None:
        if state.client is not None and state.num_processes > 1:
            with guard.guarded("joining the other processes' records"):
                on_join(
                    Part(_agree(state.client, proposed_job), state.process_id, state.num_processes)
                )

    @functools.wraps(initialize)
    def initialize_and_join(state: Any, *args: Any, **kwargs: Any) -> None:
        initialize(state, *args, **kwargs)
        join(state)

    distributed.State.initialize = initialize_and_join  # type: ignore
    join(distributed.global_state)


def _agree(client: Any, proposed_job: str) -> str:
    """The first process to write the key names the job, so none depends on another's coming."""
    with contextlib.suppress(RuntimeError):
        client.key_value_set(_KEY, proposed_job)
    # It becomes part of a file's name.
    return re.sub(r"[^\d-]", "", client.blocking_key_value_get(_KEY, _TIMEOUT_MS))
