"""What a run keeps of the functions that it compiles: their lines, their HLO and their mesh."""

import collections
import itertools
import os
from dataclasses import replace

from jaxscope.engine import guard
from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.hover import meshes
from jaxscope.engine.hover.equations import AnnotatedJaxpr, Equation, EquationReader
from jaxscope.engine.hover.profiling import profile
from jaxscope.engine.jax_internals import compilations, jax_frames, jaxprs, marks
from jaxscope.engine.jax_internals.compilations import FEATURE, Compilation
from jaxscope.engine.project import Project
from jaxscope.model.packing import pack
from jaxscope.model.programs import Program

MAX_PROGRAMS = 40
MAX_VARIANTS = 4
"""Of one function, which a program that recompiles at every step would otherwise multiply."""
MAX_ROWS = 20_000
MAX_HLO_CHARACTERS = 4 * 2**20
"""In all, once compressed."""


class Programs:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._pending: collections.deque[Compilation] = collections.deque()
        self._programs: list[Program] = []
        self._variants: collections.Counter[tuple[str, str]] = collections.Counter()
        self._rows_left, self._hlo_left = MAX_ROWS, MAX_HLO_CHARACTERS
        project.on_reload.append(self._forget)

    def _forget(self, file: str) -> None:
        self._programs = [p for p in self._programs if all(w.file != file for w in p.profile.work)]
        self._variants.clear()

    def start(self) -> None:
        with guard.guarded(FEATURE):
            compilations.install(self._pending.append)

    def listed(self) -> tuple[Program, ...]:
        return tuple(self._programs)

    def digest(self) -> bool:
        """Describe what was compiled, off the program's thread. True if there is news."""
        before = len(self._programs)
        while self._pending:
            with guard.guarded(FEATURE):
                self._add(self._pending.popleft())
        return len(self._programs) > before

    def _add(self, compilation: Compilation) -> None:
        info = jaxprs.opened(compilation.jaxpr)[0].debug_info
        key = compilation.name, info.func_src_info or ""
        if len(self._programs) >= MAX_PROGRAMS or self._variants[key] >= MAX_VARIANTS:
            return
        top = EquationReader(self._users_file).read(
            compilation.jaxpr, compilation.name, compilation.caller_stack
        )
        if not any(equation.lines for equation in top.walk()):
            return
        self._variants[key] += 1
        lines = profile(top, self._project.text)
        if len(lines.work) > self._rows_left:
            lines = replace(lines, work=tuple(work for work in lines.work if work.is_own))
        if len(lines.work) > self._rows_left:
            return
        self._rows_left -= len(lines.work)
        filename, line = defined_at(info)
        file = self._users_file(filename)
        layout = meshes.layout_of(
            info.arg_names or (), compilation.shardings, compilation.ambient_mesh
        )
        self._programs.append(
            Program(
                compilation.name,
                file,
                line if file else None,
                _is_gradient(top),
                compilation.platform,
                layout,
                lines,
                self._hlo(compilation),
            )
        )

    def _hlo(self, compilation: Compilation) -> str | None:
        packed = pack(text) if self._hlo_left > 0 and (text := compilation.hlo()) else None
        if packed is None or len(packed) > self._hlo_left:
            return None
        self._hlo_left -= len(packed)
        return packed

    def _users_file(self, filename: str) -> str | None:
        return self._project.display(filename) if self._project.owner(filename) == "user" else None


def _is_gradient(top: AnnotatedJaxpr) -> bool:
    """Whether `grad` was applied to the function, as against called by it."""
    backward = [equation for equation in top.equations if equation.backward]
    users = [equation for equation in top.equations if equation.own_lines]
    if not backward or not all(e.differentiated or e.backward for e in users):
        return False
    return not any(_calls_grad(equation) for equation in users[:1])


def _calls_grad(equation: Equation) -> bool:
    """Whether the outermost of the user's frames lies outside JAX's differentiation."""
    frames = [code for code, _ in marks.frames(equation.eqn.source_info.traceback)]
    outermost = os.path.basename(equation.own_lines[-1][0])
    outside = itertools.takewhile(lambda c: not c.co_filename.endswith(outermost), reversed(frames))
    return not any(code in jax_frames.DIFFERENTIATION for code in outside)
