"""What the program's objects hold, found without running any of its code.

Even `isinstance`, `getattr` and `==` on a class can run it: a proxy computes its `__class__`, and a
metaclass may define anything. So this asks only `type(value)`, and reads through the descriptors
and methods of built-in types.
"""

import contextlib
import functools
import gc
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    UnionType,
)
from typing import Any, Literal

from jaxscope.engine.code_lines import with_inner

MISSING: Any = object()
"""Stands for a value that is not there, such as that of an empty cell."""
CONTAINERS = (dict, list, tuple, set, frozenset, deque)

_MAX_VALUES = 50_000
_MAX_VISITS = 64
_MAX_ITEMS = 1000
_PLAIN = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes)))
_IS_HEAP_TYPE = 1 << 9
_OF_TYPE = vars(type)


@dataclass(slots=True, eq=False)
class Part:
    """A value, and where the object that holds it keeps it."""

    kind: Literal["variable", "attribute", "field", "item", "unnamed"]
    """A `field` is a named tuple's. No expression gives an `unnamed` one, as a set's member."""
    key: Any
    value: Any
    owner: "Part | None" = None
    """What `walk` found it in."""

    @property
    def step(self) -> str:
        """What an expression adds to its owner's to give it, such as `.w` or `[0]`."""
        return f"[{self.key!r}]" if self.kind == "item" else f".{self.key}"

    @property
    def path(self) -> str:
        """Such as `model.tables['x']`, or empty. An object that has no name is called `self`."""
        inwards: list[Part] = []
        part: Part | None = self
        while part and part.kind not in ("variable", "unnamed"):
            inwards.append(part)
            part = part.owner
        path = part.key if part and part.kind == "variable" else ""
        for part in reversed(inwards):
            if path or part.kind == "attribute":
                path = (path or "self") + part.step
        return path


def variable(name: str, value: object) -> Part:
    return Part("variable", name, value)


def unnamed(value: object) -> Part:
    return Part("unnamed", None, value)


def walk(
    roots: Iterable[Part],
    parts_of: Callable[[Any], Iterable[Part]] | None = None,
    limit: int = _MAX_VALUES,
) -> Iterator[Part]:
    """The roots and all that they hold, nearest first, up to `limit` parts.

    An object comes once for each place that holds it, but is opened only once. `parts_of` says what
    to follow from a value that is not plain, and is `parts` unless given.
    """
    parts_of = parts_of or parts
    pending = deque(itertools.islice(roots, limit))
    room = limit - len(pending)
    opened: dict[int, object] = {}  # Holding an object keeps its identity from being used again.
    while pending:
        yield (part := pending.popleft())
        value = part.value
        if room and id(type(value)) not in _PLAIN and id(value) not in opened:
            opened[id(value)] = value
            for inner in itertools.islice(parts_of(value), room):
                inner.owner = part
                pending.append(inner)
                room -= 1


def parts(value: Any) -> list[Part]:
    """What an object holds directly. The globals that a function reads are not part of it."""
    cls = type(value)
    if issubclass(cls, CONTAINERS):
        return items(value)
    if cls is FunctionType:
        return [variable(*pair) for pair in (closure(value) | defaults(value)).items()]
    if cls is MethodType:
        return [variable("self", value.__self__), unnamed(value.__func__)]
    if issubclass(cls, functools.partial):
        function, args, keywords = partial_parts(value)
        return [
            *map(unnamed, args),
            *itertools.starmap(variable, keywords.items()),
            unnamed(function),
        ]
    return [Part("attribute", *pair) for pair in attributes(value).items()]


def items(container: Any, limit: int = _MAX_ITEMS) -> list[Part]:
    """Of one of `CONTAINERS`. A longer one gives `limit` from each end, where changes show."""
    base: Any = container_type(container)
    if base is set or base is frozenset:
        return list(map(unnamed, list(itertools.islice(base.__iter__(container), limit))))
    size = base.__len__(container)
    source: Any = dict.items(container) if base is dict else container
    methods: Any = type(source) if base is dict else base
    # Each end is copied in one step, since another thread may be changing the container.
    head = list(itertools.islice(methods.__iter__(source), limit))
    start = max(limit, size - limit)
    tail = []
    if size > limit and base is tuple:
        tail = list(tuple.__getitem__(source, slice(start, None)))
    elif size > limit:
        tail = list(itertools.islice(methods.__reversed__(source), size - start))[::-1]
    if base is dict:
        return [part for key, item in head + tail for part in _entry(key, item)]
    if base is tuple and (names := tuple_fields(type(container))):
        return [Part("field", name, item) for name, item in zip(names, head)]
    numbered = (*enumerate(head), *enumerate(tail, start))
    return [Part("item", index, item) for index, item in numbered]


def flatten(value: object) -> tuple[list[tuple[Any, Any]], Any]:
    """As `tree_flatten_with_path`, but it raises `ValueError` at a cycle. JAX would follow it to
    a `RecursionError`, and never give back the stack that it had used up."""
    import jax

    visits: dict[int, list[object]] = {}

    def is_worn(node: object) -> bool:
        visits.setdefault(id(node), []).append(node)
        return len(visits[id(node)]) > _MAX_VISITS

    leaves, tree = jax.tree_util.tree_flatten_with_path(value, is_leaf=is_worn)
    if any(len(path) >= _MAX_VISITS for path, _ in leaves):
        raise ValueError("it holds itself")
    # What was cut short is only shared by many.
    is_cut = any(len(visits[id(leaf)]) > _MAX_VISITS for _, leaf in leaves)
    return jax.tree_util.tree_flatten_with_path(value) if is_cut else (leaves, tree)


def pytree_leaves(value: object) -> list[tuple[Any, Any]]:
    """With their paths. None if it has a cycle or keys that cannot be sorted, or is half built."""
    try:
        return flatten(value)[0]
    except Exception:
        return []


def _entry(key: object, item: object) -> list[Part]:
    return [Part("item", key, item)] if is_plain(key) else [unnamed(key), unnamed(item)]


def attributes(value: object) -> dict[str, Any]:
    """A copy of what is in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    has_read_dict = False
    for base in bases(type(value)):
        members = class_dict(base)
        for name, member in list(members.items()) if "__slots__" in members else ():
            if type(member) is MemberDescriptorType:
                with contextlib.suppress(AttributeError, TypeError):
                    found.setdefault(name, member.__get__(value))
        descriptor: Any = members.get("__dict__")
        if not has_read_dict and is_a(descriptor, (GetSetDescriptorType, MemberDescriptorType)):
            has_read_dict = True
            with contextlib.suppress(AttributeError, TypeError):
                own = descriptor.__get__(value)
                pairs = list(dict.items(own) if is_a(own, dict) else own.items())
                found.update((name, item) for name, item in pairs if type(name) is str)
    return found


def referents(value: object) -> list[Part]:
    """All that the garbage collector sees it hold but classes, even if native code keeps it."""
    attributes(value)  # Python makes a `__dict__` on first use, which would change the answer.
    return [unnamed(part) for part in gc.get_referents(value) if not is_a(part, type)]


def closure(function: FunctionType) -> dict[str, Any]:
    """Its free variables that have a value."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: value for name, cell in cells if (value := cell_value(cell)) is not MISSING}


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def defaults(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    names = reversed(code.co_varnames[: code.co_argcount])
    positional = dict(zip(names, reversed(function.__defaults__ or ())))
    return positional | (function.__kwdefaults__ or {})


def globals_read(function: FunctionType) -> dict[str, Any]:
    """The globals that it, or a function inside it, may read."""
    names = (name for code in with_inner(function.__code__) for name in code.co_names)
    values = ((name, dict.get(function.__globals__, name, MISSING)) for name in names)
    return {name: value for name, value in values if value is not MISSING}


def partial_parts(partial: object) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function, the arguments and the keywords of a `functools.partial`."""
    members = vars(functools.partial)
    return tuple(members[name].__get__(partial) for name in ("func", "args", "keywords"))


def is_a(value: object, classes: type | UnionType | tuple[type, ...]) -> bool:
    return issubclass(type(value), classes)


def is_plain(value: object) -> bool:
    """Whether it is None, or a number or a string of Python's own."""
    return id(type(value)) in _PLAIN


def container_type(value: object) -> type | None:
    """Which of `CONTAINERS` it is."""
    return next((base for base in CONTAINERS if issubclass(type(value), base)), None)


def has_native_state(cls: type) -> bool:
    """Whether its instances hold more than their `attributes`."""
    return any(
        not _OF_TYPE["__flags__"].__get__(base) & _IS_HEAP_TYPE
        or type(class_dict(base).get("__new__")) is BuiltinFunctionType
        for base in bases(cls)[:-1]
    )


def tuple_fields(cls: type) -> tuple[str, ...] | None:
    """None unless it is a named tuple."""
    fields = class_attribute(cls, "_fields") if issubclass(cls, tuple) else None
    return fields if type(fields) is tuple and all(type(f) is str for f in fields) else None


def class_attribute(cls: type, name: str) -> Any:
    """As the class or a base stores it, or `MISSING`."""
    for base in bases(cls):
        if name in (members := class_dict(base)):
            return members[name]
    return MISSING


def class_name(cls: type) -> str:
    return _OF_TYPE["__qualname__"].__get__(cls)


def class_module(cls: type) -> str:
    try:
        module = _OF_TYPE["__module__"].__get__(cls)
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def class_package(cls: type) -> str:
    return class_module(cls).partition(".")[0]


def class_dict(cls: type) -> Mapping[str, Any]:
    return _OF_TYPE["__dict__"].__get__(cls)


def bases(cls: type) -> tuple[type, ...]:
    """The class itself first, and `object` last."""
    return _OF_TYPE["__mro__"].__get__(cls)
