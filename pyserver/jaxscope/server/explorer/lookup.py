"""The function that a request is about, and in words why there is nothing to show of it."""

from dataclasses import replace
from pathlib import Path

from pygls.exceptions import JsonRpcInvalidParams

from jaxscope.server.lsp.documents import path_of
from jaxscope.server.state import State
from jaxscope.server.tracing.targets import Target
from jaxscope.source.functions import read_module
from jaxscope.source.traces import Failure, syntax_error

UNTRUSTED = "Tracing runs your code, so it is off until you trust this workspace."

_SETTINGS = {"time": "jaxscope.trace.timeoutSeconds", "memory": "jaxscope.trace.memoryMegabytes"}


class Unavailable(Exception):
    """There is nothing to show. The message says why, to the user."""


def find_target(state: State, uri: object, where: str | int, saved: bool = False) -> Target:
    """`where` is a function's key, or a line from 0 inside it."""
    if not isinstance(uri, str) or (path := path_of(uri)) is None:
        raise JsonRpcInvalidParams("expected the URI of a file")
    path = path.resolve()
    texts = {} if saved else state.documents.texts()
    try:
        module = read_module(path, texts)
    except SyntaxError as error:
        raise cannot_trace(syntax_error(error, str(path))) from None
    except OSError as error:
        raise Unavailable(f"Cannot read {path.name}: {error.strerror}.") from None
    if isinstance(where, str):
        function = module.by_key.get(where)
        problem = f"{path.name} has no function `{where}`."
    else:
        around = [
            f for f in module.functions if f.first_line <= where + 1 <= (f.node.end_lineno or 0)
        ]
        lambdas = (f for f in module.lambdas if f.node.lineno == where + 1)
        function = around[-1] if around else next(lambdas, None)
        problem = "Put the cursor in a function."
    if function is None:
        raise Unavailable(problem)
    return replace(state.target(path, module, function), texts=texts)


def cannot_trace(failure: Failure) -> Unavailable:
    place = f" ({Path(failure.place.file).name}:{failure.place.line})" if failure.place else ""
    sentences = f"Cannot trace: {failure.message}{place}.", failure.help, how_to_allow_more(failure)
    return Unavailable(" ".join(filter(None, sentences)))


def how_to_allow_more(failure: Failure) -> str:
    setting = _SETTINGS.get(failure.kind)
    return f"If it just needs more, raise `{setting}`." if setting else ""
