"""The tracing worker: a warm process that answers one request at a time on standard streams."""

import os
import re
import sys
import threading
from typing import BinaryIO

from jaxscope.engine.trace import guard
from jaxscope.engine.trace.limits import Watchdog
from jaxscope.model.codec import decode
from jaxscope.source.traces import Answer, Greeting, Request, frame, unframe

OLDEST_JAX = (0, 6, 2)


def serve() -> None:
    requests, answers = _take_standard_streams()
    sending = threading.Lock()

    def send(message: Answer | Greeting) -> None:
        with sending:
            answers.write(frame(message))
            answers.flush()

    greeting = _load_jax()
    send(greeting)
    if greeting.problem:
        return
    from jaxscope.engine.trace.tracing import answer

    # Nobody is there to close a plot's window, or to answer a debugger.
    os.environ.update(MPLBACKEND="agg", PYTHONBREAKPOINT="0")
    watchdog = Watchdog(send)
    guard.install()
    for line in requests:
        if (data := unframe(line)) is not None:
            request = decode(Request, data)
            with watchdog.watching(request.limits):
                result = answer(request)
            send(result)
    # The user's code may have left threads or exit handlers behind.
    os._exit(0)


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keep the pipes to ourselves. The user's code, native or not, gets the null device."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    return streams


def _load_jax() -> Greeting:
    # A hover must never take the accelerator from a training job, nor fill its cache.
    os.environ.pop("JAX_PLATFORM_NAME", None)
    os.environ.pop("JAX_DISABLE_JIT", None)
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false")
    wanted = ".".join(map(str, OLDEST_JAX))
    try:
        import jax

        if tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < OLDEST_JAX:
            return Greeting(
                problem=f"it has JAX {jax.__version__}, and jaxscope needs {wanted} or newer. "
                "Upgrade it with `pip install -U jax`"
            )
        jax.devices()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "jax":
            return Greeting(problem="JAX is not installed there. Run `pip install jax`")
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        return Greeting(problem=f"its JAX does not load ({cause}). Reinstall JAX")
    # Until here, standard error has been the only way to explain a crash.
    sys.stderr.flush()
    os.dup2(1, 2)
    return Greeting(jax=jax.__version__)
