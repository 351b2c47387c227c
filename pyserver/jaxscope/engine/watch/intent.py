"""Whether a non-finite value that came out is a fault, or most likely meant."""

import math
import re
import weakref
from functools import lru_cache

import numpy as np

from jaxscope.engine.ir.places import Place, locate, phase_of
from jaxscope.engine.jax_internals import callbacks
from jaxscope.engine.jax_internals.core import SourceInfo
from jaxscope.engine.nans.origins import Trail
from jaxscope.engine.project import Project
from jaxscope.engine.watch.jaxpr_facts import type_of
from jaxscope.engine.watch.records import Function, HostRead, Slot, Taint
from jaxscope.model.findings import Span
from jaxscope.source import uses

_MAX_METRIC_BYTES = 2**14
_KEY = re.compile(r"\['([^']*)'\]|\.(\w+)")
_UNREAD = "the program never looks at it"

_passed_over: weakref.WeakKeyDictionary[Taint, tuple[HostRead, str | None]]
_passed_over = weakref.WeakKeyDictionary()
"""An answer holds until the program reads the result again."""


def matters_unread(slot: Slot, trail: Trail, at_exit: bool, project: Project) -> bool:
    """Whether a result that the program never looked at is worth telling of all the same."""
    taint = slot.taint
    assert taint and trail.birth.op
    phase = phase_of(taint.call.source.name_stack.stack, "")
    if phase.differentiated and phase.pass_ != "backward":
        return False  # A residual, or a value that `grad` throws away.
    if trail.pass_ == "backward" or not taint.is_call_used:
        return True
    if trail.pass_ == "tangent" and not taint.is_state:
        return False  # A residual, inside a pullback that was returned.
    location = locate(trail.birth.op.place, trail.birth.call.caller, project)
    is_alive = at_exit and slot.ref is not None
    return location.inside_call and (
        is_alive or (taint.is_state and trail.nan and trail.birth.kind != "data")
    )


def excuse(slot: Slot, trail: Trail, project: Project) -> str | None:
    """Why it is no error."""
    taint, birth = slot.taint, trail.birth
    assert taint and birth.op
    if trail.pass_ == "forward" and (found := passed_over(slot, project)):
        return found
    if slot.function.sinks:
        is_marker = birth.kind == "data" and slot.function.sinks[slot.index].operand is not None
        is_own = birth.parent and birth.parent.name is None
        return _OWN if is_marker and is_own else None
    shape = type_of(slot.function.out_avals[slot.index])[0] or ()
    if birth.kind == "data" and birth.parent and trail.pass_ == "forward" and not taint.is_state:
        if slot.reading.is_tested and not slot.reading.is_read and shape:
            return "the program tests for it, and may well handle it"
        if birth.parent.name is None and taint.nans < math.prod(shape):
            return _OWN
    if birth.kind != "computed" or birth.dtype != np.float16 or np.isnan(birth.results).any():
        return None
    is_backward = phase_of(birth.call.stack + birth.op.place.full_stack, "").pass_ == "backward"
    is_skipped = slot.reading.is_tested or taint.is_beside_state
    if is_backward and is_skipped:
        return "the program goes on without this gradient, as dynamic loss scaling does"
    return None


_OWN = "the program wrote this NaN itself, most likely to mark a missing value"


def passed_over(slot: Slot, project: Project) -> str | None:
    """Why, if the program only hands it to `np.nanmean` or its kin, or leaves it in a dict."""
    taint, reading = slot.taint, slot.reading
    assert taint
    known = _passed_over.get(taint)
    if known is None or known[0] != reading:
        known = _passed_over[taint] = reading, _ask_source(slot, taint, reading, project)
    return known[1]


def _ask_source(slot: Slot, taint: Taint, reading: HostRead, project: Project) -> str | None:
    function = slot.function
    if taint.is_state or reading.is_tested:
        return None
    caller = locate(Place.of(taint.call.source), None, project)
    if function.sinks:
        return _at_sink(slot, project)
    path = function.output_path(slot.index) or ""
    others = frozenset(_keys(function) - {a or b for a, b in _KEY.findall(path)})
    if reading.is_read:
        places = [place and (project.span(*place), place[0].co_name) for place in reading.places]
        found = [p and _of_operand(project.text(p[0].file), *p, others) for p in places]
        return _spell(found[0]) if taint.nans and found and all(found) else None
    is_small = slot.nbytes <= _MAX_METRIC_BYTES
    if function.is_named and _KEY.search(path) and is_small:
        return None if function.matching_argument(slot.index) else _UNREAD
    if caller.span and caller.function and not caller.library:
        position = re.match(r"result\[(\d+)\]", path)
        text, number = project.text(caller.span.file), position and int(position[1])
        found = uses.of_result(text, caller.span, caller.function, set(others), number)
        return _spell(found) if found and (found.skipped_by or is_small) else None
    return None


def _at_sink(slot: Slot, project: Project) -> str | None:
    op, operand = slot.function.sinks[slot.index]
    own = locate(op.place, None, project)
    if operand is None or not (own.span and own.function):
        return None
    keys = callbacks.keys_of_operands(op.params)
    others = frozenset(set().union(*keys) - keys[operand] if len(keys) == len(op.inputs) else ())
    return _spell(_of_operand(project.text(own.span.file), own.span, own.function, others))


def is_masked_later(call_source: SourceInfo, project: Project) -> bool:
    """For an eager decision, whose consequences are in later calls."""
    caller = locate(Place.of(call_source), None, project)
    if caller.library or not (caller.span and caller.function):
        return True
    return uses.is_masked_later(project.text(caller.span.file), caller.span, caller.function)


@lru_cache(256)
def _of_operand(text: str, span: Span, function: str, others: frozenset[str]) -> uses.Uses | None:
    return uses.of_operand(text, span, function, set(others))


def _keys(function: Function) -> set[str]:
    paths = (function.output_path(index) or "" for index in range(len(function.out_avals)))
    return {a or b for path in paths for a, b in _KEY.findall(path)}


def _spell(found: uses.Uses | None) -> str | None:
    if found and found.skipped_by:
        return f"the program only hands it to {found.skipped_by}"
    return _UNREAD if found else None
