"""What the proxy does with the messages that it does not simply pass on."""

import glob
from typing import Any

from jaxscope import bundle
from jaxscope.debugger import preflight
from jaxscope.debugger.adapter import AdapterError, ListeningAdapter
from jaxscope.debugger.proxy import Handler, Proxy, Refusal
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
importlib.import_module("jaxscope.debugger.runtime").install()
"""

_HIDE_OUR_FRAMES = {"path": f"{glob.escape(str(bundle.PACKAGE))}/**", "include": False}


def on_initialize(proxy: Proxy, request: Message) -> None:
    proxy.initialize_arguments = _arguments(request)
    proxy.forward_request(request)


def on_launch(proxy: Proxy, request: Message) -> None:
    _start(proxy, request, preflight.checked(_arguments(request)))


def on_attach(proxy: Proxy, request: Message) -> None:
    arguments = _arguments(request)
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
    if _arguments(request).get("terminateDebuggee") is False:
        proxy.debuggee.pid = None
    proxy.debuggee.kill_after_grace()
    proxy.forward_request(request, then=proxy.finish)


def on_initialized(proxy: Proxy, event: Message) -> None:
    """debugpy is in the program, whose first line waits for the editor's answer to this event."""

    def go_on(response: Message) -> None:
        if not response["success"]:
            reason = (response.get("message") or "no answer").strip().splitlines()[-1]
            proxy.warn(
                f"`jax.debug.breakpoint()` will not stop in the editor ({reason}). "
                "Install jaxscope in the program's environment."
            )
        proxy.forward_event(event)

    expression = f"exec({_LOAD_RUNTIME!r}, {{'folder': {str(bundle.PACKAGE)!r}}})"
    proxy.ask_debugpy("evaluate", {"expression": expression}, go_on)


def on_process(proxy: Proxy, event: Message) -> None:
    if event["body"].get("startMethod") == "launch":
        proxy.debuggee.pid = event["body"].get("systemProcessId")
    proxy.forward_event(event)


def on_exited(proxy: Proxy, event: Message) -> None:
    proxy.debuggee.exited()
    proxy.forward_event(event)


def _arguments(request: Message) -> dict[str, Any]:
    arguments = request.get("arguments") or {}
    if not isinstance(arguments, dict):
        raise Refusal('"arguments" must be an object.')
    return arguments


def _start(proxy: Proxy, request: Message, arguments: dict[str, Any]) -> None:
    rules = arguments.get("rules") or []
    if isinstance(rules, list) and _HIDE_OUR_FRAMES not in rules:
        arguments = {**arguments, "rules": [_HIDE_OUR_FRAMES, *rules]}
    proxy.debuggee.started = True
    proxy.forward_request({**request, "arguments": arguments})


REQUESTS: dict[str, Handler] = {
    "initialize": on_initialize,
    "launch": on_launch,
    "attach": on_attach,
    "disconnect": on_disconnect,
}

EVENTS: dict[str, Handler] = {
    "initialized": on_initialized,
    "process": on_process,
    "exited": on_exited,
}
