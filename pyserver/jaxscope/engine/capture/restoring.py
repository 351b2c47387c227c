"""A captured call, put together again from the capture's values and the source as it is now."""

import ast
import contextlib
import copy
import importlib
import inspect
import io
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxscope.engine import guard
from jaxscope.engine.capture import pickles, stored_code
from jaxscope.engine.capture.copies import PlacedArray
from jaxscope.engine.capture.coverage import Coverage, instrumented
from jaxscope.engine.capture.equality import are_equal
from jaxscope.engine.capture.replay_scope import Choices, NotCaptured, ReplayScope, explain
from jaxscope.engine.capture.stored_code import Code, Definition
from jaxscope.engine.jax_internals import rebuilding
from jaxscope.engine.loading.harmless import Refused
from jaxscope.engine.loading.scopes import NotRun, StatementFailed, Unbound
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.model.captures import CODE, Capture, CaptureError, opened, read_capture
from jaxscope.model.replays import ReplayRequest
from jaxscope.source import changes, influence
from jaxscope.source.functions import (
    Function,
    FunctionNode,
    Module,
    local_names,
    parameter_names,
    parse,
    undecorated,
)
from jaxscope.source.roles import successor
from jaxscope.source.traces import Request


@dataclass
class Restored:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    workspace: Workspace


@contextlib.contextmanager
def restored(path: Path, root: Path, texts: Mapping[str, str]) -> Iterator[Restored]:
    """`texts` stand in for files, by absolute path. Raises `CaptureError`."""
    with Restorer(ReplayRequest(str(path), str(root), dict(texts))).restored() as call:
        yield call


class Restorer(Workspace):
    def __init__(
        self, request: ReplayRequest, earlier: "Restorer | None" = None, is_marking: bool = False
    ) -> None:
        """It shares the arrays of an `earlier` one. Marking tells which statements ran.

        Raises `CaptureError`."""
        self._replay, self._is_marking, self._path = request, is_marking, Path(request.capture)
        self.capture = read_capture(self._path)
        self._code = _read_code(self._path, self.capture, request.any_version)
        self._files = {self._absolute(file): file for file in self.capture.sources}
        scripts = (file for file, name in self._code.modules.items() if name == "__main__")
        script = self._absolute(next(scripts, next(iter(self._code.modules))))
        super().__init__(Request(script, 1, request.root, request.texts))
        stale = self._stale_names() if request.stale is None else request.stale
        compare = are_equal if request.is_control else None
        self.account = Choices(frozenset(stale), self.work_guard, Coverage(), compare)
        self.classes: set[str] = set()
        self._scopes: dict[str, ReplayScope] = {}
        self._modules: dict[str, ModuleType] = {}
        made = earlier._made.items() if earlier else ()
        self._made: dict[Any, Any] = {k: x for k, x in made if type(k) is tuple and k[0] == "array"}
        self._has_edited_settings = False

    @contextlib.contextmanager
    def restored(self) -> Iterator[Restored]:
        with self.entered(), contextlib.ExitStack() as stack, _as_capture_errors():
            sys.path[:0] = map(self._absolute, self._code.path)
            sys.argv = self._code.argv
            self.apply_options()
            call, meshes = self._value(0)
            stack.enter_context(rebuilding.using_meshes(*meshes))
            yield Restored(*call, workspace=self)

    def apply_options(self) -> None:
        for name, value in self._code.options.items():
            jax.config.update(name, value)

    def stand_in(self, original: Any) -> Any:
        """What takes the place of a class or a function that a pickle names."""
        return original

    def _stale_names(self) -> set[str]:
        now = changes.current_texts(self.capture.sources, self._root, self._replay.texts)
        with _as_capture_errors():
            return influence.stale_names(changes.compare(self.capture.sources, now))

    def _absolute(self, file: str) -> str:
        return os.path.realpath(os.path.join(self._replay.root, file))

    def _shown(self, path: str) -> str:
        inside = Path(path).is_relative_to(self._root)
        return self._files.get(path) or (
            (Path(path).relative_to(self._root) if inside else Path(path)).as_posix()
        )

    def exec_module(self, module: ModuleType, is_script: bool = False) -> None:
        path = os.path.realpath(module.__file__ or "")
        file = self._shown(path)
        is_script |= module is self._script
        captured = self._lazily(self._code.variables.get(file, {}))
        tree = self._parse(path).tree
        scope = ReplayScope(
            tree, (path, file), vars(module), captured, self.account, None, is_script
        )
        setattr(module, "jaxscope_scope", scope)  # noqa: B010
        if file not in self._scopes:
            self._scopes[file], self._modules[file] = scope, module
        scope.set_up()
        self._has_edited_settings |= scope.has_stale_setup()
        if not self._has_edited_settings:
            # The source may switch a setting after the call, or around it.
            self.apply_options()

    def _parse(self, file: str) -> Module:
        if file not in self.sources:
            text = super()._parse(file).text
            if self._is_marking:
                self.sources[file] = instrumented(self._shown(file), text)
        return self.sources[file]

    def _owns(self, file: str) -> bool:
        return os.path.realpath(file) in self._files or super()._owns(file)

    def _scope(self, file: str) -> ReplayScope:
        name = self._code.modules[file]
        if file not in self._scopes and name != "__main__":
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        if file not in self._scopes:
            path = Path(self._absolute(file))
            self.load_script() if path == self._file else self.load_caller(path)
        return self._scopes[file]

    def _lazily(self, positions: Mapping[str, int]) -> dict[str, Callable[[], object]]:
        return {name: partial(self._value, position) for name, position in positions.items()}

    def _value(self, position: int) -> Any:
        data = self._code.values[position]
        if isinstance(data, str):
            raise NotCaptured(data)
        if position not in self._made:
            try:
                with jax.core.eval_context():
                    self._made[position] = _Unpickler(data, self._resolve, self.stand_in).load()
            except (CaptureError, SyntaxError, OSError):
                raise
            except Exception as error:
                guard.show_traceback(error)
                raise CaptureError(
                    "the captured values do not fit the code as it is now "
                    f"({guard.describe_error(error)})"
                ) from None
        return self._made[position]

    def _resolve(self, kind: str, *address: Any) -> object:
        """What a reference in a pickle stands for. Its kinds are part of the stored format."""
        key = kind, *address[:2]
        if key not in self._made:
            makers = {
                "array": self._array,
                "module": self._module,
                "name": self._name,
                "definition": self._definition,
            }
            self._made[key] = makers[kind](*address)
        return self._made[key]

    def _array(
        self, position: int, home: str, is_weak: bool, sharding: NamedSharding | None
    ) -> jax.Array | np.ndarray:
        with opened(self._path) as archive, archive.open(f"{position}.npy") as member:
            array: Any = np.lib.format.read_array(member, allow_pickle=False)
        dtype = self.capture.arrays[position].dtype
        if array.dtype.name != dtype:
            array = array.view(jnp.dtype(getattr(jnp, dtype)))
        if home == "numpy":
            return array
        array = array if home == "jax" else jax.random.wrap_key_data(array, impl=home)
        return PlacedArray(array, is_weak, sharding).on_device()

    def _module(self, file: str) -> ModuleType:
        self._scope(file)
        return self._modules[file]

    def _name(self, file: str, name: str) -> object:
        try:
            return self._scope(file).from_source(name)
        except Unbound:
            raise _no_longer_there(name, file) from None

    def _definition(self, position: int) -> object:
        definition = self._code.definitions[position]
        file, top = definition.file, self._scope(definition.file)
        now = self.sources[top.file]
        if definition.is_class:
            self.classes.add(definition.key.rpartition(".")[2])
            return self._class(definition, definition.key.split("."))
        old = parse(self.capture.sources[file])
        found = successor(definition.key, old, parse(now.text))
        if found is None:
            raise _no_longer_there(definition.key.partition("#")[0], file)
        function = now.by_key[found]
        if function.is_method and (method := self._method(definition, function)):
            return method
        return self._function(definition, function, old.by_key[definition.key])

    def _function(self, definition: Definition, function: Function, old: Function) -> FunctionType:
        """Without its decorators, since the capture holds what they made of it."""
        bare = undecorated(function.node)
        bare.args = copy.deepcopy(bare.args)
        kept = {}
        for name, default in Function(bare, ()).defaults.items():
            before = old.defaults.get(name)
            is_same = before is not None and ast.dump(before) == ast.dump(default)
            reads = {node.id for node in ast.walk(default) if isinstance(node, ast.Name)}
            if before is not None and name not in definition.defaults:
                # An eager call is read off its frame, where a default looks like any argument.
                if not is_same or reads & self.account.stale:
                    self.account.doubts.append(f"`{name}` has its captured value, not its default.")
            elif is_same and not reads & self.account.stale:
                kept[id(default)] = self._value(definition.defaults[name])
        scope = self._scope_in(definition, function.parents)
        for defaults in (bare.args.defaults, bare.args.kw_defaults):
            for index, default in enumerate(defaults):
                if default and id(default) in kept:
                    scope.constants[name := f"__default_{id(default)}__"] = kept[id(default)]
                    defaults[index] = ast.copy_location(ast.Name(name, ast.Load()), default)
        return scope.define(bare)

    def _method(self, definition: Definition, function: Function) -> FunctionType | None:
        """From its class, which `super()` needs, and from under a library's wrappers."""
        cls = self._class(definition, [node.name for node in function.parents])
        member = inspect.getattr_static(cls, function.node.name, None)
        for _ in range(8):
            code = member.__code__ if isinstance(member, FunctionType) else None
            if code and code.co_filename in self.sources and code.co_name == function.node.name:
                return member
            inner = (
                getattr(member, n, None) for n in ("__wrapped__", "__func__", "fget", "method")
            )
            member = next(filter(None, inner), None)
        return None

    def _class(self, definition: Definition, path: list[str]) -> type:
        module = self.sources[self._scope(definition.file).file]
        owners = [
            f for f in module.functions if f.qualified_name.split(".") == path[: len(f.parents) + 1]
        ]
        parents = (*owners[-1].parents, owners[-1].node) if owners else ()
        first, *rest = path[len(parents) :]
        key = definition.file, *path[: len(parents) + 1]
        try:
            if key not in self._made:
                self._made[key] = self._scope_in(definition, parents).from_source(first)
            found = self._made[key]
            for name in rest:
                found = getattr(found, name)
            return found
        except (Unbound, AttributeError):
            raise _no_longer_there(".".join(path), definition.file) from None

    def _scope_in(self, definition: Definition, parents: tuple[ast.AST, ...]) -> ReplayScope:
        """The scope of the innermost function among `parents`, with the definition's variables."""
        top = scope = self._scope(definition.file)
        cells = self._lazily(self._neighbours_cells(definition) | definition.cells)
        functions = [node for node in parents if isinstance(node, FunctionNode)]
        # A lambda's parameters belong to no `def`, and get a scope with no statements.
        owners = [(node, local_names(node)) for node in functions]
        strays = definition.cells.keys() - {name for _, names in owners for name in names}
        for node, names in [*owners, *[(None, strays)] * bool(strays)]:
            scope = ReplayScope(
                node or ast.Module([], []),
                (top.file, definition.file),
                top.new_namespace(),
                {name: value for name, value in cells.items() if name in names},
                self.account,
                partial(_outside, node, scope),
            )
        return scope

    def _neighbours_cells(self, definition: Definition) -> dict[str, int]:
        """What a fix starts to use may have been captured for a neighbouring function."""
        home = definition.file, definition.key.split(".")[0]
        found: dict[str, set[int]] = {}
        for other in self._code.definitions:
            for name, position in other.cells.items():
                if (other.file, other.key.split(".")[0]) == home:
                    found.setdefault(name, set()).add(position)
        return {name: min(positions) for name, positions in found.items() if len(positions) == 1}


def _outside(function: FunctionNode | None, scope: ReplayScope, name: str) -> object:
    if function and name in parameter_names(function):
        raise NotRun(name, f"is a parameter of `{function.name}`", None)
    return scope.lookup(name)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, resolve: Callable[..., object], stand_in: Callable[[Any], Any]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve, self._stand_in = resolve, stand_in

    def find_class(self, module_name: str, global_name: str) -> Any:
        return self._stand_in(super().find_class(module_name, global_name))

    def persistent_load(self, pid: tuple[Any, ...]) -> object:
        return self._resolve(*pid)


def _read_code(path: Path, capture: Capture, any_version: bool) -> Code:
    if capture.problem:
        raise CaptureError(f"the call was not captured, as {capture.problem}")
    python = platform.python_version()
    same_python = capture.python.split(".")[:2] == python.split(".")[:2]
    if not same_python or not (any_version or capture.jax == jax.__version__):
        raise CaptureError(
            f"the capture is from JAX {capture.jax} on Python {capture.python}, and this is JAX "
            f"{jax.__version__} on Python {python}. Replay it with those versions, or run the "
            "program again. Its arrays still open with `numpy.load`."
        )
    pickles.cloudpickle()
    with opened(path) as archive:
        return stored_code.loads(archive.read(CODE))


def _no_longer_there(name: str, file: str) -> CaptureError:
    return CaptureError(f"the call needs `{name}`, which is no longer in {file}")


@contextlib.contextmanager
def _as_capture_errors() -> Iterator[None]:
    try:
        yield
    except NotRun as error:
        raise CaptureError(f"the call needs what was not captured: {explain(error)}") from None
    except (StatementFailed, Refused) as error:
        is_ours = isinstance(error.__cause__, CaptureError)
        raise CaptureError(str(error.__cause__) if is_ours else explain(error)) from None
    except SyntaxError as error:
        raise CaptureError(changes.describe_syntax_error(error)) from None
    except FileNotFoundError as error:
        raise CaptureError(f"{error.filename} is no longer there") from None
