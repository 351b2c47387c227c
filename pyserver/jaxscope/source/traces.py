"""What the tracing worker is asked about a function's source, and what it answers."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxscope.model.codec import encode
from jaxscope.model.findings import Finding, Span
from jaxscope.model.programs import Layout, Profile
from jaxscope.source.functions import FileTooLarge

IR = Literal["jaxpr", "stablehlo", "hlo"]
Output = Literal[
    "jaxpr", "stablehlo", "hlo", "preview", "profile", "purity", "refusals", "warnings"
]
"""`preview` is the start of the jaxpr, with totals. `profile` is what each line does. `purity` is
the side effects that tracing again brings out. `refusals` are those of a dry run of the file,
and `warnings` the silent faults that one shows."""
Origin = Literal["explicit", "recorded", "annotation", "call", "default", "guess"]

MARK = b"jaxscope-message "
"""Starts each message, since an interpreter may print before the worker takes over its output."""
CANCEL = b"jaxscope-cancel\n"
"""Nobody wants the answer to the latest request. The worker ends, if it cannot be interrupted."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 20
    megabytes: float = 4096


@dataclass(frozen=True)
class Request:
    file: str
    """Absolute, like the other paths here."""
    line: int
    """The line of the function's `def`."""
    root: str
    texts: dict[str, str] = field(default_factory=dict)
    """Text to use in place of what is on disk, by path."""
    arguments: str | None = None
    """The user's choice, as in `f32[8,3], 2`."""
    recorded: tuple[dict[str, Any], ...] = ()
    """The `arguments` of the function's signatures in a run."""
    is_run_outdated: bool = False
    """Whether an edit since that run may have changed them."""
    ir: Output = "jaxpr"
    grad: bool = False
    limits: Limits = Limits()
    column: int | None = None
    """For a lambda, the byte of its line at which it starts."""
    call: Span | None = None
    """Where the callee ends, in bytes, in a call whose arguments are to be tried first."""
    may_guess: bool = True
    was_compiled: bool = False
    """Whether the run that recorded its arguments compiled it. For `purity`, whether any will."""
    layout: Layout = field(default_factory=Layout)


@dataclass(frozen=True)
class Argument:
    name: str
    spelling: str
    """As in `x: f32[8,3]`, or `axis=0` for one that is not traced. Empty for a named axis."""
    origin: Origin
    line: int | None = None
    """The line of the call, for an argument that came from one."""


@dataclass(frozen=True)
class Variable:
    file: str
    line: int
    name: str
    type: str


@dataclass(frozen=True)
class Weights:
    path: str
    type: str
    size: int
    bytes: int


@dataclass(frozen=True)
class Failure:
    """Why there is no trace. Text is plain, with `backticks` around code."""

    kind: Literal[
        "arguments", "source", "refused", "time", "memory", "crash", "cancelled", "interpreter"
    ]
    """For `arguments`, other arguments may help, and the front end says how to give them."""
    message: str
    help: str | None = None
    place: Span | None = None
    is_mistake: bool = False
    """Whether the program itself would meet this error: it owes nothing to a guess."""


CANCELLED = Failure("cancelled", "the trace was cancelled")


@dataclass(frozen=True)
class Answer:
    """Either what was asked for, or `failure`. With a failure, `arguments` were tried."""

    text: str | None = None
    failure: Failure | None = None
    arguments: tuple[Argument, ...] = ()
    result: str = ""
    sources: Any = ()
    rows: Any = ()
    """With `sources`, as in a `Listing`. HLO comes as XLA printed it, and has neither."""
    profile: Profile | None = None
    gradient: Profile | None = None
    """The profile of its gradient."""
    variables: tuple[Variable, ...] = ()
    findings: tuple[Finding, ...] = ()
    called: tuple[int, ...] = ()
    """The lines of the functions that a dry run reached, with all their arguments known."""
    parameters: tuple[Weights, ...] | None = None
    """Those that a constructor makes."""
    notes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    """The workspace files that the answer depends on."""
    is_last: bool = False
    """The worker has grown, and should be replaced."""

    @property
    def is_guess(self) -> bool:
        return any(argument.origin == "guess" for argument in self.arguments)


@dataclass(frozen=True)
class Greeting:
    """The worker's first message: JAX's version, or why the interpreter is of no use."""

    jax: str | None = None
    problem: str | None = None


def frame(message: Request | Answer | Greeting) -> bytes:
    return b"\n" + MARK + json.dumps(encode(message)).encode("ascii") + b"\n"


def unframe(line: bytes) -> Any | None:
    return json.loads(line[len(MARK) :]) if line.startswith(MARK) else None


def spell_origins(arguments: tuple[Argument, ...]) -> str:
    """Where the arguments came from, as a sentence. Empty if there are none."""
    names_by_phrase: dict[str, list[str]] = {}
    for argument in arguments:
        phrase = {
            "explicit": "as you gave them",
            "recorded": "from a recorded run",
            "annotation": "from annotations",
            "call": f"from the call on line {argument.line}" if argument.line else "from a call",
            "default": "from defaults",
            "guess": "guessed",
        }[argument.origin]
        names_by_phrase.setdefault(phrase, []).append(f"`{argument.name}`")
    if len(names_by_phrase) <= 1:
        return "".join(f"Arguments {phrase}." for phrase in names_by_phrase)
    groups = (f"{', '.join(names)} {phrase}" for phrase, names in names_by_phrase.items())
    return f"Arguments: {'; '.join(groups)}."


def spell_signature(name: str, answer: Answer) -> str:
    arguments = ", ".join(argument.spelling for argument in answer.arguments if argument.spelling)
    return f"{name}({arguments})" + (f" -> {answer.result}" if answer.result else "")


def out_of_time(limits: Limits, place: Span | None = None) -> Failure:
    message = f"tracing was stopped after {limits.seconds:g} s"
    return Failure("time", message, "Look for a Python loop that never ends.", place)


def out_of_memory(limits: Limits, place: Span | None = None) -> Failure:
    message = f"tracing needed more than {limits.megabytes:g} MB of memory"
    return Failure("memory", message, "Look for a large NumPy array or constant.", place)


def syntax_error(error: SyntaxError, file: str) -> Failure:
    place = Span(file, error.lineno or 1)
    if isinstance(error, FileTooLarge):
        return Failure("source", error.msg, "Move its data into a file that is not Python.", place)
    return Failure("source", f"there is a syntax error: {error.msg}", "Fix it first.", place)
