"""The sets of arguments to try for a function, from the most trustworthy source down."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from jaxscope.engine.hover import meshes
from jaxscope.engine.hover.abstract import abstract, is_traced, spell_argument
from jaxscope.engine.hover.annotations import Annotations
from jaxscope.engine.hover.explicit import BadArguments, read_arguments
from jaxscope.engine.hover.failures import lines_of
from jaxscope.engine.hover.from_description import NotRecorded, rebuild
from jaxscope.engine.hover.guessing import LastFailure, guesses
from jaxscope.engine.hover.targets import Script
from jaxscope.engine.loading.descriptions import Description
from jaxscope.engine.loading.harmless import Refused
from jaxscope.engine.loading.scopes import NotRun, StatementFailed
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.source.calls import CallSite, call_at, calls_of
from jaxscope.source.functions import Function
from jaxscope.source.traces import Argument, Origin, Request
from jaxscope.source.work import is_driver

MAX_BLIND_GUESSES = 150
_MAX_GUESSES_BESIDE_KNOWN_ARGUMENTS = 50
_MAX_SIZES = 4
_MAX_CALLS = 3
_UNAVAILABLE = (Exception, SystemExit, NotRun, StatementFailed, Refused)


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

    @property
    def origins(self) -> set[Origin]:
        return {given.origin for given in self.given.values()}

    @property
    def as_called(self) -> bool:
        """Whether these are what a caller passes, as against what the body sees."""
        return "recorded" not in self.origins and bool(self.origins & {"explicit", "call"})

    def describe(self, function: Function) -> tuple[Argument, ...]:
        order = [parameter.arg for parameter in function.parameters]
        names = [name for name in order if name in self.given]
        names += [name for name in self.given if name not in order]
        return tuple(
            Argument(name, spell_argument(name, given.value), given.origin, given.line)
            for name, given in ((name, self.given[name]) for name in names)
        )


class Sources:
    def __init__(
        self, script: Script, function: Function, workspace: Workspace, request: Request
    ) -> None:
        self.script, self.function = script, function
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

    def note_failure(self, error: Exception) -> None:
        """Of the latest candidate, which steers the guesses that follow."""
        self.feedback.progress = [span.line for span in lines_of(error)]
        self.feedback.message = str(error).split("\n\n")[0]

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
        for signature in recorded:
            if known := self._recorded(signature):
                if any(p.arg not in known for p in self.function.parameters):
                    known = next(self._calls(), {}) | known
                yield from self._completed(known)
        annotations = Annotations(self.script.source, self.function)
        if annotated := {n: Given(v, "annotation") for n, v in annotations.values.items()}:
            sizes = ", ".join(f"`{name}` = {size}" for name, size in annotations.sizes.items())
            notes = (f"Sizes are made up: {sizes}.",) if sizes else ()
            is_whole = all(name in annotated for name in self._required)
            if not is_whole:
                # Made-up sizes would not agree with those of a real call.
                for known in self._calls():
                    yield from self._completed(known)
            made_up = tuple(annotations.sizes.values())
            for candidate in self._completed(annotated):
                yield replace(candidate, notes=notes, made_up_sizes=made_up)
        for known in self._calls():
            yield from self._completed(known)
        yield from self._completed({}, MAX_BLIND_GUESSES)

    def _completed(
        self, known: dict[str, Given], limit: int = _MAX_GUESSES_BESIDE_KNOWN_ARGUMENTS
    ) -> Iterator[Candidate]:
        known = self._receiver(known) | self._defaults() | known
        missing = [name for name in self._required if name not in known]
        if missing and not self._request.may_guess:
            return
        leaves = _traced_leaves([given.value for given in known.values()])
        sizes = list(dict.fromkeys(size for leaf in leaves for size in leaf.shape))[:_MAX_SIZES]
        search = guesses(self.script.source, self.function, missing, sizes, self.feedback)
        for guess in itertools.islice(search, limit):
            yield Candidate(known | {name: Given(value, "guess") for name, value in guess.items()})

    def _recorded(self, signature: dict[str, Description]) -> dict[str, Given]:
        spec = self.function.node.args
        names = [p.arg for p in (*self.function.parameters, spec.vararg, spec.kwarg) if p]
        values, layout = {}, self._request.layout
        for name in (name for name in names if name in signature):
            with contextlib.suppress(NotRecorded):
                value = rebuild(signature[name], self._workspace, meshes.mesh_for(layout))
                values[name] = meshes.with_shardings(name, value, layout)
        _enable_64_bits_for(values)
        if not _traced_leaves(values):
            values = {name: self._as_passed(name, value) for name, value in values.items()}
        return {name: Given(value, "recorded") for name, value in values.items()}

    def _calls(self) -> Iterator[dict[str, Given]]:
        for script, call in itertools.islice(self._call_sites(), _MAX_CALLS):
            known = {}
            for name, node in call.arguments.items():
                with contextlib.suppress(*_UNAVAILABLE), script.work_guard.only_for_types():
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
        if self._required:
            return {}
        scope = self.script.scope_around(self.function)
        known = {}
        for name, node in self.function.defaults.items():
            with contextlib.suppress(*_UNAVAILABLE):
                known[name] = Given(abstract(scope.evaluate(node), ()), "default")
        return known

    def _receiver(self, known: dict[str, Given]) -> dict[str, Given]:
        """`cls`, or a `self` if the class can be made from nothing."""
        function = self.function
        if (
            not (function.is_method and function.positional)
            or "staticmethod" in function.decorators
            or function.positional[0] in known
        ):
            return {}
        cls = self.script.class_of(function)
        if "classmethod" in function.decorators:
            return {function.positional[0]: Given(cls, "default")}
        if not self._request.may_guess:
            return {}
        with (
            contextlib.suppress(*_UNAVAILABLE),
            self.script.work_guard.refusing_work(function.node.args),
        ):
            return {function.positional[0]: Given(abstract(cls(), ()), "guess")}
        return {}

    def _as_passed(self, name: str, value: object) -> object:
        """Floats are traced. Integers are more often sizes, unless `jit` says otherwise."""
        if name in self.function.static:
            return value
        if {"jit", "pjit"} & set(self.function.decorators):
            return abstract(value, (float, complex, int, bool))
        return abstract(value)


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
