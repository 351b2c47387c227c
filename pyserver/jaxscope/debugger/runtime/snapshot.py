"""Records a Python value that holds tracers, so as to rebuild it later around real arrays."""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxscope.engine import objects
from jaxscope.engine.jax_internals import refs
from jaxscope.engine.jax_internals.core import Tracer

# A variable may lead to the whole heap. What lies past these limits is kept as it is.
_MAX_DEPTH = 16
_MAX_OBJECTS = 50_000

_OPAQUE = (
    *(type, types.ModuleType, types.FunctionType, types.MethodType),
    *(str, bytes, int, float, complex, types.NoneType),
)

_Opened = tuple[list[object], Callable[[list[object]], object]]


class Unavailable:
    """Stands where a variable's value is not known, and says why."""

    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"<not available here: {self._reason}>"

    def _refuse(self, *_: object) -> Any:
        raise ValueError(f"not available here: {self._reason}")

    # Otherwise `x == 0` would be False and `bool(x)` True, as if they were answers.
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __pow__ = __neg__ = _refuse
    __getitem__ = __array__ = _refuse
    __hash__ = object.__hash__


@dataclasses.dataclass(frozen=True)
class Snapshot:
    rebuild: Callable[[Sequence[Any]], Any]  # from the arrays that the callback received
    holds_tracers: bool = True


def constant(value: object) -> Snapshot:
    return Snapshot(lambda _: value, holds_tracers=False)


def unavailable(reason: str) -> Snapshot:
    return Snapshot(lambda _: Unavailable(reason))


def take(value: object, on_tracer: Callable[[Any], Snapshot]) -> Snapshot:
    """`on_tracer` decides what becomes of each tracer and each mutable array in `value`."""
    return _Walk(on_tracer).visit(value, 0)


class _Walk:
    def __init__(self, on_tracer: Callable[[Any], Snapshot]) -> None:
        self._on_tracer = on_tracer
        self._budget = _MAX_OBJECTS
        # Holding each object keeps its id from being reused by one that flattening makes.
        self._seen: dict[int, tuple[object, Snapshot]] = {}

    def visit(self, value: object, depth: int) -> Snapshot:
        if objects.is_a(value, Tracer) or refs.is_mutable_array(value):
            return self._on_tracer(value)
        self._budget -= 1
        if objects.is_a(value, _OPAQUE) or depth > _MAX_DEPTH or self._budget < 0:
            return constant(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, constant(value)  # what a cycle finds
            self._seen[id(value)] = value, self._visit_parts(value, depth)
        return self._seen[id(value)][1]

    def _visit_parts(self, value: object, depth: int) -> Snapshot:
        opened = _open(value)
        if opened is None or len(opened[0]) > self._budget:
            return constant(value)
        children, close = opened
        parts = [self.visit(child, depth + 1) for child in children]
        holds_tracers = any(part.holds_tracers for part in parts)
        # Lists and dicts are copied in any case: later lines may change them before the stop.
        if not holds_tracers and type(value) not in (dict, list, tuple):
            return constant(value)
        name = type(value).__name__

        def rebuild(arrays: Sequence[object]) -> object:
            try:
                return close([part.rebuild(arrays) for part in parts])
            except Exception as error:  # a pytree's `unflatten` is the user's code
                return Unavailable(f"rebuilding this {name} raised {type(error).__name__}")

        return Snapshot(rebuild, holds_tracers)


def _open(value: Any) -> _Opened | None:
    """A container's children, and the function that puts new ones in their place."""
    kind = type(value)
    if kind is dict:  # as a pytree it would lose its order, and fail on keys of mixed types
        keys = list(value)
        return list(value.values()), lambda children: dict(zip(keys, children))
    if kind in (list, tuple):
        return list(value), kind
    try:
        if jax.tree_util.all_leaves([value]):
            return _open_plain_object(value)
        children, structure = jax.tree_util.tree_flatten(value, lambda node: node is not value)
        return children, structure.unflatten
    except Exception:
        return None


def _open_plain_object(value: object) -> _Opened | None:
    kind = type(value)
    # A copy's `__del__` would release what the original owns.
    has_finalizer = objects.class_attribute(kind, "__del__") is not objects.MISSING
    if has_finalizer or objects.class_package(kind) in ("jax", "jaxlib"):
        return None
    attributes = objects.attributes(value)
    names = list(attributes)

    def close(children: list[object]) -> object:
        copy = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
        for name, child in zip(names, children):
            slot = objects.class_attribute(kind, name)
            if type(slot) is types.MemberDescriptorType:
                slot.__set__(copy, child)
            else:
                object.__getattribute__(copy, "__dict__")[name] = child
        return copy

    return list(attributes.values()), close
