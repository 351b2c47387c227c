"""The tracing worker: a warm process that answers one request at a time on standard streams."""

import os
import queue
import sys
import threading
from dataclasses import replace
from typing import BinaryIO

from jaxscope import workers
from jaxscope.engine.hover.watchdog import Watchdog
from jaxscope.engine.hover.worker_memory import MemoryGrowth
from jaxscope.engine.loading import harmless
from jaxscope.model.codec import decode
from jaxscope.model.versions import OLDEST_JAX, is_too_old
from jaxscope.source.traces import (
    CANCEL,
    CANCELLED,
    Answer,
    Greeting,
    Request,
    frame,
    unframe,
)


def serve() -> None:
    requests, answers = workers.take_standard_streams()
    sending = threading.Lock()

    def send(message: Answer | Greeting) -> None:
        with sending:
            answers.write(frame(message))
            answers.flush()

    greeting = _load_jax()
    send(greeting)
    if greeting.problem:
        return
    from jaxscope.engine.hover.tracing import answer

    watchdog, growth, inbox = Watchdog(send), MemoryGrowth(), queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    harmless.install()
    while True:
        data, cancelled = inbox.get()
        request = decode(Request, data)
        try:
            with watchdog.watching(request.limits, cancelled), growth.measuring():
                result = answer(request)
        except KeyboardInterrupt:
            result = Answer(failure=CANCELLED)
        send(replace(result, is_last=growth.is_too_much))


def _listen(requests: BinaryIO, inbox: "queue.SimpleQueue[tuple[object, threading.Event]]") -> None:
    """On a thread of its own, so that a cancellation or the server's end is heard in a trace."""
    cancelled = threading.Event()
    try:
        for line in requests:
            if line == CANCEL:
                cancelled.set()
            elif (data := unframe(line)) is not None:
                cancelled = threading.Event()
                inbox.put((data, cancelled))
    finally:
        # The user's code may have left threads or exit handlers behind.
        os._exit(0)


def _load_jax() -> Greeting:
    workers.use_cpu()
    try:
        import jax

        if is_too_old(jax.__version__):
            return Greeting(
                problem=f"it has JAX {jax.__version__}, and jaxscope needs {OLDEST_JAX} or newer. "
                "Upgrade it with `pip install -U jax`"
            )
        jax.devices()
        # Where an error arose tells whose it is.
        jax.config.update("jax_traceback_filtering", "off")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "jax":
            return Greeting(problem="JAX is not installed there. Run `pip install jax`")
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        return Greeting(problem=f"its JAX does not load ({cause}). Reinstall JAX")
    # Until here, standard error has been the only way to explain a crash.
    sys.stderr.flush()
    os.dup2(1, 2)
    return Greeting(jax=jax.__version__)
