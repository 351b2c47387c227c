"""What watching needs to know of a jaxpr, worked out once, when it is compiled."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import CodeType

import jax
import numpy as np

from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.ir import decisions, stand_ins
from jaxscope.engine.ir.firings import Firing, firings
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.places import Place, locate
from jaxscope.engine.ir.program import EMPTY, Op, Program, is_inexact
from jaxscope.engine.ir.structure import Branch, Loop, structure
from jaxscope.engine.jax_internals import (
    callbacks,
    entries,
    jax_frames,
    jaxprs,
    pmaps,
    tap_primitives,
)
from jaxscope.engine.jax_internals.core import AbstractValue, ClosedJaxpr, Jaxpr, JaxprEqn
from jaxscope.engine.project import Project

Sites = frozenset[tuple[object, bool]]
"""The variables that a function observes, each with whether it is its gradient."""
ArrayType = tuple[tuple[int, ...] | None, np.dtype | None]

_MAX_CONSTANT_BYTES = 2**24
_FINITENESS_TESTS = {"isnan", "isfinite", "isinf", "is_finite", "_isinf"}


class JaxprFacts:
    """All of it follows from the jaxpr and how it was compiled, so none of it ever changes."""

    def __init__(
        self, jaxpr: ClosedJaxpr, name: str, donated: Sequence[bool], project: Project
    ) -> None:
        self.jaxpr, self._project = jaxpr, project
        body, _ = jaxprs.opened(jaxpr)
        eqns = list(jaxprs.walk(body))
        self._read_name(body, name)
        self._read_callbacks(body, eqns)
        self._read_results([var.aval for var in body.outvars])
        self._read_arguments(body, donated)
        self.may_decide = any(map(decisions.may_decide, eqns))
        self.has_sinks = self.calls_back or self.may_decide
        self.sites = self._find_sites(body, eqns)
        """Its signatures share them. A function that has any is sampled."""
        self.is_recorded = any(self.floats) or bool(self.donated or self.sites) or self.has_sinks
        self.has_gradients = any(is_gradient for _, is_gradient in self.sites)
        self.may_have_findings = self.has_gradients or self.may_decide or any(map(_indexes, eqns))
        """Whether its statistics are for more than the hints."""
        self.is_double_precision: bool = jax.config.jax_enable_x64  # type: ignore
        # XLA has its own copy of a NumPy array that was closed over, which may change later.
        self._constants = {
            id(constant): np.array(host)
            for constant in jaxprs.constants(jaxpr)
            if isinstance(host := jaxprs.unwrapped(constant), np.ndarray)
            and host.nbytes <= _MAX_CONSTANT_BYTES
        }

    def _read_name(self, body: Jaxpr, name: str) -> None:
        self.name, self.definition = name, body.debug_info.func_src_info or ""
        path, is_pmap = defined_at(body.debug_info)[0], pmaps.is_wrapper(body.debug_info)
        if is_pmap and (entry := entries.current()) and entry.kind == "pmap":
            self.name, self.definition = pmaps.name_and_definition(entry.function)
        self.is_named = self._project.owner(path) in ("user", "library") or is_pmap
        """Whether it is a function that someone jitted, and not one of JAX's own."""
        self.own_name = self.name if self.is_named else None
        self.is_finiteness_test = name in _FINITENESS_TESTS and not self.is_named

    def _read_callbacks(self, body: Jaxpr, eqns: list[JaxprEqn]) -> None:
        hosted = [eqn for eqn in eqns if eqn.primitive.name in callbacks.ALL]
        returning = [eqn for eqn in hosted if eqn.outvars]
        fired = list(firings(body)) if returning else []
        self.callbacks = _recordable(fired, self._project)
        """Equations whose results are kept, with how often a call fires each if that is fixed."""
        self.calls_back = any(_is_float(var.aval) for eqn in hosted for var in eqn.invars)
        # A callback in a branch is most often an assertion, which a healthy call never reaches.
        are_known = bool(fired) and {id(f.eqn) for f in fired} == set(map(id, returning))
        self.has_assertion = are_known and all(firing.is_in_branch for firing in fired)
        # What memory held before is other garbage the next time.
        has_garbage = any(eqn.primitive.name in EMPTY for eqn in body.eqns)
        self.is_replayable = (self.has_assertion or not returning) and not has_garbage

    def _read_results(self, avals: list[AbstractValue]) -> None:
        self.out_avals = avals
        self.out_bytes = list(map(_bytes, avals))
        self.total_out_bytes = sum(self.out_bytes)
        self.array_outputs = [i for i, aval in enumerate(avals) if _is_array(aval)]
        self.floats = list(map(_is_float, avals))

    def _read_arguments(self, body: Jaxpr, donated: Sequence[bool]) -> None:
        self.arity = len(body.invars)
        tapes = [stand_ins.tape_type(var.aval) for eqn, _ in self.callbacks for var in eqn.outvars]
        self.in_avals: list[AbstractValue] = [*(var.aval for var in body.invars), *tapes]
        """After its own arguments come tapes, of what its callbacks returned."""
        self.total_in_bytes = sum(map(_bytes, self.in_avals))
        self.donated = [i for i, is_donated in enumerate(donated) if is_donated]
        self.donated_bytes = sum(_bytes(self.in_avals[i]) for i in self.donated)
        self.donated_types = {type_of(self.in_avals[i]) for i in self.donated}
        both = set(map(type_of, self.in_avals)) & set(map(type_of, self.out_avals))
        self.outputs_like_inputs = {i for i, x in enumerate(self.out_avals) if type_of(x) in both}
        self.inputs_like_outputs = {i for i, x in enumerate(self.in_avals) if type_of(x) in both}

    def _find_sites(self, body: Jaxpr, eqns: list[JaxprEqn]) -> Sites:
        sites = frozenset(
            (tap.binding.variable, bool(eqn.params["transposition"]))
            for eqn in eqns
            if eqn.primitive is tap_primitives.observe_p
            for tap in eqn.params["taps"]
        )
        if sites or not self.may_decide:
            return sites
        # With no variables, it is sampled all the same, for a NaN that may decide something.
        if self.is_named:
            return frozenset([(self.definition, False)])
        is_control_flow = any(
            eqn.primitive.name == self.name and isinstance(structure(eqn), Loop | Branch)
            for eqn in body.eqns
        )
        return frozenset([(id(self), False)]) if is_control_flow else sites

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

    def output_path(self, index: int) -> str | None:
        info = jaxprs.opened(self.jaxpr)[0].debug_info
        paths = getattr(info, "result_paths", None)
        path = paths[index] if isinstance(paths, tuple) and index < len(paths) else ""
        # Equinox's `filter_jit` returns the function's own result second.
        if any(
            name.startswith(("dynamic_donate[", "dynamic_nodonate["))
            for name in info.arg_names or ()
        ):
            path = path.replace("result[1]", "result", 1)
        if (match := re.match(r"result\[(\d)\](\[\d+\]|\['\w+'\])?", path)) and self._under_nnx:
            # `nnx.jit` returns the modules among its arguments and its keywords, then the result.
            kind, key = match[1], (match[2] or "").strip("[']")
            names = self._under_nnx.co_varnames[: self._under_nnx.co_argcount]
            arguments = {str(position): name for position, name in enumerate(names)}
            return (
                f"result{path[9:]}" if kind == "2" else key if kind == "1" else arguments.get(key)
            )
        return path or None

    @cached_property
    def _under_nnx(self) -> CodeType | None:
        """The function's code, if it is `nnx.jit` that traced it."""
        for eqn in jaxprs.opened(self.jaxpr)[0].eqns:
            codes = [code for code, _ in jax_frames.traced_frames(eqn.source_info.traceback)]
            outer = [c for c in codes if self._project.owner(c.co_filename) in ("user", "library")]
            if len(outer) > 1:
                is_flax = Path(outer[-1].co_filename).match("flax/nnx/transforms/compilation.py")
                return outer[-2] if is_flax and outer[-2].co_name == self.name else None
        return None

    def matching_argument(self, index: int) -> str | None:
        """`params['w']` for `result[1]['w']`, if no other argument has such a type and path."""
        path, kind = self.output_path(index) or "", type_of(self.out_avals[index])
        names = [
            var.name
            for var in self.program.inputs
            if var.name and type_of(var.aval) == kind
            if (tail := re.sub(r"^\w+", "", var.name))
            and path.endswith(tail)
            and not re.fullmatch(r"(\[\d+\])+", tail)
        ]
        return names[0] if len(names) == 1 else None


def type_of(aval: object) -> ArrayType:
    """A token has neither."""
    return getattr(aval, "shape", None), getattr(aval, "dtype", None)


def _indexes(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(("gather", "scatter", "dynamic_"))


def _is_float(aval: AbstractValue) -> bool:
    return hasattr(aval, "dtype") and is_inexact(aval)


def _is_array(aval: AbstractValue) -> bool:
    _, dtype = type_of(aval)
    return dtype is not None and dtype != jax.dtypes.float0


def _bytes(aval: AbstractValue) -> int:
    shape, dtype = type_of(aval)
    # An exported function may have symbolic dimensions.
    if shape is None or dtype is None or not all(isinstance(n, int | np.integer) for n in shape):
        return 0
    return math.prod(shape) * dtype.itemsize


def _is_users(place: Place, project: Project) -> bool:
    location = locate(place, None, project)
    in_routine = any(part in file for file in location.jax_files for part in ("/random", "/scipy/"))
    return bool(location.span) and not location.library and not in_routine


def _recordable(fired: list[Firing], project: Project) -> list[tuple[JaxprEqn, int | None]]:
    """A library's callback in a branch is an assertion, which does not return."""
    alike: dict[int, list[Firing]] = {}
    for firing in fired:
        alike.setdefault(id(firing.eqn.params["callback"]), []).append(firing)
    found = []
    for eqns, times, in_branch, unordered in (zip(*each) for each in alike.values()):
        is_assertion = any(in_branch) and not _is_users(Place.of(eqns[0].source_info), project)
        types = {tuple(type_of(var.aval) for var in eqn.outvars) for eqn in eqns}
        if not is_assertion and not any(unordered) and len(types) == 1:
            found.append((eqns[0], None if None in times else sum(times)))
    return found
