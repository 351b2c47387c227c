"""A function's whole jaxpr, StableHLO or HLO, for the linked views and for `jaxscope show`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from jaxscope.model.spelling import spell_count
from jaxscope.server.explorer.hlo import CompiledHlo, hlo_of_answer, hlo_of_profile, hlo_of_program
from jaxscope.server.runs.stored_run import StoredRun
from jaxscope.server.tracing.targets import Target
from jaxscope.source.edits import split_lines
from jaxscope.source.functions import read_text
from jaxscope.source.traces import Answer, Request, spell_origins, spell_signature


async def listing_of(
    target: Target,
    request: Request,
    trace: Callable[[Request], Awaitable[Answer]],
    profile: StoredRun | None = None,
) -> Answer:
    is_free = request.arguments is None and not target.has_typed_arguments
    if request.ir == "hlo" and is_free:
        recorded = (
            None if request.grad else await asyncio.to_thread(_from_the_profile, target, profile)
        )
        recorded = recorded or await asyncio.to_thread(_from_the_run, target, request.grad)
        if recorded is not None:
            return recorded
    answer = await trace(request)
    if answer.failure or request.ir == "jaxpr":
        return answer
    devices = request.layout.devices
    platform = "cpu" + f", on {devices} emulated devices" * (devices > 1)
    if request.ir == "stablehlo":
        return replace(answer, notes=(*answer.notes, f"Lowered for {platform}."))
    notes = [*answer.notes, f"Compiled for {platform}."]
    if others := {program.platform for program in target.programs} - {"cpu"}:
        notes.append(
            f"The run was on {min(others)}, where fusion differs. Run it again to see that."
        )
    listing = (await asyncio.to_thread(hlo_of_answer, answer)).listing
    return replace(
        answer, text=listing.text, sources=listing.sources, rows=listing.rows, notes=tuple(notes)
    )


def heading(name: str, answer: Answer) -> list[str]:
    """The run's own HLO was not traced here, and so has no signature."""
    signature = spell_signature(name, answer) if answer.result else ""
    return [line for line in (signature, spell_origins(answer.arguments), *answer.notes) if line]


def _from_the_run(target: Target, grad: bool) -> Answer | None:
    stored = target.run
    own = [p for p in target.programs if target.is_defined_here(p) and p.is_gradient == grad]
    if isinstance(target.choice, int):
        # Programs and signatures are both kept in the order in which they were first seen.
        matched = len(own) == len(target.signatures)
        own = own[target.choice : target.choice + 1] if matched else []
    # On an accelerator, the program around the function tells more than the CPU would.
    around = [
        program
        for program in target.programs
        if program.platform != "cpu" and (not grad or any(w.backward for w in program.profile.work))
    ]
    program = next((p for p in (*own, *around) if p.hlo), None)
    if stored is None or program is None or not _is_unchanged(stored, target):
        return None
    if (hlo := hlo_of_program(stored, program)) is None:
        return None
    devices = f", on {spell_count(program.layout.devices, 'device')}" * (program.layout.devices > 1)
    notes = [f"`{program.name}` as the latest run compiled it for {program.platform}{devices}."]
    if not target.is_defined_here(program):
        notes.append(f"`{target.function.node.name}` is a part of it.")
    return _answer(stored, hlo, notes)


def _from_the_profile(target: Target, stored: StoredRun | None) -> Answer | None:
    """For the step, and for each function that took some of its time."""
    if stored is None or stored.run.step is None or not _is_unchanged(stored, target):
        return None
    step, file, node = stored.run.step, stored.files[target.path], target.function.node
    own = (each for each in stored.run.lines if each.file == file and each.seconds > each.waiting)
    has_part = any(
        target.function.first_line <= each.line <= (node.end_lineno or 0) for each in own
    )
    is_outdated = target.run is not None and target.run.key > stored.key
    if (
        is_outdated
        or not (has_part or node.name == step.function)
        or not (hlo := hlo_of_profile(stored))
    ):
        return None
    notes = [
        f"In the latest profile, {step.spell()}. Comments give each instruction's part in that."
    ]
    return _answer(
        stored, hlo, notes + [f"`{node.name}` is a part of it."] * (node.name != step.function)
    )


def _answer(stored: StoredRun, hlo: CompiledHlo, notes: list[str]) -> Answer:
    sources = [[(str(stored.paths[f]), line) for f, line in chain] for chain in hlo.listing.sources]
    return Answer(hlo.listing.text, sources=sources, rows=hlo.listing.rows, notes=tuple(notes))


def _is_unchanged(stored: StoredRun, target: Target) -> bool:
    try:
        return all(
            split_lines(read_text(stored.paths[file], target.texts)) == split_lines(text)
            for file, text in stored.run.sources.items()
        )
    except (OSError, SyntaxError):
        return False
