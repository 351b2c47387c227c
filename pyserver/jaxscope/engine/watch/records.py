"""What is kept of a watched call."""

import copy
import math
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.ir import decisions, stand_ins
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.places import Place, locate
from jaxscope.engine.ir.program import EMPTY, Op, Program, is_inexact
from jaxscope.engine.jax_internals import callbacks, entries, jaxprs, pmaps, tap_primitives
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.jax_internals.transfers import SEES_NUMPY_READS
from jaxscope.engine.nans.origins import CallInfo, Tags
from jaxscope.engine.project import Project
from jaxscope.model.findings import Moment

if TYPE_CHECKING:
    from jaxscope.engine.watch.bundles import Bundle, Feed

Value = Any
"""An argument: a `jax.Array`, a key, a number, a copy on the host, or a callback's `Tape`."""

SMALL_BYTES = 2**16
_MAX_CONSTANT_BYTES = 2**24
_CONTROL_FLOW = ("while", "scan", "cond")
_FINITENESS_TESTS = {"isnan", "isfinite", "isinf", "is_finite", "_isinf"}


class Function:
    """A jaxpr that the program runs: a jitted function at one signature, or an eager op."""

    def __init__(self, jaxpr: Any, name: str, donated: Sequence[bool], project: Project) -> None:
        body, _ = jaxprs.opened(jaxpr)
        eqns = list(jaxprs.walk(body))
        self.jaxpr, self.name, self._project = jaxpr, name, project
        hosted = [eqn for eqn in eqns if eqn.primitive.name in callbacks.ALL]
        self.callbacks = _recordable(jaxpr, project) if any(e.outvars for e in hosted) else []
        """Equations whose results are kept, with how often a call fires each if that is fixed."""
        self.arity = len(body.invars)
        self.in_avals = [v.aval for v in body.invars]
        """After its own arguments come tapes, of what its callbacks returned."""
        self.in_avals += [stand_ins.tape_type(v.aval) for e, _ in self.callbacks for v in e.outvars]
        self.closed_refs: Sequence[Any] = ()
        self.ref_positions: Sequence[int] = ()
        """It is given the contents of these, and its last results are what they hold after it."""
        self.calls_back = any(_is_float(v.aval) for eqn in hosted for v in eqn.invars)
        self.may_decide = any(map(decisions.may_decide, eqns))
        self.has_sinks = self.calls_back or self.may_decide
        self.sinks: Sequence[stand_ins.Sink] = ()
        """If it stands for another function's sinks, the one that each result witnesses."""
        self._set_results([v.aval for v in body.outvars])
        self.with_effects: Executable | None = None
        """Its latest executable, if that has effects, for then every call takes the slow path."""
        self.is_fed_back = False
        self.feed: Feed | None = None
        """While it has one, that part of its results is recorded in bundles."""
        self.is_light = True
        """Whether a few more copies of its results are within the cap."""
        self.compile_seconds = self.seconds = 0.0
        """Of its first call, and of a later one. The latter stays 0 unless it is slow."""
        self.first_call: tuple[float, int] | None = None
        """When it was made, and how many came before it."""
        self.calls_until_sample = 2
        self.total_in_bytes = sum(map(_bytes, self.in_avals))
        self.donated = [i for i, gone in enumerate(donated) if gone]
        self.donated_bytes = sum(_bytes(self.in_avals[i]) for i in self.donated)
        self.is_recorded = any(self.floats) or bool(self.donated) or self.has_sinks
        self.donated_types = gone = {_type(self.in_avals[i]) for i in self.donated}
        self.donated_outputs = {i for i, aval in enumerate(self.out_avals) if _type(aval) in gone}
        """The results that a later call is likely to donate."""
        taken = set(map(_type, self.in_avals)) & set(map(_type, self.out_avals))
        self.outputs_like_inputs = {i for i, x in enumerate(self.out_avals) if _type(x) in taken}
        self.inputs_like_outputs = {i for i, x in enumerate(self.in_avals) if _type(x) in taken}
        self.definition = body.debug_info.func_src_info or ""
        path, is_pmap = defined_at(body.debug_info)[0], pmaps.is_wrapper(body.debug_info)
        if is_pmap and (entry := entries.current()) and entry.kind == "pmap":
            self.name, self.definition = pmaps.name_and_definition(entry.function)
        self.is_named = project.owner(path) in ("user", "library") or is_pmap
        """Whether it is a function that someone jitted, and not one of JAX's own."""
        self.own_name = self.name if self.is_named else None
        self.is_finiteness_test = name in _FINITENESS_TESTS and not self.is_named
        # A callback in a branch is most often an assertion, which a healthy call never reaches.
        self.is_replayable = not _calls_back(jaxprs.walk(body, skip="cond"))
        self.has_assertion = self.is_replayable and _calls_back(eqns)
        # What memory held before is other garbage the next time.
        self.is_replayable &= not any(eqn.primitive.name in EMPTY for eqn in body.eqns)
        self.sites: frozenset[tuple[Any, bool]] = frozenset(
            (tap.binding.variable, bool(eqn.params["transposition"]))
            for eqn in eqns
            if eqn.primitive is tap_primitives.observe_p
            for tap in eqn.params["taps"]
        )
        """What it observes, which its signatures share. A function that has any is sampled."""
        if self.may_decide and not self.sites and (self.is_named or name in _CONTROL_FLOW):
            self.sites = frozenset([(self.definition if self.is_named else id(self), False)])
        self.has_gradients = any(is_gradient for _, is_gradient in self.sites)
        self.is_double_precision: bool = jax.config.jax_enable_x64  # type: ignore
        # XLA has its own copy of a NumPy array that was closed over, which may change later.
        self._constants = {
            id(constant): np.array(host)
            for constant in jaxprs.constants(jaxpr)
            if isinstance(host := jaxprs.unwrapped(constant), np.ndarray)
            and host.nbytes <= _MAX_CONSTANT_BYTES
        }
        self.calls = [0]
        """Of every signature of its Python function, in the whole run."""
        self.on_call: tuple[Callable[[list[Any], Sequence[Any]], None], ...] = ()
        """Each takes every call's arguments and results. Most functions have none."""
        self.counter = [0]
        self.counters: dict[int, list[int]] = {}
        self.last_source: tuple[Any, int, Any] = None, 0, None
        self.last_inputs: dict[int, Any] = {}
        self.template: Any = None
        """How Python called it, for a capture."""

    def _set_results(self, avals: list[Any]) -> None:
        self.out_avals = avals
        self.out_bytes = [_bytes(aval) for aval in avals]
        self.total_out_bytes = sum(self.out_bytes)
        self.array_outputs = [i for i, aval in enumerate(avals) if _is_array(aval)]
        self.is_small = [size <= 16 for size in self.out_bytes]
        self.floats = list(map(_is_float, avals))

    @cached_property
    def program(self) -> Program:
        return self._flatten(keeps_prints=False)

    def _flatten(self, keeps_prints: bool) -> Program:
        program = flatten(
            self.jaxpr, self._constants, keeps_shardings=True, keeps_prints=keeps_prints
        )
        eqns = [eqn for eqn, _ in self.callbacks]
        return stand_ins.with_recorded_results(program, eqns) if eqns else program

    @cached_property
    def deciding(self) -> list[Op]:
        return self._deciding_in(self.program) if self.may_decide else []

    def _deciding_in(self, program: Program) -> list[Op]:
        return decisions.find(program, lambda op: _is_users(op.place, self._project))

    @cached_property
    def with_witnesses(self) -> "Function":
        """It takes the same arguments. Its first sinks are like `deciding`, one for one."""
        twin, program = copy.copy(self), self._flatten(keeps_prints=True)
        twin.sinks = stand_ins.sinks_of(program, self._deciding_in(program))
        twin.program = stand_ins.with_witnesses(program, twin.sinks)
        twin._set_results([atom.aval for atom in twin.program.outputs])
        twin.donated, twin.deciding = [], []
        return twin

    def output_path(self, index: int) -> str | None:
        if self.sinks:
            return None
        info = jaxprs.opened(self.jaxpr)[0].debug_info
        paths = getattr(info, "result_paths", None)
        path = paths[index] if isinstance(paths, tuple) and index < len(paths) else ""
        # Equinox's `filter_jit` returns the function's own result second.
        if any(
            name.startswith(("dynamic_donate[", "dynamic_nodonate["))
            for name in info.arg_names or ()
        ):
            path = path.replace("result[1]", "result", 1)
        return path or None

    def matching_argument(self, index: int) -> str | None:
        """`params['w']` for `result[1]['w']`, if no other argument has such a type and path."""
        path, kind = self.output_path(index) or "", _type(self.out_avals[index])
        names = [
            var.name
            for var in self.program.inputs
            if var.name and _type(var.aval) == kind
            if (tail := re.sub(r"^\w+", "", var.name))
            and path.endswith(tail)
            and not re.fullmatch(r"(\[\d+\])+", tail)
        ]
        return names[0] if len(names) == 1 else None


class Call:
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

    def __init__(self, executable: Executable, inputs: list[Any], source: Any, serial: int) -> None:
        self.executable, self.source, self.serial = executable, source, serial
        self.function: Function = executable.function
        self._inputs = inputs
        self.fed_by: Bundle | None = None
        """What fills the gaps in its inputs."""
        self.invocation: Any = None
        """What a capture needs besides the inputs."""
        self.name: str | None = None
        self.number: int | None = None
        self.touched = False
        """Whether the program read or used any of its results."""

    @property
    def inputs(self) -> list[Any]:
        """Arrays, or the `Slot`s of earlier calls."""
        if bundle := self.fed_by:
            for position, slot in zip(bundle.feed.positions, bundle.slots()):
                self._inputs[position] = slot
            self.fed_by = None
        return self._inputs

    def with_inputs(self, inputs: list[Any]) -> "Call":
        twin = Call(self.executable, inputs, self.source, self.serial)
        twin.name, twin.number, twin.touched = self.name, self.number, self.touched
        twin.invocation = self.invocation if inputs else None
        return twin

    def info(self) -> CallInfo:
        return CallInfo(Place.of(self.source), self.name, self.number, self.serial)


Held = tuple[Call, list[Value]]
"""A call, with its arguments."""


@dataclass
class Sample:
    call: Call
    info: CallInfo
    arguments: list[Any]

    @classmethod
    def of(cls, call: Call, arguments: list[Any]) -> "Sample":
        """It does not hold the calls before."""
        bare = call.with_inputs([])
        bare.invocation = call.invocation
        return cls(bare, call.info(), arguments)

    @property
    def function(self) -> Function:
        return self.call.function


@dataclass(eq=False)
class Tape:
    """An argument that is known only once the call has run. It may raise `CannotExamine`."""

    column: Callable[[int, Any], np.ndarray]
    position: int
    aval: Any

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.column(self.position, self.aval)


class Slot:
    """One result of a call. There is one for every result, so making one must be quick."""

    __slots__ = (
        "call",
        "failed_test",
        "function",
        "index",
        "is_superseded",
        "pinned",
        "read",
        "read_at",
        "recipe",
        "ref",
        "taint",
        "tested",
        "used",
        "value",
        "window",
    )

    def __init__(
        self, call: Call, function: Function, index: int, value: Any, window: "Window | None"
    ) -> None:
        self.call: Call | None = call
        """Dropped once the value is known to be finite or is explained. That frees its history."""
        self.function = function
        self.index = index
        self.value = value
        """None when it can be computed again from `call`."""
        self.window = window
        """None once it has been checked."""
        self.recipe: Call | None = None
        """For a large array that was let go, its call, for as long as no snapshot has it."""
        self.ref: Any = None
        """A weak reference to the program's array, whenever `value` may not be that array."""
        self.used = self.read = self.failed_test = self.pinned = False
        self.is_superseded = False
        """Whether its own function has been fed it."""
        self.tested: tuple[Slot, ...] = ()
        """For the outcome of `isnan` and the like, the results that were tested."""
        self.read_at: tuple[Any, ...] = ()
        """The code and offset of each of the user's expressions that read it, or None."""
        self.taint: Taint | None = None

    @property
    def nbytes(self) -> int:
        return self.function.out_bytes[self.index]

    def let_go(self) -> None:
        """The processes of a job keep their own records, from which to compute it again."""
        is_local = self.call and not self.call.executable.spans_processes
        self.value, self.recipe = None, self.call if is_local else None

    def is_by_product(self) -> bool:
        """A number beside a training step's state, such as its loss. If the program drops it
        unread, it need not be checked: a fault that matters shows in the state."""
        if self.pinned or self.call is None or not self.function.is_small[self.index]:
            return False
        if not self.function.is_fed_back:
            self.function.is_fed_back = bool(fed_back(self.call))
        return SEES_NUMPY_READS and self.call.touched and self.function.is_fed_back

    @classmethod
    def of_copy(cls, function: Function, copy: Any) -> "Slot":
        """A donated argument that no watched call made. In a slot, it can be moved to the host."""
        slot = cls(Call(Executable(function), [], None, 0), function, -1, copy, None)
        slot.call = None
        return slot


@dataclass(eq=False)
class Taint:
    """What is known of a result that is not finite."""

    nans: int
    infs: int
    call: Call
    """Its call, without the inputs."""
    index: int
    is_state: bool
    """It is a result of the kind that its function is fed back."""
    is_beside_state: bool
    """Its function is fed back some of its results."""
    check: int
    """Which check found it."""
    age: int = 0
    """How many checks ago its unexplained ancestors go back."""
    pace: float | None = None
    """The fewest NaNs that its place has lost for each call, between two checks."""
    breaks_pace: bool = False
    is_first_in_state: bool = False
    """No earlier check found a NaN in this part of its function's state."""
    is_news: bool = False
    """Its place has more NaNs than it ever had, so it may hold a second fault."""
    note: str | None = None
    """For its finding."""
    is_queued: bool = False
    is_reported: bool = False
    is_presumed: bool = False
    ancestor: "Taint | None" = None
    """An examined or queued result that is taken to explain this one."""
    likely_ancestor: "Taint | None" = None
    """A reported result that is taken to explain this one if it cannot be examined."""
    tags: Tags | None = None
    failure: str | None = None
    lead: Moment | None = None
    """What a failed examination had found out."""
    siblings: list[Slot] = field(default_factory=list)

    @property
    def root(self) -> "Taint":
        """The one whose examination speaks for it."""
        return self.ancestor.root if self.ancestor else self

    @property
    def is_examined(self) -> bool:
        return self.tags is not None or self.failure is not None

    @property
    def is_call_heeded(self) -> bool:
        """Whether the program has read or used any result of the call."""
        return self.call.touched or any(slot.used or slot.read for slot in self.siblings)


@dataclass(eq=False)
class Window:
    """The calls since the last check."""

    opened: float
    number: int = 0
    slots: list[Slot] = field(default_factory=list)
    bundles: "list[Bundle]" = field(default_factory=list)
    copies: list[Slot] = field(default_factory=list)
    counts: dict[Slot, list[Any]] = field(default_factory=dict)
    """For each large result, the counts of NaNs and infinities that the devices have begun."""
    checked: threading.Event = field(default_factory=threading.Event)
    offered: list[Call] = field(default_factory=list)
    """The calls of light functions that have variables."""
    with_sinks: list[Call] = field(default_factory=list)
    """The calls that hand floats to a callback, or decide by an earlier call's result."""
    token: Any = None
    """Of the last call that may print."""
    sightings: float = math.inf
    """How many non-finite values callbacks had been handed before the first such call began."""
    calls: int = 0
    input_bytes: int = 0
    """Of the arguments that came from outside."""
    bytes_added: int = 0
    """A quick bound on what only this window holds."""

    def forget_dead_slots(self) -> None:
        for slot in self.slots:
            if slot.value is None and slot.ref() is None:
                slot.window = None
        self.slots = [slot for slot in self.slots if slot.window]


def fed_back(call: Call) -> set[int]:
    """Which results of an earlier call of the same function this call was given."""
    counter = call.function.counter if call.function.is_named else None
    slots = (slot for slot in call.inputs if type(slot) is Slot)
    return {slot.index for slot in slots if slot.function.counter is counter and slot.index >= 0}


def _type(aval: Any) -> tuple[Any, Any]:
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and is_inexact(aval)


def _is_users(place: Place, project: Project) -> bool:
    location = locate(place, None, project)
    in_routine = any(part in file for file in location.jax_files for part in ("/random", "/scipy/"))
    return bool(location.span) and not location.library and not in_routine


def _recordable(jaxpr: Any, project: Project) -> list[tuple[Any, int | None]]:
    """A library's callback in a branch is an assertion, which does not return."""
    alike: dict[int, list[tuple[Any, int | None, str]]] = {}
    for firing in callbacks.firings(jaxpr):
        alike.setdefault(id(firing[0].params["callback"]), []).append(firing)
    found = []
    for eqns, counts, kinds in (zip(*firings) for firings in alike.values()):
        is_assertion = "branch" in kinds and not _is_users(Place.of(eqns[0].source_info), project)
        types = {tuple(_type(var.aval) for var in eqn.outvars) for eqn in eqns}
        if not is_assertion and "apart" not in kinds and len(types) == 1:
            found.append((eqns[0], None if None in counts else sum(counts)))
    return found


def _is_array(aval: Any) -> bool:
    return hasattr(aval, "dtype") and aval.dtype != jax.dtypes.float0


def _bytes(aval: Any) -> int:
    # An exported function may have symbolic dimensions.
    is_sized = hasattr(aval, "dtype") and all(isinstance(n, int | np.integer) for n in aval.shape)
    return math.prod(aval.shape) * aval.dtype.itemsize if is_sized else 0


def _calls_back(eqns: Iterable[Any]) -> bool:
    return any(eqn.outvars and eqn.primitive.name.endswith("_callback") for eqn in eqns)
