"""The hover on a traced line: its name stacks, its cost, and what XLA made of it."""

import ast
import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from jaxscope.model.programs import Work
from jaxscope.model.spelling import spell_bytes
from jaxscope.server.explorer import line_profiles
from jaxscope.server.explorer.hlo import CompiledHlo, hlo_of_answer, hlo_of_program
from jaxscope.server.explorer.line_profiles import LineProfile
from jaxscope.server.lsp import markdown
from jaxscope.server.lsp.documents import Document
from jaxscope.server.state import State
from jaxscope.server.tracing.pool import ENDS_THE_WORKER
from jaxscope.server.tracing.targets import Target
from jaxscope.source.calls import callers_of, is_always_compiled
from jaxscope.source.functions import Module
from jaxscope.source.traces import spell_origins, spell_signature
from jaxscope.source.work import is_driver

_MAX_STACKS = 12
_MAX_PRIMITIVES = 6
_MAX_CALLERS = 3
_FATAL = (*ENDS_THE_WORKER, "interpreter")
_WAIT_FOR_HLO_SECONDS = 1.5


async def from_the_run(state: State, document: Document, line: int) -> str | None:
    stored, tables = await asyncio.to_thread(line_profiles.of_the_run, state.overlay, document)
    module = state.module(document.path)
    found = [f for table in tables if (f := _profile_of(table, line, module))]
    if stored is None or not found:
        return None
    main = line_profiles.heaviest(found)
    assert main.program
    hlo = await asyncio.to_thread(hlo_of_program, stored, main.program)
    others = [work for other in found if other is not main for work in other.work]
    source = f"In `{main.program.name}`, as the latest run compiled it."
    return _render(main, others, hlo and _instructions(hlo, main), source)


async def from_a_trace(state: State, document: Document, line: int) -> str | None:
    workers, module = state.tracer, state.module(document.path)
    if workers is None or module is None or not _statement_on(module, line):
        return None
    lambdas = (f for f in module.lambdas if f.node.lineno <= line <= (f.node.end_lineno or 0))
    if (function := module.function_around(line) or next(lambdas, None)) is None:
        return None
    for target, may_guess in _functions_to_trace(state.target(document.path, module, function)):
        if not await target.can_trace():
            continue
        request = target.request(ir="profile", may_guess=may_guess)
        answer = await workers.trace(request, target.key)
        if answer.failure and (answer.failure.is_mistake or answer.failure.kind in _FATAL):
            return None
        table = line_profiles.of_a_trace(
            answer, lambda f, at: at if f == str(document.path) else None
        )
        if (found := _profile_of(table, line, module)) is None:
            continue
        compiling = workers.trace_to_the_end(replace(request, ir="hlo"), target.key)
        instructions = "HLO: still compiling. Hover again in a moment."
        try:
            result = await asyncio.wait_for(compiling, _WAIT_FOR_HLO_SECONDS)
        except asyncio.TimeoutError:
            pass
        else:
            hlo = None if result.failure else await asyncio.to_thread(hlo_of_answer, result)
            instructions = hlo and _instructions(hlo, found)
            here = (str(document.path), line)
            found.flags += [f for f in hlo.collectives if (f.file, f.line) == here] if hlo else []
        signature = spell_signature(target.function.node.name, replace(answer, result=""))
        return _render(
            found, [], instructions, f"In `{signature}`. {spell_origins(answer.arguments)}"
        )
    return None


def _functions_to_trace(target: Target) -> Iterator[tuple[Target, bool]]:
    """Each with whether to guess its arguments. Outer ones give fuller stacks."""
    module, function = target.module, target.function
    callers = [f for f in callers_of(module, function) if f.parameters and not is_driver(f)]
    outer = [f for f in callers if f.node in function.parents or is_always_compiled(module, f)]
    rest = [f for f in reversed(callers) if f not in outer]
    outer, rest = (list(map(target.sibling, fs[:_MAX_CALLERS])) for fs in (outer, rest))
    yield from ((candidate, False) for candidate in (*outer, target, *rest))
    yield from ((candidate, True) for candidate in (*outer, target))


def _statement_on(module: Module, line: int) -> range:
    """The lines of the statement, or of the header of a compound one, that has `line`."""
    found = range(0)
    for node in ast.walk(module.tree):
        if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef | ast.ClassDef):
            body = getattr(node, "body", None)
            last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
            found = range(node.lineno, last + 1) if node.lineno <= line <= last else found
    return found


def _profile_of(
    table: dict[int, LineProfile], line: int, module: Module | None
) -> LineProfile | None:
    """A line that only continues a statement speaks for all of it."""
    lines = [line] if line in table or module is None else _statement_on(module, line)
    found = [table[at] for at in lines if at in table]
    return sum(found, LineProfile()) if found else None


def _instructions(hlo: CompiledHlo, found: LineProfile) -> str | None:
    if not found.work:
        return None
    lines = {(work.file, work.line) for work in found.work}
    return f"HLO ({hlo.platform}): {hlo.describe(lines, found.work)}"


def _render(found: LineProfile, others: list[Work], instructions: str | None, source: str) -> str:
    stacks: dict[tuple[str, bool], list[Work]] = {}
    for work in (*sorted(found.work, key=lambda work: work.backward), *others):
        stacks.setdefault((work.stack, work.backward), []).append(work)
    # Both passes must show, even when one has more stacks than there is room for.
    forward = [key for key in stacks if not key[1]]
    backward = [key for key in stacks if key[1]][
        : max(_MAX_STACKS - len(forward), _MAX_STACKS // 2)
    ]
    shown = forward[: _MAX_STACKS - len(backward)] + backward
    hidden = len(stacks) - len(shown)
    return markdown.markup(
        markdown.lines(*(f"⚠ {markdown.prose(flag.message)}" for flag in found.flags)),
        markdown.lines(
            *(_stack(stacks[key], found.work) for key in shown),
            f"and {hidden:,} more name stacks" if hidden else None,
        ),
        markdown.lines(
            _cost(found) if found.work else None,
            _saved(found) if found.has_backward or found.saved else None,
            instructions and markdown.prose(instructions),
            markdown.prose(" ".join([source.strip(), *found.caveats])),
        ),
    ).value


def _stack(work: list[Work], main: list[Work]) -> str:
    work = [item for item in work if item in main] or work[:1]
    counts: Counter[str] = sum((Counter(item.primitives) for item in work), Counter())
    names = [f"{name} ×{count:,}" if count > 1 else name for name, count in counts.items()]
    listed = ", ".join(names[:_MAX_PRIMITIVES] + ["…"] * (len(names) > _MAX_PRIMITIVES))
    result = f" → {markdown.code(work[-1].types[-1])}" if work[-1].types else ""
    stack = "∇ " * work[0].backward + markdown.code(work[0].stack)
    return f"{stack}: {markdown.escape(listed)}{result}"


def _cost(found: LineProfile) -> str:
    forward = f"Forward: {found.spell_cost(backward=False)}."
    title = "Backward, if differentiated" if found.is_hypothetical else "Backward"
    return forward + f" {title}: {found.spell_cost(backward=True)}." * found.has_backward


def _saved(found: LineProfile) -> str:
    if not found.saved:
        return "None of its results is saved for the backward pass."
    kinds = list(dict.fromkeys(kind for saved in found.saved for kind in saved.types))[:4]
    listed = ", ".join(map(markdown.code, kinds))
    return f"Saves **{spell_bytes(found.saved_bytes)}** for the backward pass: {listed}."
