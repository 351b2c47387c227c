"""`jaxscope graph`: write a function's reverse-mode graph as JSON, SVG or HTML."""

import argparse
import contextlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from jaxscope.cli.targets import Unusable, fail, find_subject, parse_options, report_failure
from jaxscope.drawing.page import to_html
from jaxscope.drawing.svg import to_svg
from jaxscope.engine.trace import guard
from jaxscope.model.codec import encode
from jaxscope.model.graph import Graph
from jaxscope.model.spelling import spell_count
from jaxscope.server.subjects import Subject

_FORMATS = {
    ".json": lambda graph: json.dumps(encode(graph), allow_nan=False) + "\n",
    ".svg": to_svg,
    ".html": to_html,
}


def main(argv: list[str]) -> int:
    options = _parse_options(argv)
    try:
        subject = find_subject(options.target)
        return _draw(subject, options)
    except Unusable as error:
        return error.report()
    except KeyboardInterrupt:
        return 130


def _parse_options(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="jaxscope graph",
        description="Write a function's reverse-mode graph. The file's top level is not run.",
    )
    parser.add_argument("target", metavar="FILE:FUNC", help="as in model.py:loss")
    parser.add_argument(
        "--args",
        help="Python literals and shapes, as in 'f32[8,3], 2.0'; a shape gets invented values "
        "(default: the recorded call)",
    )
    parser.add_argument(
        "--cotangent",
        help="for the function's result, written in the same way (default: the recorded one, or 1)",
    )
    parser.add_argument(
        "-o", dest="output", metavar="FILE", type=_output, required=True, help=", ".join(_FORMATS)
    )
    return parse_options(parser, argv, "--args", "--cotangent")


def _output(text: str) -> Path:
    path = Path(text).absolute()
    if path.suffix.lower() not in _FORMATS:
        raise argparse.ArgumentTypeError(f"{text} must end in .json, .svg or .html")
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(
            f"cannot write to {path}. Name a file in a folder that exists."
        )
    return path


def _draw(subject: Subject, options: argparse.Namespace) -> int:
    name, folder = subject.function.node.name, Path.cwd()
    request = subject.request()
    request = request if options.args is None else replace(request, arguments=options.args)
    os.environ.update(JAX_NUM_CPU_DEVICES=str(request.layout.devices))
    # A graph must not take the accelerator from a training job, nor fill its cache.
    os.environ.pop("JAX_PLATFORM_NAME", None)
    os.environ.pop("JAX_DISABLE_JIT", None)
    os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false", MPLBACKEND="agg")
    try:
        import jax
    except ImportError as error:
        return fail(f"JAX does not load in {sys.executable} ({error})", "Install it there.", 1)
    from jaxscope.engine.examine.program import CannotExamine
    from jaxscope.engine.graph.from_source import NoGraph, graph_of_source
    from jaxscope.engine.graph.marking import Focus
    from jaxscope.engine.project import Project
    from jaxscope.source.settings import read_settings

    jax.devices()
    project = Project(subject.root, read_settings(subject.root)[0].libraries)
    focus = Focus(name, project.display(str(subject.path)), subject.function.node.lineno)
    guard.install()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            graph = graph_of_source(request, project, focus, options.cotangent)
    except NoGraph as error:
        os.chdir(folder)
        return report_failure(name, error.failure)
    except CannotExamine as reason:
        return fail(f"cannot draw `{name}`: {reason}", None, code=1)
    return _write(graph, options.output)


def _write(graph: Graph, path: Path) -> int:
    text = _FORMATS[path.suffix.lower()](graph)
    try:
        with guard.lifted():
            path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        return fail(f"cannot write {path}: {error.strerror}", "Name another file.", code=1)
    for note in graph.notes:
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {spell_count(len(graph.nodes), 'node')} to {path}", file=sys.stderr)
    return 0
