"""Making a restored call, and giving an account of it."""

import traceback
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.capture.restoring import Restorer
from jaxscope.engine.jax_internals import isolation, jaxprs
from jaxscope.engine.loading import frames
from jaxscope.engine.loading import harmless as refusals
from jaxscope.engine.session.session import Session
from jaxscope.engine.watch.arrays import finish_count, start_count
from jaxscope.engine.watch.watcher import Watcher
from jaxscope.model.captures import CAPTURED_CODES, CaptureError
from jaxscope.model.findings import Span
from jaxscope.model.replays import ReplayRequest, ReplayResult
from jaxscope.model.runs import Run

_MANY_EQUATIONS = 500


def make_call(request: ReplayRequest, session: Session) -> ReplayResult:
    try:
        restorer = Restorer(request, is_marking=True)
    except CaptureError as error:
        return ReplayResult(Run(""), str(error))
    jax.config.update("jax_enable_compilation_cache", False)
    # A variable that could not be captured is computed again, and may be `open("log", "w")`.
    refusals.install()
    try:
        result = _call(session, restorer, request.is_for_statistics)
    except CaptureError as error:
        result = ReplayResult(Run(""), str(error))
    account = restorer.account
    findings = (f for f in result.run.findings if f.code in (*CAPTURED_CODES, "unchecked"))
    return replace(
        result,
        run=replace(result.run, findings=tuple(findings)),
        ran=account.marks.ran(),
        recomputed=tuple(sorted(account.recomputed)),
        kept=tuple(sorted(account.kept)),
        classes=tuple(sorted(restorer.classes)),
        setbacks=tuple(dict.fromkeys(account.setbacks)),
        doubts=tuple(dict.fromkeys(account.doubts)),
    )


def _call(session: Session, restorer: Restorer, is_for_statistics: bool) -> ReplayResult:
    with restorer.restored() as call:
        try:
            results = jax.block_until_ready(call.function(*call.args, **call.kwargs))
        except (CaptureError, SyntaxError):
            raise
        except (Exception, SystemExit) as error:
            guard.show_traceback(error)
            lines = frames.users_lines(traceback.walk_tb(error.__traceback__))
            place = Span(session.project.display(lines[-1].file), lines[-1].line) if lines else None
            session.note_crash(RuntimeError(error))
            return ReplayResult(
                session.finish(), f"the call raised {guard.describe_error(error)}", place
            )
        numbers = [leaf for leaf in jax.tree.leaves(results) if _is_float(leaf)]
        if watcher := session.watcher:
            for array in numbers:
                watcher.reads.take_as_read(array)
        with isolation.ours():
            nans, infs = finish_count([each for array in numbers for each in start_count(array)])
        needs_statistics = is_for_statistics or restorer.capture.findings[0].severity != "error"
        if watcher and not (nans or infs or needs_statistics) and _is_large(watcher):
            # Its statistics would take half as long again as all the rest.
            watcher.catch_up()
            return ReplayResult(
                replace(session.snapshot(), status="finished"), has_statistics=False
            )
        return ReplayResult(session.finish(), nans=nans, infs=infs)


def _is_large(watcher: Watcher) -> bool:
    calls = watcher.ledger.candidates.latest()
    return sum(1 for call in calls for _ in jaxprs.walk(call.function.jaxpr)) > _MANY_EQUATIONS


def _is_float(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return isinstance(leaf, float) or (is_array and jnp.issubdtype(leaf.dtype, jnp.inexact))
