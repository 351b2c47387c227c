"""The arguments that the user chose for a function, kept in `.jaxscope/arguments.json`."""

import json
import os
from pathlib import Path
from typing import Any

from jaxscope.model.store import Store

Choice = str | int | None
"""Arguments as typed, or the index of a recorded signature."""


def read_choice(root: Path, path: Path, function: str) -> Choice:
    choice = _read(root).get(_key(root, path, function))
    return choice if type(choice) in (str, int) else None


def write_choice(root: Path, path: Path, function: str, choice: Choice) -> None:
    """Raises `OSError`."""
    choices = _read(root) | {_key(root, path, function): choice}
    text = json.dumps({k: v for k, v in choices.items() if v is not None}, indent=2)
    store = Store(root)
    draft = store.folder / f"arguments.{os.getpid()}.tmp"
    with store.create(draft) as file:
        file.write(text.encode("ascii"))
    os.replace(draft, store.folder / "arguments.json")


def _read(root: Path) -> dict[str, Any]:
    try:
        choices = json.loads((Store(root).folder / "arguments.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return choices if isinstance(choices, dict) else {}


def _key(root: Path, path: Path, function: str) -> str:
    return (
        f"{(path.relative_to(root) if path.is_relative_to(root) else path).as_posix()}:{function}"
    )
