"""Noting what changed between one line's compilations of a function."""

import os
import threading
from itertools import dropwhile
from types import FrameType
from typing import Any

from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.call_sites import as_written, live_frames, unwrap
from jaxscope.engine.checks.compilations import Compilations, Totals
from jaxscope.engine.checks.retrace.cache_keys import CacheKey
from jaxscope.engine.checks.retrace.explanation import Recompilations, explain
from jaxscope.engine.jax_internals import entries, jax_frames
from jaxscope.model.findings import Finding
from jaxscope.source.statements import is_test_file

_MAX_SERIES = 2000


class Retrace(Check, entries.EntryListener):
    feature = Compilations.feature

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._lock = threading.RLock()
        self._series: dict[Any, Recompilations] = {}
        self._latest: dict[Totals, Recompilations] = {}
        self._suspects: dict[Recompilations, tuple[Any, Finding | None]] = {}
        """Each with the counts at which it was last judged, and the verdict."""
        self._thread = threading.local()

    def start(self) -> None:
        entries.listen(self)
        entries.on_compile.append(self._compiled)

    def restart(self) -> None:
        with self._lock:
            self._series.clear()
            self._latest.clear()
            self._suspects.clear()

    def poll(self, is_last: bool) -> None:
        """Later calls may change a verdict."""
        with self._lock:
            revised = []
            for series, (judged_at, old) in self._suspects.items():
                calls = series.calls if is_last else series.calls.bit_length()
                if judged_at != (counts := (series.compilations, calls, is_last)):
                    revised.append((series, counts, old, explain(series, self.project)))
            for series, counts, _, new in revised:
                self._suspects[series] = counts, new
        for _, (compilations, *_), old, new in revised:
            if old and old != new:
                self.context.withdraw(old)
            if new and old != new:
                self.report(new, -compilations)

    def after(self, entry: entries.DispatchEntry) -> None:
        if not (entry.is_call and entry.compiled) or entry.error:
            return
        call = as_written(entry, self.project)
        totals, seconds = (
            self.context.compilations.totals_of(call),
            entry.trace_seconds + entry.compile_seconds,
        )
        # What a library compiles for its own ends is not the user's to mend.
        if not (call.is_direct or totals.definition):
            return
        key, results = CacheKey.of_call(call, entry), entry.result
        functions = [entry.function, unwrap(call.function)[0]]
        with self._lock:
            if series := self._series_at(totals, totals.name, totals.calls):
                series.definition, series.made_at = totals.definition, entry.made_at
                series.continue_from(self._latest.get(totals, series), key)
                series.add(key, functions, seconds, results)
                self._latest[totals] = series
                self._suspect(series)

    def _series_at(self, subject: Any, name: str, calls: list[int] | None) -> Recompilations | None:
        """The compilations of `subject` from the user's line that is running now."""
        frames = list(live_frames())
        if name == "shard_map":
            # The user's frames inside it are those of its body.
            frames = list(dropwhile(lambda f: f.f_code not in jax_frames.EAGER_SHARD_MAP, frames))
        mine = [
            (frame.f_code, frame.f_lasti)
            for frame in frames
            if self.project.owner(frame.f_code.co_filename) == "user"
        ]
        if not mine:
            return None
        key = subject, self.project.span(*mine[0]), os.environ.get("PYTEST_CURRENT_TEST")
        if key not in self._series:
            _make_room(self._series)
            is_in_test = any(is_test_file(self.project.display(c.co_filename)) for c, _ in mine)
            self._series[key] = Recompilations(name, mine, calls, is_in_test)
        self._series[key].keep_frames_shared_with(mine)
        return self._series[key]

    def _suspect(self, series: Recompilations) -> None:
        if series.is_suspect and series not in self._suspects:
            _make_room(self._suspects)
            self._suspects[series] = None, None

    def _compiled(
        self, seconds: float, is_compilation: bool, entry: entries.DispatchEntry | None
    ) -> None:
        """Outside `jit`, a loop or a `shard_map` is compiled too, and cached by its body."""
        if entry is not None:
            return
        if not is_compilation:
            self._thread.lowering = seconds
            return
        seconds += vars(self._thread).pop("lowering", 0.0)
        with self._lock:
            if call := entries.eager_shard_map():
                self._add_eager("shard_map", call, CacheKey({}, {}), seconds)
            elif frame := self._control_flow():
                code, variables = frame.f_code, frame.f_locals
                names = (name for name in code.co_varnames[: code.co_argcount] if name in variables)
                arguments = [(name, variables[name]) for name in names]
                key = CacheKey.of(arguments, lambda leaf: isinstance(leaf, float))
                self._add_eager(f"lax.{code.co_name.lstrip('_')}", object(), key, seconds)

    def _add_eager(self, name: str, call: object, key: CacheKey, seconds: float) -> None:
        if series := self._series_at(name, name, None):
            if series.latest_call is call:
                series.seconds += seconds * (series.compilations > 1)
            else:
                series.latest_call = call
                series.add(key, [], seconds, None)
                self._suspect(series)

    def _control_flow(self) -> FrameType | None:
        """The frame of the loop or the branch that the user's own line called, if it did."""
        called = None
        for frame in live_frames():
            code = frame.f_code
            owner = self.project.owner(code.co_filename)
            if owner in ("user", "library"):
                return called if owner == "user" else None
            if code in jax_frames.CONTROL_FLOW:
                called = frame
        return None


def _make_room(table: dict[Any, Any]) -> None:
    if len(table) >= _MAX_SERIES:
        del table[next(iter(table))]
