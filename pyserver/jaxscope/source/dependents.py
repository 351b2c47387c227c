"""Which statements may compute something else since an edit, going by names alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from jaxscope.source import changes
from jaxscope.source.changes import ScopePath, Unit
from jaxscope.source.functions import LAMBDA

_Scope = tuple[str, ScopePath]
Line = tuple[str, int]


@dataclass
class Dependents:
    """In the source as it is now."""

    lines: set[Line] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)
    """By qualified name, those that may be given other arguments."""
    is_inside: set[str] = field(default_factory=set)
    """Those that have one of `lines`."""
    edited: set[str] = field(default_factory=set)
    """Those that were edited themselves. The top level has the empty name."""


def of_edits(
    then: Mapping[str, str],
    now: Mapping[str, str],
    traced: Collection[str] | None,
    repeated: Collection[str],
) -> Dependents:
    """Within one step, which runs the functions `traced`, or else in the whole program. It runs
    those `repeated` many times, and each time may feed the next."""
    try:
        edits = changes.compare(then, now)
    except SyntaxError:
        return Dependents()
    edited = [c for c in edits.changes if c.unit.kind != "output" and not c.is_in_new_helper]
    # A notebook's run lacks the cells that ran before watching began.
    edited = [
        change
        for change in edited
        if change.unit.owner
        or not (change.is_addition and change.unit.span.file.endswith(".ipynb"))
    ]
    return _Search(edits.units, traced, repeated).run(edited)


class _Search:
    def __init__(
        self, units: list[Unit], traced: Collection[str] | None, repeated: Collection[str]
    ) -> None:
        self._units, self._traced, self._repeated = units, traced, repeated
        self._defined = {unit.defines for unit in units}
        # A module is called by the name of whichever variable or attribute holds it.
        self._holders = {name for u in units if u.locals and not u.defines for name in u.binds}
        self._holders |= {"apply", *(name for unit in units for name in unit.locals)}
        self._since: dict[_Scope, dict[str, int]] = {}
        """The line after which each name has another value."""
        self._results: set[str] = set()
        """The functions whose results may differ."""
        self._arguments: set[str] = set()
        self._found = Dependents()

    def run(self, edited: list[changes.StatementChange]) -> Dependents:
        self._found.edited = {".".join(change.unit.owner) for change in edited}
        for change in edited:
            self._note(change.unit, has_other_inputs=not change.is_removal)
            if change.is_removal:
                self._found.lines.discard((change.unit.span.file, change.unit.span.line))
        waiting = set(self._units) if edited else set[Unit]()
        callers: set[Unit] = set()
        while True:
            reached = {unit for unit in waiting if self._reads_news(unit)}
            calling = {unit for unit in waiting - callers if self._calls_news(unit)}
            if not (reached or calling):
                break
            waiting, callers = waiting - reached, callers | calling
            for unit in reached | calling:
                self._note(unit, has_other_inputs=unit in reached)
        return self._found

    def _note(self, unit: Unit, has_other_inputs: bool) -> None:
        span, name = unit.span, ".".join(unit.owner)
        self._found.lines.update((span.file, n) for n in range(span.line, (span.end_line or 0) + 1))
        self._found.is_inside.add(name)
        since = self._since.setdefault((span.file, unit.owner), {})
        for bound in unit.binds:
            since[bound] = min(since.get(bound, span.line), span.line)
        self._results.update(unit.owner[-1:])
        if has_other_inputs and (self._traced is None or (unit.locals and name in self._traced)):
            self._arguments |= self._callees(unit)
        if name in self._repeated:
            self._arguments.update(unit.owner[-1:])

    def _reads_news(self, unit: Unit) -> bool:
        if unit.owner and unit.owner[-1] in self._arguments and unit.locals:
            self._found.functions.add(".".join(unit.owner))
            return True
        for depth in range(len(unit.owner) + 1):
            since = self._since.get((unit.span.file, unit.owner[:depth]), {})
            is_own = depth == len(unit.owner)
            names = unit.variables if is_own else unit.variables - unit.locals
            if any(not is_own or since[n] < unit.span.line for n in names & since.keys()):
                return True
        return False

    def _calls_news(self, unit: Unit) -> bool:
        return not self._results.isdisjoint(self._callees(unit))

    def _callees(self, unit: Unit) -> set[str]:
        """A function that is only named is called by the `scan` or the `grad` that it goes to."""
        named = {name for name in unit.reads if name in self._defined}
        is_module = not self._holders.isdisjoint(unit.calls - named - {"self", LAMBDA})
        return named | ({"__call__"} if is_module else set())
