"""Letting the user choose the arguments with which a function is traced."""

from collections.abc import Sequence
from typing import TypedDict

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from jaxscope.server.explorer.lookup import Unavailable, find_target
from jaxscope.server.lsp import messages
from jaxscope.server.runs.signatures import spell_recorded
from jaxscope.server.state import State
from jaxscope.server.tracing.chosen_arguments import ArgumentChoice, write_choice
from jaxscope.server.tracing.targets import Target
from jaxscope.source.typed_arguments import problem_with

SET_ARGUMENTS = "jaxscope.setArguments"

_USAGE = "expected a URI, a function, and text, an index or null"


class Signatures(TypedDict):
    """What the user may choose from, and has chosen."""

    signatures: list[str]
    choice: ArgumentChoice


async def signatures(target: Target) -> Signatures:
    return {"signatures": _spell_signatures(target), "choice": target.choice}


async def check(target: Target, text: str) -> dict[str, object]:
    if problem := problem_with(text, target.function, target.module):
        raise Unavailable(problem)
    return {}


async def set_arguments(server: LanguageServer, state: State, given: Sequence[object]) -> None:
    """`given` is a URI, a function's key and a choice. With no choice, the user is asked."""
    uri, function = (*given, None, None)[:2]
    chosen = [_as_choice(argument) for argument in given[2:]]
    if not isinstance(function, str):
        raise JsonRpcInvalidParams(_USAGE)
    try:
        target = find_target(state, uri, function)
        choice = chosen[0] if chosen else await _ask(server, target)
        if isinstance(choice, str) and (
            problem := problem_with(choice, target.function, target.module)
        ):
            raise JsonRpcInvalidParams(problem)
        write_choice(target.root, target.path, target.key, choice)
    except (Unavailable, OSError) as error:
        message = f"jaxscope: cannot remember the arguments. {error}"
        messages.show(server, types.MessageType.Error, message)


def _as_choice(argument: object) -> ArgumentChoice:
    if isinstance(argument, bool) or not isinstance(argument, str | int | None):
        raise JsonRpcInvalidParams(_USAGE)
    return argument


async def _ask(server: LanguageServer, target: Target) -> ArgumentChoice:
    """The protocol can offer a list, but cannot ask for text."""
    titles = [f"{number}: {text}" for number, text in enumerate(_spell_signatures(target), 1)]
    advice = "To type arguments, write `# jaxscope: args f32[8,3], 2` above the `def`."
    if len(titles) < 2:
        messages.show(server, types.MessageType.Info, advice)
        return target.choice
    picked = await messages.pick(server, f"Pick a signature. {advice}", titles)
    return target.choice if picked is None else picked


def _spell_signatures(target: Target) -> list[str]:
    return [spell_recorded(arguments, target.function) for arguments in target.signatures]
