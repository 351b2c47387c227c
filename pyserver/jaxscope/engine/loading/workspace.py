"""The user's files as modules that run nothing when imported, for the length of one request."""

import ast
import collections
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from jaxscope.engine.loading import frames, scopes
from jaxscope.engine.loading.scopes import NotRun, Scope, StatementFailed, Unbound
from jaxscope.engine.loading.work_guard import WorkGuard
from jaxscope.source.functions import Module, read_module, read_text
from jaxscope.source.owners import is_users
from jaxscope.source.reach import import_folders
from jaxscope.source.traces import Request

_REQUESTS_BEFORE_RETIRING = 8
"""A library's cache may still call the `__eq__` of an object from an earlier request."""

_INTERPRETERS_PATH = frozenset(sys.path)

_finished: collections.deque[tuple["Workspace", list[Scope]]] = collections.deque()


class Workspace(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, request: Request) -> None:
        self.sources: dict[str, Module] = {}
        self.work_guard = WorkGuard(self.sources)
        self._request = request
        self._file, self._root = Path(request.file), Path(request.root)
        self._folders = import_folders(self._file, self._root)
        self._names: set[str] = set()
        self._script: Any = None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make the workspace importable, and afterwards forget all of it."""
        path, argv, options = sys.path[:], sys.argv, dict(jax.config.values)
        environment = dict(os.environ)
        frames.sliced_files.clear()
        importlib.invalidate_caches()
        sys.path.insert(0, str(self._folders[0]))
        sys.path.extend(map(str, self._folders[1:]))
        sys.argv = [str(self._file)]
        sys.meta_path.insert(0, self)
        with contextlib.suppress(OSError):
            os.chdir(self._root)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            sys.path[:], sys.argv = path, argv
            for name in self._names:
                sys.modules.pop(name, None)
            for name, value in options.items():
                if jax.config.values[name] is not value and jax.config.values[name] != value:
                    jax.config.update(name, value)
            if dict(os.environ) != environment:
                os.environ.clear()
                os.environ.update(environment)
            _finished.append((self, scopes.created[:]))
            scopes.created.clear()
            if len(_finished) > _REQUESTS_BEFORE_RETIRING:
                _retire(*_finished.popleft())

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """While another workspace is entered."""
        modules = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
        files, created = set(frames.sliced_files), scopes.created[:]
        sys.meta_path.remove(self)
        scopes.created.clear()
        try:
            yield
        finally:
            sys.meta_path.insert(0, self)
            sys.modules.update(modules)
            frames.sliced_files.update(files)
            scopes.created[:] = created

    def load_script(self) -> Scope:
        """The file that was asked about, under the name by which its neighbours import it."""
        self._script = self._create(self._file)
        self.exec_module(self._script)
        return self._script.jaxscope_scope

    def load_caller(self, path: Path) -> Scope:
        """Another file, in which a call supplies arguments."""
        sys.path.extend(str(f) for f in import_folders(path, self._root) if str(f) not in sys.path)
        self.exec_module(module := self._create(path), is_script=True)
        return module.jaxscope_scope

    def _create(self, path: Path) -> Any:
        file = str(path)
        source = self._parse(file)
        top = import_folders(path, self._root)[0]
        is_relative = any(isinstance(n, ast.ImportFrom) and n.level for n in source.tree.body)
        if is_relative and top == path.parent and self._root in top.parents:
            top = self._root
        parts = path.relative_to(top).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        package = name if parts[-1] == "__init__" else ".".join(parts[:-1])
        if name in sys.modules or not is_users(file) or "." in parts[-1]:
            name = "__jaxscope_script__" if path == self._file else "__jaxscope_caller__"
        spec = importlib.util.spec_from_file_location(
            name, file, loader=self, submodule_search_locations=None
        )
        assert spec
        if name == package:
            spec.submodule_search_locations = [str(path.parent)]
        self._names.add(name)
        script = importlib.util.module_from_spec(spec)
        sys.modules[name] = script
        script.__package__ = package
        return script

    def find(self, module: str, name: str) -> Any:
        """A function or class that a run recorded by name, or None."""
        try:
            # The run's script is recorded as `__main__:train`.
            kind, _, script = module.partition(":")
            is_this_file = kind == "__main__" and script.rpartition(".")[2] in ("", self._file.stem)
            found: Any = self._script if is_this_file else importlib.import_module(script or module)
            for part in name.split(".") if name else ():
                found = getattr(found, part)
            return found
        except (Exception, NotRun, StatementFailed):
            return None

    def source_of(self, module: Any) -> tuple[str, str]:
        file = os.path.realpath(module.__file__)
        if file in self.sources:
            return file, self.text_of(file)
        return module.__file__, read_text(Path(file), {})

    def text_of(self, file: str) -> str:
        return self.sources[file].text

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next((s for f in finders if (s := f.find_spec(fullname, path, target))), None)
        if spec is None:
            return None
        file = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
        if file and os.path.exists(file) and self._owns(file):
            self._names.add(fullname)
            if isinstance(spec.loader, importlib.machinery.SourceFileLoader):
                spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _LazyModule(spec.name)

    def exec_module(self, module: ModuleType, is_script: bool = False) -> None:
        assert isinstance(module, _LazyModule) and module.__file__
        file = os.path.realpath(module.__file__)
        tree = self._parse(file).tree
        is_script |= module is self._script
        module.jaxscope_scope = Scope(
            tree, file, vars(module), self.work_guard, is_script=is_script
        )
        module.jaxscope_scope.set_up()

    def get_source(self, name: str) -> str:
        """For `inspect.getsource`."""
        file = os.path.realpath(sys.modules[name].__file__ or "")
        return "\n".join(self.sources[file].lines)

    def _parse(self, file: str) -> Module:
        frames.sliced_files.add(file)
        try:
            self.sources[file] = read_module(Path(file), self._request.texts)
        except SyntaxError as error:
            error.filename = file
            raise
        return self.sources[file]

    def _owns(self, file: str) -> bool:
        """Whether it is in the project, or in a folder that the project put on `sys.path`."""
        added = (Path(entry).resolve() for entry in sys.path if entry not in _INTERPRETERS_PATH)
        path = Path(file).resolve()
        return is_users(file) and any(
            path.is_relative_to(folder) for folder in (*self._folders, *added)
        )


def _retire(workspace: Workspace, its_scopes: list[Scope]) -> None:
    """JAX keeps each pytree class for good, and through its methods would keep the whole file."""
    workspace.sources.clear()
    for scope in its_scopes:
        scope.retire()


class _LazyModule(ModuleType):
    __slots__ = ("jaxscope_scope",)
    jaxscope_scope: Scope

    def __getattr__(self, name: str) -> object:
        if name == "jaxscope_scope":
            raise AttributeError(name)
        try:
            return self.jaxscope_scope.lookup(name)
        except Unbound:
            if submodule := sys.modules.get(f"{self.__name__}.{name}"):
                return submodule
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: object) -> None:
        # Submodules are found above, so that `from .loss import loss` wins over `pkg.loss`.
        if value is not sys.modules.get(f"{self.__name__}.{name}", self):
            super().__setattr__(name, value)
