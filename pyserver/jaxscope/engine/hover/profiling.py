"""A jaxpr's equations, summed up by source line."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from jaxscope.engine.hover import costs, flags
from jaxscope.engine.hover.equations import MAX_EQUATIONS, AnnotatedJaxpr, Equation
from jaxscope.engine.ir.structure import Branch, Loop, Map
from jaxscope.engine.jax_internals.core import (
    AbstractValue,
    Literal,
)
from jaxscope.model.programs import Profile, Saved, Work
from jaxscope.source.listings import Line

_MAX_TYPES = 4


@dataclass
class _LineTotals:
    primitives: Counter[str] = field(default_factory=Counter)
    avals: list[AbstractValue] = field(default_factory=list)
    flops: int = 0
    bytes: int = 0
    is_partial: bool = False


def profile(top: AnnotatedJaxpr, text_of: Callable[[str], str]) -> Profile:
    tallies: dict[tuple[Line, str, bool, bool], _LineTotals] = defaultdict(_LineTotals)
    count = total_flops = total_bytes = 0
    caveats: dict[str, None] = {}
    uncounted: set[str] = set()
    for equation in top.walk():
        count += 1
        eqn, flops, moved = equation.eqn, 0, 0
        if caveat := _caveat(equation):
            caveats[caveat] = None
        if not equation.bodies:
            if (once := costs.flops_of(eqn)) is None:
                uncounted.add(equation.name)
            flops, moved = (once or 0) * equation.repeats, costs.bytes_of(eqn) * equation.repeats
        total_flops, total_bytes = total_flops + flops, total_bytes + moved
        if equation.bodies and not isinstance(equation.structure, Loop | Branch):
            continue
        for depth, line in enumerate(dict.fromkeys(equation.lines)):
            tally = tallies[line, equation.stack, equation.backward, depth == 0]
            tally.primitives[equation.name] += 1
            tally.avals += [v.aval for v in eqn.outvars]
            tally.flops, tally.bytes = tally.flops + flops, tally.bytes + moved
            tally.is_partial |= equation.name in uncounted
    if uncounted:
        caveats[f"FLOPs leave out `{'`, `'.join(sorted(uncounted))}`."] = None
    if count >= MAX_EQUATIONS:
        caveats[f"Only the first {MAX_EQUATIONS:,} equations are counted."] = None
    work = tuple(
        Work(
            *line,
            stack,
            backward,
            is_own,
            dict(t.primitives),
            _types(t.avals),
            t.flops,
            t.bytes,
            t.is_partial,
        )
        for (line, stack, backward, is_own), t in tallies.items()
    )
    found = (*flags.promotions(top, text_of), *flags.unrolled_loops(top, text_of))
    return Profile(work, _saved(top), found, count, total_flops, total_bytes, tuple(caveats))


def spell_aval(aval: AbstractValue) -> str:
    """With its sharding, where the type has one."""
    return aval.str_short(short_dtypes=True).replace("~", "")


def _caveat(equation: Equation) -> str | None:
    match equation.structure:
        case Loop(length=None):
            return "A `while_loop` counts as one iteration."
        case Branch():
            return "Every branch of a `cond` is counted."
        case Map():
            return f"Work inside `{equation.name.removeprefix('xla_')}` is counted for one device."
        case _:
            return None


def _types(avals: list[AbstractValue]) -> tuple[str, ...]:
    latest = list(dict.fromkeys(reversed(avals[-50:])))[:_MAX_TYPES]
    return tuple(dict.fromkeys(map(spell_aval, reversed(latest))))


def _saved(top: AnnotatedJaxpr) -> tuple[Saved, ...]:
    kept: dict[tuple[Line, bool], list[AbstractValue]] = defaultdict(list)
    for body in top.bodies():
        for producer, aval in _residuals(body):
            for depth, line in enumerate(dict.fromkeys(producer.lines)):
                kept[line, depth == 0].append(aval)
    return tuple(
        Saved(*line, is_own, sum(map(costs.size_in_bytes, avals)), _types(avals))
        for (line, is_own), avals in kept.items()
    )


def _residuals(body: AnnotatedJaxpr) -> Iterator[tuple[Equation, AbstractValue]]:
    """The values that the forward pass makes and the backward pass reads."""
    read = {id(v) for e in body.equations if e.backward for v in e.eqn.invars}
    for equation in body.equations if read else ():
        if equation.differentiated and not equation.backward:
            for index, variable in enumerate(equation.eqn.outvars):
                if id(variable) in read:
                    yield _producer(equation, index), variable.aval


def _producer(equation: Equation, index: int) -> Equation:
    """Looks into a call or a loop for the equation behind one of its results."""
    found = [equation]
    for body in equation.bodies:
        results = body.jaxpr.outvars
        if len(results) != len(equation.eqn.outvars) or isinstance(results[index], Literal):
            continue
        found += [
            _producer(inner, position)
            for inner in body.equations
            for position, variable in enumerate(inner.eqn.outvars)
            if variable is results[index]
        ]
    # The other branches of a `cond` only pad with zeros, and have no line of their own.
    return max(found, key=lambda candidate: len(candidate.lines))
