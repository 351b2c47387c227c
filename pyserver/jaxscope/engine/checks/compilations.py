"""Counting the calls and the compilations of each function that the program jits."""

from dataclasses import dataclass, field

from jaxscope.engine import guard
from jaxscope.engine.checks.call_sites import UserCall, as_written, unwrap
from jaxscope.engine.jax_internals import entries, jaxprs
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Function
from jaxscope.model.compilations import Compiled
from jaxscope.model.findings import Moment, Span


@dataclass(eq=False)
class Totals:
    """Of one Python function, over all of its signatures."""

    name: str
    definition: Span | None
    calls: list[int] = field(default_factory=lambda: [0])
    """Shared with the ledger, which counts in it."""
    compilations: int = 0
    seconds: float = 0.0


class Compilations(entries.EntryListener):
    feature = "counting compilations"

    def __init__(self, project: Project) -> None:
        self._project = project
        self._totals: dict[object, Totals] = {}
        self._failure: tuple[object, Moment | None] = None, None
        """Not the error itself, whose traceback holds the program's arrays."""

    def after(self, entry: entries.DispatchEntry) -> None:
        if entry.is_call and entry.error:
            self._failure = (id(entry.error), type(entry.error)), self.next_call(entry)
        elif entry.is_call and (entry.compiled or entry.traced):
            totals = self.totals_of(as_written(entry, self._project))
            totals.compilations += entry.compiled
            totals.seconds += entry.trace_seconds + entry.compile_seconds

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

    def count_calls_of(self, function: Function) -> None:
        """Have the calls of a new executable counted, if it is the one that an entry is to run."""
        entry = entries.current()
        if entry is None or entry.jaxpr is None or guard.thread.ours:
            return
        mine, entered = (jaxprs.opened(x.jaxpr)[0].debug_info for x in (function, entry))
        if mine.func_src_info == entered.func_src_info:
            function.calls = self.totals_of(as_written(entry, self._project)).calls

    def next_call(self, entry: entries.DispatchEntry) -> Moment:
        """For an entry that has not run."""
        totals = self.totals_of(as_written(entry, self._project))
        return Moment(totals.name, totals.calls[0] + 1)

    def failed_call(self, error: BaseException) -> Moment | None:
        """The call that raised this error, if it was the latest to raise one."""
        key, moment = self._failure
        return moment if key == (id(error), type(error)) else None

    def totals_of(self, call: UserCall) -> Totals:
        function = unwrap(call.function)[0]
        code = function.__code__ if function else None
        name = code.co_name if code else type(call.function).__name__
        key = (code.co_filename, code.co_firstlineno, name) if code else name
        if key not in self._totals:
            span = None
            if code and self._project.owner(code.co_filename) == "user":
                span = Span(self._project.display(code.co_filename), code.co_firstlineno)
            self._totals[key] = Totals(name, span)
        return self._totals[key]
