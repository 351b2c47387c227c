"""A constant that was to keep an operand off a pole, and that the operand's dtype cannot hold."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.places import locate
from jaxscope.engine.ir.program import Atom, Const, Op
from jaxscope.engine.ir.upstream import upstream
from jaxscope.engine.nans import propagation
from jaxscope.engine.nans.explanation.diagnoses import Facts, spell
from jaxscope.engine.nans.origins import Birth
from jaxscope.engine.project import Project
from jaxscope.model.findings import Span
from jaxscope.source.epsilons import epsilons_in

_POLES = ("log", "log2", "log1p", "atanh", "erf_inv")
_GUARDS = ("add", "sub", "max", "min", "clamp")


@dataclass(frozen=True)
class LostEpsilon:
    span: Span
    fact: str
    help: str
    cause: str | None


def lost_epsilon(birth: Birth, facts: Facts, project: Project) -> LostEpsilon | None:
    assert birth.op
    if not facts.operands or not jnp.issubdtype(facts.dtype, np.floating):
        return None
    if not facts.divides_by_zero and (facts.primitive not in _POLES or facts.nan):
        return None
    operand = birth.op.inputs[facts.primitive == "div"]
    sources = (var.op for var in upstream([operand], birth.iterations, _keeps_elements))
    guards = [op for op in sources if op and op.name in _GUARDS and _constants(op)]
    # An eager operation has no ops before it, but its own expression may show them.
    is_eager = not facts.location.inside_call and not facts.location.library
    unnamed = None
    for op in (*guards, *[birth.op] * is_eager):
        location, dtype = locate(op.place, birth.call.caller, project), op.outputs[0].aval.dtype
        if location.span is None or not jnp.issubdtype(dtype, np.floating):
            continue
        for epsilon in epsilons_in(project.text(location.span.file), location.span):
            is_lost = epsilon.value != epsilon.base == _rounded(epsilon.value, dtype)
            if is_lost and (op is birth.op or epsilon.base in _constants(op, dtype)):
                return _told(location.span, f"`{epsilon.text}`", epsilon.base, dtype)
        # It was passed in, or is a library's default, and JAX kept only what it was rounded to.
        is_added = op.name == "add" and 0 in _constants(op, dtype)
        if is_added and _is_short(dtype) and not _sums(location.span, project):
            unnamed = unnamed or _told(location.span, "the constant added before it", 0, dtype)
    return unnamed


def _sums(span: Span, project: Project) -> bool:
    """Python's `sum` starts from a 0 that is no epsilon."""
    line = project.text(span.file).split("\n")[span.line - 1]
    return bool(
        re.match(r"sum\(" if span.column is not None else r".*(?<![.\w])sum\(", line[span.column :])
    )


def _keeps_elements(op: Op) -> bool:
    return op.name in propagation.ELEMENTWISE or op.name in propagation.KEEPS_ALL


def _constants(op: Op, dtype: Any = np.float64) -> list[float]:
    return [_rounded(value, dtype) for atom in op.inputs for value in _scalar(atom)]


def _scalar(atom: Atom) -> Iterator[Any]:
    if isinstance(atom, Const):
        if np.ndim(atom.value) == 0 and jnp.issubdtype(atom.aval.dtype, np.floating):
            yield atom.value
    elif atom.op and (
        atom.op.name == "convert_element_type" or atom.op.name in propagation.KEEPS_ALL
    ):
        yield from _scalar(atom.op.inputs[0])


def _rounded(value: Any, dtype: Any) -> float:
    with np.errstate(all="ignore"):
        return float(np.asarray(value, np.float64).astype(dtype))


def _is_short(dtype: Any) -> bool:
    """Whether the usual epsilons are out of its range."""
    return float(jnp.finfo(dtype).tiny) > 1e-8


def _told(span: Span, subject: str, base: float, dtype: Any) -> LostEpsilon:
    name, info = np.dtype(dtype).name, jnp.finfo(dtype)
    least = spell(float(info.eps) * abs(base) if base else info.tiny)
    wider = "float32" if info.bits < 32 else "float64"
    return LostEpsilon(
        span,
        f"{subject} is {spell(base)} in {name}",
        f"use an epsilon of at least {least}, which {name} can hold"
        + (f" beside {spell(base)}" if base else "")
        + (f", or compute this in {wider}" if info.bits < 64 else ""),
        "float16-range" if info.bits < 32 else None,
    )
