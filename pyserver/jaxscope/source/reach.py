"""Whether a function has anything to do with JAX, judged from text alone.

A hover calls the function that it points at, so it leaves every other function alone.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from jaxscope.source.calls import calls_of
from jaxscope.source.functions import (
    Function,
    Module,
    applied,
    last_name,
    local_names,
    read_module,
    root_name,
)
from jaxscope.source.memo import while_alive
from jaxscope.source.slicing import Slice, slice_body

_JAX_PACKAGES = frozenset(
    [
        "blackjax",
        "brax",
        "chex",
        "diffrax",
        "distrax",
        "equinox",
        "flax",
        "haiku",
        "lineax",
        "numpyro",
        "optax",
        "optimistix",
        "rlax",
    ]
)
_MAX_FILES = 50


def reaches_jax(
    function: Function, module: Module, path: Path, root: Path, unsaved: Mapping[str, str]
) -> bool:
    """True if it uses JAX, through any workspace file, or if this file hands it to JAX."""
    return (
        _imports_jax(function.node)
        or _Search(root, path, unsaved).any_reaches(_names_used_by(function), module, path)
        or _is_handed_to_jax(function, module, path, root, unsaved)
        or _Search(root, path, unsaved).any_reaches(_names_given(function, module), module, path)
    )


def may_use_jax(module: Module, path: Path, root: Path, unsaved: Mapping[str, str]) -> bool:
    """False only if none of the file's functions reaches JAX."""
    search = _Search(root, path, unsaved)
    return (
        _imports_jax(module.tree)
        or search.any_reaches(_dotted([module.tree]), module, path)
        or search.is_cut_short
    )


def import_folders(path: Path, root: Path) -> list[Path]:
    """Where a program that has this file is likely to import its own modules from."""
    top = path.parent
    while (top / "__init__.py").exists() and top != top.parent:
        top = top.parent
    return list(dict.fromkeys([top, root, root / "src", path.parent]))


def _is_handed_to_jax(
    function: Function, module: Module, path: Path, root: Path, unsaved: Mapping[str, str]
) -> bool:
    """`def f(x): return x * x` names no JAX, but `jax.grad(f)` or a jitted caller does."""

    def is_jax(node: ast.expr) -> bool:
        return _Search(root, path, unsaved).any_reaches(_dotted([node]), module, path, deep=False)

    uses, pending, seen = _uses(module), [function], {function}
    while pending:
        for use in uses.get(pending.pop(), ()):
            if isinstance(use, ast.expr):
                if is_jax(use):
                    return True
            elif use not in seen:
                seen.add(use)
                pending.append(use)
    return False


def _names_given(function: Function, module: Module) -> set[tuple[str, ...]]:
    """For one that only does arithmetic, the names from which its calls' arguments are made."""
    operators = ast.BinOp | ast.UnaryOp | ast.Subscript
    computes = any(isinstance(n, operators) for line in function.node.body for n in ast.walk(line))
    names: set[tuple[str, ...]] = set()
    for call in calls_of(module, function) if computes else ():
        found = _dotted(call.arguments.values())
        if call.caller:
            for statement in reversed(slice_body(call.caller.node)):
                is_read = not statement.binds.isdisjoint(name[0] for name in found)
                found |= _names_in(statement) if is_read else set()
            own = local_names(call.caller.node)
            found = {name for name in found if name[0] not in own}
        names |= found
    return names


@while_alive
def _uses(module: Module) -> dict[Function, list[Function | ast.expr]]:
    """For each function: its decorators, what it is passed to, and the functions that call it."""
    defined = {f.node.name for f in module.functions}

    def functions_in(nodes: Iterable[ast.AST]) -> Iterator[Function]:
        for name in (n for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name)):
            if name.id in defined and (found := module.resolve(name.id, name.lineno)):
                yield found

    uses: dict[Function, list[Function | ast.expr]] = {
        function: [*function.node.decorator_list] for function in module.functions
    }
    for call in ast.walk(module.tree):
        if isinstance(call, ast.Call) and "callback" not in last_name(call.func):
            for handed in functions_in(
                a for a in call.args if isinstance(a, ast.Name | ast.Lambda)
            ):
                uses[handed].append(applied(call))
    for caller in module.functions:
        for callee in functions_in(
            n.func for n in ast.walk(caller.node) if isinstance(n, ast.Call)
        ):
            uses[callee].append(caller)
    return uses


@while_alive
def _binders(module: Module) -> dict[str, list[Slice]]:
    found: dict[str, list[Slice]] = {}
    for statement in slice_body(module.tree):
        for name in statement.binds:
            found.setdefault(name, []).append(statement)
    return found


class _Search:
    def __init__(self, root: Path, start: Path, unsaved: Mapping[str, str]) -> None:
        self._folders = import_folders(start, root)
        self._unsaved = unsaved
        self._seen: set[tuple[Path, tuple[str, ...]]] = set()
        self._read: set[tuple[Path, Slice]] = set()
        self._files_left = _MAX_FILES
        self._modules: dict[Path, Module | None] = {}

    @property
    def is_cut_short(self) -> bool:
        return self._files_left == 0

    def any_reaches(
        self, names: Iterable[tuple[str, ...]], module: Module, path: Path, deep: bool = True
    ) -> bool:
        """Follow dotted names through imports and, if `deep`, through definitions."""
        pending = [(name, module, path) for name in names]
        while pending:
            name, module, path = pending.pop()
            if (path, name) in self._seen:
                continue
            self._seen.add((path, name))
            binders = _binders(module)
            for statement in (*binders.get(name[0], ()), *binders.get("*", ())):
                for level, target in imported_names(statement.node, name):
                    if level == 0 and is_jax_package(target[0]):
                        return True
                    found = self._in_workspace(level, target, path)
                    # A longer name means a missing module, and could go on growing for ever.
                    pending += [entry for entry in found if len(entry[0]) <= len(name)]
                is_new = (path, statement) not in self._read
                if deep and is_new and statement.runnable and not statement.is_import:
                    self._read.add((path, statement))
                    if _imports_jax(statement.node):
                        return True
                    pending += [(used, module, path) for used in _names_in(statement)]
        return False

    def _in_workspace(
        self, level: int, target: tuple[str, ...], importer: Path
    ) -> list[tuple[tuple[str, ...], Module, Path]]:
        folders = importer.parents[level - 1 : level] if level else self._folders
        for split in range(len(target) - 1, -1 if level else 0, -1):
            for folder in folders:
                for path in _files_of(folder, target[:split]):
                    if module := self._parse(path):
                        return [(target[split:], module, path)]
        return []

    def _parse(self, path: Path) -> Module | None:
        if path not in self._modules and not self.is_cut_short:
            try:
                self._modules[path] = read_module(path, self._unsaved)
                self._files_left -= 1
            except (OSError, SyntaxError):
                self._modules[path] = None
        return self._modules.get(path)


@lru_cache(maxsize=4096)
def _files_of(folder: Path, module: tuple[str, ...]) -> tuple[Path, Path]:
    stem = folder.joinpath(*module)
    return stem / "__init__.py", stem.parent / f"{stem.name}.py"


def is_jax_package(name: str) -> bool:
    return name in _JAX_PACKAGES or (name.startswith("jax") and name != "jaxscope")


@while_alive
def _names_in(statement: Slice) -> set[tuple[str, ...]]:
    return _dotted([statement.node])


@while_alive
def _imports_jax(node: ast.AST) -> bool:
    for part in ast.walk(node):
        if isinstance(part, ast.Import | ast.ImportFrom):
            names = [getattr(part, "module", None) or alias.name for alias in part.names]
            if any(is_jax_package(name.partition(".")[0]) for name in names):
                return True
    return False


def imported_names(node: ast.stmt, name: tuple[str, ...]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The full dotted name, with its count of leading dots, that an import gives to `name`."""
    if isinstance(node, ast.Import):
        alias = node.names[0]
        yield 0, ((*alias.name.split("."), *name[1:]) if alias.asname else name)
    elif isinstance(node, ast.ImportFrom):
        package = node.module.split(".") if node.module else []
        first = name[0] if node.names[0].name == "*" else node.names[0].name
        yield node.level, (*package, first, *name[1:])


def _names_used_by(function: Function) -> set[tuple[str, ...]]:
    """Its own free names, those of its enclosing functions' locals, and its class's bases."""
    own = local_names(function.node)
    names = {name for name in _dotted([function.node]) if name[0] not in own}
    for parent in function.parents:
        if isinstance(parent, ast.ClassDef):
            names |= _dotted(
                [*parent.bases, *parent.decorator_list, *_members_used(function, parent)]
            )
        else:
            roots = {name[0] for name in names}
            names |= _dotted(s.node for s in slice_body(parent) if s.binds & roots)
    return names


def _members_used(function: Function, cls: ast.ClassDef) -> list[ast.AST]:
    """The methods, and the assignments to `self`, that it reaches through `self`."""
    members: list[tuple[str, ast.AST]] = []
    for node in ast.walk(cls):
        if isinstance(node, ast.FunctionDef) and node in cls.body:
            members.append((node.name, node))
        elif isinstance(node, ast.Assign) and root_name(node.targets[0]) == "self":
            members.append((last_name(node.targets[0]), node.value))
    found: list[ast.AST] = [function.node]
    for node in found:
        used = {name[1] for name in _dotted([node]) if name[0] == "self" and name[1:]}
        found += [member for name, member in members if name in used and member not in found]
    return found[1:]


def _dotted(nodes: Iterable[ast.AST]) -> set[tuple[str, ...]]:
    names = set()
    for node in (part for whole in nodes for part in ast.walk(whole)):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            names.add((node.id, *attributes))
    return names
