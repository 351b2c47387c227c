"""Lines that cost more than they seem to: silent promotions, and Python loops that unroll."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import cast

import jax.numpy as jnp
import numpy as np

from jaxscope.engine.hover.equations import AnnotatedJaxpr
from jaxscope.engine.jax_internals.core import (
    ShapedArray,
)
from jaxscope.model.programs import Flag
from jaxscope.model.spelling import spell_type
from jaxscope.source.functions import parse
from jaxscope.source.listings import Line

MIN_UNROLLED_EQUATIONS = 1000

_ASKS_FOR_A_TYPE = re.compile(r"astype|dtype|element_type|float(32|64)\s*\(|,\s*\w+\.float(32|64)")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def promotions(top: AnnotatedJaxpr, text_of: Callable[[str], str]) -> Iterator[Flag]:
    widened: dict[Line, tuple[np.dtype, np.dtype]] = {}
    narrowed: set[Line] = set()
    for equation in top.walk():
        is_candidate = equation.name in ("convert_element_type", "dot_general")
        if not is_candidate or equation.backward or not equation.lines:
            continue
        after = cast(ShapedArray, equation.eqn.outvars[0].aval).dtype
        for aval in (cast(ShapedArray, variable.aval) for variable in equation.eqn.invars):
            if aval.weak_type or not all(
                jnp.issubdtype(t, jnp.floating) for t in (aval.dtype, after)
            ):
                continue
            if after.itemsize > aval.dtype.itemsize:
                widened.setdefault(equation.lines[0], (aval.dtype, after))
            elif after.itemsize < aval.dtype.itemsize:
                # As `jnp.sum` does, after adding up in a wider type.
                narrowed.add(equation.lines[0])
    for (file, line), dtypes in widened.items():
        if (file, line) in narrowed or _ASKS_FOR_A_TYPE.search(_statement(text_of(file), line)):
            continue
        label = " → ".join(spell_type(dtype.name, ()).removesuffix("[]") for dtype in dtypes)
        message = (
            f"`{dtypes[0].name}` is silently promoted to `{dtypes[1].name}` here. "
            "Cast the wider operand, or write the cast out if you mean it."
        )
        yield Flag(file, line, label, message)


def unrolled_loops(top: AnnotatedJaxpr, text_of: Callable[[str], str]) -> Iterator[Flag]:
    @cache
    def outermost_loop(lines: tuple[Line, ...]) -> Line | None:
        for file, line in reversed(lines):
            if loop := _loops(text_of(file)).get(line):
                return file, loop
        return None

    loops = (outermost_loop(equation.lines) for equation in top.walk())
    for (file, line), count in Counter(filter(None, loops)).items():
        if count >= MIN_UNROLLED_EQUATIONS:
            message = (
                f"This Python loop unrolls into {count:,} equations, which are slow to compile. "
                "`lax.scan` or `lax.fori_loop` traces the body once."
            )
            yield Flag(file, line, f"unrolls into {count:,} equations", message)


@lru_cache(maxsize=32)
def _loops(text: str) -> dict[int, int]:
    """For each line that a loop repeats, the first line of the outermost such loop."""
    found: dict[int, int] = {}
    try:
        pending: list[tuple[ast.AST, int | None]] = [(parse(text).tree, None)]
    except SyntaxError:
        return {}
    while pending:
        node, loop = pending.pop()
        if isinstance(node, ast.FunctionDef):
            loop = None
        elif isinstance(node, _LOOPS):
            loop = loop or node.lineno
        if isinstance(node, ast.stmt | ast.expr):
            found[node.lineno] = loop or (
                0 if isinstance(node, ast.stmt) else found.get(node.lineno, 0)
            )
        pending += [(child, loop) for child in ast.iter_child_nodes(node)][::-1]
    return found


def _statement(text: str, line: int) -> str:
    try:
        module = parse(text)
    except SyntaxError:
        return ""
    around = [
        node
        for node in ast.walk(module.tree)
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not around or hasattr(around[-1], "body"):
        return ""
    return ast.get_source_segment(text, around[-1]) or ""
