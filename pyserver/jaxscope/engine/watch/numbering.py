"""Where in the program a call is made, and which step it belongs to."""

from collections.abc import Callable, Hashable
from types import FrameType

from jaxscope.engine.ir.places import phase_of
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.core import SourceInfo
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Call, Function

# The first call goes through these on its way to be compiled, and later ones do not.
_SLOW_PATH = ("pjit.py", "traceback_util.py", "profiler.py")


class Numbering:
    """A call's number counts the calls of its function, or of its eager op's place, from 1."""

    def __init__(
        self, project: Project, latest_eager_call: Callable[[], tuple[str | None, int | None]]
    ) -> None:
        self._project, self._latest_eager_call = project, latest_eager_call
        self._counters: dict[Hashable, list[int]] = {}
        self._by_frames: dict[Hashable, list[int]] = {}
        self._counting: list[list[int]] = []
        """The counters that are not at zero."""

    def restart(self) -> None:
        """Count from 1 again. The frames that name an operation's place need no longer be kept."""
        for counter in self._counting:
            counter[0] = 0
        self._counting.clear()
        self._by_frames.clear()

    def adopt(self, function: Function) -> None:
        """A function's signatures share a count, but its derivatives have their own."""
        if function.is_named:
            phase = phase_of(marks.current_source().name_stack.stack, "")
            key = function.name, function.definition, phase.pass_, phase.differentiated
            function.counter = self._counters.setdefault(key, function.counter)

    def source(self, function: Function, caller: FrameType | None) -> SourceInfo:
        """A loop's call is where it was last time, which is quicker to know."""
        if caller is None or not function.is_named or not marks.is_plain_context():
            return marks.current_source()
        code, last = caller.f_code, function.last_source
        # A function's line may have been reached by other calls this time.
        if last and last[0] is code and last[1] == caller.f_lasti and code.co_name == "<module>":
            return last[2]
        source = marks.current_source()
        if self._project.owner(code.co_filename) == "user":
            function.last_source = code, caller.f_lasti, source
        return source

    def number(self, call: Call) -> None:
        function, source = call.function, call.source
        if function.is_named:
            call.name, counter = function.name, function.counter
        elif source.name_stack.stack and _is_transformed(source):
            call.name, call.number = self._latest_eager_call()
            return
        else:
            where = hash(source.traceback)
            counter = function.counters.get(where)
            if counter is None:
                counter = function.counters[where] = self._counter_at(function, source)
        if not counter[0]:
            self._counting.append(counter)
        counter[0] += 1
        call.number = counter[0]

    def _counter_at(self, function: Function, source: SourceInfo) -> list[int]:
        frames = [
            (code.co_filename, code.co_firstlineno, code.co_name, offset)
            for code, offset in marks.frames(source.traceback)
            if self._project.owner(code.co_filename) != "other"
            if not code.co_filename.endswith(_SLOW_PATH)
        ]
        return self._by_frames.setdefault((function.name, *frames), [0])


def _is_transformed(source: SourceInfo) -> bool:
    return any(isinstance(entry, marks.Transform) for entry in source.name_stack.stack)
