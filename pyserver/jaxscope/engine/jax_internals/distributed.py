"""Learning that this process is one of a `jax.distributed` job, and talking to the others."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from jax._src import distributed

from jaxscope.engine import guard
from jaxscope.engine.jax_internals import patches
from jaxscope.model.runs import Part

_KEY = "jaxscope/job"
_TIMEOUT_MS = 5000


def install(proposed_job: str, on_join: Callable[[Part, "Peers"], None]) -> None:
    def join(state: distributed.State) -> None:
        if state.client is not None and state.num_processes > 1:
            with guard.guarded("joining the other processes' records"):
                job = _agree(state.client, proposed_job)
                part = Part(job, state.process_id, state.num_processes)
                on_join(part, Peers(state, part))

    @patches.JOIN_JOB.apply
    def _(initialize: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialize)
        def initialize_and_join(state: distributed.State, *args: object, **kwargs: object) -> None:
            initialize(state, *args, **kwargs)
            join(state)

        return initialize_and_join

    join(distributed.global_state)


def _agree(client: Any, proposed_job: str) -> str:
    """The first process to write the key names the job, so none depends on another's coming."""
    with contextlib.suppress(RuntimeError):
        client.key_value_set(_KEY, proposed_job)
    # It becomes part of a file's name.
    return re.sub(r"[^\d-]", "", client.blocking_key_value_get(_KEY, _TIMEOUT_MS))


class Peers:
    """It talks through the job's coordinator, so no device is involved, and every wait ends."""

    def __init__(self, state: Any, part: Part) -> None:
        self._state, self._part, self._round = state, part, 0
        state.client.key_value_set(f"jaxscope/watched/{part.process}", "")

    def exchange(self, message: object, seconds: float) -> list[Any] | None:
        """Every process's message. If one does not come in time, all get None, even that one."""
        client, me = self._state.client, self._part.process
        self._round += 1
        folder = f"jaxscope/round/{self._round}/"
        if client is None:
            return None
        try:
            if (
                self._round == 1
                and len(client.key_value_dir_get("jaxscope/watched/")) < self._part.processes
            ):
                seconds = min(seconds, _TIMEOUT_MS / 1000)
            client.key_value_set(f"{folder}{me:08d}", json.dumps(message))
            client.wait_at_barrier(folder, int(1000 * seconds))
            told = [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]
            # By now everyone has read the round before.
            client.key_value_delete(f"jaxscope/round/{self._round - 1}/{me:08d}")
        except RuntimeError:
            return None
        return told
