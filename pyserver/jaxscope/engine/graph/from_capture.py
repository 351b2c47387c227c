"""The graph of a call that a run captured, with the source as it is now."""

from dataclasses import replace
from pathlib import Path

from jaxscope.engine.capture.restoring import restored
from jaxscope.engine.graph.build import graph_of_call
from jaxscope.engine.graph.from_source import read_cotangent
from jaxscope.engine.graph.marking import Focus
from jaxscope.engine.graph.selection import NotReached
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.loading.harmless import Refused
from jaxscope.engine.project import Project
from jaxscope.model.captures import Capture
from jaxscope.model.graph import Graph


def graph_of_capture(
    path: Path, capture: Capture, project: Project, focus: Focus, cotangent: str | None = None
) -> Graph:
    """This runs the capture's code. Raises `CaptureError` and `CannotExamine`."""
    notes = [f"The real data of {capture.title}, as recorded."]
    with restored(path, project.root, {}) as call:

        def graph(focus: Focus | None, given: object) -> Graph:
            return graph_of_call(call.function, call.args, call.kwargs, project, focus, given)

        try:
            given = cotangent and read_cotangent(cotangent, call.workspace.load_script())
            found = graph(focus, given)
        except NotReached:
            if cotangent or not capture.findings:
                raise
            found = replace(graph(None, None), function=capture.name)
            notes.append(f"`{focus.name}` has no part of its own in it, so this is the whole call.")
        except Refused as error:
            raise CannotExamine(f"it tries to {error}, which drawing it must not do") from None
    if any(project.text(file) != text for file, text in capture.sources.items()):
        notes.append("The source has changed since the run, and is drawn as it is now.")
    return replace(found, notes=(*notes, *found.notes))
