"""`large-constant`: A large array is baked into a compiled program."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxscope.engine.checks.base import Check
from jaxscope.engine.checks.call_sites import as_written, unwrap
from jaxscope.engine.checks.reaching import reach
from jaxscope.engine.ir.places import Place, locate, stack_of
from jaxscope.engine.ir.program import shaped
from jaxscope.engine.ir.structure import bodies
from jaxscope.engine.jax_internals import entries, jaxprs, marks
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.jax_internals.core import Jaxpr, Var
from jaxscope.engine.taps import removal
from jaxscope.model.findings import Finding, Related, Span
from jaxscope.model.spelling import spell_bytes, spell_type
from jaxscope.source.stores import binding_of

LARGE_BYTES = 4_000_000
_SMALL_BYTES = 10_000
"""Arrays above this add up, when one variable holds them, as a model's weights do."""


@dataclass
class _Constant:
    array: Any
    aval: Any
    size: int
    used_at: Place


class LargeConstant(Check, entries.EntryListener):
    urgency = 1
    feature = "looking for large constants"

    def start(self) -> None:
        entries.listen(self)

    def after_trace(self, entry: entries.DispatchEntry) -> None:
        # What is only lowered may be for export, where the weights are meant to be built in.
        if entry.jaxpr is None or not entry.is_call:
            return
        if sum(map(_size, jaxprs.constants(entry.jaxpr))) < LARGE_BYTES:
            return
        constants = {id(c.array): c for c in _used(removal.strip(entry.jaxpr), None, set())}
        call = as_written(entry, self.project)
        roots = [("", call.function), *call.arguments()]
        arrays = list(reach(roots, _is_candidate, self.project))
        groups: dict[str | int, list[tuple[str, _Constant]]] = {}
        for constant in constants.values():
            path = _path_of(constant.array, arrays)
            groups.setdefault(_variable(path) or id(constant), []).append((path, constant))
        function = unwrap(call.function)[0]
        for held in groups.values():
            is_large = sum(constant.size for _, constant in held) >= LARGE_BYTES
            if is_large and (finding := self._explain(held, function)):
                self.report(replace(finding, moment=self.context.compilations.next_call(entry)))

    def _explain(self, held: list[tuple[str, _Constant]], function: Any) -> Finding | None:
        path, largest = max(held, key=lambda item: item[1].size)
        variable = _variable(path)
        location = locate(largest.used_at, None, self.project)
        if location.span is None or (location.library and not path):
            return None
        size = spell_bytes(sum(constant.size for _, constant in held))
        kind = spell_type(largest.aval.dtype.name, largest.aval.shape)
        if len(held) > 1:
            what = f"`{variable}` ({len(held)} arrays, {size})"
        else:
            what = f"`{path}` ({kind}, {size})" if path else f"an array ({kind}, {size})"
        advice = (
            f"Pass `{variable}` as an argument."
            if path
            else "Pass it as an argument, or build it with `jax.numpy` inside the function."
        )
        name = function.__name__ if function else "<lambda>"
        program = "the compiled program" if name == "<lambda>" else f"the compiled `{name}`"
        bound = path and binding_of(
            self.project.text(location.span.file), variable, location.span.line
        )
        return Finding(
            "large-constant",
            "warning",
            location.span,
            f"{what} is baked into {program} as a constant",
            label=f"{size} compiled in",
            notes=("each compilation copies it, and XLA may spend long folding work on it",),
            help=advice,
            stack=stack_of(largest.used_at, Place.of(marks.current_source()), self.project),
            related=(Related(Span(location.span.file, bound), f"`{variable}` is set here"),)
            if bound
            else (),
        )


def _variable(path: str) -> str:
    found = re.match(r"(self\.)?\w+", path)
    return found[0] if found else ""


def _size(array: Any) -> int:
    """What is stored: an array that is only broadcast is compiled in as its few elements."""
    if type(array) is ArrayImpl:
        return array.nbytes
    array = _on_host(array)
    if array is None:
        return 0
    return array.itemsize * math.prod(n for n, step in zip(array.shape, array.strides) if step)


def _on_host(array: Any) -> np.ndarray | None:
    inner = jaxprs.unwrapped(array)
    return inner if issubclass(type(inner), np.ndarray) else None


def _is_candidate(value: Any) -> bool:
    return type(value) is ArrayImpl or issubclass(type(value), np.ndarray)


def _used(jaxpr: Jaxpr, around: Place | None, seen: set[int]) -> Iterator[_Constant]:
    body, consts = jaxprs.opened(jaxpr)
    if id(body) in seen:
        return
    seen.add(id(body))
    for variable, array in zip(body.constvars, consts):
        if _size(array) >= _SMALL_BYTES and (place := _first_use(body, variable, around)):
            size = min(_size(array), variable.aval.size * variable.aval.dtype.itemsize)
            yield _Constant(array, variable.aval, size, place)
    for eqn in body.eqns:
        for nested, _ in bodies(eqn):
            yield from _used(nested, Place.of(eqn.source_info, around), seen)


def _first_use(body: Jaxpr, variable: Var, around: Place | None) -> Place | None:
    """Inside the loop or the function that it is handed to, if it is."""
    eqn = next((eqn for eqn in body.eqns if any(v is variable for v in eqn.invars)), None)
    if eqn is None:
        return None
    place, shape = Place.of(eqn.source_info, around), shaped(variable).shape
    for nested, operands in bodies(eqn):
        inner = jaxprs.opened(nested)[0]
        for taken, position in zip(inner.invars, operands):
            # What a loop or a map takes in parts is used by that loop or map itself.
            is_whole = eqn.invars[position] is variable and shaped(taken).shape == shape
            if is_whole and (found := _first_use(inner, taken, place)):
                return found
    return place


def _path_of(constant: Any, arrays: list[tuple[str, Any]]) -> str:
    """JAX may have made a view of a NumPy array, or a copy in single precision."""
    host = _on_host(constant)
    for path, array in arrays:
        if array is constant or array is host:
            return path
    on_host = [(path, a) for path, a in arrays if issubclass(type(a), np.ndarray)]
    for path, array in on_host if host is not None else ():
        if np.may_share_memory(array, host) or _looks_cast(array, host):
            return path
    return ""


def _looks_cast(original: np.ndarray, cast: Any) -> bool:
    if original.shape != cast.shape or original.dtype.kind not in "fiuc":
        return False
    sample = np.linspace(0, original.size - 1, 257, dtype=int)
    with np.errstate(all="ignore"):
        values = np.asarray(original).flat[sample]
        values = values.astype(cast.dtype) if values.dtype.kind == cast.dtype.kind else None
    return values is not None and values.tobytes() == np.asarray(cast).flat[sample].tobytes()
