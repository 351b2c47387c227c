"""Building a graph in this process, from functions that a test defines, and reading it."""

from pathlib import Path

import numpy as np
import pytest

from jaxscope.engine.graph.build import graph_of_call
from jaxscope.engine.graph.marking import Focus
from jaxscope.engine.project import Project

PROJECT = Project(Path(__file__).resolve().parent)


def graph_of(function, *args, focus=None, cotangent=None):
    if focus is not None:
        code = focus.__code__
        focus = Focus(code.co_name, PROJECT.display(code.co_filename), code.co_firstlineno)
    return graph_of_call(function, args, {}, PROJECT, focus, cotangent)


def node(graph, name, kind=None):
    (found,) = [n for n in graph.nodes if name in (n.name, n.text) and kind in (None, n.kind)]
    return found


def edge(graph, source, target):
    (found,) = [e for e in graph.edges if (e.source, e.target) == (source.id, target.id)]
    return found


def text_of(graph, item):
    return graph.lines[f"{item.span.file}:{item.span.line}"]


def assert_summarises(summary, array, rel=1e-4):
    array = np.asarray(array, np.float64)
    finite = array[np.isfinite(array)]
    assert (summary.nan, summary.inf) == (np.isnan(array).sum(), np.isinf(array).sum()), (
        summary,
        array,
    )
    if finite.size:
        expected = finite.min(), finite.max(), finite.mean(), np.linalg.norm(finite)
        found = summary.min, summary.max, summary.mean, summary.norm
        assert found == pytest.approx(expected, rel=rel, abs=rel * expected[3] + 1e-6), (
            found,
            expected,
        )
