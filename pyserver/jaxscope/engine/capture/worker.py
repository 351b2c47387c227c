"""The process that makes a captured call once, watched as any program is."""

import json
import os
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxscope.engine import guard
from jaxscope.engine.session import Session
from jaxscope.engine.trace import guard as refusals
from jaxscope.engine.trace import places
from jaxscope.model.captures import CAPTURED_CODES, CaptureError
from jaxscope.model.codec import decode, encode
from jaxscope.model.findings import Span
from jaxscope.model.replays import Order, Trial
from jaxscope.model.runs import Run

if TYPE_CHECKING:
    from jaxscope.engine.capture.restoring import Restorer


class _Rehearsal(Session):
    """It leaves the store alone, and silences nothing: a fault that is hidden is not gone."""

    def __init__(self, order: Order) -> None:
        super().__init__(Path(order.root), ())
        self._settings = replace(self._settings, ignore=())
        read = self.project.text

        def text(file: str) -> str:
            found = order.texts.get(os.path.realpath(os.path.join(order.root, file))) or read(file)
            return re.sub(r"(jaxscope:\s*)ignore", r"\1IGNORE", found)

        self.project.text = text

    def _save(self) -> Run:
        return self.snapshot()


def serve() -> None:
    """The order comes on stdin, and the trial goes to the file that the command line names."""
    order = decode(Order, json.loads(sys.stdin.buffer.read()))
    with open(sys.argv[1], "w", encoding="ascii") as answer:
        json.dump(encode(_try(order)), answer)
    sys.stdout.flush()
    sys.stderr.flush()
    # The user's code may have left threads or exit handlers behind.
    os._exit(0)


def call_here(order: Order) -> None:
    """Make the call and no more, for a debugger that is watching this process."""
    import jax

    from jaxscope.engine.capture.restoring import Restorer

    if Session.current and Session.current.watcher:
        Session.current.watcher.captures.run = None
    with Restorer(order).restored() as call:
        results = jax.block_until_ready(call.function(*call.args, **call.kwargs))
        print(results)


def _try(order: Order) -> Trial:
    session = _Rehearsal(order)
    session.start()
    try:
        import jax

        from jaxscope.engine.capture.restoring import Restorer

        restorer = Restorer(order, is_marking=True)
    except ModuleNotFoundError as error:
        return Trial(Run(""), f"{error.name} is missing from {sys.executable}. Install it there")
    except CaptureError as error:
        return Trial(Run(""), str(error))
    if session.watcher is None:
        return Trial(session.snapshot(), "JAX cannot be watched here. Run `jaxscope doctor`")
    session.watcher.captures.run = None
    jax.config.update("jax_enable_compilation_cache", False)
    refusals.install()
    try:
        trial = _call(session, restorer)
    except CaptureError as error:
        trial = Trial(Run(""), str(error))
    except refusals.Refused as deed:
        trial = Trial(Run(""), f"the code tried to {deed}, which a replay does not allow")
    account = restorer.account
    findings = (f for f in trial.run.findings if f.code in (*CAPTURED_CODES, "unchecked"))
    return replace(
        trial,
        run=replace(trial.run, findings=tuple(findings)),
        ran=account.marks.ran(),
        recomputed=tuple(sorted(account.recomputed)),
        kept=tuple(sorted(account.kept)),
        classes=tuple(sorted(restorer.classes)),
        doubts=tuple(dict.fromkeys(account.doubts)),
    )


def _call(session: Session, restorer: "Restorer") -> Trial:
    import jax

    watcher, failure, failed_at, has_nan = session.watcher, None, None, False
    assert watcher
    with restorer.restored() as call:
        try:
            results = jax.block_until_ready(call.function(*call.args, **call.kwargs))
        except (CaptureError, SyntaxError):
            raise
        except (Exception, SystemExit) as error:
            guard.show_traceback(error)
            failure = f"the call raised {guard.describe_error(error)}"
            for line in places.users_lines(traceback.walk_tb(error.__traceback__))[-1:]:
                failed_at = Span(session.project.display(line.file), line.line)
            session.died_of(RuntimeError(error))
        else:
            for array in jax.tree.leaves(results):
                if isinstance(array, jax.Array):
                    watcher.reads.take_as_read(array)
                has_nan |= _has_nan(array)
        return Trial(session.finish(), failure, failed_at, has_nan=has_nan)


def _has_nan(leaf: Any) -> bool:
    import jax.numpy as jnp
    import numpy as np

    from jaxscope.engine.compat import isolation
    from jaxscope.engine.watch.arrays import to_host

    is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    with isolation.ours():
        return (is_float or isinstance(leaf, float)) and bool(np.isnan(to_host(leaf)).any())
