"""A jaxpr in a form that can be compared with another's, constants included."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from jaxscope.engine.checks.impure import state
from jaxscope.engine.jax_internals import jaxprs, tap_removal, traces
from jaxscope.model.spelling import spell_type

_COMMUTATIVE = {"add", "add_any", "mul", "max", "min", "and", "or"}
_LABELS = {"name", "debug_info"}
_SHOWN_ELEMENTS = 4
_MAX_READ_BYTES = 2**26
_MAX_ROW = 100


@dataclass(frozen=True)
class Row:
    """An equation."""

    head: str
    operands: str = ""
    params: tuple[tuple[str, Any], ...] = ()
    constants: tuple[str, ...] = ()
    """Digests, since long ones are shown only in part."""
    traceback: Any = field(default=None, compare=False)

    def beside(self, other: "Row") -> str:
        """As text, with only the parameters that tell it from the other."""
        own = [p for p in self.params if p not in other.params] if self.head == other.head else []
        params = f"[{' '.join(f'{name}={value}' for name, value in own)}]" if own else ""
        text = f"{self.head}{params} {self.operands}".strip()
        return text if len(text) <= _MAX_ROW else text[: _MAX_ROW - 1] + "…"


@dataclass(frozen=True)
class Difference:
    first: str
    second: str
    traceback: Any


@dataclass(frozen=True)
class Listing:
    digest: str
    """Of what it computes. Names, dead code and the order of independent work do not count."""
    rows: tuple[Row, ...]

    def as_data(self) -> "Listing":
        """Fit to be sent to another process."""
        return Listing(self.digest, tuple(replace(row, traceback=None) for row in self.rows))

    def difference(self, other: "Listing") -> Difference | None:
        if self.digest == other.digest:
            return None
        end = Row("(no more equations)")
        pairs = itertools.zip_longest(self.rows, other.rows, fillvalue=end)
        mine, theirs = next(((a, b) for a, b in pairs if a != b), (end, end))
        first, second = mine.beside(theirs), theirs.beside(mine)
        hint = " (differs further on)" * (first == second)
        return Difference(first, second + hint, theirs.traceback or mine.traceback)


def list_jaxpr(traced: traces.Traced) -> Listing:
    reader = _Reader()
    body = jaxprs.opened(tap_removal.strip(traced.jaxpr))[0]
    return Listing(reader.read(body, traced.constants), tuple(reader.rows))


class _Reader:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._digests: dict[int, str] = {}

    def read(self, jaxpr: Any, constants: Sequence[Any]) -> str:
        values: dict[Any, tuple[str, str]] = {}
        """For each variable: how it is shown, and a digest of how it is computed."""
        fresh = map(_variable_name, itertools.count())
        names = itertools.chain(
            getattr(jaxpr.debug_info, "arg_names", None) or (), itertools.repeat("")
        )
        for position, (variable, name) in enumerate(zip(jaxpr.invars, names)):
            values[variable] = name or next(fresh), f"input {position}"
        for position, variable in enumerate(jaxpr.constvars):
            is_given = position < len(constants)
            values[variable] = _constant(constants[position]) if is_given else (next(fresh), "")

        def operands(atoms: Sequence[Any]) -> list[tuple[str, str]]:
            return [_constant(a.val) if isinstance(a, jaxprs.Literal) else values[a] for a in atoms]

        effects = []
        for eqn in jaxpr.eqns:
            inputs, name = operands(eqn.invars), eqn.primitive.name
            # The rows of the jaxprs inside it come first, as they hold the finer difference.
            params = [
                (k, self._parameter(v)) for k, v in sorted(eqn.params.items()) if k not in _LABELS
            ]
            digests = [digest for _, digest in inputs]
            types = [_type(variable.aval) for variable in eqn.outvars]
            digest = _hash(
                name, params, sorted(digests) if name in _COMMUTATIVE else digests, types
            )
            for index, variable in enumerate(eqn.outvars):
                values[variable] = next(fresh), f"{digest} {index}"
            effects += [digest] * bool(eqn.effects)
            results = " ".join(f"{values[v][0]}:{t}" for v, t in zip(eqn.outvars, types))
            self._add_row(f"{results} = {name}".removeprefix(" = "), inputs, params, eqn)
        outputs = operands(jaxpr.outvars)
        self._add_row("return", outputs, [], None)
        return _hash([digest for _, digest in outputs], effects)

    def _add_row(self, head: str, inputs: list[tuple[str, str]], params: Any, eqn: Any) -> None:
        shown = " ".join(shown for shown, _ in inputs)
        constants = tuple(digest for _, digest in inputs if digest.startswith("constant"))
        self.rows.append(
            Row(head, shown, tuple(params), constants, eqn and eqn.source_info.traceback)
        )

    def _parameter(self, value: Any) -> str:
        if jaxprs.is_jaxpr(value):
            if id(value) not in self._digests:
                self._digests[id(value)] = self.read(*jaxprs.opened(value))
            return self._digests[id(value)]
        if isinstance(value, tuple | list):
            return f"({', '.join(map(self._parameter, value))})"
        if isinstance(value, np.ndarray | np.generic):
            return _constant(value)[1]
        is_data = value is None or isinstance(value, int | float | str | np.dtype | Enum)
        # Anything else, such as a rule or a callback, is a new object in each trace.
        return repr(value) if is_data else type(value).__name__


def _constant(value: Any) -> tuple[str, str]:
    if isinstance(value, traces.Tracer):
        return "<traced>", "tracer"
    if traces.is_array(value):
        buffer = jaxprs.buffers(value)[0]
        is_at_hand = not buffer.is_deleted() and len(buffer.devices()) == 1 and buffer.is_ready()
        if not is_at_hand or buffer.nbytes > _MAX_READ_BYTES:
            return _type(value), f"constant at {id(value)}"
        value = buffer
    elif not isinstance(value, int | float | complex) and not hasattr(value, "__array__"):
        return type(value).__name__, "opaque"
    elif hasattr(getattr(value, "aval", None), "inner_aval"):
        return "Ref", "opaque"
    array = np.asarray(value)
    items = [
        f"{x:.6g}" if isinstance(x, float) else str(x)
        for x in array.flat[:_SHOWN_ELEMENTS].tolist()
    ]
    more = " …" * (array.size > _SHOWN_ELEMENTS)
    shown = f"[{' '.join(items)}{more}]" if array.ndim else items[0]
    return shown, f"constant {array.shape} {state.checksum(array)}"


def _type(aval: Any) -> str:
    return spell_type(str(aval.dtype), aval.shape) if hasattr(aval, "dtype") else str(aval)


def _variable_name(number: int) -> str:
    rest, letter = divmod(number, 26)
    return (_variable_name(rest) if rest else "") + chr(ord("a") + letter)


def _hash(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
