"""Whether one line's compilations are too many, and what to tell the user."""

import types
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxscope.engine.checks.retrace.cache_keys import (
    ArrayKey,
    CacheKey,
    Change,
    ChangeKind,
    StaticKey,
)
from jaxscope.engine.code_lines import line_at
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.project import Project
from jaxscope.model.findings import Finding, Moment, Related, Span
from jaxscope.model.spelling import spell_count, spell_number
from jaxscope.source.statements import Loop, Statement, is_test_file

MIN_VARIANTS = 4
"""A smaller last batch, or a flag for training and testing, makes fewer."""
ALWAYS_TOO_MANY = 10
WELL_USED_CALLS = 50
"""Fewer than `ALWAYS_TOO_MANY` compilations are excused by this many calls for each."""
_MAX_CAUSES = 64
_MAX_SHOWN = 4

_ORDER: tuple[ChangeKind, ...] = (
    "function",
    "shape",
    "value",
    "structure",
    "object",
    "type",
    "sharding",
)
_ADVICE: dict[ChangeKind, str] = {
    "function": "Define that function once, outside the loop, and pass what varies as an array.",
    "shape": "Pad it to one size, or to a few, and mask the padding.",
    "value": "Pass it as an array that is traced, or keep it to a few values.",
    "structure": "Keep the pytree's structure the same: stack a growing list into one array.",
    "object": "Make the object once, or give its class `__eq__` and `__hash__`.",
    "type": "Give it the same type in every call, as with `jnp.asarray(x, jnp.float32)`.",
    "sharding": "Put it on the same devices before each call, with `jax.device_put`.",
}
_REMADE = ("function", "object")
_ITSELF = ""
"""The name of the change that the jitted function is itself a new one."""


@dataclass
class _Cause:
    """The changes of one argument."""

    first: Change
    variants: set[ArrayKey | StaticKey]
    texts: list[str]
    is_fed_back: bool
    """Whether the new argument was a result of the first call."""
    is_only_type: bool
    """Whether nothing but types changed with it."""


@dataclass(eq=False)
class Recompilations:
    """One function's compilations from one of the user's lines."""

    name: str
    frames: list[marks.Frame]
    """The user's, innermost first, as far out as all of the calls have them in common."""
    counter: list[int] | None
    """Of the function's calls. Eager loops have none."""
    is_in_test: bool
    definition: Span | None = None
    made_at: marks.Frame | None = None
    latest_call: object = None
    repeated_by: Sequence[marks.Frame] = ()
    repeated_in: int | None = None
    """All of the user's frames at the second compilation, and the number of that call."""
    compilations: int = 0
    seconds: float = 0.0
    """Of all but the first."""
    unexplained: int = 0
    causes: dict[tuple[str, ChangeKind], _Cause] = field(default_factory=dict)
    _key: CacheKey | None = None
    _latest_lines: Sequence[Any] = ()
    _has_moved: bool = False
    """Whether the latest call came by other lines than the one before."""
    _calls_before: int = 0
    _functions: Sequence[Any] = ()
    _results: Sequence[Any] = ()

    @property
    def calls(self) -> int:
        return max(self.counter[0] - self._calls_before if self.counter else 0, self.compilations)

    @property
    def is_suspect(self) -> bool:
        return self.compilations >= MIN_VARIANTS or any(
            c.is_only_type for c in self.causes.values()
        )

    def keep_frames_shared_with(self, frames: Sequence[marks.Frame]) -> None:
        lines = list(map(_line, frames))
        if self.compilations < 2:
            self.repeated_by = frames
        self._has_moved, self._latest_lines = lines != self._latest_lines, lines
        pairs = enumerate(zip(self.frames, lines))
        differing = (n for n, (old, new) in pairs if _line(old) != new)
        self.frames = self.frames[: next(differing, len(frames))]

    def continue_from(self, other: "Recompilations", key: CacheKey) -> None:
        """Take over a first call from another line, if this call flips the type of its result."""
        if self.compilations or other.compilations != 1 or other._key is None:
            return
        changes, returned = key.changes_since(other._key), other._returned()
        if changes and all(
            c.kind == "type" and key.arrays.get(c.name) in returned for c in changes
        ):
            self.compilations, self._calls_before = 1, other._calls_before
            self._key, self._functions, self._results = other._key, other._functions, other._results

    def _returned(self) -> set[int]:
        return {id(result()) for result in self._results if result}

    def add(self, key: CacheKey, functions: Sequence[Any], seconds: float, results: Any) -> None:
        self.compilations += 1
        if self._key is None:
            self._calls_before = max(self.counter[0] - 1, 0) if self.counter else 0
        else:
            self.seconds += seconds
            if self.compilations == 2 and self.counter:
                self.repeated_in = max(self.counter[0], 2)
            changes = key.changes_since(self._key)
            if any(old and old() != new for old, new in zip(self._functions, functions)):
                old, new = (StaticKey("function", "", self.compilations - n) for n in (1, 0))
                changes = [Change(_ITSELF, "function", old, new)]
            self.unexplained += not changes
            returned = self._returned()
            is_only_type = all(change.kind in ("type", "sharding") for change in changes)
            is_only_type &= key.default_float == self._key.default_float
            for change in changes:
                is_fed_back = key.arrays.get(change.name) in returned
                # `train(small)` and then `train(large)` is no fault of the loop inside.
                if is_fed_back or change.kind in _REMADE or not self._has_moved:
                    self._note(change, is_fed_back, is_only_type)
        self._key, self._functions = key, [_weakly(function) for function in functions]
        is_first = self.compilations == 1
        self._results = [_weakly(leaf) for leaf in jax.tree.leaves(results)] if is_first else ()

    def _note(self, change: Change, is_fed_back: bool, is_only_type: bool) -> None:
        before, after = change.texts
        if len(self.causes) < _MAX_CAUSES:
            is_flip = is_only_type and change.kind == "type"
            cause = _Cause(change, {change.before}, [before], is_fed_back, is_flip)
            self.causes.setdefault((change.name, change.kind), cause)
        cause = self.causes.get((change.name, change.kind))
        if cause and len(cause.variants) < _MAX_CAUSES:
            cause.variants.add(change.after)
            cause.texts.append(after)


def _line(frame: marks.Frame) -> tuple[Any, int]:
    code, offset = frame
    return code, line_at(code, offset)


def _weakly(value: Any) -> Any:
    try:
        return (weakref.WeakMethod if isinstance(value, types.MethodType) else weakref.ref)(value)
    except TypeError:
        return None


def _is_flip(cause: _Cause, loop: Loop | None) -> bool:
    """Whether a type changed with nobody's choosing, and that alone made JAX compile again."""
    is_in_stream = loop is not None and not loop.is_over_types
    return cause.is_only_type and (cause.is_fed_back or is_in_stream)


def _is_bucketed(cause: _Cause) -> bool:
    """Sizes that are all powers of two, or of ten, were chosen to be few."""
    shapes = [variant.shape for variant in cause.variants if isinstance(variant, ArrayKey)]
    if cause.first.kind != "shape" or len(set(map(len, shapes))) != 1:
        return False
    sizes = {size for axis in zip(*shapes) if len(set(axis)) > 1 for size in axis}
    return any(sizes <= {base**power for power in range(40)} for base in (2, 10))


def explain(series: Recompilations, project: Project) -> Finding | None:
    """None if the compilations look chosen, or are paid for by the calls that use them."""
    spans = [project.span(*frame) for frame in series.frames]
    loops = (
        (span, loop)
        for span, (code, _) in zip(spans, series.frames)
        for loop in Statement.at(project.text(span.file), span, code.co_name).loops
    )
    around = next(loops, None)
    causes = sorted(series.causes.values(), key=lambda cause: _ORDER.index(cause.first.kind))
    causes = [c for c in causes if _counts(c, around, series.is_in_test)]
    is_wasteful = series.compilations >= ALWAYS_TOO_MANY or (
        series.calls < WELL_USED_CALLS * series.compilations
    )
    many = [c for c in causes if len(c.variants) >= MIN_VARIANTS and not _is_bucketed(c)]
    if many and is_wasteful:
        return _finding(series, spans[0], many, project)
    if flips := [cause for cause in causes if _is_flip(cause, around and around[1])]:
        return _finding(series, spans[0], flips, project)
    is_stepping = around and around[1].is_counted and not is_test_file(around[0].file)
    if series.unexplained + 1 >= MIN_VARIANTS and is_wasteful and is_stepping:
        return _finding(series, spans[0], [], project)
    return None


def _counts(cause: _Cause, around: tuple[Span, Loop] | None, is_in_test: bool) -> bool:
    """Tests try many cases on purpose, and so does a script that writes each call out."""
    if is_test_file(around[0].file) if around else is_in_test:
        return cause.first.name == _ITSELF and around is not None and around[1].is_counted
    if around is None or around[1].is_over_leaves:
        return cause.first.kind in _REMADE or cause.is_fed_back
    return True


def _finding(series: Recompilations, site: Span, causes: list[_Cause], project: Project) -> Finding:
    subject = "this lambda" if series.name == "<lambda>" else f"`{series.name}`"
    times = "twice" if series.compilations == 2 else f"{series.compilations:,} times"
    notes = [f"it had {spell_count(series.calls, 'call')}"] if series.counter else []
    reason, advice = _reason(series, causes[0] if causes else None)
    if causes and len(causes[0].texts) > 2 and len(set(causes[0].texts)) > 1:
        texts = causes[0].texts
        notes.append(f"`{causes[0].first.name}` was {_listed(texts)}")
    if len(causes) > 1:
        notes.append(f"{_listed([cause.first.name for cause in causes[1:]])} changed too")
    related = []
    is_remade = bool(causes) and causes[0].first.name == _ITSELF
    if is_remade and series.made_at and project.owner(series.made_at[0].co_filename) == "user":
        related.append(Related(project.span(*series.made_at), "a new function is compiled here"))
    elif series.definition:
        related.append(Related(series.definition, f"{subject} is defined here"))
    return Finding(
        "retrace",
        "warning",
        site,
        f"{subject} is compiled {times}: {reason}",
        label=f"{spell_number(series.seconds)} s lost",
        notes=tuple(notes),
        help=advice,
        moment=Moment(series.name, series.repeated_in) if series.repeated_in else None,
        stack=project.stack(series.repeated_by),
        related=tuple(
            place
            for place in related
            if (place.span.file, place.span.line) != (site.file, site.line)
        ),
    )


def _reason(series: Recompilations, cause: _Cause | None) -> tuple[str, str]:
    if series.counter is None and (cause is None or cause.first.kind == "function"):
        reason = "its body is a new function each time" if cause else "it is called outside `jit`"
        return reason, "Put the call in a function, and apply `jax.jit` to that once."
    if cause is None:
        advice = "Look for a changing setting or mesh, a cleared cache, or a wrapper made anew."
        return "no change shows in its arguments", advice
    name, kind = cause.first.name, cause.first.kind
    before, after = cause.first.texts
    if name == _ITSELF:
        advice = "Apply `jit` or `pmap` once, outside the loop, and pass what varies as arguments."
        return "it is a new function on each call, and JAX caches by identity", advice
    if kind in _REMADE:
        return f"`{name}` is a new {kind} on each call", _ADVICE[kind]
    what = {"value": "static value"}.get(kind, kind)
    if before == after:
        return f"the {what} of `{name}` changes", _ADVICE[kind]
    advice = _ADVICE[kind]
    if kind == "type" and "weak" in before + after:
        advice = f"A Python number has a weak type, which arithmetic may lose. {advice}"
    return f"a {what} changes, `{name}: {before} → {after}`", advice


def _listed(texts: Sequence[str]) -> str:
    shown = ", ".join(f"`{text}`" for text in texts[:_MAX_SHOWN])
    return shown + (" and others" if len(texts) > _MAX_SHOWN else "")
