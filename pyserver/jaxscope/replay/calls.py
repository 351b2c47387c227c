"""Starting the processes that make a captured call."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxscope import workers
from jaxscope.model.captures import AUTOMATIC_PLATFORMS, Capture
from jaxscope.model.codec import decode, encode
from jaxscope.model.replays import ReplayRequest, ReplayResult
from jaxscope.model.runs import Run

# A training job may have the GPU.
_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_CAPTURED_VARIABLES = ("XLA_FLAGS", "JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES")


def environment_of(capture: Capture) -> dict[str, str]:
    """The platform that the user has chosen now wins over the one that the call had."""
    stored = {
        name: text for name, text in capture.environment.items() if name in _CAPTURED_VARIABLES
    }
    if os.environ.get("JAX_PLATFORMS") or stored.get("JAX_PLATFORMS") == AUTOMATIC_PLATFORMS:
        stored.pop("JAX_PLATFORMS", None)
    return stored


@contextlib.contextmanager
def started(request: ReplayRequest, capture: Capture) -> Iterator[Callable[[], ReplayResult]]:
    """Yields a function that waits for the result. Only a replay proper may print."""
    output = subprocess.DEVNULL if request.is_control or request.is_for_statistics else None
    printed = subprocess.DEVNULL if request.compared_with else output
    with tempfile.TemporaryDirectory(prefix="jaxscope-") as folder:
        request_file, result_file = Path(folder, "request.json"), Path(folder, "result.json")
        request_file.write_text(json.dumps(encode(request)), encoding="ascii")
        command = workers.command("engine.session.replay_worker:serve", request_file, result_file)
        environment = {**os.environ, **_ENVIRONMENT, **environment_of(capture)}
        # It ends when this pipe closes, and so cannot outlive us.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=printed, stderr=output, env=environment
        )

        def wait() -> ReplayResult:
            status = process.wait()
            try:
                return decode(ReplayResult, json.loads(result_file.read_bytes()))
            except (OSError, ValueError):
                return ReplayResult(
                    Run(""), f"the process that made the call ended with status {status}"
                )

        with process:
            try:
                yield wait
            finally:
                process.kill()
