"""Putting together, in the worker, what `copying.py` has taken apart.

Whatever can lie on a cycle is made empty and filled afterwards.
"""

import contextlib
import dataclasses
import functools
import io
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import IO, Any, NoReturn

import jax
import numpy as np

from jaxscope.engine import objects
from jaxscope.engine.capture import pickles
from jaxscope.engine.jax_internals import retracing

_MAX_PERIOD = 2**20

_modules: dict[int, ModuleType] = {}
"""Of the copy that is loaded, by the identity of their namespaces."""


class Unavailable:
    """Stands for an object that could not be copied, and ends a trace that uses it."""

    class Used(BaseException):
        """Not an `Exception`, so that the user's code does not carry on without the object."""

    def __init__(self, what: str) -> None:
        vars(self)["_what"] = what

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unavailable.Used(self._what)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)  # A library is asking what kind of thing this is.
        self._refuse()

    __call__ = __getitem__ = __setitem__ = __contains__ = __len__ = __bool__ = _refuse
    __iter__ = __next__ = __enter__ = __exit__ = __array__ = _refuse


@contextlib.contextmanager
def loaded(data: bytes) -> Iterator[Any]:
    """Meanwhile, the copies of the user's modules are the ones that can be imported."""
    pickles.cloudpickle()
    before, unpickler = dict(sys.modules), _Unpickler(io.BytesIO(data))
    try:
        value = unpickler.load()
        while pair := unpickler.load():
            vars(pair[0]).update(pair[1])
        yield value
    finally:
        for name, found in list(sys.modules.items()):
            if any(found is copy for copy in _modules.values()):
                del sys.modules[name]
        sys.modules.update(before)
        _modules.clear()


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._namespaces: dict[int, dict[str, Any]] = {}

    def persistent_load(self, pid: tuple[str, Any]) -> object:
        kind, detail = pid
        if kind == "unavailable":
            return Unavailable(detail)
        if detail not in self._namespaces:
            new = ModuleType("")
            self._namespaces[detail], _modules[id(vars(new))] = vars(new), new
        return self._namespaces[detail]


def module(namespace: dict[str, Any], about: dict[str, Any], is_package: bool) -> ModuleType:
    namespace.update(about, **({"__path__": []} if is_package else {}))
    sys.modules[about["__name__"]] = found = _modules[id(namespace)]
    return found


def function(
    code: CodeType, namespace: dict[str, Any], cells: tuple[CellType, ...] | None, _: object
) -> FunctionType:
    namespace.setdefault("__builtins__", __builtins__)
    return FunctionType(code, namespace, closure=cells)


def fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    function.__globals__.update(state[0])
    for name, value in state[1].items():
        setattr(function, name, value)


def cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, state: tuple[object]) -> None:
    (cell.cell_contents,) = state


def empty_class(
    meta: type,
    name: str,
    bases: tuple[type, ...],
    start: dict[str, Any],
    fields: dict[str, dict[str, Any]],
    _: object,
) -> type:
    """`fields` has the metadata of each, for a base class that makes a dataclass of it."""
    body = dict(start)
    if fields and "__slots__" not in start:
        body["__annotations__"] = dict.fromkeys(fields, object)
        body |= {n: dataclasses.field(metadata=m, kw_only=True) for n, m in fields.items()}
    cls = types.new_class(name, bases, {"metaclass": meta}, lambda space: space.update(body))
    for field in fields:
        if isinstance(vars(cls).get(field), dataclasses.Field):
            type.__delattr__(cls, field)
    return cls


def fill_class(cls: type, state: tuple[dict[str, Any], retracing.Registration | None]) -> None:
    members, pytree = state
    for name, member in members.items():
        type.__setattr__(cls, name, member)
    if pytree:
        retracing.register_pytree(cls, pytree)


def instance(cls: Any) -> object:
    base: Any = next((base for base in (dict, list) if issubclass(cls, base)), object)
    return base.__new__(cls)


def fill_instance(value: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, items = state
    for name, attribute in attributes.items():
        if type(slot := objects.class_attribute(type(value), name)) is MemberDescriptorType:
            slot.__set__(value, attribute)
        else:
            object.__getattribute__(value, "__dict__")[name] = attribute
    if items:
        (dict.update if type(items) is dict else list.extend)(value, items)


def lru_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    results: list[object] = []

    def recall_or_call(*args: Any, **kwargs: Any) -> Any:
        return results.pop() if results else function(*args, **kwargs)

    cached: Any = functools.lru_cache(**parameters)(recall_or_call)
    cached.results_to_recall = results
    return cached


def fill_lru_cache(cached: Any, state: tuple[list[tuple[Any, Any]], dict[str, Any]]) -> None:
    """In an empty cache, a random table would be drawn again, and look like a fault."""
    entries, attributes = state
    for key, result in entries:
        # The arguments, then a mark with each keyword and its value, then perhaps their types.
        words = list(key) if type(key) is tuple else [key]
        mark = next((n for n, word in enumerate(words) if type(word) is object), None)
        if cached.cache_parameters()["typed"]:
            types_given = len(words) // 2 if mark is None else mark + (len(words) - 2 * mark) // 3
            del words[len(words) - types_given :]
        keywords = [] if mark is None else words[mark + 1 :]
        cached.results_to_recall[:] = [result]
        cached(*words[:mark], **dict(zip(keywords[::2], keywords[1::2])))
    cached.results_to_recall.clear()
    vars(cached).update(attributes)


def repeating(sample: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An array of any size in little memory. Its values are real ones, and vary along each axis."""
    steps = [int(length <= _MAX_PERIOD) for length in shape]
    data = np.resize(sample, 1 + sum(step * length for step, length in zip(steps, shape)))
    return np.lib.stride_tricks.as_strided(data, shape, [step * data.itemsize for step in steps])


def file(path: str, mode: str, encoding: str | None, offset: int) -> IO[Any]:
    opened = open(path, mode if encoding else f"{mode}b", encoding=encoding)  # noqa: SIM115
    if offset:
        opened.seek(offset)
    return opened


def global_generator(is_pythons: bool) -> object:
    return (random.random if is_pythons else np.random.get_state).__self__  # type: ignore


def lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def device(position: int) -> object:
    """The worker has as many devices as the program, and all are CPUs."""
    return jax.devices()[position]
