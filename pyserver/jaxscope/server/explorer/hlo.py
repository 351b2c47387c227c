"""What optimised HLO says about a source line: where it ended up, and what sharding added."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from jaxscope.model.packing import unpack
from jaxscope.model.programs import Flag, Program, Work
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.source.listings import Instruction, Line, Listing, read_hlo
from jaxscope.source.owners import is_installed
from jaxscope.source.traces import Answer

_PLUMBING = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "copy")
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
_WRITTEN_BY_HAND = (
    "psum",
    "pmax",
    "pmin",
    "ppermute",
    "all_gather",
    "all_to_all",
    "reduce_scatter",
)
_REWRITTEN = {
    "dot_general": ("dot",),
    "conv_general_dilated": ("convolution",),
    "cumsum": ("reduce-window",),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), ("reduce", "reduce-window")),
}
_MAX_GROUPS = 5


@dataclass(frozen=True, eq=False)
class CompiledHlo:
    listing: Listing
    instructions: list[Instruction]
    platform: str

    def describe(self, lines: Iterable[Line], work: Iterable[Work]) -> str:
        """The instructions that these lines became, as plain text with `backticks`."""
        wanted = set(lines)
        op_names = {f"{item.stack}/{name}" for item in work for name in item.primitives}
        without_source = self._without_source({name.rpartition("/")[2] for name in op_names})
        # An old XLA keeps one frame, which may be in a library.
        found = [
            instruction
            for instruction in self.instructions
            if wanted.intersection(instruction.lines)
            or (not instruction.lines and instruction.op_name in op_names)
        ]
        if not found and without_source:
            return without_source
        if not found and any(i.op_name in op_names for i in self.instructions):
            return "no instruction of its own: optimised away, or counted under another line"
        if not found:
            return "optimised away"
        fusions = {i.calls: i.name for i in self.instructions if i.calls}
        groups: dict[str, dict[str, None]] = defaultdict(dict)
        for instruction in [i for i in found if i.opcode not in _PLUMBING] or found:
            opcodes = groups[fusions.get(instruction.computation, instruction.name)]
            opcodes.update({} if instruction.calls else {instruction.opcode: None})
        parts = [
            f"`%{name}`" + (f" ({', '.join(opcodes)})" if opcodes else "")
            for name, opcodes in groups.items()
        ]
        more = f" and {len(parts) - _MAX_GROUPS:,} more" * (len(parts) > _MAX_GROUPS)
        return ", ".join(parts[:_MAX_GROUPS]) + more + f"; {without_source}" * bool(without_source)

    def _without_source(self, primitives: set[str]) -> str:
        """XLA drops the metadata of some heavy instructions as it rewrites them."""
        opcodes = {opcode for name in primitives for opcode in _REWRITTEN.get(name, ())}
        names = [f"`%{i.name}`" for i in self.instructions if i.opcode in opcodes and not i.op_name]
        listed = " or ".join(names[:2] + ["another"] * (len(names) > 2))
        return f"possibly {listed}, whose source XLA dropped" if names else ""

    @cached_property
    def collectives(self) -> list[Flag]:
        found = {
            (instruction.lines[0], opcode): None
            for instruction in self.instructions
            if (opcode := instruction.opcode.removesuffix("-start")) in _COLLECTIVES
            and instruction.lines
            and not instruction.op_name.rpartition("/")[2].startswith(_WRITTEN_BY_HAND)
        }
        message = "Sharding inserted `{}` for this line, so the devices exchange data here."
        return [Flag(*line, opcode, message.format(opcode)) for line, opcode in found]


def hlo_of_answer(answer: Answer) -> CompiledHlo:
    """Its files are absolute paths."""
    return _of_text(answer.text or "", frozenset(answer.files))


def hlo_of_program(stored: StoredRun, program: Program) -> CompiledHlo | None:
    """Its files are spelt as in the run. Slow the first time, so ask off the event loop."""
    return _of_packed(stored, program.hlo, program.platform) if program.hlo else None


def hlo_of_profile(stored: StoredRun) -> CompiledHlo | None:
    step = stored.run.step
    return _of_packed(stored, step.hlo, step.platform) if step and step.hlo else None


@lru_cache(maxsize=8)
def _of_text(text: str, files: frozenset[str]) -> CompiledHlo:
    return _read(text, lambda file: file if file in files else None, "cpu")


@lru_cache(maxsize=16)
def _of_packed(stored: StoredRun, packed: str, platform: str) -> CompiledHlo | None:
    spellings = {stored.paths[file]: file for file in stored.run.sources}

    def users_file(file: str) -> str | None:
        if "\0" in file:
            return None
        # The run may have been made on another machine, or before the project was moved.
        moved = (f for f in spellings.values() if file.replace("\\", "/").endswith(f"/{f}"))
        if exact := spellings.get(Path(os.path.realpath(file))):
            return exact
        return None if is_installed(file) else max(moved, key=len, default=None)

    text = unpack(packed)
    return _read(text, users_file, platform) if text else None


def _read(text: str, users_file: Callable[[str], str | None], platform: str) -> CompiledHlo:
    return CompiledHlo(*read_hlo(text, users_file), platform)
