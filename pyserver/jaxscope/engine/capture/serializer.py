"""A call as bytes and arrays, with the user's code left out.

The user's functions and classes are stored by name, with the variables that they read. Each
variable is pickled alone, so that one which cannot be spoils nothing else.
"""

import ast
import io
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxscope.bundle import PACKAGE
from jaxscope.engine import guard, objects
from jaxscope.engine.capture import pickles
from jaxscope.engine.capture.copies import LargeArray, PlacedArray, host_copy, sharding_of
from jaxscope.engine.capture.invocations import CallContext
from jaxscope.engine.capture.stored_code import Code, Definition
from jaxscope.engine.code_lines import with_inner
from jaxscope.engine.project import Project
from jaxscope.model.captures import CaptureError, StoredArray
from jaxscope.source.functions import Module, parse
from jaxscope.source.owners import is_users
from jaxscope.source.roles import function_of
from jaxscope.source.slicing import slice_body

_MAX_OBJECTS = 500_000
_OUR_FOLDER = str(PACKAGE.parent)

_Reference = tuple[Any, ...]
"""What stands in a pickle for an array, or for a module, name or definition of the user's."""


class CaptureTooLarge(CaptureError):
    pass


class Serializer:
    def __init__(
        self, project: Project, context: CallContext, max_bytes: int, counts_arrays: bool
    ) -> None:
        """Unless it `counts_arrays` towards `max_bytes`, it leaves them where they are."""
        self._counts_arrays = counts_arrays
        self._project, self._context, self._max_bytes = project, context, max_bytes
        options = context.options.items()
        self.code = Code(options={k: getattr(v, "value", v) for k, v in options})
        self.arrays: list[tuple[StoredArray, jax.Array | np.ndarray]] = []
        self.functions: dict[str, list[str]] = {}
        self.bytes = 0
        self._label = ""
        self._names: dict[int, str] = {}
        self._positions: dict[int, int] = {}
        self._references: dict[int, _Reference] = {}
        self._alive: list[object] = []
        """An identity means something only while its object lives."""
        self._pending: list[tuple[int, str, object]] = []
        self._visited: set[int] = set()
        self._opened: set[int] = set()
        """The objects whose attributes are being tried one by one."""
        self._gaps: dict[int, dict[str, pickles.Gap]] = {}
        """Of those that have been tried. Trying anew would double the work at each level."""
        self._modules: dict[str, Module] = {}
        self._definitions = dict(self._top_level_definitions())

    def serialize(self, call: object, named: dict[str, object]) -> None:
        """`named` gives names to the arrays of `call`. Raises `CaptureError`."""
        for name, value in named.items():
            self._name_arrays(name, value)
        self.code.values.append(b"")
        self.code.values[0] = self._pickle(call, "an argument")
        while self._pending:
            position, name, value = self._pending.pop(0)
            self._name_arrays(name, value)
            try:
                self.code.values[position] = self._pickle(value, name)
            except CaptureError as error:
                self.code.values[position] = str(error)
        folders = (os.path.realpath(entry) for entry in sys.path if os.path.isdir(entry or "."))
        theirs = (f for f in folders if is_users(f) and f != _OUR_FOLDER)
        self.code.path = [self._project.display(folder) for folder in theirs]

    def _pickle(self, value: object, label: str) -> bytes:
        try:
            return self._dump(value, label, is_lenient=False)
        except CaptureError:
            return self._dump(value, label, is_lenient=True)

    def _dump(self, value: object, label: str, is_lenient: bool) -> bytes:
        serializer, stream, objects = self, io.BytesIO(), itertools.count()

        class Pickler(pickles.cloudpickle().Pickler):
            def persistent_id(self, obj: object) -> _Reference | int | None:
                if next(objects) > _MAX_OBJECTS:
                    raise CaptureError(f"it has more than {_MAX_OBJECTS:,} Python objects")
                return id(obj) if id(obj) in serializer._opened else serializer._reference(obj)

            def reducer_override(self, obj: object) -> pickles.Reduced:
                if is_lenient and (reduced := serializer._with_gaps(obj, label)):
                    return reduced
                if reduced := serializer._without_hooks(obj):
                    return reduced
                return pickles.reduce(obj, serializer._is_library) or super().reducer_override(obj)

        self._label, first_array, size = label, len(self.arrays), self.bytes
        try:
            Pickler(stream, protocol=4).dump(value)
            self._count(stream.tell())
            return stream.getvalue()
        except Exception as error:
            del self.arrays[first_array:]
            self.bytes = size
            self._references = {
                key: reference
                for key, reference in self._references.items()
                if reference[0] != "array" or reference[1] < first_array
            }
            if isinstance(error, CaptureError):
                raise
            raise CaptureError(f"it cannot be pickled ({guard.describe_error(error)})") from error

    def _with_gaps(self, obj: object, label: str) -> pickles.Reduced | None:
        """A trainer's log file or data loader is no reason to lose the trainer."""
        kind = type(obj)
        if isinstance(obj, type) or not self._file_of(sys.modules.get(kind.__module__)):
            return None
        reduced = self._without_hooks(obj) or pickles.past_getattr(obj) or obj.__reduce_ex__(4)
        if len(reduced) < 3 or type(reduced[2]) is not dict:
            return None
        state = dict(reduced[2])
        if id(obj) not in self._gaps:
            self._alive.append(obj)
            self._gaps[id(obj)] = self._gaps_in(obj, state, label)
        return (*reduced[:2], state | self._gaps[id(obj)], *reduced[3:])

    def _gaps_in(self, obj: object, state: dict[str, object], label: str) -> dict[str, pickles.Gap]:
        gaps = {}
        self._opened.add(id(obj))
        try:
            for name, value in state.items():
                try:
                    if type(value) not in (int, float, bool, type(None)):
                        self._dump(value, label, is_lenient=True)
                except CaptureError as reason:
                    why = f"`{type(obj).__name__}.{name}` was not captured, as {reason}"
                    gaps[name] = pickles.Gap(why)
        finally:
            self._opened.discard(id(obj))
        return gaps

    def _without_hooks(self, obj: object) -> pickles.Reduced | None:
        """The user's `__getstate__` may print, or close a file, so it is never run."""
        kind = type(obj)
        hooks = (getattr(kind, name, None) for name in pickles.HOOKS)
        written = (hook for hook in hooks if type(hook) is FunctionType)
        hook = next((h for h in written if self._project.is_source(h.__code__.co_filename)), None)
        if hook is None or isinstance(obj, type):
            return None
        if not pickles.is_only_attributes(kind):
            raise CaptureError(f"saving it would run `{hook.__qualname__}` in your program")
        return pickles.by_attributes(obj)

    def _count(self, size: int) -> None:
        self.bytes += size
        if self.bytes > self._max_bytes:
            raise CaptureTooLarge("it is too large")

    def _reference(self, obj: Any) -> _Reference | None:
        kind = type(obj)
        if kind in (str, bytes) and len(obj) > self._max_bytes:
            self._count(len(obj))
        if kind in (str, int, float, tuple, dict, list, bool, bytes) or obj is None:
            return None
        if id(obj) not in self._references:
            if (reference := self._new_reference(obj, kind)) is None:
                return None
            self._alive.append(obj)
            self._references[id(obj)] = reference
        return self._references[id(obj)]

    def _new_reference(self, obj: Any, kind: type) -> _Reference | None:
        if kind is LargeArray:
            content = obj.content()
            self._name_arrays(self._names.get(id(obj), self._label), content)
            return self._reference(content)
        if kind is PlacedArray:
            return self._array(obj, obj.value, "jax", obj.is_weak, obj.sharding)
        if kind is io.TextIOWrapper and obj not in (sys.stdout, sys.stderr):
            # cloudpickle would rewind it and read it all, while the program reads on.
            raise CaptureError("it is an open file")
        if kind.__module__ == "itertools":
            # Pickling it warns from Python 3.12, among the program's own warnings.
            raise CaptureError("it is an iterator")
        if issubclass(kind, jax.core.Tracer):
            raise CaptureError("it holds a tracer")
        if issubclass(kind, np.ndarray):
            is_plain = kind in (np.ndarray, np.memmap) and obj.dtype.kind in "biufcV"
            if is_plain and not obj.dtype.fields:
                return self._array(obj, obj, "numpy", False, None)
            self._count(obj.nbytes)
        elif kind.__module__.startswith("jax") and isinstance(obj, jax.Array):
            return self._array(obj, obj, "jax", getattr(obj, "weak_type", False), sharding_of(obj))
        elif kind is ModuleType and (file := self._file_of(obj)):
            return "module", file
        elif id(obj) in self._definitions:
            self._note_functions_in(obj)
            return "name", *self._definitions[id(obj)]
        elif kind is FunctionType and self._project.is_source(obj.__code__.co_filename):
            return "definition", self._define_function(obj)
        elif issubclass(kind, type) and (file := self._file_of(sys.modules.get(obj.__module__))):
            return self._class(obj, file)
        return None

    def _array(
        self, obj: object, array: Any, home: str, is_weak: bool, sharding: NamedSharding | None
    ) -> _Reference:
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            home, array = str(jax.random.key_impl(array)), jax.random.key_data(array)
        self._count(array.nbytes if self._counts_arrays else 0)
        is_device_array = isinstance(array, jax.Array)
        if is_device_array and (
            array.is_deleted() or not (array.is_fully_addressable or array.is_fully_replicated)
        ):
            raise CaptureError("an array of it was donated, or lies partly in other processes")
        name = self._names.get(id(obj), self._label)
        about = StoredArray(name, array.dtype.name, array.shape)
        self.arrays.append((about, host_copy(array) if self._counts_arrays else array))
        return "array", len(self.arrays) - 1, home, is_weak, sharding

    def _name_arrays(self, name: str, value: object) -> None:
        for part in objects.walk([objects.variable(name, value)], _indexed_items):
            if not objects.is_plain(part.value) and (path := part.path):
                self._names.setdefault(id(part.value), path)

    def _define_function(self, function: FunctionType) -> int:
        code = function.__code__
        file = self._note_module(function.__globals__)
        module = self._parsed(file)
        if (found := function_of(module, code)) is None:
            raise CaptureError(
                f"`{code.co_name}` on line {code.co_firstlineno} of {file} cannot be told from the "
                "other functions there"
            )
        defaults = objects.defaults(function)
        definition = Definition(file, module.key_of(found))
        definition.defaults = {name: self._enqueue(name, value) for name, value in defaults.items()}
        self._note_reads(function, definition)
        self.code.definitions.append(definition)
        return len(self.code.definitions) - 1

    def _class(self, cls: type, file: str) -> _Reference | None:
        namespace, name = vars(sys.modules[cls.__module__]), cls.__qualname__
        tree = self._parsed(file).tree
        if not any(isinstance(n, ast.ClassDef) and n.name == cls.__name__ for n in ast.walk(tree)):
            # Such as the result of `namedtuple`. Without a name, cloudpickle stores all of it.
            return ("name", file, name) if namespace.get(name) is cls else None
        definition = Definition(file, name.replace(".<locals>", ""), is_class=True)
        self._note_functions_in(cls, definition)
        self.code.definitions.append(definition)
        return "definition", len(self.code.definitions) - 1

    def _note_functions_in(self, obj: object, definition: Definition | None = None) -> None:
        """Note what the functions in a decorated function or a class read."""
        pending = [(obj, 0)]
        while pending:
            obj, depth = pending.pop()
            if id(obj) in self._visited or not (callable(obj) or hasattr(type(obj), "__get__")):
                continue
            self._visited.add(id(obj))
            self._alive.append(obj)
            if type(obj) is FunctionType and self._project.is_source(obj.__code__.co_filename):
                self._note_reads(obj, definition)
            if depth < 6:
                pending += [(inner, depth + 1) for inner in self._callables_in(obj)]

    def _callables_in(self, obj: object) -> Iterable[object]:
        if isinstance(obj, type):
            mine = [c for c in obj.__mro__ if self._file_of(sys.modules.get(c.__module__))]
            return [member for cls in mine for member in list(vars(cls).values())]
        if type(obj) is FunctionType:
            return [*objects.closure(obj).values(), *vars(obj).values()]
        names = "__wrapped__", "__func__", "fget", "func"
        attributes = objects.attributes(obj)
        return [*(pickles.own_attribute(obj, name) for name in names), *attributes.values()]

    def _note_reads(self, function: FunctionType, definition: Definition | None) -> None:
        code, namespace = function.__code__, function.__globals__
        file = self._note_module(namespace)
        module = self._parsed(file)
        codes = list(with_inner(code))
        found = filter(None, (function_of(module, inner) for inner in codes))
        self.functions.setdefault(file, []).extend(f.qualified_name for f in found)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()) if definition else ():
            content = self._context.cells.get(id(cell), objects.cell_value(cell))
            if definition and content is not objects.MISSING and name != "__class__":
                definition.cells[name] = self._enqueue(name, content)
        self._note_variables(namespace, {name for inner in codes for name in inner.co_names}, set())

    def _note_variables(self, namespace: dict[str, Any], names: set[str], seen: set[int]) -> None:
        """`names` has attributes too, which is how `config.RATE` is found."""
        seen.add(id(namespace))
        variables = self.code.variables.setdefault(self._note_module(namespace), {})
        earlier = self._context.variables if id(namespace) == self._context.namespace else {}
        for name in sorted(names & namespace.copy().keys()):
            value = earlier.get(name, namespace.get(name))
            if not isinstance(value, ModuleType):
                if name not in variables and not name.startswith("__"):
                    variables[name] = self._enqueue(name, value)
            elif self._file_of(value) and id(vars(value)) not in seen:
                self._note_variables(vars(value), names, seen)

    def _enqueue(self, name: str, value: object) -> int:
        if id(value) not in self._positions:
            self._alive.append(value)
            self._positions[id(value)] = len(self.code.values)
            self._pending.append((len(self.code.values), name, value))
            self.code.values.append(b"")
        return self._positions[id(value)]

    def _note_module(self, namespace: dict[str, Any]) -> str:
        path = namespace.get("__file__")
        if not isinstance(path, str) or not self._project.is_source(path):
            raise CaptureError("its code is in a notebook's cell, and a replay reads only files")
        file = self._project.display(path)
        self.code.modules[file] = namespace.get("__name__", "")
        return file

    def _top_level_definitions(self) -> Iterator[tuple[int, tuple[str, str]]]:
        """What `def` statements alone have bound, so that new decorators take effect."""
        for module in list(sys.modules.values()):
            if not (file := self._file_of(module)):
                continue
            try:
                statements = slice_body(self._parsed(file).tree)
            except SyntaxError:
                continue
            defined = {
                n for s in statements if isinstance(s.node, ast.FunctionDef) for n in s.binds
            }
            others = {n for s in statements if not s.is_definition for n in s.binds}
            for name in defined - others:
                if callable(value := vars(module).get(name)):
                    self._alive.append(value)
                    yield id(value), (file, name)

    def _parsed(self, file: str) -> Module:
        if file not in self._modules:
            self._modules[file] = parse(self._project.text(file))
        return self._modules[file]

    def _file_of(self, module: object) -> str | None:
        """For a module of the user's."""
        path = module.__dict__.get("__file__") if type(module) is ModuleType else None
        is_mine = isinstance(path, str) and path.endswith(".py") and self._project.is_source(path)
        return self._note_module(vars(module)) if is_mine else None

    def _is_library(self, module: ModuleType) -> bool:
        return module.__name__ != "__main__" and not self._file_of(module)


def _indexed_items(value: object) -> list[objects.Part]:
    """A capture names the fields of a named tuple by their positions."""
    parts = objects.items(value) if objects.is_a(value, (dict, list, tuple)) else []
    return [
        objects.Part("item", position, part.value) if part.kind == "field" else part
        for position, part in enumerate(parts)
    ]
