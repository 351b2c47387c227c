"""Passes messages between the editor and debugpy, giving handlers the first look."""

import queue
from collections.abc import Callable, Mapping
from typing import Any

from jaxscope.debugger.adapter import Adapter, ChildAdapter
from jaxscope.debugger.debuggee import GRACE_SECONDS, Debuggee
from jaxscope.debugger.wire import Channel, Message
from jaxscope.engine import guard

Handler = Callable[["Proxy", Message], None]
OnResponse = Callable[[Message], None]


class Refusal(Exception):
    """Raised by a request's handler to fail that request, with a message for the user."""


def arguments_of(request: Message) -> dict[str, Any]:
    arguments = request.get("arguments") or {}
    if not isinstance(arguments, dict):
        raise Refusal('"arguments" must be an object.')
    return arguments


class Proxy:
    """A message with no handler is forwarded. All handlers run on one thread, in order."""

    def __init__(
        self, editor: Channel, requests: Mapping[str, Handler], events: Mapping[str, Handler]
    ) -> None:
        self.debuggee = Debuggee()
        self.initialize_arguments: dict[str, Any] = {}
        self.configuration: dict[str, Any] = {}  # the arguments of `launch` or `attach`
        self.has_runtime = False
        self._editor = editor
        self._request_handlers = requests
        self._event_handlers = events
        self._inbox: queue.SimpleQueue[tuple[Channel, Message | None]] = queue.SimpleQueue()
        # We add requests of our own, so each side has its own numbering.
        self._awaited: dict[tuple[Channel, int], OnResponse] = {}
        self._adapter: Adapter = ChildAdapter()

    def serve(self) -> None:
        """Run until either side hangs up."""
        try:
            self._listen(self._editor)
            self._listen(self._adapter.channel)
            while True:
                source, message = self._inbox.get()
                if source not in (self._editor, self._adapter.channel):
                    continue  # the last words of an adapter that was replaced
                if message is None:
                    break
                self._dispatch(source, message)
        finally:
            # An adapter that never had a program would wait for one for ever.
            try:
                self._adapter.close(GRACE_SECONDS if self.debuggee.started else 0)
            finally:  # editors follow up with a signal, which may interrupt that wait
                self.debuggee.kill()

    def forward_request(self, request: Message, then: Callable[[], None] | None = None) -> None:
        """Pass a request to debugpy and its response to the editor, and `then` do something."""
        self._relay(request, self._editor, self._adapter.channel, then)

    def relay_response(self, request: Message, response: Message) -> None:
        """Answer the editor's request with debugpy's response to one of ours."""
        self._editor.send({**response, "request_seq": request["seq"]})

    def respond(self, request: Message, body: dict[str, Any]) -> None:
        self._answer(request, success=True, body=body)

    def refuse(self, request: Message, message: str) -> None:
        self._answer(request, success=False, message=message)

    def _answer(self, request: Message, **fields: Any) -> None:
        self.relay_response(
            request, {"type": "response", "command": request.get("command", ""), **fields}
        )

    def finish(self) -> None:
        self._inbox.put((self._editor, None))

    def forward_event(self, event: Message) -> None:
        self._editor.send(event)

    def ask_debugpy(self, command: str, arguments: dict[str, Any], then: OnResponse) -> None:
        """Send a request that the editor never sees."""
        channel = self._adapter.channel
        seq = channel.send({"type": "request", "command": command, "arguments": arguments})
        self._awaited[channel, seq] = then

    def warn(self, text: str) -> None:
        body = {"category": "stderr", "output": f"jaxscope: warning: {text}\n"}
        self._editor.send({"type": "event", "event": "output", "body": body})

    def replace_adapter(self, adapter: Adapter) -> None:
        self._adapter.close(0)
        self._adapter = adapter
        self._listen(adapter.channel)

    def _listen(self, channel: Channel) -> None:
        channel.listen(lambda message: self._inbox.put((channel, message)))

    def _dispatch(self, source: Channel, message: Message) -> None:
        if message["type"] == "response":
            if then := self._awaited.pop((source, message.get("request_seq", 0)), None):
                then(message)
        elif source is self._editor:
            self._handle_request(message)
        elif message["type"] == "event":
            self._event_handlers.get(message["event"], Proxy.forward_event)(self, message)
        else:
            self._relay(message, source, self._editor)  # runInTerminal, startDebugging

    def _handle_request(self, request: Message) -> None:
        command = request.get("command", "")
        try:
            self._request_handlers.get(command, Proxy.forward_request)(self, request)
        except Refusal as refusal:
            self.refuse(request, str(refusal))
        except Exception as error:  # Ending the adapter would kill the program.
            guard.show_traceback(error)
            reason = guard.describe_error(error)
            self.refuse(request, f"jaxscope cannot do this ({reason}). Check the arguments.")

    def _relay(
        self,
        request: Message,
        origin: Channel,
        destination: Channel,
        then: Callable[[], None] | None = None,
    ) -> None:
        def answer(response: Message) -> None:
            origin.send({**response, "request_seq": request["seq"]})
            if then:
                then()

        self._awaited[destination, destination.send(request)] = answer
