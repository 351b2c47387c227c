"""The arguments that the user chose for a function, kept in `.jaxscope/arguments.json`."""

import json
import os
from pathlib import Path

from jaxscope.model.store import Store

ArgumentChoice = str | int | None
"""Arguments as typed, or the index of a recorded signature."""


def read_choice(root: Path, path: Path, function: str) -> ArgumentChoice:
    choice = _read(root).get(_key(root, path, function))
    return choice if isinstance(choice, str | int) and not isinstance(choice, bool) else None


def write_choice(root: Path, path: Path, function: str, choice: ArgumentChoice) -> None:
    """Raises `OSError`."""
    choices = _read(root) | {_key(root, path, function): choice}
    text = json.dumps({k: v for k, v in choices.items() if v is not None}, indent=2)
    store = Store(root)
    draft = store.folder / f"arguments.{os.getpid()}.tmp"
    with store.create(draft) as file:
        file.write(text.encode("ascii"))
    os.replace(draft, store.folder / "arguments.json")


def _read(root: Path) -> dict[str, object]:
    try:
        choices = json.loads((Store(root).folder / "arguments.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return choices if isinstance(choices, dict) else {}


def _key(root: Path, path: Path, function: str) -> str:
    return (
        f"{(path.relative_to(root) if path.is_relative_to(root) else path).as_posix()}:{function}"
    )
