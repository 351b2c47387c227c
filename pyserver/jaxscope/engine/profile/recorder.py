"""The hooks of `jaxscope profile`. Nothing is checked, so that each step is as it would be."""

import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax

from jaxscope.engine import guard
from jaxscope.engine.capture.invocations import Invocations
from jaxscope.engine.checks.compilations import Compilations
from jaxscope.engine.ir import structure
from jaxscope.engine.jax_internals import (
    calls,
    compilations,
    entries,
    isolation,
    jaxprs,
    marks,
    profiling,
    trace_stack,
)
from jaxscope.engine.jax_internals.calls import Executable
from jaxscope.engine.jax_internals.core import Jaxpr
from jaxscope.engine.profile.equations import Equations
from jaxscope.engine.profile.windows import FEATURE, Windows
from jaxscope.engine.project import Project
from jaxscope.engine.taps import hooks
from jaxscope.engine.taps.tapper import Tapper
from jaxscope.engine.watch.records import Function

_LONG_LOOP = 500


class _StagingTapper(Tapper):
    """For the names of variables and layers. Taps would slow eager code, and are never lowered."""

    def enter(self, frame: FrameType) -> bool:
        return trace_stack.current_staging() is not None and super().enter(frame)


class Recorder:
    def __init__(self, project: Project) -> None:
        self._project, self._invocations = project, Invocations(project)
        self.equations, self.compilations = Equations(), Compilations(project)
        self.windows = Windows(project, lambda each: _has_long_loop(each.function.jaxpr))
        self.callables: dict[Function, Callable[..., object] | None] = {}
        """Of the functions that were profiled, which the program may let go of."""
        self.fed_back: dict[Function, set[int]] = {}
        """The arguments that were results of the call before."""
        self._results: dict[Function, list[weakref.ref[jax.Array]]] = {}
        self._latest: weakref.ref[Function] | None = None

    def install(self) -> None:
        # Its keys leave metadata out, so an executable from there would lead to no line.
        jax.config.update("jax_enable_compilation_cache", False)
        marks.hide_our_frames()
        isolation.install()
        self.equations.install()
        compilations.install(self._note_compilation)
        marks.install(structure.runs_jaxprs)
        hooks.install(_StagingTapper(self._project), lambda *_, **__: None)
        calls.install(self)
        entries.install()
        entries.listen(self._invocations)
        entries.listen(self.compilations)
        profiling.around_waits(self.windows.waiting)
        profiling.around_programs_trace(self.windows.before_theirs, self.windows.after_theirs)

    def _note_compilation(self, compilation: compilations.Compilation) -> None:
        function = self._latest and self._latest()
        is_users = function is not None and function.is_named
        self.windows.note_compilation(is_users, _has_long_loop(compilation.jaxpr))

    def new_function(self, jaxpr: Jaxpr, name: str, donated: Sequence[bool]) -> Function:
        function = Function(jaxpr, name, donated, self._project)
        function.template = self._invocations.template_of(jaxpr)
        self.compilations.count_calls_of(function)
        self._latest = weakref.ref(function)
        return function

    def after_call(
        self,
        executable: Executable,
        arguments: list[Any],
        results: Sequence[Any],
        *_: Any,
        **__: Any,
    ) -> None:
        if FEATURE in guard.failures:
            return
        function: Function = executable.function
        function.calls[0] += 1
        if function.is_named and self.windows.calls[executable] < 2:
            self._note_feedback(function, arguments, results)
        try:
            self.windows.after_call(executable, function.is_named, results)
        except Exception as error:
            guard.fail(FEATURE, error)

    def _note_feedback(
        self, function: Function, arguments: list[Any], results: Sequence[Any]
    ) -> None:
        earlier = {id(reference()) for reference in self._results.get(function, ())}
        self.fed_back[function] = {n for n, x in enumerate(arguments) if id(x) in earlier}
        self._results[function] = [weakref.ref(x) for x in results if type(x) is calls.ArrayImpl]
        self.callables[function] = function.template and function.template.function()

    def may_raise(self, function: Any) -> bool:
        return False

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    renamed = before_call = first_call = call_raised = _ignore


def _has_long_loop(jaxpr: Jaxpr, repeats: int = 1) -> bool:
    for eqn in jaxprs.opened(jaxpr)[0].eqns:
        kind = structure.structure(eqn)
        inner = repeats * (kind.length or _LONG_LOOP if isinstance(kind, structure.Loop) else 1)
        if inner >= _LONG_LOOP or any(_has_long_loop(body, inner) for body in jaxprs.nested(eqn)):
            return True
    return False
