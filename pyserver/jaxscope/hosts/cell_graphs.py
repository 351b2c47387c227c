"""A call's gradient graph, as a notebook shows it. Drawing one runs the call's Python again."""

import contextlib
import html
import io
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxscope.drawing.page import to_html
from jaxscope.drawing.svg import to_svg
from jaxscope.engine.graph.build import graph_of_call
from jaxscope.engine.project import Project
from jaxscope.model.codec import decode, encode
from jaxscope.model.graph import Graph
from jaxscope.model.spelling import spell_count

_MAX_UNASKED_BYTES = 2**22


class CellCall(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


def may_draw_unasked(call: CellCall, project: Project) -> bool:
    """Only a small call of a function that JAX has traced, and which should therefore be pure."""
    code = getattr(call.function, "__code__", None)
    is_traced = code is None or project.owner(code.co_filename) == "jax"
    leaves = jax.tree.leaves((call.args, call.kwargs))
    size = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray))
    return is_traced and size <= _MAX_UNASKED_BYTES


def draw(call: CellCall, project: Project, name_cells: Callable[[str], str]) -> dict[str, str]:
    """By MIME type. Raises `CannotExamine`."""
    with _unnoticed():
        graph = graph_of_call(*call, project)
    graph = decode(Graph, json.loads(name_cells(json.dumps(encode(replace(graph, root=""))))))
    title = f"The gradient graph of `{graph.function}`: {spell_count(len(graph.nodes), 'node')}"
    page = (
        f'<iframe title="{html.escape(title)}" sandbox="allow-scripts" width="100%" height="560" '
        f'style="border:1px solid #8884" srcdoc="{html.escape(to_html(graph))}"></iframe>'
    )
    return {"text/plain": title, "text/html": page, "image/svg+xml": to_svg(graph)}


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
