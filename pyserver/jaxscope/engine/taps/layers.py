"""Working out, while JAX traces, which part of the model each statement belongs to.

A layer is known by its arrays: a pytree whose leaves are among those of the model is that part of
it. The answer rides in the name stack, so it reaches the backward pass too. `labels.py` reads it.
"""

import ast
import itertools
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath

from jaxscope.engine import objects
from jaxscope.engine.jax_internals import marks, trace_stack
from jaxscope.engine.jax_internals.core import Trace
from jaxscope.source.sites import AccessPath, StatementSites

Leaves = Sequence[tuple[KeyPath, jax.Array]]
Keys = tuple[str, ...]
"""Each as in `.attn` or `[2]`."""

_NAMES_OF_MODELS = re.compile("param|weight|layer|block|model")

_trace_numbers: weakref.WeakKeyDictionary[Trace, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


class Layer(NamedTuple):
    path: str = ""
    """As in `.blocks[2].attn`, or Linen's `/Block_2/attn`."""
    root: str = ""
    """The variable that `path` starts from."""
    is_model: bool = False
    """Otherwise it may be data, unless the caller of this trace knows better."""
    is_absolute: bool = False
    """Otherwise it is relative to what this trace was given, as JAX may use the trace again."""
    length: int | None = None
    """Of the first axis, if all of its arrays agree, as those that a `scan` takes must."""
    is_array: bool = False


class InLayer(marks.Mark):
    """One execution of a statement."""

    owner: int
    code: CodeType
    trace: int
    layer: Layer
    passes: tuple[int, ...]
    """Through each Python loop that is under way in this trace, from 0."""
    given: tuple[Layer, ...]
    """The parts that the statement reads, and so may hand to a `jit` or a `scan`."""


@dataclass(eq=False)
class _Root:
    layer: Layer
    trace: int
    is_bundle: bool
    """It is a tuple of what a loop's body is given, whose positions name nothing."""
    lengths: dict[Keys, int | None] = field(default_factory=dict)
    """For each part of it."""
    arrays: set[Keys] = field(default_factory=set)


class _Part(NamedTuple):
    root: _Root
    keys: Keys


@dataclass
class _Loop:
    number: int = -1
    part: _Part | None = None


class LayerTracker:
    """For one execution of a function's body."""

    def __init__(self, code: CodeType, caller: "LayerTracker | None") -> None:
        staging = trace_stack.current_staging()
        self._code, self._number = code, next(_numbers)
        self.trace = _trace_numbers.setdefault(staging, self._number) if staging else 0
        self._is_differentiating = trace_stack.is_differentiating()
        self.is_differentiated_function = self._is_differentiating and not (
            caller and caller._is_differentiating
        )
        self._known: dict[int, tuple[jax.Array, _Part]] = caller._known if caller else {}
        """By identity, each leaf of the pytrees that the functions under way hold."""
        self._own: list[int] = []
        self._parts: dict[str, _Part] = dict(caller._parts) if caller and code.co_freevars else {}
        self._parts = {name: self._parts[name] for name in code.co_freevars if name in self._parts}
        outer = caller._mark if caller and caller.trace == self.trace else None
        self._layer = outer.layer if outer else Layer()
        self._passes = outer.passes if outer else ()
        self._loops: dict[int, _Loop] = {}
        self._statement: StatementSites | None = None
        self._mark: InLayer | None = None

    def enter(self, values: Mapping[str, object], leaves: Mapping[str, Leaves]) -> None:
        """Given its parameters, in order, and the arrays in each."""
        known = {name: self._part_of(each) for name, each in leaves.items() if each}
        models = [n for n, part in known.items() if not part and self._is_model(n, values, leaves)]
        models = [name for name in models if leaves[name][0][0]]
        found = []
        for name in known:
            self._bind(name, values, leaves, is_named=len(models) > 1 and name in models)
            part, is_bare = self._parts.get(name), not leaves[name][0][0]
            if part and (not is_bare or self._may_stand_for_layer(part)):
                found.append(
                    (not part.root.layer.is_model, not part.keys, is_bare, len(found), part)
                )
        if found:
            layer = self._layer_of(min(found)[-1])
            # A function that is handed the whole model stays in the layer that called it.
            is_wider = self._layer.is_model and self._layer.path.startswith(layer.path)
            if not is_wider and layer.is_model >= self._layer.is_model:
                self._layer = layer
        self._layer = _linen_layer(values.get("self")) or self._layer
        self._mark_statement(())

    def begin(self, statement: StatementSites | None, values: Mapping[str, object]) -> None:
        self._statement = statement
        loops = statement.loops if statement else ()
        self._loops = {line: self._loops.get(line) or _Loop() for line in loops}
        if statement and statement.begins_loop:
            line = statement.loops[-1]
            self._loops[line] = _Loop(self._loops[line].number + 1)
        paths = [path for path in statement.paths if path.name in self._parts] if statement else []
        for path in paths if loops else ():
            indices = [n for n, step in enumerate(path.steps, 1) if _is_indexed_by_name(step)]
            if indices:
                self._note_pass(
                    [self._follow(path._replace(steps=path.steps[: indices[-1]]), values)]
                )
        self._mark_statement(tuple(self._layer_of(self._follow(path, values)) for path in paths))

    def bind(self, values: Mapping[str, object], leaves: Mapping[str, Leaves]) -> None:
        """The statement has given values to the names of `leaves`."""
        for name in leaves:
            self._bind(name, values, leaves, is_named=bool(self._layer.path))
        if self._note_pass([self._parts[name] for name in leaves if name in self._parts]):
            self._mark_statement(())

    def leave(self) -> None:
        for key in self._own:
            self._known.pop(key, None)
        if self._mark:
            marks.swap(self._mark, None)

    def _may_stand_for_layer(self, array: _Part) -> bool:
        """One weight among several may, and so may a leaf under `jax.tree.map`."""
        is_numbered = any(character.isdigit() for character in "".join(array.keys))
        return array.root.layer.is_model and (is_numbered or not self._is_differentiating)

    def _mark_statement(self, given: tuple[Layer, ...]) -> None:
        loops = self._loops.values()
        part = next((loop.part for loop in reversed(loops) if loop.part), None)
        mark = InLayer(
            owner=self._number,
            code=self._code,
            trace=self.trace,
            layer=self._layer_of(part) if part else self._layer,
            passes=(*self._passes, *(loop.number for loop in loops)),
            given=given,
        )
        marks.swap(self._mark, mark)
        self._mark = mark

    def _note_pass(self, parts: list[_Part]) -> bool:
        """The first part of the model that a pass through a loop takes up is its layer."""
        parts = [part for part in parts if part.keys and part.root.layer.is_model]
        loop = next(reversed(self._loops.values()), None)
        if not (loop and parts) or loop.part:
            return False
        alike = [part.keys for part in parts if part.root is parts[0].root]
        loop.part = _Part(parts[0].root, common_start(alike))
        return True

    def _bind(
        self, name: str, values: Mapping[str, object], leaves: Mapping[str, Leaves], is_named: bool
    ) -> None:
        self._parts.pop(name, None)
        if not leaves[name]:
            return
        part, is_model = self._part_of(leaves[name]), self._is_model(name, values, leaves)
        if part is None and type(values[name]) is tuple:
            # As in the `(blocks, masks)` that a `scan` is given.
            first = [(path[1:], x) for path, x in leaves[name] if path[0] == leaves[name][0][0][0]]
            part = self._part_of(first) if first[0][0] else None
            part = part if part and part.root.layer.is_model else None
        if part and part.root.layer.is_model >= is_model:
            self._parts[name] = part
        elif is_model or leaves[name][0][0]:
            is_absolute = self.is_differentiated_function and self._statement is None
            base = Layer() if is_absolute else self._mark.layer if self._mark else self._layer
            path = base.path + f".{name}" * is_named
            layer = Layer(path, name, is_model, is_absolute or base.is_absolute)
            root = _Root(layer, self.trace, not is_model and type(values[name]) is tuple)
            self._parts[name] = _Part(self._filled(root, leaves[name]), ())

    def _is_model(
        self, name: str, values: Mapping[str, object], leaves: Mapping[str, Leaves]
    ) -> bool:
        keys, leaf = leaves[name][-1]
        is_argument = self._statement is None
        if is_argument and self.is_differentiated_function:
            return any(trace_stack.has_tangent(x) for _, x in leaves[name])
        is_named_so = _NAMES_OF_MODELS.search(name.lower()) is not None
        return callable(values[name]) or (is_named_so and (bool(keys) or leaf.ndim > 1))

    def _filled(self, root: _Root, leaves: Leaves) -> _Root:
        for path, leaf in leaves:
            keys, length = spell_keys(path), leaf.shape[0] if leaf.ndim else None
            for end in range(len(keys) + 1):
                if root.lengths.setdefault(keys[:end], length) != length:
                    root.lengths[keys[:end]] = None
            root.arrays.add(keys)
            known = self._known.get(id(leaf))
            if not known or known[1].root.layer.is_model < root.layer.is_model:
                self._known[id(leaf)] = leaf, _Part(root, keys)
                self._own.append(id(leaf))
        return root

    def _part_of(self, leaves: Leaves) -> _Part | None:
        ends = []
        for path, leaf in (leaves[0], leaves[-1]):
            if (known := self._known.get(id(leaf))) is None:
                return None
            root, keys = known[1]
            outer = len(keys) - len(path)
            ends.append(_Part(root, keys[:outer] if keys[outer:] == spell_keys(path) else keys))
        if ends[0].root is not ends[1].root:
            return None
        return _Part(ends[0].root, common_start([end.keys for end in ends]))

    def _follow(self, path: AccessPath, values: Mapping[str, object]) -> _Part:
        """As far as it leads through the model. Nothing of the user's is run."""
        root, keys = self._parts[path.name]
        for step in path.steps:
            if isinstance(step, ast.Attribute):
                key = step.attr
            else:
                index = step.slice
                key = values.get(index.id) if isinstance(index, ast.Name) else None
                key = index.value if isinstance(index, ast.Constant) else key
            if type(key) not in (int, str) or (*keys, _spell_key(key)) not in root.lengths:
                break
            keys = (*keys, _spell_key(key))
        return _Part(root, keys)

    def _layer_of(self, part: _Part) -> Layer:
        layer = part.root.layer
        return layer._replace(
            path=layer.path + "".join(part.keys[part.root.is_bundle :]),
            is_absolute=layer.is_absolute or part.root.trace != self.trace,
            length=part.root.lengths.get(part.keys),
            is_array=part.keys in part.root.arrays,
        )


def spell_keys(path: KeyPath) -> Keys:
    """Dicts, lists and modules all read alike."""
    return tuple(_spell_key(_key_of(entry)) for entry in path)


def common_start(paths: Sequence[Keys]) -> Keys:
    shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths))
    return tuple(keys[0] for keys in shared)


def _key_of(entry: object) -> object:
    fields = (getattr(entry, field, None) for field in ("name", "idx", "key"))
    return next((key for key in fields if key is not None), entry)


def _spell_key(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def _is_indexed_by_name(step: ast.expr) -> bool:
    return isinstance(step, ast.Subscript) and isinstance(step.slice, ast.Name)


def _linen_layer(value: object) -> Layer | None:
    """Linen's modules hold no arrays, but know their own paths."""
    module = getattr(sys.modules.get("flax.linen"), "Module", None)
    scope = module and objects.is_a(value, module) and objects.attributes(value).get("scope")
    if not scope:
        return None
    return Layer("/" + "/".join(map(str, scope.path)), is_model=True, is_absolute=True)
