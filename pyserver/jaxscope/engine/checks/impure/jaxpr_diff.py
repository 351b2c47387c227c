"""A jaxpr in a form that can be compared with another's, constants included."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from jaxscope.engine.checks.impure import state
from jaxscope.engine.ir.structure import bodies
from jaxscope.engine.jax_internals import isolation, jaxprs, traces
from jaxscope.engine.jax_internals.core import Jaxpr, JaxprEqn, SourceInfo, Tracer, Var
from jaxscope.engine.taps import removal
from jaxscope.engine.watch.arrays import to_host
from jaxscope.model.spelling import spell_type

_COMMUTATIVE = {"add", "add_any", "mul", "max", "min", "and", "or"}
_LABELS = {"name", "debug_info"}
_SHOWN_ELEMENTS = 4
_MAX_READ_BYTES = 2**24
_MAX_CHECKSUMMED = 2**24
_MAX_ROW = 100


@dataclass(frozen=True)
class Row:
    """An equation."""

    head: str
    operands: str = ""
    params: tuple[tuple[str, str], ...] = ()
    constants: tuple[str, ...] = ()
    """Digests, since long ones are shown only in part."""
    source: SourceInfo | None = field(default=None, compare=False)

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
    source: SourceInfo | None


@dataclass(frozen=True)
class JaxprSummary:
    digest: str
    """Of what it computes. Names, dead code and the order of independent work do not count."""
    rows: tuple[Row, ...]

    def as_data(self) -> "JaxprSummary":
        """Fit to be sent to another process."""
        return JaxprSummary(self.digest, tuple(replace(row, source=None) for row in self.rows))

    def difference(self, other: "JaxprSummary") -> Difference | None:
        if self.digest == other.digest:
            return None
        end = Row("(no more equations)")
        pairs = itertools.zip_longest(self.rows, other.rows, fillvalue=end)
        mine, theirs = next(((a, b) for a, b in pairs if a != b), (end, end))
        first, second = mine.beside(theirs), theirs.beside(mine)
        hint = " (differs further on)" * (first == second)
        return Difference(first, second + hint, theirs.source or mine.source)


def summarize(traced: traces.Traced) -> JaxprSummary:
    reader = _Reader()
    body = jaxprs.opened(removal.strip(traced.jaxpr))[0]
    with isolation.ours():
        return JaxprSummary(reader.read(body, traced.constants), tuple(reader.rows))


class _Reader:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._digests: dict[int, str] = {}

    def read(self, jaxpr: Jaxpr, constants: Sequence[object]) -> str:
        values: dict[Var, tuple[str, str]] = {}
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
            inner = [body.jaxpr for body in bodies(eqn)] or jaxprs.nested(eqn)
            described = sorted({**eqn.params, "bodies": [*map(self._digest_of, inner)]}.items())
            params = [(key, _parameter(value)) for key, value in described if key not in _LABELS]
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

    def _add_row(
        self,
        head: str,
        inputs: list[tuple[str, str]],
        params: Sequence[tuple[str, str]],
        eqn: JaxprEqn | None,
    ) -> None:
        shown = " ".join(shown for shown, _ in inputs)
        constants = tuple(digest for _, digest in inputs if digest.startswith("constant"))
        self.rows.append(Row(head, shown, tuple(params), constants, eqn and eqn.source_info))

    def _digest_of(self, jaxpr: Jaxpr) -> str:
        if id(jaxpr) not in self._digests:
            self._digests[id(jaxpr)] = self.read(*jaxprs.opened(jaxpr))
        return self._digests[id(jaxpr)]


def _parameter(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_parameter, value))})"
    if isinstance(value, np.ndarray | np.generic):
        return _constant(value)[1]
    is_data = value is None or isinstance(value, int | float | str | np.dtype | Enum)
    # Anything else, such as a jaxpr or a callback, is a new object in each trace.
    return repr(value) if is_data else type(value).__name__


def _constant(value: Any) -> tuple[str, str]:
    if isinstance(value, Tracer):
        return "<traced>", "tracer"
    if traces.is_array(value):
        buffer = jaxprs.buffers(value)[0]
        is_small = not buffer.is_deleted() and buffer.nbytes <= _MAX_READ_BYTES
        if not isinstance(host := to_host(buffer) if is_small else None, np.ndarray):
            return _type(value), f"constant at {id(value)}"
        value = host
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
    return shown, f"constant {array.shape} {state.checksum(array, _MAX_CHECKSUMMED)}"


def _type(aval: Any) -> str:
    return spell_type(str(aval.dtype), aval.shape) if hasattr(aval, "dtype") else str(aval)


def _variable_name(number: int) -> str:
    rest, letter = divmod(number, 26)
    return (_variable_name(rest) if rest else "") + chr(ord("a") + letter)


def _hash(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
