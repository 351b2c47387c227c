"""Whose doing it is that a key was consumed twice, and whether it was meant."""

from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

from jaxscope.engine.checks.key_reuse.key_flow import Reuse, Use
from jaxscope.engine.ir.places import Place
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Frame, Related, Span
from jaxscope.source import key_intent as intent
from jaxscope.source.statements import Statement, is_test_file

_CORRELATED = "what comes of one key is not independent: the same draw gives the same numbers"
_IF_MEANT = "If it is meant, pass `jax.random.clone(key)`."


@dataclass(eq=False)
class _Frame:
    project: Project
    code: CodeType
    offset: int
    depth: int
    """Which of its use's sources it belongs to, counted from the innermost."""

    @property
    def owner(self) -> str:
        return self.project.owner(self.code.co_filename)

    @cached_property
    def span(self) -> Span:
        return self.project.span(self.code, self.offset)

    @cached_property
    def place(self) -> Any:
        """One call's offset changes as Python specialises it, where its columns do not."""
        return self.span if self.span.column is not None else (self.span, self.offset)

    @cached_property
    def statement(self) -> Statement:
        return Statement.at(self.project.text(self.span.file), self.span, self.code.co_name)


class _Stack:
    """The frames of one use that the user, a library or `jax.random` owns, outermost first."""

    def __init__(self, use: Use, project: Project) -> None:
        every = [
            _Frame(project, code, offset, depth)
            for depth, source in enumerate(use.sources)
            for code, offset in Place.of(source).frames()
        ]
        self._every = every
        self.frames = [f for f in reversed(every) if f.owner in ("user", "library") or _samples(f)]
        self.mine = [frame for frame in self.frames if frame.owner == "user"]
        inside = self.frames[self.frames.index(self.mine[-1]) + 1 :] if self.mine else []
        self.is_in_library = any(frame.owner == "library" for frame in inside)
        names = [frame.code.co_name for frame in inside if frame.owner == "jax"]
        self.sampler = next((name for name in names if name[0] not in "_<"), None)
        self.is_differentiated = any(
            isinstance(entry, marks.Transform) and entry.name == "jvp"
            for source in use.sources
            for entry in source.name_stack.stack
        )

    def is_called_back(self, frame: _Frame) -> bool:
        """Whether code that is not the user's, such as `timeit`, stands between it and the top."""
        outside = self._every[self._every.index(frame) : self._every.index(self.mine[0]) + 1]
        return any(
            f.owner == "library" or f.code.co_filename.endswith(("timeit.py", "test_util.py"))
            for f in outside
        )

    def from_(self, frame: _Frame) -> list[_Frame]:
        return self.mine[self.mine.index(frame) :]

    def up_to(self, frame: _Frame) -> tuple[Frame, ...]:
        callers = self.mine[: self.mine.index(frame) + 1]
        return tuple(Frame(caller.span, caller.code.co_name) for caller in callers)

    @property
    def consumer(self) -> str:
        return f"`{self.sampler}`" if self.sampler else "a random draw"


def _samples(frame: _Frame) -> bool:
    path = frame.code.co_filename.replace("\\", "/")
    return frame.owner == "jax" and path.endswith(("/random.py", "/random/core.py", "/prng.py"))


def explain(reuse: Reuse, project: Project) -> Finding | None:
    """None if it is a library's own business, or if the source shows that it is meant."""
    first, second = _Stack(reuse.first, project), _Stack(reuse.second, project)
    if not first.mine or not second.mine:
        return None
    if reuse.loop is not None:
        return _in_compiled_loop(first, second, reuse.second, reuse.loop)
    for before, now in zip(first.frames, second.frames):
        if before.place != now.place:
            if before.owner == now.owner == "user" and before.code == now.code:
                return _in_two_places(first, second, before, now, reuse.second)
            is_users_choice = before.owner == now.owner == "user"
            return _in_python_loop(first, second, reuse.second) if is_users_choice else None
    is_same = len(first.frames) == len(second.frames)
    return _in_python_loop(first, second, reuse.second) if is_same else None


def _is_meant(stack: _Stack, blamed: _Frame, use: Use, is_repeat: bool) -> bool:
    """`is_repeat` if both uses are one line's draw, reached twice."""
    statements = [frame.statement for frame in stack.from_(blamed)]
    in_test = is_test_file(blamed.span.file)
    if stack.is_in_library and (
        # An object may keep a key in order to draw the same again, as a Brownian path does.
        not any(map(intent.mentions_a_key, statements))
        or any(map(intent.initialises, statements))
        or in_test
    ):
        return True
    if not is_repeat:
        return False
    is_stepping = intent.feeds_back(blamed.statement)
    return (
        in_test
        or (use.is_captured and not is_stepping)
        or any(intent.holds_key_fixed(statement, is_stepping) for statement in statements)
        or intent.is_measurement(blamed.statement)
    )


def _in_two_places(
    first: _Stack, second: _Stack, before: _Frame, now: _Frame, use: Use
) -> Finding | None:
    is_repeat = first.mine[-1].place == second.mine[-1].place
    if (
        _is_meant(first, before, use, is_repeat)
        or _is_meant(second, now, use, is_repeat)
        or intent.are_compared(before.statement, now.statement, by_difference=is_repeat)
        # A loss beside its gradient, or a warm-up.
        or (is_repeat and first.is_differentiated != second.is_differentiated)
        or (is_repeat and intent.is_bare_call(before.statement))
    ):
        return None
    line = before.span.line
    where = "on this line" if line == now.span.line else f"on line {line}"
    related = [Related(before.span, f"first consumed here, by {first.consumer}")]
    return _finding(
        second,
        now,
        f"{_key(now)} is consumed again: it already went to {first.consumer} {where}",
        f"consumed again, by {second.consumer}",
        [*related, *_draws(first, before), *_draws(second, now)],
        "Split it, and give each use a key of its own: `a, b = jax.random.split(key)`.",
    )


def _in_python_loop(first: _Stack, second: _Stack, use: Use) -> Finding | None:
    shared = [now for before, now in zip(first.mine, second.mine) if before.place == now.place]
    loops = [(frame, loop) for frame in reversed(shared) for loop in frame.statement.loops]
    keeping = [(f, loop) for f, loop in loops if not intent.renews_key(loop, f.statement)]
    # A loop may set its key to the same one again, unless it is a library that repeats the loop.
    if not keeping and (not loops or second.is_called_back(loops[-1][0])):
        return None
    frame, loop = keeping[0] if keeping else loops[-1]
    # A whole run that starts from one key for each of some cases is a fair comparison.
    repeats_a_run = loop is not loops[0][1] and not loop.is_counted
    is_experiment = repeats_a_run or intent.is_sweep(loop, frame.statement)
    if is_experiment or _is_meant(second, frame, use, is_repeat=True):
        return None
    is_sure = bool(keeping) or len(loops) == 1
    which = f"the loop on line {loop.line}" if is_sure else "a loop"
    unchanged = Related(Span(frame.span.file, loop.line), "the key does not change in this loop")
    return _finding(
        second,
        frame,
        f"{_key(frame)} is consumed again on each pass of {which}",
        f"each pass gives {second.consumer} the same key",
        [unchanged] * is_sure + _draws(second, frame),
        "Make a new key on each pass: `key, subkey = jax.random.split(key)`.",
    )


def _in_compiled_loop(first: _Stack, second: _Stack, use: Use, depth: int) -> Finding | None:
    outside = [frame for frame in second.frames if frame.depth >= depth]
    if not outside or outside[-1].owner != "user":
        return None
    loop = outside[-1]
    frame = next((frame for frame in second.mine if frame.depth < depth), loop)
    if _is_meant(second, frame, use, is_repeat=False) or any(
        intent.holds_key_fixed(inner.statement, True) for inner in second.from_(frame)
    ):
        return None
    related = [Related(loop.span, "the loop"), *_draws(second, frame)]
    advice = "Carry the key and split it in the body, or scan over `jax.random.split(key, n)`."
    if first.mine[-1].place == second.mine[-1].place:
        message = f"{_key(frame)} is consumed again in each iteration of a compiled loop"
        label = f"each iteration gives {second.consumer} the same key"
        return _finding(second, frame, message, label, related, advice)
    message = f"{_key(frame)} is consumed again: the iteration before gave it to {first.consumer}"
    related.insert(0, Related(first.mine[-1].span, f"first consumed here, by {first.consumer}"))
    advice = "Carry on with a key that the body has not used."
    return _finding(
        second, frame, message, f"consumed again, by {second.consumer}", related, advice
    )


def _key(frame: _Frame) -> str:
    """The variable's name is given only where the line leaves no doubt."""
    names = set(intent.key_names(frame.statement))
    name = names.pop() if len(names) == 1 else "keys"
    return "a key" if name.endswith("s") else f"the key `{name}`"


def _draws(stack: _Stack, shown: _Frame) -> list[Related]:
    innermost = stack.mine[-1]
    return (
        [] if innermost is shown else [Related(innermost.span, f"{stack.consumer} takes it here")]
    )


def _finding(
    stack: _Stack, frame: _Frame, message: str, label: str, related: list[Related], advice: str
) -> Finding:
    return Finding(
        "key-reuse",
        "warning",
        frame.span,
        message,
        label=label,
        notes=(_CORRELATED,),
        help=f"{advice} {_IF_MEANT}",
        related=tuple(dict.fromkeys(related)),
        stack=stack.up_to(frame),
    )
