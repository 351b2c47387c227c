"""The part of a capture that holds code, as it is written and read.

The names of the fields are part of the stored format.
"""

import pickle
import sys
from dataclasses import dataclass, field


@dataclass
class Definition:
    """A function or a class of the user's. Values are positions in `Code.values`."""

    file: str
    key: str
    """A function's as in `Module.by_key`, or a class's qualified name."""
    is_class: bool = False
    cells: dict[str, int] = field(default_factory=dict)
    defaults: dict[str, int] = field(default_factory=dict)


@dataclass
class Code:
    """All of a capture that may need the same Python and JAX."""

    values: list[bytes | str] = field(default_factory=list)
    """Each a pickle, or the reason why there is none. The first is the call."""
    definitions: list[Definition] = field(default_factory=list)
    variables: dict[str, dict[str, int]] = field(default_factory=dict)
    """By file and name."""
    modules: dict[str, str] = field(default_factory=dict)
    """The name of each file's module."""
    path: list[str] = field(default_factory=list)
    """The entries of `sys.path` that are the user's."""
    options: dict[str, object] = field(default_factory=dict)
    """JAX's own."""
    argv: list[str] = field(default_factory=lambda: [str(word) for word in sys.argv])


def dumps(code: Code) -> bytes:
    """With nothing but built-in types, so that it outlasts these classes."""
    plain = {**vars(code), "definitions": [vars(definition) for definition in code.definitions]}
    return pickle.dumps(plain, protocol=4)


def loads(data: bytes) -> Code:
    plain = pickle.loads(data)
    return Code(**{**plain, "definitions": [Definition(**d) for d in plain["definitions"]]})
