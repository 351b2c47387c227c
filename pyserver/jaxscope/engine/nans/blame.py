"""Following non-finite elements through one call, from where they are born to its results.

The call is cut into straight pieces, each of which is one compiled program. A loop runs compiled,
and only an iteration that has something to tell is entered. So is a kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.places import locate, phase_of
from jaxscope.engine.ir.program import CALLBACK, EMPTY, Atom, Const, Op, Program
from jaxscope.engine.ir.runner import Runner
from jaxscope.engine.ir.structure import Branch, Kernel, Loop
from jaxscope.engine.nans import loops, pieces
from jaxscope.engine.nans.cause import OpRole, TrailEvent
from jaxscope.engine.nans.origins import Birth, CallInfo, Origins, Tagged
from jaxscope.engine.nans.piece_runs import PieceRun
from jaxscope.engine.nans.pieces import Piece
from jaxscope.engine.nans.trail_numbers import PASSES, BirthContext, TrailNumbers
from jaxscope.engine.project import Project

# With these the user places a value. They do not compute it.
_PLACING = {None, "where", "select", "select_n", "nan_to_num", "piecewise", "full", "full_like"}
_MAX_LOCATED_BIRTHS = 4


@dataclass
class _Arguments:
    iterations: tuple[int, ...]
    values: dict[str, Any]
    unique: bool
    """The function was called once in this iteration, so its backward pass has these too."""


class Blamer:
    def __init__(
        self,
        origins: Origins,
        call: CallInfo,
        project: Project,
        runner: Runner,
        on_birth: Callable[[int], None] | None = None,
    ) -> None:
        """With `on_birth`, no iteration is skipped, and it is given a tag from each birth."""
        self.origins, self.runner, self.on_birth = origins, runner, on_birth
        self.call, self._project = call, project
        self.iterations: list[int] = []
        self.first_seen: tuple[tuple[int, ...], tuple[int, ...]] | None = None
        """The iterations and the lanes in which a NaN was first seen, should time run out."""
        self.as_run: dict[Atom, Any] = {}
        """Results of the program's own call. Running it again may round differently."""
        self._constants: dict[Const, Tagged] = {}
        self._arguments: dict[str, _Arguments] = {}
        self._roles: dict[Op, OpRole] = {}
        self._located = 0
        self._suspicion: str | None = None
        """Why something did not come out again. It was `garbage` in memory that was never written,
        or XLA's `fusion` of `a * a - b * b` into a multiply-add rounded differently."""

    @property
    def is_brief(self) -> bool:
        """Whether what is run now is run seldom, and need not round as the program did."""
        return bool(self.iterations) and self._suspicion != "fusion"

    def explain(
        self, program: Program, inputs: Sequence[Tagged], counts: Sequence[tuple[int, int]] | None
    ) -> list[Tagged]:
        """Tags for its outputs. It was seen to give `counts` of NaNs and infinities, if known.

        An output that it did not give again has no tags. The values of large ones are left out.
        """
        found = self.run(program, inputs, wants_values=False)
        if counts is None:
            return found
        found = [self._reconciled(*pair) for pair in zip(found, counts)]
        is_unfilled = any(op.name in EMPTY for op in program.walk())
        for suspicion in ("garbage", "fusion")[not is_unfilled :] if not self._suspicion else ():
            missing = [any(n) and f.value is not None and not f.tags for f, n in zip(found, counts)]
            if any(missing):
                self._suspicion = suspicion
                try:
                    again = self.explain(program, inputs, counts)
                finally:
                    self._suspicion = None
                found = [pair[is_missing] for *pair, is_missing in zip(found, again, missing)]
        return found

    def _reconciled(self, found: Tagged, counts: tuple[int, int]) -> Tagged:
        """Rounding may have made a NaN of what was an infinity, or the other way round."""
        tags = found.tags
        may_differ = self._suspicion == "garbage" or self.origins.births([tags])
        is_fit = tags and (may_differ or tags.explains(*counts))
        return Tagged(
            found.value, self.origins.explaining(tags, *counts) if tags and is_fit else None
        )

    def run(self, program: Program, inputs: Sequence[Tagged], wants_values: bool) -> list[Tagged]:
        known: dict[Atom, Tagged] = dict(zip(program.inputs, inputs))

        def read(atom: Atom, op: Op | None) -> Tagged:
            return self._constant(atom, op) if isinstance(atom, Const) else known[atom]

        for part in pieces.split(program):
            if isinstance(part, Piece):
                users = {x: op for op in reversed(part.program.ops) for x in op.inputs}
                taken = {x: read(x, users[x]) for x in part.program.inputs}
                known.update(self._piece(part, taken, wants_values))
            else:
                known.update(
                    zip(part.outputs, self._enter(part, [read(x, part) for x in part.inputs]))
                )
            for op in part.program.ops if isinstance(part, Piece) else [part]:
                for var in program.last_uses.get(op, ()):
                    known.pop(var, None)
        return [read(atom, None) for atom in program.outputs]

    def _constant(self, constant: Const, op: Op | None) -> Tagged:
        if constant not in self._constants:
            name = "an array that the function closes over" if np.size(constant.value) > 1 else None
            (counts,) = self.runner.count([constant.value])
            tags = self.origins.given(*counts, Birth("given", op, self.call, name))
            self._constants[constant] = Tagged(constant.value, tags)
        return self._constants[constant]

    def _enter(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        unknown = [Tagged(None) for _ in op.outputs]
        if op.name == CALLBACK or any(each.value is None for each in inputs):
            return unknown
        match op.structure:
            case Branch(_, platforms) if platforms:
                return self.run(rewrite.platform_branch(op), inputs[1:], wants_values=True)
            case Branch():
                index = min(max(int(self.runner.fetch(inputs[0].value)), 0), len(op.bodies) - 1)
                return self.run(op.bodies[index], inputs[1:], wants_values=True)
            case Loop() as loop:
                return loops.follow(self, op, loop, inputs) or unknown
            case Kernel():
                return self._kernel(op, inputs)
            case _:
                return [self._empty(op)]

    def _empty(self, op: Op) -> Tagged:
        aval = op.outputs[0].aval
        is_garbage = self._suspicion == "garbage"
        filling = lambda: (jnp.full(aval.shape, np.nan if is_garbage else 0, aval.dtype), (), None)  # noqa: E731
        value = self.runner.launch(op.compiled, is_garbage, filling, is_brief=True)[0]
        birth = Birth("given", op, self.call, "memory that `empty` left as it was")
        return Tagged(value, self.origins.given(is_garbage, 0, birth))

    def _kernel(self, op: Op, inputs: list[Tagged]) -> list[Tagged]:
        values, _, _ = self.runner.launch(
            op.compiled,
            "plain",
            lambda *arguments: (rewrite.apply(op, arguments), (), None),
            *(each.value for each in inputs),
        )
        counts = self.runner.count(values)
        if not any(map(any, counts)):
            return [Tagged(value) for value in values]
        if inside := _inside(op):
            found = self.explain(inside, inputs, counts)
            if all(each.tags or not any(n) for each, n in zip(found, counts)):
                return [Tagged(value, each.tags) for value, each in zip(values, found)]
        piece = pieces.piece_of([op], set(op.outputs), set())
        taken = {x: each for x, each in zip(op.inputs, inputs) if x in piece.program.inputs}
        return list(self._piece(piece, taken, wants_values=True).values())

    def _piece(
        self, piece: Piece, inputs: Mapping[Any, Tagged], wants_values: bool
    ) -> dict[Atom, Tagged]:
        outputs = {var: Tagged(None) for var in piece.program.outputs}
        if unknown := frozenset(x for x, each in inputs.items() if each.value is None):
            piece = piece.without(unknown)
        atoms, is_fused = piece.program.inputs, self._suspicion == "fusion"
        numbers = TrailNumbers(self.origins, {x: tags for x in atoms if (tags := inputs[x].tags)})
        arguments = [inputs[x].value for x in atoms]
        piece_run = PieceRun(
            piece,
            arguments,
            numbers.given,
            numbers.kinds,
            self._role,
            self.runner,
            bool(self.on_birth),
        )
        # A long loop magnifies a difference in rounding, so it must start as it did.
        is_exact = piece.precedes_long_loop and not (self.iterations or is_fused or self.on_birth)
        values = piece_run.as_compiled() if is_exact else {}
        if is_exact and not any(map(any, self.runner.count(list(values.values())))):
            return outputs | {var: Tagged(value) for var, value in values.items()}
        if piece.program.is_small and not is_fused:
            found = piece_run.in_numpy()
        else:
            found = piece_run.on_device(
                wants_values, wants_values or bool(self.iterations), is_fused
            )
        sharding = partial(self._sharding, piece.program, arguments)
        now = BirthContext(self.call, tuple(self.iterations), is_fused, self._seen, sharding)
        sites: dict[Op, list[tuple[TrailEvent, Any]]] = {}
        for site, record in zip(found.sites, found.records):
            sites.setdefault(site.op, []).append((site, record))
        for op in piece.program.ops:
            if op.params.get("tap"):
                self._note_argument(op, found.arguments.get(op))
            for site, record in sites.get(op, ()):
                tags = numbers.add(site, record, found.kinds or {}, now)
                for tag in tags if self.on_birth else ():
                    self.on_birth(tag)  # type: ignore
        for var in piece.program.outputs:
            value = found.values.get(var, jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype))
            outputs[var] = Tagged(value, numbers.tags_of(found, var))
        return outputs

    def _role(self, op: Op) -> OpRole:
        if op not in self._roles:
            phase = phase_of(self.call.stack + op.place.full_stack, op.name)
            is_failure = is_out_of_support = False
            if op.name == "select_n":
                location = locate(op.place, self.call.caller, self._project)
                is_failure = location.library is not None or location.called not in _PLACING
                is_out_of_support = any("/scipy/stats/" in file for file in location.jax_files)
            passes = PASSES.index(phase.pass_), PASSES.index(phase.pass_of_birth)
            self._roles[op] = OpRole(*passes, is_failure, is_out_of_support)
        return self._roles[op]

    def _note_argument(self, op: Op, value: Any) -> None:
        tap = op.params["tap"]
        site = tap.binding.variable.site
        if op.params["is_gradient"] or site.role != "parameter":
            return
        function, name = site.function.rpartition(".")[2], site.name + tap.path
        seen, now = self._arguments.get(function), tuple(self.iterations)
        if seen is None or seen.iterations != now or name in seen.values:
            is_unique = not seen or seen.iterations != now
            seen = self._arguments[function] = _Arguments(now, {}, is_unique)
        seen.values[name] = None if value is None else (value, op.params["lanes"][0])

    def _seen(self, op: Op) -> dict[str, dict[str, Any]]:
        is_backward = PASSES[self._role(op).pass_] == "backward"
        return {
            function: dict(seen.values)
            for function, seen in self._arguments.items()
            if seen.iterations == tuple(self.iterations) and (seen.unique or not is_backward)
        }

    def _sharding(self, piece: Program, arguments: Sequence[Any], site: TrailEvent) -> Any:
        """In a job, it says which process has an element."""
        if not self.runner.spans_processes or self._located >= _MAX_LOCATED_BIRTHS:
            return None
        self._located += 1
        upstream = Program(piece.inputs, piece.ops, [site.op.outputs[site.position]])
        return self.runner.sharding_of(
            lambda *values: rewrite.evaluate(upstream, values, self.runner.mesh)[0], *arguments
        )


def _inside(kernel: Op) -> Program | None:
    """None for a kernel that interpret mode cannot run."""
    cache = kernel.compiled
    if "inside" not in cache:
        assert isinstance(kernel.structure, Kernel)
        try:
            cache["inside"] = flatten(kernel.structure.interpreted(), place=kernel.place)
        except Exception:
            cache["inside"] = None
    return cache["inside"]
