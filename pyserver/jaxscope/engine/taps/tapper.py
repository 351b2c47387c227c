"""Deciding which of a traced function's variables to tap, and when."""

import contextlib
import functools
import inspect
import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine import guard, objects
from jaxscope.engine.jax_internals import marks, trace_stack, tracers
from jaxscope.engine.jax_internals.core import Trace, Tracer
from jaxscope.engine.jax_internals.tap_primitives import FEATURE
from jaxscope.engine.loading.descriptions import describe
from jaxscope.engine.project import Project
from jaxscope.engine.taps import tapping
from jaxscope.engine.taps.layers import InLayer, LayerTracker, Leaves, spell_keys
from jaxscope.engine.taps.tap import Binding, Repeat, Tap, Variable
from jaxscope.model.runs import Signature
from jaxscope.model.spelling import spell_container, spell_type
from jaxscope.model.values import MAX_INSTANCES
from jaxscope.source.sites import FileSites, FunctionSites, Site, StatementSites

MAX_LEAVES = 2000
MAX_BINDINGS_PER_SITE = MAX_INSTANCES
MAX_TAPS_PER_TRACE = 3000
"""Of bare arrays, and as many of pytrees, so that a large model leaves its layers' variables their
turn. Past this, a site is tapped only the first time that the trace passes it."""
MAX_SIGNATURES = 4

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Before Python 3.13, reading a frame's variables refills the dict that these hand out.
_READS_LOCALS = set() if sys.version_info >= (3, 13) else {"locals", "vars", "exec", "eval"}


@dataclass
class _TraceBudget:
    number: int
    call: int
    sampled: bool
    """Eager code is traced anew at every step, so only some steps are tapped."""
    taps: Counter[bool] = field(default_factory=Counter)
    """By whether they are of bare arrays."""
    bindings: Counter[Site] = field(default_factory=Counter)


@dataclass
class _Activation:
    """One execution of a function's body."""

    number: int
    function: FunctionSites
    budget: _TraceBudget
    cells: tuple[str, ...]
    is_called_by_library: bool
    layers: LayerTracker
    statement: StatementSites | None = None
    values: dict[str, object] = field(default_factory=dict)
    tapped: dict[int, Tracer] = field(default_factory=dict)
    shared: list[tuple[Tracer, Tap]] = field(default_factory=list)
    """Tracers that others hold too. Their uses stop counting when the function ends."""
    aliases: dict[str, tuple[Tracer, Tap]] = field(default_factory=dict)
    """Second names for a tracer. Only uses in the statements that read the name count."""
    open_aliases: list[tuple[Tracer, Tap]] = field(default_factory=list)
    notes: dict[Variable, str | None] = field(default_factory=dict)
    """What the variables had before this statement found that they share an array."""
    on_leave: list[Callable[[], None]] = field(default_factory=list)


class _Stack(threading.local):
    def __init__(self) -> None:
        self.activations: list[_Activation] = []
        self.latest_trace: tuple[str | None, int | None] = None, None


class Tapper:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._files: dict[str, FileSites | None] = {}
        self._variables: dict[Site, Variable] = {}
        self._budgets: weakref.WeakKeyDictionary[Trace, _TraceBudget] = weakref.WeakKeyDictionary()
        self._eager_traces: Counter[FunctionSites] = Counter()
        self._numbers = itertools.count(1)
        self._stack = _Stack()
        self.signatures: dict[FunctionSites, list[Signature]] = {}
        project.on_reload.append(self._forget)

    def _forget(self, file: str) -> None:
        self._files = {f: s for f, s in self._files.items() if self._project.display(f) != file}
        self._variables = {site: v for site, v in self._variables.items() if site.span.file != file}
        self.signatures = {
            function: known
            for function, known in self.signatures.items()
            if all(signature.file != file for signature in known)
        }

    def latest_eager_call(self) -> tuple[str | None, int | None]:
        """The function that this thread last transformed without `jit`, and the call's number."""
        return self._stack.latest_trace

    def restart(self) -> None:
        """Count eager calls from 1 again, so that the first few are tapped."""
        self._eager_traces.clear()

    def wants(self, filename: str) -> bool:
        return self._project.owner(filename) == "user"

    def enter(self, frame: FrameType) -> bool:
        if not trace_stack.is_tracing() or guard.thread.ours or FEATURE in guard.failures:
            return False
        with guard.guarded(FEATURE):
            function = self._function_of(frame.f_code)
            staging = trace_stack.current_staging()
            if function is None or (staging and not tapping.keeps_taps(staging)):
                return False
            budget = self._budget_for(function)
            if not (staging or budget.sampled):
                return False
            caller = frame.f_back.f_code.co_filename if frame.f_back else ""
            is_called_by_library = self._project.owner(caller) == "library"
            callers = self._stack.activations
            activation = _Activation(
                next(self._numbers),
                function,
                budget,
                frame.f_code.co_cellvars,
                is_called_by_library,
                LayerTracker(frame.f_code, callers[-1].layers if callers else None),
            )
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(activation.layers.leave)
                self._bind_parameters(activation, frame.f_locals)
                on_failure.pop_all()
            callers.append(activation)
            return True
        return False

    def line(self, frame: FrameType, line: int) -> None:
        with guard.guarded(FEATURE):
            activation = self._stack.activations[-1]
            statement = activation.function.statements.get(line)
            if statement is not activation.statement:
                self._end_statement(activation, frame)
                self._begin_statement(activation, statement)

    def leave(self, frame: FrameType, returned: bool, result: object) -> None:
        with guard.guarded(FEATURE):
            activation = self._stack.activations[-1]
            try:
                if returned:
                    self._finish(activation, frame, result)
            finally:
                self._stack.activations.pop().layers.leave()
                for action in activation.on_leave:
                    action()

    def _function_of(self, code: CodeType) -> FunctionSites | None:
        if code.co_flags & _SUSPENDS or not _READS_LOCALS.isdisjoint(code.co_names):
            return None
        self._project.notice(code)
        if code.co_filename not in self._files:
            file = self._project.display(code.co_filename)
            try:
                self._files[code.co_filename] = FileSites(file, self._project.text(file))
            except SyntaxError:
                self._files[code.co_filename] = None
        sites = self._files[code.co_filename]
        return sites and sites.of(code)

    def _budget_for(self, function: FunctionSites) -> _TraceBudget:
        trace = trace_stack.outermost_trace()
        if trace not in self._budgets:
            self._eager_traces[function] += 1
            count = self._eager_traces[function]
            # Four times in each doubling: 1 to 8, 10, 12, 14, 16, 20 and so on.
            sampled = count % 2 ** max(count.bit_length() - 3, 0) == 0
            if not trace_stack.current_staging():
                self._stack.latest_trace = function.name, count
            self._budgets[trace] = _TraceBudget(next(self._numbers), count, sampled)
        return self._budgets[trace]

    def _bind_parameters(self, activation: _Activation, values: Mapping[str, object]) -> None:
        sites = [site for site in activation.function.parameters if site.name in values]
        uses = Counter(id(values[site.name]) for site in sites)
        leaves = {site.name: _arrays(values[site.name]) for site in sites}
        activation.layers.enter(values, leaves)
        for site in sites:
            value = values[site.name]
            self._bind(activation, site, value, leaves[site.name], uses[id(value)] > 1)
        known = self.signatures.setdefault(activation.function, [])
        first_time = activation.budget.bindings[sites[0]] == 1 if sites else False
        if sites and len(known) < MAX_SIGNATURES and (first_time or not known):
            function = activation.function
            # On entry, a frame holds its parameters and what it captures.
            arguments = {name: describe(value) for name, value in values.items()}
            signature = Signature(sites[0].span.file, function.line, function.name, arguments)
            if signature not in known:
                known.append(signature)

    def _begin_statement(self, activation: _Activation, statement: StatementSites | None) -> None:
        activation.statement, activation.notes = statement, {}
        activation.layers.begin(statement, activation.values)
        for name in activation.aliases.keys() & (statement.reads if statement else set()):
            assert statement
            tracer, tap = activation.aliases[name]
            twins = [n for n in statement.reads if n != name and activation.values.get(n) is tracer]
            if twins:
                activation.notes[tap.binding.variable] = tap.binding.variable.note
                self._note_shared(tap, min(twins))
            tapping.probe(tracer, tap, 1)
            activation.open_aliases.append((tracer, tap))

    def _end_statement(self, activation: _Activation, frame: FrameType) -> None:
        sites = activation.statement.binds if activation.statement else []
        values = frame.f_locals if sites else {}
        # A name that kept its value was not bound: the loop ended, or the statement raised.
        bound = {s.name: s for s in sites if s.name in values}
        fresh = [s for s in bound.values() if values[s.name] is not activation.values.get(s.name)]
        for tracer, tap in activation.open_aliases:
            tapping.probe(tracer, tap, -1)
        activation.open_aliases = []
        uses = Counter(id(values[site.name]) for site in fresh)
        leaves = {site.name: _arrays(values[site.name]) for site in fresh}
        activation.layers.bind(values, leaves)
        for site in fresh:
            value = values[site.name]
            known = any(value is other for other in activation.values.values())
            self._bind(activation, site, value, leaves[site.name], known or uses[id(value)] > 1)

    def _finish(self, activation: _Activation, frame: FrameType, result: object) -> None:
        leaves = _arrays(result)
        returned = {id(leaf) for _, leaf in leaves}
        # What is returned goes on being used, by the caller.
        activation.open_aliases = [p for p in activation.open_aliases if id(p[0]) not in returned]
        site = activation.statement.returns if activation.statement else None
        self._end_statement(activation, frame)
        for tracer, tap in reversed(activation.shared):
            if id(tracer) not in returned and tapping.is_tappable(tracer):
                tapping.probe(tracer, tap, -1)
        if site:
            self._bind(activation, site, result, leaves, False)

    def _bind(
        self, activation: _Activation, site: Site, value: object, leaves: Leaves, aliased: bool
    ) -> None:
        activation.values[site.name] = value
        activation.aliases.pop(site.name, None)
        bare, budget = bool(leaves) and leaves[0][1] is value, activation.budget
        if not leaves or not self._admit(budget, site, len(leaves), bare):
            return
        stack = marks.current_source().name_stack.stack
        call = None if trace_stack.current_staging() else budget.call
        binding = Binding(
            self._variables[site],
            None if bare else spell_container(value),
            len(leaves),
            budget.number,
            call,
            trace_stack.is_differentiating(),
            activation.number,
            next(self._numbers),
            activation.layers.trace,
            tuple(entry for entry in stack if type(entry) in (InLayer, marks.Scope)),
            activation.layers.is_differentiated_function and site.role == "parameter",
        )
        held: dict[int, tuple[Tracer, list[Tap]]] = {}
        for position, (path, leaf) in enumerate(leaves[:MAX_LEAVES]):
            kind = spell_type(leaf.dtype.name, leaf.shape)
            is_essential = (
                activation.is_called_by_library
                and site.role == "parameter"
                and bare
                and not leaf.shape
            )
            is_float = jnp.issubdtype(leaf.dtype, np.inexact)
            spelt = jax.tree_util.keystr(path), spell_keys(path)
            tap = Tap(binding, *spelt, kind, leaf.size, is_float, position, is_essential)
            tap.has_tangent = trace_stack.has_tangent(leaf)
            tapping.observe(leaf, tap)
            if is_float and isinstance(leaf, Tracer) and not site.used_at_once:
                held.setdefault(id(leaf), (leaf, []))[1].append(tap)
                if len(held[id(leaf)][1]) == 1:
                    self._follow_gradient(activation, leaf, tap, aliased and bare)
        for tracer, taps in held.values():
            if len(taps) > 1:
                _note_repeat(activation, tracer, taps)

    def _admit(self, budget: _TraceBudget, site: Site, leaves: int, bare: bool) -> bool:
        variable = self._variables.setdefault(site, Variable(site))
        count = budget.bindings[site]
        if count and (count >= MAX_BINDINGS_PER_SITE or budget.taps[bare] > MAX_TAPS_PER_TRACE):
            variable.note = f"Covers only the first {count} times that tracing passed this line."
            return False
        if leaves > MAX_LEAVES:
            variable.note = f"Covers only the first {MAX_LEAVES} of its {leaves} arrays."
        budget.bindings[site] += 1
        budget.taps[bare] += min(leaves, MAX_LEAVES)
        return True

    def _follow_gradient(
        self, activation: _Activation, tracer: Tracer, tap: Tap, aliased: bool
    ) -> None:
        site = tap.binding.variable.site
        if aliased and (site.name in activation.cells or trace_stack.is_closed_over(tracer)):
            self._note_shared(tap, None)
            aliased = False
        if trace_stack.is_closed_over(tracer):
            if site.role != "return":
                begin = functools.partial(_probe_until_return, activation, tap)
                activation.on_leave.append(
                    tracers.await_use(trace_stack.current_staging(), tracer, begin)
                )
        elif aliased:
            activation.aliases[site.name] = tracer, tap
        elif site.role == "parameter" or any(
            id(tracer) in a.tapped for a in self._stack.activations
        ):
            _probe_until_return(activation, tap, tracer)
        else:
            tapping.probe(tracer, tap, 1)
        activation.tapped[id(tracer)] = tracer

    def _note_shared(self, tap: Tap, other: str | None) -> None:
        name = f"`{other}`" if other else "another variable"
        tap.binding.variable.note = f"The same array as {name}: the gradient has the uses of both."


def _note_repeat(activation: _Activation, tracer: Tracer, taps: list[Tap]) -> None:
    """The first position has all of the array's gradient, unless a jaxpr's end parts them."""
    first, second = taps[:2]
    variable = first.binding.variable
    activation.notes.setdefault(variable, variable.note)
    variable.note = (
        f"`{second.path}` is the same array as `{first.path}`, whose gradient has the uses of both."
    )
    if variable.site.role != "return" or not activation.statement:
        return
    positions: list[tuple[Tap, ...]] = [(tap,) for tap in taps]
    names = [n for n in activation.statement.returned_names if activation.values.get(n) is tracer]
    for index, name in enumerate(names if len(names) == len(taps) else ()):
        if name in activation.aliases:
            positions[index] += (activation.aliases[name][1],)
    variables = {tap.binding.variable for own in positions for tap in own}
    first.repeat = Repeat(positions, {v: n for v, n in activation.notes.items() if v in variables})


def _probe_until_return(activation: _Activation, tap: Tap, tracer: Tracer) -> None:
    with guard.guarded(FEATURE):
        tapping.probe(tracer, tap, 1)
        activation.shared.append((tracer, tap))


def _arrays(value: object) -> Leaves:
    """The arrays of numbers in a pytree, with their paths."""
    return [(path, leaf) for path, leaf in objects.pytree_leaves(value) if _is_array(leaf)]


def _is_array(leaf: Any) -> bool:
    if issubclass(type(leaf), Tracer):
        return tapping.is_tappable(leaf)
    return type(leaf) in tapping.CONCRETE_TYPES and (
        leaf.dtype == np.bool_ or jnp.issubdtype(leaf.dtype, np.number)
    )
