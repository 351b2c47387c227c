"""Cutting a program at its loops, branches, kernels and callbacks, into straight runs of ops."""

from dataclasses import dataclass, replace

import numpy as np

from jaxscope.engine.ir.program import (
    CALLBACK,
    EMPTY,
    LONG_LOOP,
    Atom,
    Const,
    Op,
    Program,
    is_inexact,
    is_small,
)
from jaxscope.engine.ir.structure import Kernel

# All of a small piece's values come to the host at once.
_MAX_SMALL_OPS = 1000


@dataclass(eq=False)
class Piece:
    program: Program
    """Its inputs include the constants that are large or not finite."""
    needed_later: set[Atom]
    """The outputs that later ops take. The others are only the whole program's."""
    precedes_long_loop: bool = False

    def without(self, unknown: frozenset[Atom]) -> "Piece":
        """The part of it that does not depend on these inputs."""
        if unknown not in self.program.compiled:
            lost, ops = set(unknown), []
            for op in self.program.ops:
                if lost.isdisjoint(op.inputs):
                    ops.append(op)
                else:
                    lost.update(op.outputs)
            outputs = {atom for atom in self.program.outputs if atom not in lost}
            self.program.compiled[unknown] = piece_of(ops, self.needed_later, outputs)
        return self.program.compiled[unknown]


def split(program: Program) -> list[Piece | Op]:
    if "pieces" not in program.compiled:
        runs: list[list[Op] | Op] = []
        for op in program.ops:
            if (
                op.bodies
                or op.name == CALLBACK
                or isinstance(op.structure, Kernel)
                or _is_unfilled(op)
            ):
                runs.append(op)
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(op)
            else:
                runs.append([op])
        parts: list[Piece | Op] = []
        later: set[Atom] = set()
        has_long_loop = False
        for run in reversed([part for whole in runs for part in _shortened(whole)]):
            if isinstance(run, list):
                piece = piece_of(run, later, set(program.outputs))
                parts.append(replace(piece, precedes_long_loop=has_long_loop))
            else:
                parts.append(run)
                has_long_loop |= run.is_while or run.length > LONG_LOOP
            later.update(x for op in (run if isinstance(run, list) else [run]) for x in op.inputs)
        program.compiled["pieces"] = parts[::-1]
    return program.compiled["pieces"]


def piece_of(ops: list[Op], later: set[Atom], results: set[Atom]) -> Piece:
    made: dict[Atom, None] = {var: None for op in ops for var in op.outputs}
    taken = {x: None for op in ops for x in op.inputs if x not in made and not _is_plain(x)}
    outputs = [var for var in made if var in later or var in results]
    return Piece(Program(list(taken), ops, outputs), later.intersection(outputs))  # type: ignore


def _shortened(run: list[Op] | Op) -> list[list[Op] | Op]:
    if not isinstance(run, list) or not all(map(_is_small, run)):
        return [run]
    return [run[start : start + _MAX_SMALL_OPS] for start in range(0, len(run), _MAX_SMALL_OPS)]


def _is_unfilled(op: Op) -> bool:
    return op.name in EMPTY and is_inexact(op.outputs[0].aval)


def _is_small(op: Op) -> bool:
    return all(is_small(atom.aval) for atom in (*op.inputs, *op.outputs))


def _is_plain(atom: Atom) -> bool:
    if not isinstance(atom, Const) or not is_small(atom.aval):
        return False
    return not is_inexact(atom.aval) or bool(np.isfinite(np.asarray(atom.value)).all())
