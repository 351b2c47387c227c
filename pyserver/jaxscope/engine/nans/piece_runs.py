"""Running one piece of a program with tags beside its values: on the device, unless it is small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import (
    OBSERVATION,
    Atom,
    Op,
    Program,
    is_inexact,
    is_key,
    is_small,
    on_host,
)
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.nans import census as censuses
from jaxscope.engine.nans.cause import (
    ELEMENT_MASK,
    MAX_FOCUSED,
    OpRole,
    TagPropagator,
    TrailEvent,
    TrailKind,
    ValueTags,
    is_nan_trail,
)
from jaxscope.engine.nans.census import Census, Contains, Unfused
from jaxscope.engine.nans.pieces import Piece
from jaxscope.engine.nans.propagation import ELEMENT_BITS, NO_TAG

_TRAILS_OF_LARGE_RESULT = 4
# Compiling an op on its own costs as much as this many do together, and a program has a base cost.
_OPS_PER_SINGLE_OP, _OPS_PER_PROGRAM = 8, 24


@dataclass(frozen=True)
class InputTags:
    """An input's tags, in the piece's own numbering."""

    elements: dict[int, Any]
    tags: Any = None
    """Tags, or with `choices` positions in that."""
    choices: Any = None


@dataclass
class PieceResult:
    values: dict[Atom, Any]
    """It leaves out large outputs that were not wanted."""
    arguments: dict[Op, Any]
    """What `census.is_kept_argument` observes."""
    sites: Sequence[TrailEvent] = ()
    records: Sequence[dict[str, Any]] = ()
    kinds: dict[int, TrailKind] | None = None
    tags: dict[Atom, tuple[np.ndarray, Any]] | None = None
    """For an output: each element's tag and None, or else its first few and perhaps a byte for
    each element that says which."""


@dataclass(frozen=True)
class PieceRun:
    piece: Piece
    arguments: Sequence[Any]
    given: dict[Atom, InputTags]
    kinds: dict[int, TrailKind]
    role_of: Callable[[Op], OpRole]
    runner: Runner
    wants_masked: bool
    """Whether births count even if nothing of them comes out."""

    def in_numpy(self) -> PieceResult:
        program = self.piece.program
        values, hosts = self._all_values()
        census: Census = {}
        for atom, host in hosts.items():
            if is_inexact(host) and not np.isfinite(host).all():
                census[atom] = Contains.NAN | Contains.INF
        propagator = TagPropagator(np, self.kinds, self.role_of, census)
        with np.errstate(all="ignore"):
            for atom, given in self.given.items():
                propagator.enter(atom, hosts[atom], given.elements, given.tags)
            for op in filter(self._live(census).__contains__, program.ops):
                inputs = [hosts[x] if x in hosts else on_host(x.value) for x in op.inputs]  # type: ignore
                propagator.step(op, inputs, [hosts[var] for var in op.outputs])
        kept = (op for op in program.ops if censuses.is_kept_argument(op))
        seen = {op: hosts.get(x := op.inputs[0], getattr(x, "value", None)) for op in kept}
        marks = propagator.marks
        tags = {var: (marks[var].tags, None) for var in program.outputs if var in marks}
        return PieceResult(
            values, seen, propagator.sites, propagator.records, propagator.kinds, tags
        )

    def _all_values(self) -> tuple[dict[Atom, Any], dict[Atom, Any]]:
        """The outputs where the program has them, and every value on the host."""
        program, runner = self.piece.program, self.runner
        atoms: list[Atom] = [*program.inputs, *(var for op in program.ops for var in op.outputs)]
        everything = Program(program.inputs, program.ops, atoms)
        if runner.mesh is None and _repeats_itself(program):
            runner.permit()
            arguments = list(map(on_host, self.arguments))
            values = dict(zip(atoms, rewrite.rewrite(everything, arguments, _ToHost())[0]))
            return values, values

        def all_values(*arguments: Any) -> Any:
            found = dict(
                zip(atoms, rewrite.rewrite(everything, arguments, Unfused(), runner.mesh)[0])
            )
            numbers = [jax.random.key_data(x) if is_key(x) else x for x in found.values()]
            return [found[var] for var in program.outputs], numbers, None

        outputs, numbers, _ = runner.launch(
            program.compiled, "values", all_values, *self.arguments, is_brief=True
        )
        hosts = {a: jaxprs.as_argument(x, a.aval) for a, x in zip(atoms, numbers)}
        return dict(zip(program.outputs, outputs)), hosts

    def as_compiled(self) -> dict[Atom, Any]:
        """Its outputs, with XLA free to fuse as it did in the program."""
        program, mesh = self.piece.program, self.runner.mesh

        def plain(*arguments: Any) -> Any:
            return rewrite.evaluate(program, arguments, mesh), (), None

        outputs, _, _ = self.runner.launch(program.compiled, "as compiled", plain, *self.arguments)
        return dict(zip(program.outputs, outputs))

    def on_device(self, wants_values: bool, wants_choices: bool, is_fused: bool) -> PieceResult:
        """A census, and then, if something non-finite comes out, the tags that this calls for."""
        program, later = self.piece.program, self.piece.needed_later
        kept = [wants_values or var in later or is_small(var.aval) for var in program.outputs]
        counting = censuses.CensusRun(program, self.arguments, self.runner, is_fused)
        results, seen = counting.count(list(self.given), kept)
        census = counting.census(self.wants_masked, lambda op: self.role_of(op).pass_)
        found = PieceResult(
            dict(zip((v for v, k in zip(program.outputs, kept) if k), results)), seen
        )
        if live := self._live(census):
            choosing = {var for var in program.outputs if wants_choices or var in later}
            focus = np.full(MAX_FOCUSED + 1, -1, np.int32)
            self._trace(found, census, live, choosing, is_fused, focus)
            if _refocus(found, focus):
                self._trace(found, census, live, choosing, is_fused, focus)
        return found

    def _trace(
        self,
        found: PieceResult,
        census: Census,
        live: set[Op],
        choosing: set[Atom],
        is_fused: bool,
        focus: np.ndarray,
    ) -> None:
        program = self.piece.program
        tagged = [var for var in program.outputs if var in census]

        def following(focus: Any, given: Any, *arguments: Any) -> Any:
            propagator = TagPropagator(jnp, self.kinds, self.role_of, census, focus)
            values: dict[Atom, Any] = dict(zip(program.inputs, arguments))
            for atom, (elements, tags, choices) in zip(self.given, given):
                propagator.enter(
                    atom, values[atom], elements, tags if choices is None else choices[tags]
                )
            rewrite.rewrite(
                program, arguments, _Tagging(propagator, live, is_fused), self.runner.mesh
            )
            told = [_summary(propagator, propagator.marks[var], var in choosing) for var in tagged]
            readings = propagator.records, [tags for tags, _ in told]
            return [choice for _, choice in told], readings, (propagator.sites, propagator.kinds)

        given = [(each.elements, each.tags, each.choices) for each in self.given.values()]
        key = (
            frozenset(census.items()),
            tuple((op, self.role_of(op)) for op in program.ops if op in live),
            tuple(self.kinds.items()),
            jax.tree.structure(given),
            tuple(np.shape(leaf) for leaf in jax.tree.leaves(given)),
            frozenset(choosing),
            is_fused,
        )
        choices, (found.records, tags), (found.sites, found.kinds) = self.runner.launch(
            program.compiled, key, following, focus, given, *self.arguments
        )
        found.tags = dict(zip(tagged, zip(tags, choices)))

    def _live(self, census: Census) -> set[Op]:
        program = self.piece.program
        return censuses.live_ops(
            program, census, list(census) if self.wants_masked else program.outputs
        )


class _ToHost(rewrite.Rule):
    """For concrete arguments, on which each op is compiled alone."""

    def results(self, op: Op, inputs: list[Any], outputs: list[Any]) -> list[Any]:
        return list(map(on_host, outputs))


class _Tagging(Unfused):
    def __init__(self, propagator: TagPropagator, live: set[Op], is_fused: bool) -> None:
        super().__init__(is_fused)
        self._propagator, self._live = propagator, live

    def read(self, op: Op, inputs: list[Any], outputs: list[Any], nested: bool) -> rewrite.Readings:
        if op in self._live:
            self._propagator.step(op, [jnp.asarray(x) for x in inputs], outputs)
        return {}


def _summary(propagator: TagPropagator, marks: ValueTags, wants_choice: bool) -> tuple[Any, Any]:
    if marks.tags is None:
        return [propagator.tag(*pair) for pair in marks.trails.items()], None
    if is_small(marks.tags):
        return marks.tags, None
    trails, firsts = marks.tags >> ELEMENT_BITS, []
    choice, has_choice = jnp.zeros(trails.shape, np.uint8), False
    for nan in (True, False):
        count = sum(is_nan_trail(trail) == nan for trail in marks.trails)
        left = is_nan_trail(trails) == nan
        for _ in range(min(count, _TRAILS_OF_LARGE_RESULT)):
            firsts.append(jnp.where(left, marks.tags, NO_TAG).min())
            is_of_it = trails == firsts[-1] >> ELEMENT_BITS
            choice, left = jnp.where(is_of_it, np.uint8(len(firsts) - 1), choice), left & ~is_of_it
        has_choice |= count > 1
    return firsts, choice if has_choice and wants_choice else None


def _refocus(found: PieceResult, focus: np.ndarray) -> bool:
    """The element of a large birth that came out need not be its first, which was recorded."""
    assert found.tags is not None and found.kinds is not None
    present = np.concatenate([[NO_TAG], *(np.ravel(tags) for tags, _ in found.tags.values())])
    first: dict[int, int] = {}
    for tag in map(int, np.unique(present)[:-1]):
        first.setdefault(found.kinds[tag >> ELEMENT_BITS].birth, tag & ELEMENT_MASK)
    for position, (site, record) in enumerate(zip(found.sites[:MAX_FOCUSED], found.records)):
        if position in first and "count" in record and record["is_there"]:
            shape = site.op.outputs[site.position].aval.shape
            if np.ravel_multi_index(record["index"], shape) & ELEMENT_MASK != first[position]:
                focus[position] = first[position]
    return bool((focus >= 0).any())


def _repeats_itself(program: Program) -> bool:
    """Whether its ops compile sooner one by one, as those of many equal layers do."""
    if "repeats" not in program.compiled:
        ops = [op for op in program.ops if op.name != OBSERVATION]
        distinct = {(op.name, *(x.aval.shape for x in (*op.inputs, *op.outputs))) for op in ops}
        is_sooner = len(distinct) * _OPS_PER_SINGLE_OP <= len(ops) + _OPS_PER_PROGRAM
        program.compiled["repeats"] = is_sooner
    return program.compiled["repeats"]
