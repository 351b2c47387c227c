"""A refusal that a dry run met, with the line that failed and the call that led there."""

from collections.abc import Callable, Iterator, Sequence
from types import FrameType, TracebackType

import jax
import numpy as np

from jaxscope.engine.checks.mistakes import Mistake
from jaxscope.engine.code_lines import span_at
from jaxscope.engine.hover.abstract import abstract, spell_argument
from jaxscope.engine.hover.dry_run.rewriting import GIVEN
from jaxscope.engine.hover.dry_run.unknown import UNKNOWN, Skip
from jaxscope.engine.loading import frames
from jaxscope.model.findings import Finding, Related
from jaxscope.source.compiled import parameters_of
from jaxscope.source.edits import split_lines


def finding_of(
    error: Exception,
    mistake: Mistake,
    callers: Sequence[FrameType],
    script: str,
    text_of: Callable[[str], str],
) -> Finding:
    """`callers` still run, and come outermost first. The call is `related`, with its signature."""
    every = [*((frame, frame.f_lasti) for frame in callers), *_entries(error.__traceback__)]
    stack = [pair for pair in every if pair[0].f_code.co_filename in frames.sliced_files]
    files = [frame.f_code.co_filename for frame, _ in stack]
    spans = [
        span_at(frame.f_code, max(offset, 0), file, split_lines(text_of(file)))
        for (frame, offset), file in zip(stack, files)
    ]
    # The first to pass arrays says more than `main()` does.
    calls = [
        n for n in range(len(stack) - 1) if files[n] == script and spans[n].line != spans[-1].line
    ]
    with_arrays = (n for n in calls if any(map(_has_arrays, _given(stack[n + 1][0]).values())))
    call = next(with_arrays, calls[-1] if calls and files[-1] != script else None)
    related = () if call is None else (Related(spans[call], _signature(stack[call + 1][0])),)
    return Finding(
        "trace-error", "error", spans[-1], mistake.message, help=mistake.help, related=related
    )


def _entries(entry: TracebackType | None) -> Iterator[tuple[FrameType, int]]:
    while entry:
        yield entry.tb_frame, entry.tb_lasti
        entry = entry.tb_next


def _given(frame: FrameType) -> dict[str, object]:
    variables = frame.f_locals
    now = {name: variables[name] for name in parameters_of(frame.f_code) if name in variables}
    return {n: value for n, value in variables.get(GIVEN, now).items() if value is not UNKNOWN}


def _has_arrays(value: object) -> bool:
    try:
        return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
    except (Exception, Skip):
        return False


def _signature(frame: FrameType) -> str:
    def spell(name: str, value: object) -> str:
        try:
            return spell_argument(name, abstract(value, ()))
        except (Exception, Skip):
            return name

    arguments = ", ".join(spell(*item) for item in _given(frame).items())
    return f"{frame.f_code.co_name}({arguments})"
