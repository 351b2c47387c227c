"""Starting the processes that make a captured call."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxscope.bundle import PACKAGE
from jaxscope.model.captures import AUTOMATIC_PLATFORMS, Capture
from jaxscope.model.codec import decode, encode
from jaxscope.model.replays import Order, Trial
from jaxscope.model.runs import Run

# The working directory must not stand in for a module, and jaxscope may not be installed.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_path(sys.argv.pop())['_load_own_package'](); "
    "from jaxscope.engine.capture.worker import serve; serve()"
)
_ENVIRONMENT = {
    # A training job may have the GPU, and nobody is there to close a plot's window.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "MPLBACKEND": "agg",
    "PYTHONBREAKPOINT": "0",
}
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
def started(order: Order, capture: Capture) -> Iterator[Callable[[], Trial]]:
    """Yields a function that waits for the trial. What a control prints is thrown away."""
    output = subprocess.DEVNULL if order.is_control else None
    with tempfile.TemporaryDirectory(prefix="jaxscope-") as folder:
        question, answer = Path(folder, "order.json"), Path(folder, "trial.json")
        question.write_text(json.dumps(encode(order)), encoding="ascii")
        command = [sys.executable, "-c", _START, question, answer, PACKAGE / "__main__.py"]
        environment = {**os.environ, **_ENVIRONMENT, **environment_of(capture)}
        # It ends when this pipe closes, and so cannot outlive us.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
        )

        def wait() -> Trial:
            status = process.wait()
            try:
                return decode(Trial, json.loads(answer.read_bytes()))
            except (OSError, ValueError):
                return Trial(Run(""), f"the process that made the call ended with status {status}")

        with process:
            try:
                yield wait
            finally:
                process.kill()
