"""What the proxy does with the messages that it does not simply pass on."""

import glob
from typing import Any

from jaxscope import bundle
from jaxscope.debugger import links, preflight
from jaxscope.debugger.adapter import AdapterError, ListeningAdapter
from jaxscope.debugger.proxy import Handler, Proxy, Refusal, arguments_of
from jaxscope.debugger.stop_requests import StopRequests, last_line, runtime_call
from jaxscope.debugger.wire import Message

# Imports this very copy of jaxscope in the program, and leaves `sys.path` alone. On another
# machine the folder is not there, and an installed copy serves.
_LOAD_RUNTIME = """
import importlib.util, os, sys
init = os.path.join(folder, "__init__.py")
if "jaxscope" not in sys.modules and os.path.isfile(init):
    spec = importlib.util.spec_from_file_location("jaxscope", init)
    sys.modules["jaxscope"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
importlib.import_module("jaxscope.debugger.runtime").install(*arguments)
"""

_FILTERS = (
    {
        "filter": "nan",
        "label": "NaN",
        "description": "Stop where a NaN was born, if it reaches a result",
        "default": False,
    },
    {
        "filter": "backward",
        "label": "Backward Pass",
        "description": "Stop at each breakpoint again when the gradient flows back through it",
        "default": False,
    },
)

_HIDE_OUR_FRAMES = {"path": f"{glob.escape(str(bundle.PACKAGE))}/**", "include": False}


def on_initialize(proxy: Proxy, request: Message) -> None:
    proxy.initialize_arguments = arguments_of(request)

    def add_filters(response: Message) -> None:
        if response["success"]:
            response["body"].setdefault("exceptionBreakpointFilters", []).extend(_FILTERS)
            response["body"]["supportsStepBack"] = True
        proxy.relay_response(request, response)

    proxy.ask_debugpy("initialize", proxy.initialize_arguments, add_filters)


def on_set_breakpoints(proxy: Proxy, request: Message) -> None:
    _forward_and_tell(proxy, request, arguments_of(request), runtime_call("breakpoints_changed"))


def on_set_exception_breakpoints(proxy: Proxy, request: Message) -> None:
    arguments = dict(arguments_of(request))
    ours = [each["filter"] for each in _FILTERS]
    filters, with_options = arguments.get("filters") or [], arguments.pop("filterOptions", None)
    if not isinstance(filters, list):
        raise Refusal('"filters" must be a list.')
    filters = [*filters, *(o.get("filterId") for o in with_options or () if isinstance(o, dict))]
    filters += ["nan"] if proxy.configuration.get("breakOnNaN") is True else []
    arguments["filters"] = [name for name in filters if name not in ours]
    call = runtime_call("set_filters", *(name in filters for name in ours))
    _forward_and_tell(proxy, request, arguments, call)


def _forward_and_tell(proxy: Proxy, request: Message, arguments: dict[str, Any], call: str) -> None:
    """The editor has its answer only when the runtime knows, as it may go on at once."""

    def tell(response: Message) -> None:
        if proxy.has_runtime:
            answer = lambda _: proxy.relay_response(request, response)  # noqa: E731
            proxy.ask_debugpy("evaluate", {"expression": call}, answer)
        else:
            proxy.relay_response(request, response)

    proxy.ask_debugpy(request["command"], arguments, tell)


def on_launch(proxy: Proxy, request: Message) -> None:
    _start(proxy, request, preflight.checked(arguments_of(request)))


def on_attach(proxy: Proxy, request: Message) -> None:
    arguments = arguments_of(request)
    address = arguments.get("connect", arguments if "port" in arguments else None)
    if address is None:  # `listen` or `processId`: our own adapter does the work
        _start(proxy, request, arguments)
        return
    if not isinstance(address, dict) or not str(address.get("port")).isdecimal():
        raise Refusal('"connect" needs a port, as in "connect": {"port": 5678}.')
    # `debugpy.listen` has started an adapter already, and so has the parent of a subprocess.
    try:
        adapter = ListeningAdapter(str(address.get("host") or "127.0.0.1"), int(address["port"]))
    except AdapterError as error:
        raise Refusal(str(error)) from error
    proxy.replace_adapter(adapter)
    proxy.ask_debugpy(
        "initialize", proxy.initialize_arguments, lambda _: _start(proxy, request, arguments)
    )


def on_disconnect(proxy: Proxy, request: Message) -> None:
    if arguments_of(request).get("terminateDebuggee") is False:
        proxy.debuggee.pid = None
    proxy.debuggee.kill_after_grace()
    proxy.forward_request(request, then=proxy.finish)


def on_initialized(proxy: Proxy, event: Message) -> None:
    """debugpy is in the program, whose first line waits for the editor's answer to this event."""

    def go_on(response: Message) -> None:
        proxy.has_runtime = response["success"]
        if not response["success"]:
            proxy.warn(
                f"breakpoints will not stop in compiled code ({last_line(response)}). "
                "Install jaxscope in the program's environment."
            )
        proxy.forward_event(event)

    names = {"folder": str(bundle.PACKAGE), "arguments": _runtime_arguments(proxy.configuration)}
    expression = f"exec({_LOAD_RUNTIME!r}, {names!r})"
    proxy.ask_debugpy("evaluate", {"expression": expression}, go_on)


def on_process(proxy: Proxy, event: Message) -> None:
    if event["body"].get("startMethod") == "launch":
        proxy.debuggee.pid = event["body"].get("systemProcessId")
    proxy.forward_event(event)


def on_exited(proxy: Proxy, event: Message) -> None:
    proxy.debuggee.exited()
    proxy.forward_event(event)


def _start(proxy: Proxy, request: Message, arguments: dict[str, Any]) -> None:
    rules = arguments.get("rules") or []
    if isinstance(rules, list) and _HIDE_OUR_FRAMES not in rules:
        arguments = {**arguments, "rules": [_HIDE_OUR_FRAMES, *rules]}
    proxy.debuggee.started = True
    proxy.configuration = {**arguments, "request": request["command"]}
    proxy.forward_request({**request, "arguments": arguments})


def _runtime_arguments(arguments: dict[str, Any]) -> tuple[Any, ...]:
    is_launch = arguments.get("request") == "launch"
    target = ["-m", arguments["module"]] if "module" in arguments else [arguments.get("program")]
    given = arguments.get("args") or []
    words = [*target, *(given if isinstance(given, list) else [given])]
    return (
        [str(word) for word in words] if is_launch and target[-1] else [],
        arguments.get("stopAtTraceTime") is True,
        arguments.get("breakOnNaN") is True,
        is_launch and arguments.get("console", "internalConsole") == "internalConsole",
    )


def tables() -> tuple[dict[str, Handler], dict[str, Handler]]:
    """The handlers of requests and of events, for one session."""
    stops, unwrapper = StopRequests(), links.Unwrapper()

    def on_output(proxy: Proxy, event: Message) -> None:
        body = event["body"]
        is_printed = body.get("category") == "stdout" and not body.get("line")
        for piece in unwrapper.feed(body["output"]) if is_printed else [{}]:
            proxy.forward_event({**event, "body": {**body, **piece}})

    requests = {
        "initialize": on_initialize,
        "launch": on_launch,
        "attach": on_attach,
        "disconnect": on_disconnect,
        "setBreakpoints": on_set_breakpoints,
        "setExceptionBreakpoints": on_set_exception_breakpoints,
    }
    events = {
        "initialized": on_initialized,
        "process": on_process,
        "exited": on_exited,
        "output": on_output,
    }
    return requests | stops.requests, events | stops.events
