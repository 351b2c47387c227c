"""`trace-error`: A function cannot be traced as written."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import jax

from jaxscope.engine.checks.base import Check
from jaxscope.engine.checks.call_sites import function_at
from jaxscope.engine.checks.mistakes import Mistake, headline, recognise
from jaxscope.engine.checks.reaching import reach
from jaxscope.engine.jax_internals import leaks, marks
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Frame, Related, Span
from jaxscope.model.spelling import spell_type
from jaxscope.source.stores import Assignment, lasting_stores, names_set_on, returns_of_callee

_MAX_CALLERS = 4
_MAX_CAUSES = 5
# Errors that JAX words well enough, and that only a real call shows to be mistakes.
_OF_TRACING = re.compile(
    r"shape|dimension|\brank\b|\bax[ie]s\b|tracer|traced|scalar-output|immutable|hashable|pytree"
    r"|abstract array|unsized|0-d array|\bsize\b|dtype|output types|concrete",
    re.IGNORECASE,
)

_Line = tuple[FrameType, Span]


class TraceError(Check):
    urgency = 9
    feature = "explaining the program's error"

    def start(self) -> None:
        leaks.install()

    def on_error(self, error: BaseException) -> None:
        if finding := _explain(error, self.project):
            self.report(replace(finding, moment=self.context.compilations.failed_call(error)))


def _explain(error: BaseException, project: Project) -> Finding | None:
    """None for an error of any other kind, or one that passed through none of the user's lines."""
    for _ in range(_MAX_CAUSES):
        lines = [(frame, span) for frame, span in _lines(error, project) if span]
        if lines and (tracer := leaks.leaked_by(error)) is not None:
            made = [frame.span for frame in reversed(_birth(tracer, project))]
            store = _store_of(tracer, made, lines, project)
            # Only JAX's own word for it, or the line that stored it, proves a leak.
            if store or isinstance(error, jax.errors.UnexpectedTracerError):
                return _leak(tracer, made, store, lines, project)
        if lines and (mistake := _mistake(error, project)):
            return _finding(error, mistake, lines, project)
        if error.__cause__ is None:
            break
        error = error.__cause__
    return None


def _lines(error: BaseException, project: Project) -> Iterator[tuple[FrameType, Span | None]]:
    """Outermost first, with a span for each of the user's frames."""
    entry = error.__traceback__
    while entry:
        frame, span = entry.tb_frame, None
        if project.owner(frame.f_code.co_filename) == "user":
            span = project.span(frame.f_code, max(entry.tb_lasti, 0))
            # JAX rebuilds tracebacks, and a frame's offset may have moved on by then.
            if entry.tb_lineno and not span.line <= entry.tb_lineno <= (span.end_line or span.line):
                span = Span(span.file, entry.tb_lineno)
        yield frame, span
        entry = entry.tb_next


def _mistake(error: BaseException, project: Project) -> Mistake | None:
    if not _is_from_jax(error, project):
        return None
    is_about_types = isinstance(error, TypeError | ValueError | IndexError) or (
        type(error).__name__.endswith(("ShapeError", "ShardingTypeError"))
    )
    is_of_tracing = is_about_types and _OF_TRACING.search(str(error)[:600])
    if str(error).startswith("Leaked trace"):
        return Mistake("a tracer outlives this call", "Return the value instead of storing it.")
    return recognise(error) or (Mistake(headline(error)) if is_of_tracing else None)


def _is_from_jax(error: BaseException, project: Project) -> bool:
    """NumPy words its own errors much as JAX does."""
    if type(error).__module__.startswith(("jax.", "flax.errors")):
        return True
    files = [frame.f_code.co_filename for frame, _ in _lines(error, project)]
    files = leaks.files_before_filtering(error) or files
    return [owner for owner in map(project.owner, files) if owner != "other"][-1:] == ["jax"]


def _finding(
    error: BaseException, mistake: Mistake, lines: list[_Line], project: Project
) -> Finding:
    text, notes = " ".join(str(error).split()), []
    if found := re.search(r"depends on the values? of the arguments? (.+?)\.(?: |$)", text):
        names = re.split(r",? and |, ", found[1])
        notes.append("the value depends on " + ", ".join(f"`{name}`" for name in names[:5]))
    callers = [
        Related(span, f"`{inner.f_code.co_name}` is reached from here")
        for (_, span), (inner, _) in itertools.pairwise(lines)
    ]
    return Finding(
        "trace-error",
        "error",
        lines[-1][1],
        mistake.message,
        notes=(*notes, f"the program died of `{type(error).__name__}`"),
        help=mistake.help,
        related=(
            *_makers(text, project),
            *_returns(text, lines[-1][1], project),
            *callers[::-1][:_MAX_CALLERS],
        ),
        stack=_stack(lines),
    )


def _stack(lines: list[_Line]) -> tuple[Frame, ...]:
    return tuple(Frame(span, frame.f_code.co_name) for frame, span in lines)


def _makers(text: str, project: Project) -> list[Related]:
    """A value may be traced for no reason but that `jax.numpy` computed it."""
    places = re.findall(r"from line (.+?):(\d+)(?::\d+)? \(", text)
    return [
        Related(Span(project.display(file), int(line)), "the value became traced here")
        for file, line in list(dict.fromkeys(places))[:2]
        if project.owner(file) == "user"
    ]


def _returns(text: str, loop: Span, project: Project) -> list[Related]:
    """The body of a loop has returned by the time JAX objects to its carry."""
    if "body function carry input and carry output" not in text:
        return []
    lines = returns_of_callee(project.text(loop.file), loop)
    return [Related(Span(loop.file, line), "the body returns the carry here") for line in lines]


def _birth(tracer: Any, project: Project) -> tuple[Frame, ...]:
    return project.stack(marks.frames(leaks.birth_of(tracer)))


def _stack_of_store(
    span: Span, store: Assignment, born: tuple[Frame, ...], project: Project
) -> tuple[Frame, ...]:
    """The calls that made the tracer, if they went through the function that stored it."""
    function = function_at(span, project)
    for depth, frame in enumerate(born):
        is_there = frame.span.file == span.file and frame.span.line in store.function_lines
        if is_there and frame.function == function:
            return (*born[:depth], Frame(span, function))
    return (Frame(span, function),)


def _leak(
    tracer: Any,
    made: list[Span],
    stored: tuple[Span, Assignment] | None,
    lines: list[_Line],
    project: Project,
) -> Finding:
    used, stack = lines[-1][1], _birth(tracer, project)
    aval = jax.typeof(tracer)
    kind = spell_type(aval.dtype.name, aval.shape) if hasattr(aval, "dtype") else "value"
    related = [Related(used, "used here, after its trace had ended")]
    if stored:
        span, store = stored
        stack = _stack_of_store(span, store, stack, project)
        message = f"a traced `{kind}` is stored in `{store.target}`, and outlives its trace"
        related += [Related(at, "made here") for at in made[:1] if at.line != span.line]
    elif made:
        span, message = made[0], f"a traced `{kind}` that is made here outlives its trace"
    else:
        span, message, related = used, f"a traced `{kind}` is used after its trace has ended", []
    return Finding(
        "trace-error",
        "error",
        span,
        message,
        notes=("while JAX traces a function its values are placeholders, which hold no numbers",),
        help="Return the value from the transformed function, and store it outside.",
        related=tuple(related),
        stack=stack or _stack(lines),
    )


def _store_of(
    tracer: Any, made: list[Span], lines: list[_Line], project: Project
) -> tuple[Span, Assignment] | None:
    """A statement that writes to something which holds the tracer now, near where it was made."""
    roots = [item for frame, _ in lines[::-1] for item in _variables(frame)]
    paths = [path for path, _ in reach(roots, lambda value: value is tracer, project)]
    holders = {word for path in paths for word in re.findall(r"\w+", path)}
    anchors = list(made)
    if traced := re.search(r" at (.*):(\d+)$", leaks.traced_function(tracer)):
        anchors.append(Span(project.display(traced[1]), int(traced[2])))
    files = dict.fromkeys([*(s.file for s in anchors), *(s.file for _, s in lines)])
    ranked = []
    for file in (*files, *sorted(project.loaded_files() - set(files))):
        text = project.text(file)
        here = [anchor.line for anchor in anchors if anchor.file == file]
        variables = {name for line in here for name in names_set_on(text, line)}
        for store in lasting_stores(text):
            before = [n for n in here if n in store.function_lines and n <= store.end_line]
            takes_it = bool(before) and (max(before) >= store.line or bool(variables & store.reads))
            if store.name in holders or (takes_it and not holders):
                distance = store.end_line - max(before, default=0)
                rank = takes_it, bool(before), len(holders & store.reads), -distance
                ranked.append((rank, Span(file, store.line, None, store.end_line), store))
    return max(ranked, key=lambda item: item[0])[1:] if ranked else None


def _variables(frame: FrameType) -> list[tuple[str, Any]]:
    everything = {**frame.f_globals, **frame.f_locals}
    return [(name, value) for name, value in everything.items() if not name.startswith("__")]
