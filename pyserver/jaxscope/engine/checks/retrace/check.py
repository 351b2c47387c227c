"""`retrace`: counting each function's compilations, and noting what changed between them."""

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from jaxscope.engine import guard
from jaxscope.engine.checks.call_sites import Written, as_written, live_frames, unwrap
from jaxscope.engine.checks.retrace.cache_keys import CacheKey
from jaxscope.engine.checks.retrace.retrace_blame import Series, explain
from jaxscope.engine.jax_internals import entries, jaxprs
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Function
from jaxscope.model.compilations import Compiled
from jaxscope.model.findings import Finding, Moment, Span
from jaxscope.source.statements import is_test_file

_MAX_SERIES = 2000
_CONTROL_FLOW = ("scan", "map", "while_loop", "fori_loop", "cond", "_cond", "switch")


@dataclass(eq=False)
class _Totals:
    name: str
    definition: Span | None
    calls: list[int] = field(default_factory=lambda: [0])
    """Shared with the ledger, which counts in it."""
    compilations: int = 0
    seconds: float = 0.0


class Retraces(entries.Listener):
    feature = "counting compilations"

    def __init__(self, project: Project) -> None:
        self._project = project
        self._lock = threading.RLock()
        self._totals: dict[Any, _Totals] = {}
        self._series: dict[Any, Series] = {}
        self._latest: dict[_Totals, Series] = {}
        self._suspects: dict[Series, tuple[Any, Finding | None]] = {}
        """Each with the counts at which it was last judged, and the verdict."""
        self._thread = threading.local()
        self._failure: tuple[Any, Moment | None] = None, None
        """Not the error itself, whose traceback holds the program's arrays."""

    def start(self) -> None:
        entries.listen(self)
        entries.on_compile.append(self._compiled)

    def restart(self) -> None:
        with self._lock:
            self._series.clear()
            self._latest.clear()
            self._suspects.clear()

    def listed(self) -> tuple[Compiled, ...]:
        return tuple(
            Compiled(
                t.definition,
                t.name,
                max(t.calls[0], t.compilations),
                t.compilations,
                round(t.seconds, 4),
            )
            for t in list(self._totals.values())
            if t.definition and t.compilations
        )

    def revisions(self, is_last: bool) -> Iterator[tuple[Finding | None, Finding | None, int]]:
        """Each verdict that later calls have changed, the new one, and its compilations."""
        with self._lock:
            revised = []
            for series, (judged_at, old) in self._suspects.items():
                calls = series.calls if is_last else series.calls.bit_length()
                if judged_at != (counts := (series.compilations, calls, is_last)):
                    revised.append((series, counts, old, explain(series, self._project)))
            for series, counts, _, new in revised:
                self._suspects[series] = counts, new
        return ((old, new, counts[0]) for _, counts, old, new in revised if old != new)

    def adopt(self, function: Function) -> None:
        """Have the calls of a new executable counted, if it is the one that an entry is to run."""
        entry = entries.current()
        if entry is None or entry.jaxpr is None or guard.thread.ours:
            return
        mine, entered = (jaxprs.opened(x.jaxpr)[0].debug_info for x in (function, entry))
        if mine.func_src_info == entered.func_src_info:
            function.calls = self._totals_of(as_written(entry, self._project)).calls

    def next_call(self, entry: entries.Entry) -> Moment:
        """For an entry that has not run."""
        totals = self._totals_of(as_written(entry, self._project))
        return Moment(totals.name, totals.calls[0] + 1)

    def failed_call(self, error: BaseException) -> Moment | None:
        """The call that raised this error, if it was the latest to raise one."""
        key, moment = self._failure
        return moment if key == (id(error), type(error)) else None

    def after(self, entry: entries.Entry) -> None:
        if entry.is_call and entry.error:
            self._failure = (id(entry.error), type(entry.error)), self.next_call(entry)
        if not entry.is_call or not (entry.compiled or entry.traced) or entry.error:
            return
        call = as_written(entry, self._project)
        totals, seconds = self._totals_of(call), entry.trace_seconds + entry.compile_seconds
        totals.compilations += entry.compiled
        totals.seconds += seconds
        # What a library compiles for its own ends is not the user's to mend.
        if not entry.compiled or not (call.is_direct or totals.definition):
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

    def _totals_of(self, call: Written) -> _Totals:
        function = unwrap(call.function)[0]
        code = function.__code__ if function else None
        name = code.co_name if code else type(call.function).__name__
        key = (code.co_filename, code.co_firstlineno, name) if code else name
        if key not in self._totals:
            span = None
            if code and self._project.owner(code.co_filename) == "user":
                span = Span(self._project.display(code.co_filename), code.co_firstlineno)
            self._totals[key] = _Totals(name, span)
        return self._totals[key]

    def _series_at(self, subject: Any, name: str, calls: list[int] | None) -> Series | None:
        """The compilations of `subject` from the user's line that is running now."""
        frames = list(live_frames())
        if name == "shard_map":
            # The user's frames inside it are those of its body.
            names = [frame.f_code.co_name for frame in frames]
            frames = frames[names.index("_shard_map_impl") :] if "_shard_map_impl" in names else []
        mine = [
            (frame.f_code, frame.f_lasti)
            for frame in frames
            if self._project.owner(frame.f_code.co_filename) == "user"
        ]
        if not mine:
            return None
        key = subject, self._project.span(*mine[0]), os.environ.get("PYTEST_CURRENT_TEST")
        if key not in self._series:
            _make_room(self._series)
            is_in_test = any(is_test_file(self._project.display(c.co_filename)) for c, _ in mine)
            self._series[key] = Series(name, mine, calls, is_in_test)
        self._series[key].keep_frames_shared_with(mine)
        return self._series[key]

    def _suspect(self, series: Series) -> None:
        if series.is_suspect and series not in self._suspects:
            _make_room(self._suspects)
            self._suspects[series] = None, None

    def _compiled(self, seconds: float, is_compilation: bool, entry: entries.Entry | None) -> None:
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
            owner = self._project.owner(code.co_filename)
            if owner in ("user", "library"):
                return called if owner == "user" else None
            if code.co_name in _CONTROL_FLOW and "control_flow" in code.co_filename:
                called = frame
        return None


def _make_room(table: dict[Any, Any]) -> None:
    if len(table) >= _MAX_SERIES:
        del table[next(iter(table))]
