"""An `impure` finding, in words."""

from jaxscope.engine.checks.impure import reads
from jaxscope.engine.checks.impure.evidence import Kind, Read, Suspect
from jaxscope.engine.checks.impure.jaxpr_diff import Difference
from jaxscope.model.findings import Finding, Frame, Related, Span

CODE = "impure"
NOT_EXACT = "a copy of it gives another jaxpr, and lacks large arrays, tracers or a library's state"
NOT_COPIED = "the new value is in a library or in a large array, which are not copied"
_MAX_RELATED = 3

_CLOCK = (
    "`{subject}` is read only while tracing, so every {call} gets the same value",
    "frozen into the trace",
    "read the clock outside and pass the value in; for a seed, pass a key and split it each time",
)
# For each kind: the message, the label and the help.
_WORDS: dict[Kind, tuple[str, str, str]] = {
    "clock": _CLOCK,
    "calendar": _CLOCK,
    "entropy": (
        "`{subject}` runs only while tracing, so every {call} gets the same random numbers",
        "frozen into the trace",
        "pass a key in, and draw with `jax.random`",
    ),
    "generator": (
        "`{subject}` is drawn from only while tracing, so every {call} gets the same numbers",
        "drawn once",
        "pass a key in and draw with `jax.random`, or draw outside and pass the numbers in",
    ),
    "iterator": (
        "`{subject}` advances only while tracing, so every {call} gets the same item",
        "taken once",
        "take the item outside and pass it in, or stack the items and `lax.scan` over them",
    ),
    "counter": (
        "`{subject}` is updated only while tracing, and not in each {call}",
        "runs once",
        "pass it in and return the new value. If it is meant to count traces, "
        "add `# jaxscope: ignore[impure]`",
    ),
    "container": (
        "`{subject}` is changed only while tracing, and not in each {call}",
        "runs once",
        "return the value and record it outside, or use `jax.debug.callback`. If it is meant to "
        "count traces, add `# jaxscope: ignore[impure]`",
    ),
    "store": (
        "`{subject}` is set only while tracing, and not in each {call}",
        "runs once",
        "pass the state in and return the new state",
    ),
    "tracer": (
        "`{subject}` keeps a tracer, and not the value of each {call}",
        "a tracer escapes here",
        "return the value and store it outside, or use `jax.debug.callback`",
    ),
    "print": (
        "this prints a tracer, once, and not the value of each {call}",
        "runs only while tracing",
        'use `jax.debug.print("{}", value)`',
    ),
    "set": (
        "the order of the set `{subject}` is frozen into the trace, and varies between processes",
        "ordered by hash",
        "iterate over `sorted(...)`, or use a list or a dict",
    ),
    "hash": (
        "`{subject}` is frozen into the trace, and varies between processes",
        "strings are hashed with a random salt",
        "use a stable hash, such as `zlib.crc32(name.encode())`",
    ),
    "unknown": (
        "this gives another value in each trace, but every {call} gets the first",
        "frozen into the trace",
        "compute it outside and pass it in; for random numbers, pass a key and use `jax.random`",
    ),
}


def finding(
    suspect: Suspect, function: str | None, difference: Difference | None = None
) -> Finding:
    message, label, advice = _WORDS[suspect.kind]
    call = "iteration" if suspect.in_loop else "call"
    second = "in the reverse order" if suspect.kind == "set" else "traced again"
    traced = [f"JAX ran the Python of {_named(function)} once, to trace it"] if function else []
    return Finding(
        CODE,
        "warning",
        suspect.span,
        message.format(subject=_code(suspect.subject), call=call),
        label=label,
        notes=(*traced, *_sides(difference, second)),
        help=advice,
        related=tuple(Related(span, "and here") for span in suspect.others[:_MAX_RELATED]),
        stack=_ending_at(suspect.span, suspect.stack),
    )


def stale(
    changed: list[Read],
    now: str | None,
    function: str,
    call: Span | None,
    difference: Difference | None,
) -> Finding:
    """`now` is what the first of those that changed holds now, if it is short."""
    read = changed[0]
    subject = _code(read.subject)
    is_spelt = read.spelling and now and read.spelling != now
    change = f"it was `{_code(read.spelling or '')}`, and is now `{_code(now or '')}`"
    # An inner function's trace outlives the one in which it was first called.
    start = next((n for n, frame in enumerate(read.stack) if frame.function == function), 0)
    rebindings = reads.rebindings(read)
    related = [
        *(Related(span, "it is assigned again here") for span in rebindings if len(rebindings) < 3),
        *([Related(call, "this call ran the old trace")] if call else []),
        *(
            Related(o.span, f"`{_code(o.subject)}` has changed too")
            for o in changed[1:_MAX_RELATED]
        ),
    ]
    return Finding(
        CODE,
        "warning",
        read.span,
        f"`{subject}` has changed since {_named(function)} was traced, "
        "but the compiled code keeps the old value",
        label="read only while tracing",
        notes=(*([change] if is_spelt else []), *_sides(difference, "traced now")),
        help="pass it as an argument, a static one if it is not an array"
        + ("; or make the class a pytree" if read.subject.startswith("self.") else ""),
        related=tuple(related),
        stack=_ending_at(read.span, read.stack[start:]),
    )


def not_traced_twice(function: str | None, span: Span, reason: str) -> Finding:
    """With no `function`, it holds for the whole run."""
    subject = f"{_named(function)} was" if function else "functions were"
    return Finding(
        "unchecked",
        "info",
        span,
        f"{subject} not traced twice: {reason}",
        notes=(
            "your own lines were checked as they were traced",
            "unchecked: state inside libraries, changes that look like filling a cache, and "
            "whether a value that changed alters the jaxpr",
        ),
    )


def unconfirmed(read: Read, function: str, reason: str) -> Finding:
    return Finding(
        "unchecked",
        "info",
        read.span,
        f"`{_code(read.subject)}` has changed since {_named(function)} was traced, "
        f"and whether that matters is unchecked: {reason}",
    )


def _ending_at(span: Span, stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return (*stack[:-1], Frame(span, stack[-1].function)) if stack else ()


def _sides(difference: Difference | None, second: str) -> list[str]:
    if difference is None:
        return []
    width = len(second) + 1
    return [
        f"{'as traced:':{width}} `{_code(difference.first)}`",
        f"{second}: `{_code(difference.second)}`",
    ]


def _named(function: str | None) -> str:
    return "the lambda" if function == "<lambda>" else f"`{function}`"


def _code(text: str) -> str:
    return text.replace("`", "'")
