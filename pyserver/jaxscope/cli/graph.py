"""`jaxscope graph`: write a function's reverse-mode graph as JSON, SVG or HTML."""

import argparse
import contextlib
import gc
import importlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from jaxscope.cli.targets import Unusable, fail, find_target, parse_options, report_failure
from jaxscope.drawing.page import to_html
from jaxscope.drawing.svg import to_svg
from jaxscope.engine.guard import describe_error
from jaxscope.engine.loading import harmless
from jaxscope.engine.project import Project
from jaxscope.model.captures import Capture, CaptureError, CaptureStore
from jaxscope.model.codec import encode
from jaxscope.model.graph import Graph
from jaxscope.model.spelling import spell_count
from jaxscope.model.versions import OLDEST_JAX, is_too_old
from jaxscope.replay.calls import environment_of
from jaxscope.server.tracing.targets import Target
from jaxscope.source.settings import read_settings
from jaxscope.source.traces import Request

_FORMATS = {
    ".json": lambda graph: json.dumps(encode(graph), allow_nan=False) + "\n",
    ".svg": to_svg,
    ".html": to_html,
}
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    # Each op runs once or a few times, so compiling it costs more than running it.
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "true",
    # NumPy only sums up, and the threads of its BLAS would spin beside those that compile.
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MPLBACKEND": "agg",
    "PYTHONBREAKPOINT": "0",
}


def main(argv: list[str]) -> int:
    if argv == ["--stand-by"]:
        _stand_by()
    options = _parse_options(argv)
    try:
        target = find_target(options.target)
        return _draw(target, options)
    except Unusable as error:
        return error.report()
    except KeyboardInterrupt:
        return 130


def _stand_by() -> NoReturn:
    """For the editor: load JAX ahead of the click, and then read the arguments, as a JSON list.

    It still draws one graph only, so nothing that the user's code leaves behind reaches another.
    """
    # A failure comes again when there is somebody to tell.
    with contextlib.suppress(Exception):
        _import_jax()
        importlib.import_module("jaxscope.engine.graph.from_capture")
    line = sys.stdin.readline()
    status = main(json.loads(line)) if line else 0
    sys.stderr.flush()
    # The editor waits for the end, and taking JAX apart is a tenth of the time.
    os._exit(status)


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


def _draw(target: Target, options: argparse.Namespace) -> int:
    name = target.function.node.name
    request = target.request()
    request = request if options.args is None else replace(request, arguments=options.args)
    captures = _captures(target) if options.args is None else []
    if problem := _start_jax(request, captures[0][1] if captures else None):
        return fail(problem, "Run jaxscope with the Python that has your JAX.", code=1)
    from jaxscope.engine.graph.from_source import NoGraph
    from jaxscope.engine.ir.program import CannotExamine

    harmless.install()
    folder = Path.cwd()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            graph = _graph(target, request, captures, options.cotangent)
    except NoGraph as error:
        # The place in the message is relative to where the user is.
        os.chdir(folder)
        return report_failure(name, error.failure)
    except (CannotExamine, CaptureError) as reason:
        advice = "To do without the recorded call, give arguments as in --args 'f32[8,3], 2.0'."
        return fail(f"cannot draw `{name}`: {reason}", advice if captures else None, code=1)
    return _write(graph, options.output)


def _captures(target: Target) -> list[tuple[Path, Capture]]:
    """Those of the newest run that has any, starting with a fault in the function itself."""
    file = Project(target.root).display(str(target.path))
    found = CaptureStore(target.root).of_function(file, target.function.qualified_name)
    node = target.function.node

    def is_elsewhere(pair: tuple[Path, Capture]) -> bool:
        spans = (finding.span for finding in pair[1].findings)
        return not any(
            s.file == file and node.lineno <= s.line <= (node.end_lineno or 0) for s in spans
        )

    return sorted((pair for pair in found if pair[1].run == found[0][1].run), key=is_elsewhere)


def _import_jax() -> None:
    """For the CPU, so as not to take the accelerator from a training job."""
    for name in ("JAX_PLATFORM_NAME", "JAX_DISABLE_JIT"):
        os.environ.pop(name, None)
    os.environ.update(_ENVIRONMENT)
    importlib.import_module("jax")
    # Or each full collection would walk through all of JAX.
    gc.freeze()
    # Nearly all that a graph allocates lives until the end.
    gc.set_threshold(200_000)


def _start_jax(request: Request, capture: Capture | None) -> str | None:
    """With the devices and the flags that the call had. Gives the problem, if there is one."""
    os.environ.update(environment_of(capture) if capture else {})
    try:
        _import_jax()
        import jax

        # It may have been imported before the variable was set.
        count = int(os.environ.get("JAX_NUM_CPU_DEVICES") or request.layout.devices)
        if count > 1:
            jax.config.update("jax_num_cpu_devices", count)
        jax.devices()
    except Exception as error:
        return f"JAX does not load in {sys.executable} ({describe_error(error)})"
    if is_too_old(jax.__version__):
        return f"{sys.executable} has JAX {jax.__version__}, and jaxscope needs {OLDEST_JAX}"
    return None


def _graph(
    target: Target, request: Request, captures: list[tuple[Path, Capture]], cotangent: str | None
) -> Graph:
    from jaxscope.engine.graph.from_capture import graph_of_capture
    from jaxscope.engine.graph.from_source import graph_of_source
    from jaxscope.engine.graph.marking import Focus
    from jaxscope.engine.graph.selection import NotReached

    project = Project(target.root, read_settings(target.root)[0].libraries)
    node = target.function.node
    focus = Focus(node.name, project.display(str(target.path)), node.lineno)
    for path, capture in captures:
        with contextlib.suppress(NotReached):
            return graph_of_capture(path, capture, project, focus, cotangent)
    return graph_of_source(request, project, focus, cotangent)


def _write(graph: Graph, path: Path) -> int:
    text = _FORMATS[path.suffix.lower()](graph)
    try:
        with harmless.lifted():
            path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        return fail(f"cannot write {path}: {error.strerror}", "Name another file.", code=1)
    for note in graph.notes:
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {spell_count(len(graph.nodes), 'node')} to {path}", file=sys.stderr)
    return 0
