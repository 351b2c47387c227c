"""The function that a name leads to, through aliases, instances and the workspace's imports."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from jaxscope.source.calls import unwrapped
from jaxscope.source.functions import Function, Module, local_names, parse, read_module, walk_scope
from jaxscope.source.reach import import_folders, imported_names
from jaxscope.source.slicing import slice_body

_MAX_STEPS = 40


@dataclass(frozen=True)
class Definition:
    path: Path
    module: Module
    function: Function
    is_adapted: bool = False
    """Reached through the like of `vmap`, so that a caller's arguments are not what it sees."""


@dataclass(frozen=True)
class _Namespace:
    """A file, or a class or an instance of one."""

    path: Path
    module: Module
    cls: ast.ClassDef | None = None
    is_instance: bool = False


_Found = Definition | _Namespace | None


def definition_of(
    node: ast.expr, module: Module, path: Path, root: Path, unsaved: Mapping[str, str]
) -> Definition | None:
    """For an instance that can be called, its `__call__`."""
    search = _Search(import_folders(path, root), unsaved)
    found = search.value(node, _Namespace(path, module))
    if isinstance(found, _Namespace) and found.is_instance:
        found = search.member(found, "__call__")
    return replace(found, is_adapted=search.is_adapted) if isinstance(found, Definition) else None


class _Search:
    def __init__(self, folders: list[Path], unsaved: Mapping[str, str]) -> None:
        self._folders, self._unsaved = folders, unsaved
        self._steps_left = _MAX_STEPS
        self.is_adapted = False

    def value(self, node: ast.expr, file: _Namespace) -> _Found:
        self._steps_left -= 1
        if self._steps_left < 0:
            return None
        plain, node = unwrapped(node), unwrapped(node, ("vmap", "filter_vmap", "pmap", "partial"))
        self.is_adapted |= plain is not node
        if isinstance(node, ast.Lambda):
            function = file.module.function_at(node.lineno, node.col_offset)
            return function and Definition(file.path, file.module, function)
        if isinstance(node, ast.Name):
            return self._name(node.id, node.lineno, file)
        if isinstance(node, ast.Attribute):
            owner = self.value(node.value, file)
            return self.member(owner, node.attr) if isinstance(owner, _Namespace) else None
        return self._instance(node.func, file) if isinstance(node, ast.Call) else None

    def member(self, owner: _Namespace, name: str) -> _Found:
        self._steps_left -= 1
        if self._steps_left < 0:
            return None
        if owner.cls is None:
            inside = owner.path.name == "__init__.py"
            submodule = self._file([owner.path.parent], (name,)) if inside else None
            return self._name(name, 0, owner) or submodule
        file = _Namespace(owner.path, owner.module)
        methods = [f for f in owner.module.functions if f.parents[-1:] == (owner.cls,)]
        for method in reversed(methods):
            if method.node.name == name:
                return Definition(owner.path, owner.module, method)
        for node in (n for method in methods for n in walk_scope(method.node.body)):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == f"self.{name}":
                return self.value(node.value, file)
        for base in (self.value(base, file) for base in owner.cls.bases):
            if isinstance(base, _Namespace) and base.cls and (found := self.member(base, name)):
                return found
        # Flax linen reaches `__call__` through these.
        return self.member(owner, "__call__") if name in ("apply", "init") else None

    def _instance(self, maker: ast.expr, file: _Namespace) -> _Found:
        made = self.value(maker, file)
        if isinstance(made, _Namespace) and made.cls and not made.is_instance:
            return _Namespace(made.path, made.module, made.cls, is_instance=True)
        return None

    def _name(self, name: str, line: int, file: _Namespace) -> _Found:
        if function := file.module.resolve(name, line):
            return Definition(file.path, file.module, function)
        inner = file.module.function_around(line)
        while inner and name not in local_names(inner.node):
            outer = [node for node in inner.parents if not isinstance(node, ast.ClassDef)]
            inner = file.module.function_on(outer[-1].lineno) if outer else None
        for statement in reversed(slice_body(inner.node if inner else file.module.tree)):
            if statement.binds & {name, "*"} and (found := self._bound(statement.node, name, file)):
                return found
        return self._parameter(name, inner, file) if inner else None

    def _parameter(self, name: str, function: Function, file: _Namespace) -> _Found:
        cls = function.parents[-1] if function.parents else None
        if isinstance(cls, ast.ClassDef) and function.positional[:1] == [name]:
            return _Namespace(file.path, file.module, cls, is_instance=True)
        annotation = next((p.annotation for p in function.parameters if p.arg == name), None)
        return annotation and self._instance(annotation, file)

    def _bound(self, node: ast.stmt, name: str, file: _Namespace) -> _Found:
        if isinstance(node, ast.ClassDef):
            return _Namespace(file.path, file.module, node)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            return self.value(node.value, file)
        for level, target in imported_names(node, (name,)):
            folders = list(file.path.parents[level - 1 : level]) if level else self._folders
            owner = self._file(folders, target[:-1]) if level or target[1:] else None
            is_itself = owner is not None and owner.path == file.path
            found = self.member(owner, target[-1]) if owner and not is_itself else None
            return found or self._file(folders, target)
        return None

    def _file(self, folders: list[Path], parts: tuple[str, ...]) -> _Namespace | None:
        stems = [folder.joinpath(*parts) for folder in folders]
        for path in (p for s in stems for p in (s / "__init__.py", s.parent / f"{s.name}.py")):
            try:
                return _Namespace(path.resolve(), read_module(path.resolve(), self._unsaved))
            except (OSError, SyntaxError):
                continue
        # A package needs no `__init__.py`.
        bare = next((stem for stem in stems if stem.is_dir()), None)
        return bare and _Namespace(bare / "__init__.py", parse(""))
