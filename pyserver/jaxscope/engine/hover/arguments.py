"""The sets of arguments to try for a function, from the most trustworthy source down."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import jax

from jaxscope.engine.hover import meshes
from jaxscope.engine.hover.abstract import abstract, is_traced, spell_argument
from jaxscope.engine.hover.annotations import Annotations
from jaxscope.engine.hover.dry_run.calls import call_of
from jaxscope.engine.hover.dry_run.runtime import Call
from jaxscope.engine.hover.explicit import read_arguments
from jaxscope.engine.hover.from_description import NotRecorded, rebuild
from jaxscope.engine.hover.guessing import LastFailure, Parameter, guesses
from jaxscope.engine.hover.instances import Instances, constructor_of, widths_of
from jaxscope.engine.hover.options import SIZE
from jaxscope.engine.hover.staging import in_order
from jaxscope.engine.hover.targets import UNAVAILABLE, Script
from jaxscope.engine.loading.descriptions import Description
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.source.calls import CallSite, call_at, calls_of
from jaxscope.source.functions import Function
from jaxscope.source.traces import Argument, Origin, Request
from jaxscope.source.typed_arguments import BadArguments
from jaxscope.source.usage import Usage
from jaxscope.source.work import is_driver

MAX_BLIND_GUESSES = 150
_MAX_GUESSES_BESIDE_KNOWN_ARGUMENTS = 50
_MAX_SIZES = 4
_MAX_CALLS = 3
_MAX_INSTANCES = 3
_DIVISIBLE = 840
"""A second set of made-up sizes are multiples of this, for code that splits an axis."""


@dataclass(frozen=True)
class Given:
    value: object
    origin: Origin
    line: int | None = None


@dataclass(frozen=True)
class Candidate:
    """Parameters that are left out take their defaults."""

    given: dict[str, Given]
    notes: tuple[str, ...] = ()
    made_up_sizes: tuple[int, ...] = ()
    is_as_seen: bool = False
    """Whether they are what the body saw, inside any decorators."""
    axes: dict[str, Given] = field(default_factory=dict)

    @property
    def origins(self) -> set[Origin]:
        return {given.origin for given in (*self.given.values(), *self.axes.values())}

    @property
    def as_called(self) -> bool:
        """Whether these are what a caller passes, as against what the body sees."""
        origins = {given.origin for given in self.given.values()}
        return not self.is_as_seen and bool(origins & {"explicit", "call"})

    def describe(self, function: Function) -> tuple[Argument, ...]:
        arguments = (
            Argument(name, spell_argument(name, given.value), given.origin, given.line)
            for name, given in in_order(self.given, function).items()
        )
        axes = (Argument(f"axis {n}", "", each.origin, each.line) for n, each in self.axes.items())
        return (*arguments, *axes)


class Sources:
    def __init__(
        self, script: Script, function: Function, workspace: Workspace, request: Request
    ) -> None:
        self.script, self.asked, self._class = script, function, None
        if function.is_constructor and function.node.name == "setup":
            # Linen makes a layer's parameters when it is first called.
            function = _entry_of(script, function)
        elif function.is_constructor:
            self._class = script.class_of(function)
            function = constructor_of(function, self._class)
        self.function = function
        self._workspace, self._request = workspace, request
        self.written = _written_arguments(script, function, request)
        """The user's own choice, in the request or in a comment."""
        self.feedback = LastFailure()
        self._required = [p.arg for p in function.parameters if p.arg not in function.defaults]

    @classmethod
    def start(cls, request: Request, workspace: Workspace) -> "Sources | None":
        """Load the request's file. None if its function is no longer there."""
        top = workspace.load_script()
        script = Script(workspace.sources[top.file], top, workspace.work_guard)
        if (function := script.source.function_at(request.line, request.column)) is None:
            return None
        is_recorded = request.recorded and _written_arguments(script, function, request) is None
        function = script.with_closure_lifted(function, request.recorded[0] if is_recorded else {})
        return cls(script, function, workspace, request)

    @property
    def is_hopeless(self) -> bool:
        """Whether it looks like the program's entry point, and nobody has given it arguments."""
        return self.written is None and not self._request.recorded and is_driver(self.function)

    def candidates(self) -> Iterator[Candidate]:
        if self.written is None:
            return self.found(self._request.recorded)
        return self.chosen(self.written)

    def callable_for(self, candidate: Candidate) -> Callable[..., object]:
        return self._class or self.script.callable_for(self.function, candidate.as_called)

    def chosen(self, text: str) -> Iterator[Candidate]:
        values = read_arguments(text, self.function, self.script.scope_around(self.function))
        if missing := [name for name in self._required if name not in values]:
            raise BadArguments(f"the arguments `{text}` leave out `{'`, `'.join(missing)}`")
        _enable_64_bits_for(values)
        yield Candidate({n: Given(self._as_passed(n, v), "explicit") for n, v in values.items()})
        if not self.function.is_jitted:
            # A number may be a setting that the body branches on.
            yield Candidate({n: Given(abstract(v, ()), "explicit") for n, v in values.items()})

    def found(self, recorded: tuple[dict[str, Description], ...]) -> Iterator[Candidate]:
        """What is known in full comes before any guess."""
        partial = []
        for candidate in self._known(recorded):
            known = self._receiver() | self._defaults() | candidate.given
            if all(name in known for name in self._required):
                yield replace(candidate, given=known)
            else:
                partial.append(replace(candidate, given=known))
        for candidate in partial:
            yield from self._completed(candidate, _MAX_GUESSES_BESIDE_KNOWN_ARGUMENTS)
        nothing = Candidate(self._receiver() | self._defaults())
        yield from self._completed(nothing, MAX_BLIND_GUESSES)

    def _known(self, recorded: tuple[dict[str, Description], ...]) -> Iterator[Candidate]:
        is_outdated = self._request.is_run_outdated
        yield from () if is_outdated else self._from_the_run(recorded)
        annotated = [self._annotated(step) for step in (1, _DIVISIBLE)]
        is_whole = all(name in annotated[0].given for name in self._required)
        annotated = annotated[: bool(annotated[0].given) + bool(annotated[0].made_up_sizes)]
        # Made-up sizes would not agree with those of a real call.
        yield from annotated if is_whole else ()
        yield from map(Candidate, self._calls())
        if (call := self._dry_call) and (
            given := self._described(call.arguments, "call", call.line)
        ):
            yield Candidate(given, is_as_seen=True)
        yield from self._from_the_run(recorded) if is_outdated else ()
        yield from () if is_whole else annotated[:1]

    def _from_the_run(self, recorded: tuple[dict[str, Description], ...]) -> Iterator[Candidate]:
        notes = ("The source has changed since that run.",) * self._request.is_run_outdated
        for signature in recorded:
            if known := self._described(signature, "recorded"):
                if any(p.arg not in known for p in self.function.parameters):
                    known = next(self._calls(), {}) | known
                yield Candidate(known, notes, is_as_seen=True)

    def _annotated(self, step: int) -> Candidate:
        annotations = Annotations(self.script.source, self.function, step)
        sizes = ", ".join(f"`{name}` = {size}" for name, size in annotations.sizes.items())
        return Candidate(
            {name: Given(value, "annotation") for name, value in annotations.values.items()},
            (f"Sizes are made up: {sizes}.",) if sizes else (),
            tuple(annotations.sizes.values()),
        )

    @cached_property
    def _dry_call(self) -> Call | None:
        """How the function is reached from the top of its file, if anything there names it."""
        function, text = self.asked, self.script.source.text
        name = function.parents[-1].name if function.is_method else function.node.name
        if not function.is_lambda and len(re.findall(rf"\b{re.escape(name)}\b", text)) < 2:
            return None
        node = self.function.node
        key = node.lineno, node.col_offset if function.is_lambda else None
        return call_of(key, self._request, self._workspace)

    def with_axis(self, candidate: Candidate, name: str) -> Candidate:
        """The size is the run's, or that in the file's own call, or a guess."""
        if size := self._request.layout.mesh.get(name):
            axis = Given(size, "recorded")
        elif (call := self._dry_call) and name in call.axes:
            axis = Given(call.axes[name], "call", call.line)
        else:
            axis = Given(SIZE, "guess")
        note = f"It is traced under an axis `{name}` of size {axis.value}."
        return replace(
            candidate, axes={**candidate.axes, name: axis}, notes=(*candidate.notes, note)
        )

    def _completed(self, candidate: Candidate, limit: int) -> Iterator[Candidate]:
        missing = [name for name in self._required if name not in candidate.given]
        if not self._request.may_guess:
            yield from () if missing else [candidate]
            return
        function, instances = self.function, Instances(self.script, self._workspace)
        wanted = instances.fields(self._class, 0) if self._class else instances.parameters(function)
        wanted = [each for each in wanted if each.usage.name not in candidate.given]
        if (spread := function.node.args.vararg) and not set(
            function.positional[function.is_method :]
        ) & {*self._required}:
            wanted.append(Parameter(Usage(spread.arg, items=[Usage(spread.arg)])))
        receivers: Iterable[dict[str, Given]] = [{}]
        if function.is_method and missing[:1] == function.positional[:1] and self._has_receiver:
            made = instances.of(self.script.class_of(function))
            receivers = (
                {missing[0]: Given(each, "guess")}
                for each in itertools.islice(made, _MAX_INSTANCES)
            )
        for receiver in receivers:
            known = candidate.given | receiver
            for model in receiver.values():
                states = instances.state_of(model.value, wanted)
                known |= {name: Given(state, "guess") for name, state in states.items()}
            open_ = [each for each in wanted if each.usage.name not in known]
            leaves = _traced_leaves([given.value for given in known.values()])
            widths = [n for given in known.values() for n in widths_of(given.value)]
            sizes = list(dict.fromkeys((*widths, *(n for leaf in leaves for n in leaf.shape))))[
                :_MAX_SIZES
            ]
            model = "images" if any(leaf.ndim == 4 for leaf in leaves) else "vectors"
            for guess in itertools.islice(
                guesses(open_, sizes, self.feedback, model if receiver else None), limit
            ):
                settled = {n: Given(instances.settled(v), "guess") for n, v in guess.items()}
                yield replace(candidate, given=known | settled)

    def _described(
        self, signature: dict[str, Description], origin: Origin, line: int | None = None
    ) -> dict[str, Given]:
        spec = self.function.node.args
        names = [p.arg for p in (*self.function.parameters, spec.vararg, spec.kwarg) if p]
        values, layout = {}, self._request.layout
        for name in (name for name in names if name in signature):
            with contextlib.suppress(NotRecorded):
                value = rebuild(signature[name], self._workspace, meshes.mesh_for(layout))
                values[name] = meshes.with_shardings(name, value, layout)
        _enable_64_bits_for(values)
        if not _traced_leaves(values) and not self._class:
            values = {name: self._as_passed(name, value) for name, value in values.items()}
        return {name: Given(value, origin, line) for name, value in values.items()}

    def _calls(self) -> Iterator[dict[str, Given]]:
        for script, call in () if self._class else itertools.islice(self._call_sites(), _MAX_CALLS):
            known = {}
            for name, node in call.arguments.items():
                with contextlib.suppress(*UNAVAILABLE), script.work_guard.only_for_types():
                    value = script.scope_in(call.caller).evaluate(node)
                    known[name] = Given(self._as_passed(name, value), "call", call.line)
            if known:
                yield known

    def _call_sites(self) -> Iterator[tuple[Script, CallSite]]:
        """The call that the user points at, which may be in another file, comes first."""
        if (site := self._request.call) is not None:
            script = self.script
            if site.file != self._request.file:
                top = self._workspace.load_caller(Path(site.file))
                script = Script(self._workspace.sources[top.file], top, script.work_guard)
            if call := call_at(script.source, site.line, site.column or 0, self.function):
                yield script, call
        yield from ((self.script, call) for call in calls_of(self.script.source, self.function))

    def _defaults(self) -> dict[str, Given]:
        """Only when there is nothing else to trace: otherwise Python fills them in."""
        if self._required or self._class:
            return {}
        scope = self.script.scope_around(self.function)
        known = {}
        for name, node in self.function.defaults.items():
            with contextlib.suppress(*UNAVAILABLE):
                known[name] = Given(abstract(scope.evaluate(node), ()), "default")
        return known

    @property
    def _has_receiver(self) -> bool:
        function = self.function
        is_bound = function.is_method and "staticmethod" not in function.decorators
        return is_bound and bool(function.positional)

    def _receiver(self) -> dict[str, Given]:
        """`cls`, for a class's method."""
        function = self.function
        if not self._has_receiver or "classmethod" not in function.decorators:
            return {}
        return {function.positional[0]: Given(self.script.class_of(function), "default")}

    def _as_passed(self, name: str, value: object) -> object:
        """Floats are traced. Integers are more often sizes, unless `jit` says otherwise."""
        if name in self.function.static or self._class:
            return value
        if {"jit", "pjit"} & set(self.function.decorators):
            return abstract(value, (float, complex, int, bool))
        return abstract(value)


def _entry_of(script: Script, setup: Function) -> Function:
    methods = [
        f for f in script.source.functions if f.parents == setup.parents and not f.is_constructor
    ]
    return min(methods, key=lambda method: method.node.name != "__call__", default=setup)


def _written_arguments(script: Script, function: Function, request: Request) -> str | None:
    if request.arguments is None:
        return script.source.chosen_arguments(function)
    return request.arguments


def _traced_leaves(value: object) -> list[jax.ShapeDtypeStruct]:
    return list(filter(is_traced, jax.tree.leaves(value)))


def _enable_64_bits_for(values: dict[str, object]) -> None:
    wide = ("float64", "int64", "uint64", "complex128")
    if any(str(leaf.dtype) in wide for leaf in _traced_leaves(values)):
        jax.config.update("jax_enable_x64", True)
