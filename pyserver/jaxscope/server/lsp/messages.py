"""Commands from the user, and messages to them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer

Params = Any
"""Of a request of our own, unchecked. For `object`, pygls would pass the server instead."""
Command = Callable[[Sequence[object]], Awaitable[object]]
"""Takes the arguments as the client sent them, unchecked."""


def command(server: LanguageServer, name: str) -> Callable[[Command], Command]:
    def register(handler: Command) -> Command:
        # pygls would convert the arguments to any type that they were annotated with.
        async def execute(*arguments):  # noqa: ANN002, ANN202
            return await handler(arguments)

        server.command(name)(execute)
        return handler

    return register


def show(server: LanguageServer, kind: types.MessageType, text: str) -> None:
    server.window_show_message(types.ShowMessageParams(kind, text))


async def pick(server: LanguageServer, question: str, titles: Sequence[str]) -> int | None:
    """The index of the title that the user chose, or None if they backed out."""
    actions = [types.MessageActionItem(title) for title in titles]
    picked = await server.window_show_message_request_async(
        types.ShowMessageRequestParams(types.MessageType.Info, question, actions)
    )
    return titles.index(picked.title) if picked and picked.title in titles else None


def inert(text: str) -> str:
    """A notification is plain text, except that VS Code follows `[text](command:…)` in it."""
    return text.replace("](", "]\u200b(").replace("`", "")
