"""A traced function as whatever the request asked to see."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from jaxscope.engine.hover.abstract import spell
from jaxscope.engine.hover.equations import AnnotatedJaxpr, EquationReader
from jaxscope.engine.hover.naming import name_variables, typed_variables
from jaxscope.engine.hover.preview import preview
from jaxscope.engine.hover.profiling import profile
from jaxscope.engine.hover.staging import Staged
from jaxscope.engine.jax_internals import printing
from jaxscope.engine.loading import frames
from jaxscope.model.programs import Profile
from jaxscope.source.listings import Listing, read_stablehlo
from jaxscope.source.traces import Answer, Output, Weights

TextOf = Callable[[str], str]


def render(staged: Staged, output: Output, text_of: TextOf) -> Answer:
    answer = Answer(result=staged.result, notes=tuple(staged.notes))
    if output == "hlo":
        return replace(answer, text=staged.lower().compile().as_text() or "")
    if output == "stablehlo":
        listing = read_stablehlo(staged.lower().as_text(debug_info=True), _users_file)
        return replace(answer, text=listing.text, sources=listing.sources, rows=listing.rows)
    top = _read(staged)
    if output == "profile":
        forward = profile(top, text_of)
        gradient, variables = _gradient(staged, forward, text_of), typed_variables(top, text_of)
        return replace(answer, profile=forward, gradient=gradient, variables=variables)
    names = name_variables(top, staged.input_names, text_of)
    if output == "preview":
        totals = replace(profile(top, text_of), work=(), saved=())
        return replace(answer, text=preview(top, names), profile=totals)
    text, printed = printing.print_jaxpr(staged.jaxpr, names)
    lines: dict[int, tuple[tuple[str, int], ...]] = {}
    for equation in top.walk():
        # A jaxpr that several lines call is printed once, and belongs to none of them.
        is_shared = lines.setdefault(id(equation.eqn), equation.lines) != equation.lines
        lines[id(equation.eqn)] = equation.own_lines if is_shared else equation.lines
    deepest = (max((lines.get(id(e), ()) for e in row), key=len, default=()) for row in printed)
    listing = Listing.of(text, deepest)
    return replace(answer, text=text, sources=listing.sources, rows=listing.rows)


def parameters(staged: Staged) -> Answer:
    listed = (
        Weights(path, spell(leaf), leaf.size, leaf.size * leaf.dtype.itemsize)
        for path, leaf in staged.made
    )
    return Answer(parameters=tuple(listed))


def _gradient(staged: Staged, forward: Profile, text_of: TextOf) -> Profile | None:
    """None if it has a backward pass of its own, or cannot be differentiated."""
    if not any(work.backward for work in forward.work):
        with contextlib.suppress(Exception):
            return profile(_read(staged.differentiated()), text_of)
    return None


def _read(staged: Staged) -> AnnotatedJaxpr:
    return EquationReader(_users_file).read(staged.jaxpr, staged.name)


def _users_file(file: str) -> str | None:
    return file if file in frames.sliced_files else None
