"""What the proxy adds to a stop in traced code: scopes, lanes, pictures and the NaN's story."""

import json
import re
from collections.abc import Callable
from typing import Any

from jaxscope.debugger.proxy import Handler, Proxy, Refusal, arguments_of
from jaxscope.debugger.wire import Message


def runtime_call(function: str, *arguments: object) -> str:
    """An expression for debugpy, which works whatever names the frame has."""
    spelt = ", ".join(map(repr, arguments))
    return f"{_RUNTIME}.{function}({spelt})"


_RUNTIME = "__import__('sys').modules['jaxscope.debugger.runtime']"


class StopRequests:
    def __init__(self) -> None:
        self._announced: dict[int, dict[str, Any]] = {}
        self._stop: dict[str, Any] = {}
        self._frames: dict[int, int] = {}
        """The position in the stack of each frame of the stop in traced code."""
        self._jax_scopes: dict[int, int] = {}
        """The frame of each "JAX" scope."""
        self._has_stepped_in = False

    @property
    def requests(self) -> dict[str, Handler]:
        return {
            "stackTrace": self._on_stack_trace,
            "scopes": self._on_scopes,
            "variables": _on_variables,
            "setVariable": self._on_set_variable,
            "exceptionInfo": self._on_exception_info,
            "stepIn": self._on_step_in,
            "continue": self._on_continue,
            "stepBack": self._on_step_back,
            "reverseContinue": self._on_step_back,
            "evaluate": _on_evaluate,
            "jaxscope/array": _on_array,
        }

    @property
    def events(self) -> dict[str, Handler]:
        return {"jaxscope/stopping": self._on_stopping, "stopped": self._on_stopped}

    def _on_stopping(self, _: Proxy, event: Message) -> None:
        self._announced[event["body"]["threadId"]] = event["body"]

    def _on_stopped(self, proxy: Proxy, event: Message) -> None:
        body = event["body"]
        self._stop = self._announced.pop(body.get("threadId"), {})
        self._frames, self._jax_scopes = {}, {}
        if explanation := self._stop.get("explanation"):
            headline = explanation.partition("\n")[0]
            body = {**body, "reason": "exception", "description": "Paused on NaN", "text": headline}
        proxy.forward_event({**event, "body": body})

    def _is_ours(self, request: Message) -> bool:
        return bool(self._stop) and arguments_of(request).get("threadId") == self._stop["threadId"]

    def _on_step_in(self, proxy: Proxy, request: Message) -> None:
        """From plain Python, the runtime first gets compiled code ready."""
        if self._is_ours(request) or not proxy.has_runtime:
            proxy.forward_request(request)
            return
        self._has_stepped_in = True

        def prepare(response: Message) -> None:
            if found := response["success"] and response["body"]["stackFrames"]:
                _evaluate(proxy, runtime_call("step_in"), found[0]["id"], step)
            else:
                proxy.forward_request(request)

        def step(answer: Message) -> None:
            is_compiled = answer["success"] and answer["body"]["result"] == "True"
            _go_on(proxy, request, "next" if is_compiled else "stepIn")

        where = {"threadId": arguments_of(request).get("threadId"), "levels": 1}
        proxy.ask_debugpy("stackTrace", where, prepare)

    def _on_continue(self, proxy: Proxy, request: Message) -> None:
        has_stepped_in, self._has_stepped_in = self._has_stepped_in, False
        if has_stepped_in:
            call = {"expression": runtime_call("let_go")}
            proxy.ask_debugpy("evaluate", call, lambda _: proxy.forward_request(request))
        else:
            proxy.forward_request(request)

    def _on_step_back(self, proxy: Proxy, request: Message) -> None:
        if not (self._is_ours(request) and self._stop["canStepBack"]):
            raise Refusal(
                "Only a compiled call that made a NaN can be run backwards, from its stop."
            )
        command = "next" if request["command"] == "stepBack" else "continue"
        call = {"expression": runtime_call("go_back")}
        proxy.ask_debugpy("evaluate", call, lambda _: _go_on(proxy, request, command))

    def _on_stack_trace(self, proxy: Proxy, request: Message) -> None:
        def note_frames(response: Message) -> None:
            if response["success"] and self._is_ours(request):
                start = arguments_of(request).get("startFrame") or 0
                for position, frame in enumerate(response["body"]["stackFrames"], start):
                    self._frames[frame["id"]] = position
            proxy.relay_response(request, response)

        proxy.ask_debugpy("stackTrace", arguments_of(request), note_frames)

    def _on_scopes(self, proxy: Proxy, request: Message) -> None:
        frame = arguments_of(request).get("frameId")
        if not isinstance(frame, int) or frame not in self._frames:
            proxy.forward_request(request)
            return
        names = [n for n in self._stop["scopes"] if n == "JAX" or self._frames[frame] == 0]

        def add_next(response: Message) -> None:
            if not (response["success"] and names):
                proxy.relay_response(request, response)
                return
            name = names.pop()

            def add(answer: Message) -> None:
                if answer["success"]:
                    reference = answer["body"]["variablesReference"]
                    scope = {"name": name, "variablesReference": reference, "expensive": False}
                    response["body"]["scopes"].insert(1, scope)  # between Locals and Globals
                    if name == "JAX":
                        self._jax_scopes[reference] = frame
                add_next(response)

            _evaluate(proxy, runtime_call("scope", name), frame, add)

        proxy.ask_debugpy("scopes", arguments_of(request), add_next)

    def _on_set_variable(self, proxy: Proxy, request: Message) -> None:
        arguments = arguments_of(request)
        frame = self._jax_scopes.get(arguments.get("variablesReference", 0))
        if frame is None:
            proxy.forward_request(request)
            return
        if arguments.get("name") != "lane":
            raise Refusal("Only the lane can be changed here.")

        def show(answer: Message) -> None:
            if _succeeded(proxy, request, answer):
                proxy.respond(request, {"value": answer["body"]["result"]})
                body = {"areas": ["variables"]}
                proxy.forward_event({"type": "event", "event": "invalidated", "body": body})

        _evaluate(proxy, runtime_call("choose_lane", str(arguments.get("value"))), frame, show)

    def _on_exception_info(self, proxy: Proxy, request: Message) -> None:
        if self._is_ours(request) and (explanation := self._stop.get("explanation")):
            body = {"exceptionId": "NaN", "description": explanation, "breakMode": "always"}
            proxy.respond(request, body)
        else:
            proxy.forward_request(request)


def _go_on(proxy: Proxy, request: Message, command: str) -> None:
    def answer(response: Message) -> None:
        proxy.relay_response(request, {**response, "command": request["command"]})

    proxy.ask_debugpy(command, arguments_of(request), answer)


def _on_evaluate(proxy: Proxy, request: Message) -> None:
    def shorten(response: Message) -> None:
        """A traceback through our own code would only hide the reason."""
        reason = "" if response["success"] else last_line(response)
        if "cannot be changed in traced code" in reason:
            proxy.refuse(request, reason.removeprefix("TypeError: "))
        else:
            proxy.relay_response(request, response)

    proxy.ask_debugpy("evaluate", arguments_of(request), shorten)


def _on_variables(proxy: Proxy, request: Message) -> None:
    def mark_arrays(response: Message) -> None:
        for row in response["body"]["variables"] if response["success"] else ():
            if row.get("type") in ("ArrayImpl", "ndarray") and row.get("evaluateName"):
                row["__vscodeVariableMenuContext"] = "array"  # which offers "View Array"
        proxy.relay_response(request, response)

    proxy.ask_debugpy("variables", arguments_of(request), mark_arrays)


def _on_array(proxy: Proxy, request: Message) -> None:
    arguments = arguments_of(request)
    expression, index = arguments.get("expression"), arguments.get("index") or []
    is_index = isinstance(index, list) and all(type(i) is int for i in index)
    if not (isinstance(expression, str) and isinstance(arguments.get("frameId"), int) and is_index):
        raise Refusal('This needs an "expression", a "frameId", and integers for any "index".')

    def show(answer: Message) -> None:
        if _succeeded(proxy, request, answer):
            try:
                proxy.respond(request, json.loads(answer["body"]["result"]))
            except ValueError:
                proxy.refuse(request, "This is not one expression.")

    _evaluate(proxy, f"{_RUNTIME}.picture(({expression}), {index})", arguments["frameId"], show)


def _evaluate(proxy: Proxy, expression: str, frame: int, then: Callable[[Message], None]) -> None:
    arguments = {"expression": expression, "frameId": frame, "context": "watch"}
    proxy.ask_debugpy("evaluate", arguments, then)


def _succeeded(proxy: Proxy, request: Message, answer: Message) -> bool:
    if not answer["success"]:
        proxy.refuse(request, re.sub(r"^(Type|Value)Error: ", "", last_line(answer)))
    return answer["success"]


def last_line(failure: Message) -> str:
    return ((failure.get("message") or "").strip() or "no answer").splitlines()[-1]
