"""Which statements differ between two versions of a program. Comments and layout do not count."""

import ast
import copy
import difflib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from jaxscope.model.findings import Span
from jaxscope.source.functions import (
    LAMBDA,
    FunctionNode,
    applied,
    bound_names,
    last_name,
    local_names,
    parameter_names,
    parse,
    root_name,
    walk_scope,
)
from jaxscope.source.text import read_source

Kind = Literal["statement", "import", "signature", "decorators", "field", "output"]
ScopePath = tuple[str, ...]

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_OUTPUT = ("print", "pprint", "info", "debug", "warning", "log", "show", "savefig")
_UNORDERED = ("import", "signature", "decorators")


@dataclass(frozen=True, eq=False)
class Unit:
    """A simple statement, the header of a compound one, or the body of a lambda."""

    span: Span
    """Its start, with the column in bytes, and its last line."""
    owner: ScopePath
    """The functions and classes around it, outermost first."""
    kind: Kind
    text: str
    """Equal for two units that do the same."""
    binds: frozenset[str] = frozenset()
    """With the names whose objects it may change in place."""
    reads: frozenset[str] = frozenset()
    """With the attributes that it names, since those may be methods or another module's names."""
    calls: frozenset[str] = frozenset()
    """Those of `reads` that it may call."""
    locals: frozenset[str] = frozenset()
    """The local names of the function that it is in."""
    defines: str | None = None
    variables: frozenset[str] = frozenset()
    """Those of `reads` that are not attributes."""

    @property
    def is_in_lambda(self) -> bool:
        """It then binds what the statement that holds the lambda does."""
        return self.owner[-1:] == (LAMBDA,)

    @property
    def start(self) -> Span:
        return Span(self.span.file, self.span.line, self.span.column)


@dataclass(frozen=True, eq=False)
class StatementChange:
    unit: Unit
    """In the new source, unless it was removed."""
    is_removal: bool = False
    is_addition: bool = False
    is_in_new_helper: bool = False
    """Part of a plain function that is wholly new or gone, which matters only to its callers."""


@dataclass
class SourceChanges:
    changes: list[StatementChange] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)
    """All of the new source."""


def current_texts(files: Iterable[str], root: Path, unsaved: Mapping[str, str]) -> dict[str, str]:
    """As the user sees them, by the model's spelling. A file that is gone is left out."""
    paths = {file: os.path.realpath(root / file) for file in files}
    texts = {f: unsaved[p] if p in unsaved else read_source(Path(p)) for f, p in paths.items()}
    return {file: text for file, text in texts.items() if text is not None}


def describe_syntax_error(error: SyntaxError) -> str:
    return f"{error.filename} has a syntax error on line {error.lineno or 1}: {error.msg}"


def compare(then: Mapping[str, str], now: Mapping[str, str]) -> SourceChanges:
    """By file. Raises `SyntaxError`, with the file's name, if a new text cannot be parsed."""
    found = SourceChanges()
    if all(text == then[file] for file, text in now.items()):
        return found
    for file, text in now.items():
        try:
            old = units_of(file, then[file])
        except SyntaxError:
            continue  # It was edited while the program ran, or is no Python.
        try:
            new = units_of(file, text)
        except SyntaxError as error:
            error.filename = file
            raise
        found.units += new
        if text != then[file]:
            found.changes += _differences(old, new)
    found.changes.sort(key=lambda change: (change.unit.span.file, change.unit.span.line))
    return found


def _differences(old: tuple[Unit, ...], new: tuple[Unit, ...]) -> Iterator[StatementChange]:
    helpers = _plain_functions(old, new) | _plain_functions(new, old)
    before, after = _grouped(old), _grouped(new)
    for group in {**before, **after}:
        was, now = before[group], after[group]
        matcher = difflib.SequenceMatcher(None, [u.text for u in was], [u.text for u in now], False)
        for tag, i1, i2, j1, j2 in matcher.get_opcodes():
            if tag == "equal":
                continue
            # What a replaced statement bound has changed too.
            lost = frozenset().union(*(unit.binds for unit in was[i1:i2]))
            lost = lost.difference(*(unit.binds for unit in now[j1:j2]))
            units = [replace(unit, binds=unit.binds | lost) for unit in now[j1:j2]]
            for unit in units or was[i1:i2]:
                path = (*unit.owner, unit.defines)
                is_helper = any(path[: len(helper)] == helper for helper in helpers)
                replaces = _is_import_by_name(unit) and (was or _shadows(unit, old))
                is_addition = tag == "insert" and not replaces
                yield StatementChange(unit, tag == "delete", is_addition, is_helper)


def _is_import_by_name(unit: Unit) -> bool:
    """A second one of a name replaces the first, where `import jax.scipy` only adds to `jax`."""
    return unit.kind == "import" and not any("." in name for name in unit.reads)


def _grouped(units: Iterable[Unit]) -> dict[object, list[Unit]]:
    """Moving a definition or an import changes nothing."""
    groups: dict[object, list[Unit]] = defaultdict(list)
    for unit in units:
        groups[unit.owner, (unit.kind, unit.binds) if unit.kind in _UNORDERED else None].append(
            unit
        )
    return groups


def _plain_functions(units: tuple[Unit, ...], others: tuple[Unit, ...]) -> set[ScopePath]:
    """Those with a name that `others` lacks. A method or a derivative's rule acts unnamed."""
    known = {(unit.owner, name) for unit in others for name in unit.binds}
    hooks = {(unit.owner, unit.defines) for unit in units if len(unit.binds) > 1}
    return {
        (*unit.owner, unit.defines)
        for unit in units
        if unit.defines and (unit.owner, unit.defines) not in known | hooks
        if (unit.locals or not unit.owner) and not _shadows(unit, others)
    }


def _shadows(unit: Unit, others: tuple[Unit, ...]) -> bool:
    """Whether `others` use its name where it is in scope, and so got that from further out."""
    inside = (other for other in others if other.owner[: len(unit.owner)] == unit.owner)
    return any(not unit.binds.isdisjoint(other.variables - other.locals) for other in inside)


@lru_cache(maxsize=128)
def units_of(file: str, text: str) -> tuple[Unit, ...]:
    return tuple(_Cutter(file, (), frozenset()).block(parse(text).tree.body, ""))


@dataclass
class _Cutter:
    file: str
    owner: ScopePath
    locals: frozenset[str]
    is_class: bool = False

    def block(self, body: Iterable[ast.AST], path: str) -> Iterator[Unit]:
        for node in body:
            if isinstance(node, FunctionNode | ast.ClassDef):
                yield from self._definition(node, path)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    single = copy.copy(node)
                    single.names = [alias]
                    (unit,) = self._units(node, [single], "import", path, bound_names([alias]))
                    yield replace(unit, reads=frozenset([alias.name]))
            elif not _does_nothing(node):
                yield from self._statement(node, path)

    def _statement(self, node: ast.AST, path: str) -> Iterator[Unit]:
        blocks = {name: block for name in _BLOCKS if (block := getattr(node, name, None))}
        header = copy.copy(node)
        for name in blocks:
            setattr(header, name, [])
        kind: Kind = "output" if _is_output(node) else "statement"
        if self.is_class and isinstance(node, ast.AnnAssign):
            kind = "field"
        binds = bound_names([node]) | _touched(node)
        yield from self._units(getattr(node, "pattern", node), [header], kind, path, binds)
        for name, block in blocks.items():
            yield from self.block(block, f"{path}{type(node).__name__}.{name}/")

    def _definition(self, node: FunctionNode | ast.ClassDef, path: str) -> Iterator[Unit]:
        if isinstance(node, ast.ClassDef):
            header: list[ast.AST] = [*node.bases, *node.keywords]
            inner = _Cutter(self.file, (*self.owner, node.name), frozenset(), is_class=True)
        else:
            header = [_without_annotations(node.args)]
            names = frozenset({*local_names(node), LAMBDA})
            inner = _Cutter(self.file, (*self.owner, node.name), names)
        yield from self._units(node, header, "signature", path, {node.name}, node.name)
        if decorators := node.decorator_list:
            methods = (applied(d) for d in decorators)
            rules = {root_name(m) for m in methods if last_name(m).startswith(("def", "register"))}
            binds = {node.name, *rules}
            yield from self._units(decorators[0], decorators, "decorators", path, binds, node.name)
        yield from inner.block(node.body, "")

    def _units(
        self,
        place: ast.AST,
        nodes: Iterable[ast.AST],
        kind: Kind,
        path: str,
        binds: set[str],
        defines: str | None = None,
    ) -> Iterator[Unit]:
        nodes = list(nodes)
        parts = [part for node in nodes for part in ast.walk(node)]
        callees = (n for part in parts if isinstance(part, ast.Call) for n in ast.walk(part.func))
        has_lambda = any(isinstance(part, ast.Lambda) for part in parts)
        bare = [_WithoutLambdas().visit(copy.deepcopy(n)) for n in nodes] if has_lambda else nodes
        line: int = getattr(place, "lineno")  # noqa: B009
        ends = (getattr(part, "end_lineno", 0) for part in parts if not isinstance(part, ast.stmt))
        yield Unit(
            Span(self.file, line, getattr(place, "col_offset", 0), max([line, *ends])),
            self.owner,
            kind,
            path + " ".join(map(ast.dump, bare)),
            frozenset(binds),
            _names(parts),
            _names(callees),
            self.locals,
            defines,
            _names(part for part in parts if isinstance(part, ast.Name)),
        )
        for node in walk_scope(nodes) if has_lambda else ():
            if isinstance(node, ast.Lambda):
                names = parameter_names(node)
                inner = _Cutter(self.file, (*self.owner, LAMBDA), frozenset({*names, LAMBDA}))
                yield from inner._units(node.body, [node.body], "statement", "", binds)


class _WithoutLambdas(ast.NodeTransformer):
    """A lambda's body is a unit of its own, as it runs at another time."""

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return node.args


def _without_annotations(arguments: ast.arguments) -> ast.arguments:
    bare = copy.deepcopy(arguments)
    for node in ast.walk(bare):
        if isinstance(node, ast.arg):
            node.annotation = None
    return bare


def _names(nodes: Iterable[ast.AST]) -> frozenset[str]:
    read = (node for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Store))
    return frozenset(map(last_name, read)) - {""}


def _touched(statement: ast.AST) -> set[str]:
    """`x[i] = 0`, `x.update(y)` and `shuffle(x)` may all change `x`."""
    names = set()
    for node in walk_scope([statement]):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            names.add(root_name(node))
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            changed = [*call.args[:1], *[call.func] * isinstance(call.func, ast.Attribute)]
            names.update(() if _is_output(node) else map(root_name, changed))
    return names - {""}


def _is_output(node: ast.AST) -> bool:
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    return is_call and last_name(node.value.func) in _OUTPUT  # type: ignore


def _does_nothing(node: ast.AST) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)
