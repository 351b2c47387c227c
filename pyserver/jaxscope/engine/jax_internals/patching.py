"""How an attribute of JAX is replaced. `patches.py` says which are, and why."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

Wrap = Callable[[Any], Any]
"""From what is there now to what takes its place. It may be called more than once."""

REGISTRY: list["Patch"] = []


def resolve(target: str) -> Any:
    """`module:attribute.path`. A module that has moved is given as `new|old`."""
    modules, _, path = target.partition(":")
    *newer, oldest = modules.split("|")
    for name in newer:
        with contextlib.suppress(ImportError):
            return _descend(importlib.import_module(name), path)
    return _descend(importlib.import_module(oldest), path)


def _descend(value: object, path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), value)


@dataclass(eq=False)
class Patch:
    target: str
    """As `resolve` takes it."""
    why: str
    feature: str
    """What the user loses without it."""
    retired_by: str
    since: str | None = None
    until: str | None = None
    """The first and the last release that are known to have the target, if not all do."""
    python: tuple[int, int] = (3, 0)
    """The first Python that has it."""

    def __post_init__(self) -> None:
        REGISTRY.append(self)

    @property
    def package(self) -> str:
        return re.split(r"\W", self.target)[0]

    def current(self) -> Any:
        return resolve(self.target)

    def exists(self) -> bool:
        try:
            self.current()
        except (ImportError, AttributeError):
            return False
        return True

    def is_expected(self) -> bool:
        """Whether the installed JAX should have the target."""
        version = _numbers(jax.__version__)
        is_too_old = self.since and version < _numbers(self.since)
        is_too_new = self.until and version > _numbers(self.until)
        return sys.version_info >= self.python and not (is_too_old or is_too_new)

    def apply(self, wrap: Wrap, subclass: type | None = None) -> None:
        """For good. Patches of one target nest as they are listed, the first innermost, whichever
        is applied first. A `subclass` has its own definition of a method patched."""
        owner, name = self._place(subclass)
        found, stack = getattr(owner, name), _stacks.get((id(owner), name))
        # What someone else has put on top of our patches must stay.
        if stack is None or stack.top is not found:
            stack = _stacks[id(owner), name] = _Stack(owner, found, found)
        stack.rebuild([*stack.layers, (self, wrap)])
        setattr(owner, name, stack.top)

    def remove(self) -> None:
        for (_, name), stack in _stacks.items():
            others = [layer for layer in stack.layers if layer[0] is not self]
            if others != stack.layers and getattr(stack.owner, name) is stack.top:
                stack.rebuild(others)
                setattr(stack.owner, name, stack.top)

    def apply_to_rule(self, primitive: Hashable, wrap: Wrap) -> None:
        """The target is a table of rules."""
        rules = self.current()
        rules[primitive] = wrap(rules[primitive])

    @contextlib.contextmanager
    def applied(self, wrap: Wrap) -> Iterator[None]:
        """For a while, on top of any others, and for all threads."""
        owner, name = self._place()
        before = getattr(owner, name)
        setattr(owner, name, wrap(before))
        try:
            yield
        finally:
            setattr(owner, name, before)

    def _place(self, subclass: type | None = None) -> tuple[object, str]:
        module, _, path = self.target.partition(":")
        parent, _, name = path.rpartition(".")
        return subclass or resolve(f"{module}:{parent}"), name


@dataclass
class _Stack:
    """The patches of one attribute."""

    owner: object
    """Held, so that its id stays its own."""
    original: object
    top: object
    layers: list[tuple[Patch, Wrap]] = field(default_factory=list)

    def rebuild(self, layers: list[tuple[Patch, Wrap]]) -> None:
        layers = sorted(layers, key=lambda layer: REGISTRY.index(layer[0]))
        top = self.original
        for _, each in layers:
            top = each(top)
        self.layers, self.top = layers, top


_stacks: dict[tuple[int, str], _Stack] = {}


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])
