"""Which keys a jaxpr consumes, and which of them twice.

Each key is named by where it came from, so two equal names are two equal keys, and no value is ever
read. A seed starts a new name: writing `key(0)` twice is taken to be meant.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxscope.engine.ir.program import shaped
from jaxscope.engine.ir.structure import Branch, Call, Loop, Map, bodies, structure
from jaxscope.engine.jax_internals import jaxprs, marks, tap_primitives
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn, Literal, SourceInfo, Var

_MAX_NAME_SIZE = 24
_MAX_USES_PER_ROOT = 1024
_MAX_REUSES = 50

_CONSUMERS = {"random_bits", "random_split", "random_gamma"}
_SAME_VALUE = {
    *("random_wrap", "random_unwrap", "squeeze", "broadcast_in_dim", "convert_element_type"),
    *(tap_primitives.PROBE, "copy", "name", "stop_gradient", "device_put", "stage", "pvary"),
    *("sharding_constraint", "reshard", "mesh_cast", "pbroadcast"),
}
_ARITHMETIC = {
    *("random_fold_in", "add", "sub", "mul", "rem", "lt", "select_n", "iota", "axis_index"),
    *("reshape", "slice", "dynamic_slice"),
}
PART = "part"
"""A step to some of an array's keys."""


class Root:
    """An array of which nothing more is known."""

    __slots__ = ("is_concrete", "uses")

    def __init__(self, is_concrete: bool = False) -> None:
        self.is_concrete = is_concrete
        """Whether it exists in the running program, and not only in a jaxpr."""
        self.uses: dict[tuple[Any, ...], Any] = {}


class KeyName(NamedTuple):
    root: Any
    """A `Root`, the position of an argument, or a constant in a tuple."""
    steps: tuple[tuple[Any, ...], ...] = ()
    """Each is an operation, its settings, and the names of its other operands."""
    size: int = 1

    def then(self, operation: str, settings: Any, *operands: "KeyName") -> "KeyName":
        size = self.size + 1 + sum(operand.size for operand in operands)
        if size > _MAX_NAME_SIZE:
            return KeyName(Root())
        return KeyName(self.root, (*self.steps, (operation, settings, *operands)), size)


class Use(NamedTuple):
    sources: tuple[SourceInfo, ...]
    """Of the equation that consumes the key, and then of each one around it."""
    is_captured: bool = False
    """Whether a compiled function has the key as a constant."""

    def within(self, source: SourceInfo) -> "Use":
        return Use((*self.sources, source), self.is_captured)


class Reuse(NamedTuple):
    first: Use
    second: Use
    loop: int | None = None
    """If they are in two iterations of a compiled loop, where that is in `second.sources`."""


@dataclass
class KeyFlow:
    uses: list[tuple[KeyName, Use]] = field(default_factory=list)
    """Of the keys that a caller can reach."""
    results: list[KeyName] = field(default_factory=list)
    reuses: list[Reuse] = field(default_factory=list)


def is_keylike(aval: Any) -> bool:
    dtype, shape = getattr(aval, "dtype", None), getattr(aval, "shape", ())
    if dtype is None or hasattr(aval, "inner_aval"):
        return False
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return True
    return dtype == np.uint32 and shape[-1:] in ((2,), (4,))


def is_counter(aval: Any) -> bool:
    """Whether it is the kind of number that is folded into a key."""
    return getattr(aval, "shape", None) == () and getattr(aval.dtype, "kind", "") in ("i", "u")


def consumes_keys(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name in _CONSUMERS for eqn in jaxprs.walk(jaxpr))


def constant(value: Any) -> KeyName | None:
    value = jaxprs.unwrapped(value)
    is_whole = isinstance(value, int) or (
        isinstance(value, np.ndarray | np.generic) and not value.ndim and value.dtype.kind in "iu"
    )
    return KeyName((int(value),)) if is_whole else None


def is_in_derivative(source: SourceInfo) -> bool:
    """Whether it belongs to a derivative, which must draw what the forward pass drew."""
    stack = source.name_stack.stack
    return bool(stack) and any(
        (isinstance(entry, marks.CustomRule) and entry.rule in ("jvp", "bwd"))
        or (isinstance(entry, marks.Transform) and entry.name == "transpose")
        or entry.name == "rematted_computation"
        for entry in stack
    )


def substitute(
    name: KeyName, argument: Callable[[int], KeyName], renamed: dict[Root, Root]
) -> KeyName:
    """A callee's name in its caller's terms. What the callee made is new in each call."""
    root = name.root
    if type(root) is int:
        result = argument(root)
    elif type(root) is Root and not root.is_concrete:
        result = KeyName(renamed.setdefault(root, Root()))
    else:
        result = KeyName(root)
    for operation, settings, *operands in name.steps:
        others = [substitute(operand, argument, renamed) for operand in operands]
        result = _step(result, operation, settings, others)
    return result


def _step(name: KeyName, operation: str, settings: Any, others: Sequence[KeyName]) -> KeyName:
    if operation == "dynamic_slice" and all(type(o.root) is tuple and not o.steps for o in others):
        starts = [other.root[0] for other in others]
        return _slice(name, settings[0], settings[1], starts)
    return name.then(operation, settings, *others)


def _slice(
    name: KeyName, whole: Sequence[int], sizes: Sequence[int], starts: Sequence[int]
) -> KeyName:
    cuts = zip(range(len(whole)), starts, sizes)
    cuts = tuple(cut for cut in cuts if cut[2] != whole[cut[0]])
    return name.then(PART, cuts) if cuts else name


def earlier_use(uses: Mapping[tuple[Any, ...], Any], steps: tuple[Any, ...]) -> Any:
    """Of this key, of an array that holds it, or of a key that it holds."""
    found = uses.get(steps) or uses.get((*steps, PART))
    while found is None and steps and steps[-1][0] == PART:
        steps = steps[:-1]
        found = uses.get(steps)
    return found


def note_use(uses: dict[tuple[Any, ...], Any], steps: tuple[Any, ...], use: Any) -> None:
    # A run may fold a million steps into one key. The first ones and the latest are kept.
    while len(uses) >= _MAX_USES_PER_ROOT:
        uses.popitem()
    uses[steps] = use
    if steps and steps[-1][0] == PART:
        uses[(*steps[:-1], PART)] = use


class FlowReader:
    def __init__(self, name_array: Callable[[Any], KeyName]) -> None:
        """`name_array` names an array of the running program."""
        self._name_array = name_array
        self._flows: weakref.WeakKeyDictionary[Jaxpr, KeyFlow] = weakref.WeakKeyDictionary()

    def read(self, jaxpr: Jaxpr) -> KeyFlow:
        if jaxpr not in self._flows:
            self._flows[jaxpr] = self._read(jaxpr)
        return self._flows[jaxpr]

    def read_loop(self, loop: Loop, source: SourceInfo) -> list[Reuse]:
        """The reuses that a loop has whatever it is given."""
        scope = _Scope(self)
        count = len(jaxprs.opened(loop.body)[0].invars)
        scope.loop(loop, [KeyName(position) for position in range(count)], source)
        return scope.flow.reuses

    def _read(self, jaxpr: Jaxpr) -> KeyFlow:
        body, consts = jaxprs.opened(jaxpr)
        scope = _Scope(self)
        for variable, value in zip(body.constvars, consts):
            if is_keylike(variable.aval) or is_counter(variable.aval):
                scope.names[variable] = self._name_array(*jaxprs.buffers(value))
        scope.names.update((v, KeyName(position)) for position, v in enumerate(body.invars))
        for eqn in body.eqns:
            scope.evaluate(eqn)
        flow = scope.flow
        flow.results = [scope.name(variable) for variable in body.outvars]
        returned = {name.root for name in flow.results}
        flow.uses = [
            (name, use)
            for name, use in dict(flow.uses).items()
            if type(name.root) is int or name.root in returned or _is_concrete(name)
        ]
        return flow


def _is_concrete(name: KeyName) -> bool:
    return type(name.root) is Root and name.root.is_concrete


class _Scope:
    """One jaxpr, while it is being read."""

    def __init__(self, reader: FlowReader) -> None:
        self._reader = reader
        self.names: dict[Var, KeyName] = {}
        self.flow = KeyFlow()
        self._uses: dict[Any, dict[tuple[Any, ...], Use]] = {}

    def name(self, atom: Var | Literal) -> KeyName:
        if isinstance(atom, Literal):
            return constant(atom.val) or KeyName(Root())
        if atom not in self.names:
            self.names[atom] = KeyName(Root())
        return self.names[atom]

    def evaluate(self, eqn: JaxprEqn) -> None:
        if eqn.outvars and not eqn.params.get("differentiated"):
            self.names.update(zip(eqn.outvars, self._results(eqn)))

    def _results(self, eqn: JaxprEqn) -> Sequence[KeyName]:
        primitive, source = eqn.primitive.name, eqn.source_info
        if primitive in _SAME_VALUE:
            return [self.name(atom) for atom in eqn.invars]
        if primitive in _ARITHMETIC or primitive in ("unstack", "split"):
            return self._derive(eqn)
        kind = structure(eqn)
        is_relevant = primitive in _CONSUMERS or isinstance(kind, Call | Branch | Loop | Map)
        if not is_relevant or is_in_derivative(source):
            return ()
        operands = [self.name(atom) for atom in eqn.invars]
        if primitive in _CONSUMERS:
            self._consume([(operands[0], Use((source,), _is_concrete(operands[0])))])
            return ()
        if isinstance(kind, Loop):
            return self.loop(kind, operands, source)
        callees = bodies(eqn)
        given = [operands[position] for position in callees[0].operands]
        return self._call([callee.jaxpr for callee in callees], given, source)

    def _derive(self, eqn: JaxprEqn) -> Sequence[KeyName]:
        primitive, params, aval = eqn.primitive.name, eqn.params, shaped(eqn.outvars[0])
        if getattr(aval.dtype, "kind", "") in ("f", "c", "V") and not is_keylike(aval):
            return ()
        name, *others = [self.name(atom) for atom in eqn.invars] or [KeyName(())]
        whole = shaped(eqn.invars[0]).shape if eqn.invars else ()
        if primitive in ("unstack", "split"):
            axis, sizes = params["axis"], params.get("sizes") or [1] * len(eqn.outvars)
            starts = np.cumsum([0, *sizes]).tolist()
            return [name.then(PART, ((axis, start, n),)) for start, n in zip(starts, sizes)]
        if primitive == "slice" and set(params["strides"] or (1,)) == {1}:
            return [_slice(name, whole, aval.shape, params["start_indices"])]
        if primitive == "dynamic_slice":
            return [_step(name, primitive, (whole, aval.shape), others)]
        if primitive == "reshape" and [n for n in whole if n != 1] == [
            n for n in aval.shape if n != 1
        ]:
            return [name]
        settings = "" if primitive == "random_fold_in" or not params else str(params)
        return [name.then(primitive, settings, *others)]

    def _consume(self, uses: Iterable[tuple[KeyName, Use]], loop: bool = False) -> None:
        """None of these reuses another: they are a callee's, or in exclusive branches."""
        uses = list(uses)
        for name, use in uses:
            if first := earlier_use(self._uses.get(name.root, {}), name.steps):
                self._add(Reuse(first, use, len(use.sources) - 1 if loop else None))
        for name, use in uses:
            note_use(self._uses.setdefault(name.root, {}), name.steps, use)
        self.flow.uses += uses

    def _add(self, reuse: Reuse) -> None:
        if len(self.flow.reuses) < _MAX_REUSES:
            self.flow.reuses.append(reuse)

    def _call(
        self,
        branches: Sequence[Jaxpr],
        operands: Sequence[KeyName],
        source: SourceInfo,
        again: bool = False,
    ) -> list[KeyName]:
        uses, results = [], []
        for flow in map(self._reader.read, branches):
            renamed: dict[Root, Root] = {}
            for name, use in flow.uses:
                name = substitute(name, operands.__getitem__, renamed)
                uses.append((name, Use((*use.sources, source), _is_concrete(name))))
            results.append([substitute(n, operands.__getitem__, renamed) for n in flow.results])
            for first, second, loop in () if again else flow.reuses:
                self._add(Reuse(first.within(source), second.within(source), loop))
        self._consume(uses, loop=again)
        return [names[0] if len(set(names)) == 1 else KeyName(Root()) for names in zip(*results)]

    def loop(self, loop: Loop, operands: list[KeyName], source: SourceInfo) -> list[KeyName]:
        test_consts, consts, carry, xs = loop.split(operands)
        rows = [name.then(PART, "each") for name in xs]
        if loop.test is not None:
            # A key that the test closes over is the same in each iteration.
            for again in (False, True):
                any_carry = [KeyName(Root()) for _ in carry]
                self._call([loop.test], [*test_consts, *any_carry], source, again=again)
        if loop.length == 0:
            return []
        if loop.length == 1:
            return self._call([loop.body], [*consts, *carry, *rows], source)[: loop.carry]
        return self._iterate(loop.body, consts, carry, rows, source)

    def _iterate(
        self,
        body: Jaxpr,
        consts: list[KeyName],
        carry: list[KeyName],
        rows: list[KeyName],
        source: SourceInfo,
    ) -> list[KeyName]:
        """Two iterations show whatever one of them repeats of the one before."""
        once = self._call([body], [*consts, *carry, *rows], source)[: len(carry)]
        later_rows = [KeyName(Root()) for _ in rows]
        twice = self._call([body], [*consts, *once, *later_rows], source, again=True)
        # Any other name may depend on how many iterations there are.
        older = {name.root for name in (*consts, *carry, *once)}
        return [
            last if start == before == last or last.root not in older else KeyName(Root())
            for start, before, last in zip(carry, once, twice)
        ]
