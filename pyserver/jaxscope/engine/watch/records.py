"""What is kept of a watched call. Each record's docstring is its invariant."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from types import CodeType
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np

from jaxscope.engine.ir import stand_ins
from jaxscope.engine.ir.places import Place
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.jax_internals.core import ClosedJaxpr, ShapedArray, SourceInfo
from jaxscope.engine.jax_internals.transfers import SEES_NUMPY_READS
from jaxscope.engine.nans.origins import CallInfo, Tags
from jaxscope.engine.project import Project
from jaxscope.engine.watch.jaxpr_facts import JaxprFacts, type_of
from jaxscope.model.findings import Moment

Value = Any
"""An argument: a `jax.Array`, a key, a number, a copy on the host, or a `CallbackTape`."""

SMALL_BYTES = 2**16
_NUMBER_BYTES = 16
_SECONDS_PER_CALL, _SECONDS_PER_BYTE = 2e-5, 1e-9


class Function(JaxprFacts):
    """A jitted function at one signature, or an eager op, with what the run has learnt of it: each
    group of fields has one writer."""

    def __init__(
        self, jaxpr: ClosedJaxpr, name: str, donated: Sequence[bool], project: Project
    ) -> None:
        super().__init__(jaxpr, name, donated, project)
        self.sinks: Sequence[stand_ins.Sink] = ()
        """If it stands for another function's sinks, the one that each result witnesses."""

        # The hooks in the dispatcher.
        self.closed_refs: Sequence[object] = ()
        self.ref_positions: Sequence[int] = ()
        """It is given the contents of these, and its last results are what they hold after it."""
        self.with_effects: Executable | None = None
        """Its latest executable, if that has effects, for then every call takes the slow path."""

        # The ledger.
        self.is_light = True
        """Whether a few more copies of its results are within the cap."""
        self.is_fed_back = False
        self.feed: Feed | None = None
        """While it has one, that part of its results is recorded in bundles."""
        self.donated_outputs = {
            i for i, aval in enumerate(self.out_avals) if type_of(aval) in self.donated_types
        }
        """The results that a later call is likely to donate."""
        self.last_inputs: dict[int, weakref.ref[jax.Array]] = {}
        self.first_call: tuple[float, int] | None = None
        """When it was made, and how many came before it."""
        self.compile_seconds = 0.0
        self.calls = [0]
        """Of every signature of its Python function, in the whole run."""

        # The numbering.
        self.counter = [0]
        self.counters: dict[int, list[int]] = {}
        self.last_source: tuple[CodeType, int, SourceInfo] | None = None

        # The checker.
        self.seconds = 0.0
        """Of a call that does not compile. It stays 0 unless that is slow."""
        self.is_too_large = False
        """Whether a call of it ran out of memory."""

        # The listeners.
        self.calls_until_sample = 2
        self.on_call: tuple[Callable[[list[Value], Sequence[jax.Array]], None], ...] = ()
        """Each takes every call's arguments and results. Most functions have none."""
        self.template: Any = None
        """How Python called it, in a form that only a capture knows."""

    @property
    def total_seconds(self) -> float:
        """Of all its calls. A quick one is not timed, so it is reckoned from its size."""
        reckoned = _SECONDS_PER_CALL + _SECONDS_PER_BYTE * (
            self.total_in_bytes + self.total_out_bytes
        )
        return self.calls[0] * (self.seconds or reckoned)

    @cached_property
    def with_witnesses(self) -> "Function":
        """It takes the same arguments. Its first sinks are like `deciding`, one for one."""
        twin, program = copy.copy(self), self._flatten(keeps_prints=True)
        twin.sinks = stand_ins.sinks_of(program, self._deciding_in(program))
        twin.program = stand_ins.with_witnesses(program, twin.sinks)
        twin._read_results([atom.aval for atom in twin.program.outputs])
        twin.donated, twin.deciding = [], []
        return twin

    def output_path(self, index: int) -> str | None:
        return None if self.sinks else super().output_path(index)


class Feed:
    """A function's next call is given its results at `indices`, as the arguments at `positions`."""

    def __init__(self, function: Function, arity: int, positions: dict[int, int]) -> None:
        self.indices, self.positions = tuple(positions), tuple(positions.values())
        self.arity = arity
        self.other_positions = sorted(set(range(arity)) - set(self.positions))
        self.other_outputs = [i for i in function.array_outputs if i not in positions]
        self.among_results = itemgetter(*self.indices)
        self.among_arguments = itemgetter(*self.positions)


class Feeder(Protocol):
    """An earlier call's state, whose slots are made only when they are wanted."""

    feed: Feed

    def slots(self) -> "list[Slot]": ...


class Call:
    """Its `inputs` are enough to make it again: each is a value, or an earlier call's `Slot`."""

    __slots__ = (
        "_inputs",
        "executable",
        "fed_by",
        "function",
        "invocation",
        "name",
        "number",
        "serial",
        "source",
        "touched",
    )

    def __init__(
        self, executable: Executable, inputs: list[Value], source: SourceInfo, serial: int
    ) -> None:
        self.executable, self.source, self.serial = executable, source, serial
        self.function: Function = executable.function
        self._inputs = inputs
        self.fed_by: Feeder | None = None
        """What fills the gaps in its inputs."""
        self.invocation: object = None
        """What a capture needs besides the inputs."""
        self.name: str | None = None
        self.number: int | None = None
        self.touched = False
        """Whether the program read or used any of its results."""

    @property
    def inputs(self) -> list[Value]:
        if feeder := self.fed_by:
            for position, slot in zip(feeder.feed.positions, feeder.slots()):
                self._inputs[position] = slot
            self.fed_by = None
        return self._inputs

    @property
    def sources(self) -> "list[Slot]":
        """The inputs that are results of earlier calls."""
        return [source for source in self.inputs if type(source) is Slot]

    def with_inputs(self, inputs: list[Value]) -> "Call":
        twin = Call(self.executable, inputs, self.source, self.serial)
        twin.name, twin.number, twin.touched = self.name, self.number, self.touched
        twin.invocation = self.invocation
        return twin

    def bare(self) -> "Call":
        """A twin that holds nothing of the program's."""
        twin = self.with_inputs([])
        twin.invocation = None
        return twin

    def fed_back(self) -> set[int]:
        """Which results of an earlier call of the same function it was given."""
        counter = self.function.counter if self.function.is_named else None
        return {s.index for s in self.sources if s.function.counter is counter and s.index >= 0}

    def info(self) -> CallInfo:
        return CallInfo(Place.of(self.source), self.name, self.number, self.serial)


Held = tuple[Call, list[Value]]
"""A call, with its arguments."""


@dataclass
class Sample:
    """It has its call's arguments as values, and so holds none of the calls before."""

    call: Call
    info: CallInfo
    arguments: list[Value]

    @classmethod
    def of(cls, call: Call, arguments: list[Value]) -> "Sample":
        return cls(call.with_inputs([]), call.info(), arguments)

    @property
    def function(self) -> Function:
        return self.call.function


@dataclass(eq=False)
class CallbackTape:
    """An argument that is known only once the call has run, or else raises `CannotExamine`."""

    column: Callable[[int, ShapedArray], np.ndarray]
    position: int
    aval: ShapedArray

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        return self.column(self.position, self.aval)


Instruction = tuple[CodeType, int]
"""Some code, and an offset in it."""


class HostRead(NamedTuple):
    """What the program has seen of a result on the host, replaced whole so that no thread sees
    half of a change."""

    is_read: bool = False
    is_tested: bool = False
    """It has read the one outcome of `isnan` or the like, since it last read the result itself."""
    places: tuple[Instruction | None, ...] = ()
    """The user's expressions that read it, unless it is a finite number. None is any other."""

    @property
    def is_seen(self) -> bool:
        return self.is_read or self.is_tested


UNREAD, READ = HostRead(), HostRead(is_read=True)


class Slot:
    """One result of a call, which is held as `value`, or else can be computed again from `call`
    until it is explained, and from `recipe` until a snapshot has it."""

    # There is one for every result, so making one must be quick.
    __slots__ = (
        "call",
        "function",
        "index",
        "is_superseded",
        "pinned",
        "reading",
        "recipe",
        "ref",
        "taint",
        "used",
        "value",
        "window",
    )

    def __init__(
        self,
        call: Call | None,
        function: Function,
        index: int,
        value: Value,
        window: "Window | None",
    ) -> None:
        self.function, self.index = function, index

        # How to get it.
        self.value: Value = value
        self.call = call
        """Dropped once the value is known to be finite or is explained. That frees its history."""
        self.recipe: Call | None = None
        """Only for a large array that was let go."""

        # What the program does with it.
        self.ref: Any = None
        """A weak reference to the program's array, whenever `value` may not be that array."""
        self.used = self.is_superseded = False
        """Whether any call has been given it, and whether its own function has."""
        self.reading = UNREAD

        # Its check.
        self.window = window
        """None once it has been checked, or has died unchecked."""
        self.pinned = False
        """It is held until its window closes, whatever consumes it."""
        self.taint: Taint | None = None

    @classmethod
    def of_copy(cls, function: Function, copy: Value) -> "Slot":
        """A donated argument that no watched call made. In a slot, it can be moved to the host."""
        return cls(None, function, -1, copy, None)

    @property
    def nbytes(self) -> int:
        return self.function.out_bytes[self.index]

    def let_go(self) -> None:
        """The processes of a job keep their own records, from which to compute it again."""
        is_local = self.call and not self.call.executable.spans_processes
        self.value, self.recipe = None, self.call if is_local else None

    def explain(self, explanation: "Explanation") -> None:
        """It is not examined again, so the calls that led to it are let go."""
        assert self.taint
        self.taint.verdict.explanation, self.call = explanation, None

    def is_by_product(self) -> bool:
        """A number beside a training step's state, such as its loss. If the program drops it
        unread, it need not be checked: a fault that matters shows in the state."""
        if self.pinned or self.call is None or self.nbytes > _NUMBER_BYTES:
            return False
        if not self.function.is_fed_back:
            self.function.is_fed_back = bool(self.call.fed_back())
        return SEES_NUMPY_READS and self.call.touched and self.function.is_fed_back


class Failure(NamedTuple):
    """Why an examination did not find a result's origin, and what it had found out."""

    reason: str
    first_seen: Moment | None = None


class StandIn(NamedTuple):
    """An earlier result, examined or queued, whose explanation is taken for a later one's."""

    taint: "Taint"
    is_presumed: bool = False
    """It is only from the same place, and may be no ancestor."""


Explanation = Tags | Failure | StandIn


@dataclass(eq=False)
class Examination:
    """A non-finite result has at most one explanation: its own examination's, or a stand-in's."""

    explanation: Explanation | None = None
    fallback: "Taint | None" = None
    """A reported ancestor, which stands in if this one cannot be examined."""
    is_reported: bool = False


Trend = Literal["first", "higher", "slower"]
"""How a result's count of NaNs breaks with its place's past. It is the place's first; it is
higher than ever, so there may be a second fault; or a buffer of placeholders has filled more slowly
than ever, so one of them may have been replaced by a computed NaN."""


@dataclass(eq=False)
class Taint:
    """What the check saw of a result that is not finite, of which only `verdict` changes later."""

    call: Call
    """Without its inputs."""
    index: int
    nans: int
    infs: int
    fed_back: Collection[int] = ()
    """The results of its function that are a state."""
    trend: Trend | None = None
    siblings: Sequence[Slot] = ()
    note: str | None = None
    """For its finding."""
    verdict: Examination = field(default_factory=Examination)

    @property
    def is_state(self) -> bool:
        return self.index in self.fed_back

    @property
    def is_beside_state(self) -> bool:
        """As a training step's loss is."""
        return bool(self.fed_back) and not self.is_state

    @property
    def is_first_in_state(self) -> bool:
        return self.is_state and self.trend == "first"

    @property
    def is_call_used(self) -> bool:
        """Whether the program has read or used any result of the call."""
        return self.call.touched or any(s.used or s.reading.is_read for s in self.siblings)

    @property
    def is_presumed(self) -> bool:
        found = self.verdict.explanation
        return type(found) is StandIn and found.is_presumed

    @property
    def root(self) -> "Taint":
        """The one whose examination speaks for it, and answers the questions below."""
        taint = self
        while type(found := taint.verdict.explanation) is StandIn:
            taint = found.taint
        return taint

    @property
    def is_examined(self) -> bool:
        return self.root.verdict.explanation is not None

    @property
    def is_reported(self) -> bool:
        return self.root.verdict.is_reported

    @property
    def tags(self) -> Tags | None:
        return found if type(found := self.root.verdict.explanation) is Tags else None

    @property
    def failure(self) -> Failure | None:
        return found if type(found := self.root.verdict.explanation) is Failure else None


@dataclass(eq=False)
class Window:
    """The calls between two checks: the ledger's until it closes, and then the checker's."""

    opened: float
    slots: list[Slot] = field(default_factory=list)
    copies: list[Slot] = field(default_factory=list)
    counts: dict[Slot, list[Value]] = field(default_factory=dict)
    """For each large result, the counts of NaNs and infinities that the devices have begun."""
    checked: threading.Event = field(default_factory=threading.Event)
    offered: list[Call] = field(default_factory=list)
    """The calls of light functions that have variables."""
    with_sinks: list[Call] = field(default_factory=list)
    """The calls that hand floats to a callback, or decide by an earlier call's result."""
    token: Value = None
    """Of the last call that may print."""
    sightings: float = math.inf
    """How many non-finite values callbacks had been handed before the first such call began."""
    calls: int = 0
    input_bytes: int = 0
    """Of the arguments that came from outside."""
    bytes_added: int = 0
    """A quick bound on what only this window holds."""

    def hold_survivors(self) -> None:
        """As it closes: hold the results that are still alive, in order, and forget the others."""
        for slot in self.slots:
            if slot.value is not None and slot.is_by_product():
                slot.ref, slot.value = weakref.ref(slot.value), None
            # The state that a step has just consumed lives on until that step returns.
            if slot.value is None and (slot.function.is_light or not slot.is_superseded):
                slot.value = slot.ref()
            if slot.value is None:
                slot.window = None
            else:
                slot.ref = slot.ref or weakref.ref(slot.value)
        alive = [slot for slot in self.slots if slot.window]
        self.slots = sorted(alive, key=lambda slot: slot.call.serial if slot.call else 0)

    def forget_dead_slots(self) -> None:
        for slot in self.slots:
            if slot.value is None and slot.ref() is None:
                slot.window = None
        self.slots = [slot for slot in self.slots if slot.window]
