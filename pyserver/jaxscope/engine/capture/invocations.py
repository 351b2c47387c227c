"""What it takes to make a call again, noted on the program's thread. Nothing is pickled here.

A jitted function has one `CallTemplate`, which a held call's arrays fill in. Eager code has no such
function, so the outermost call that is not the program's own loop is read off the stack.
"""

import ast
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxscope.engine import guard, objects
from jaxscope.engine.capture.copies import Copier, LargeArrays, sharding_of
from jaxscope.engine.jax_internals import entries, jaxprs, marks, rebuilding
from jaxscope.engine.jax_internals.core import Jaxpr, PyTreeDef
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Function
from jaxscope.source import roles
from jaxscope.source.compiled import parameters_of
from jaxscope.source.functions import parse
from jaxscope.source.slicing import OPTIONS_THAT_SHAPE_A_TRACE

FEATURE = "capturing calls"

_VARIABLE = "__jaxscope__"
"""A frame keeps its invocation among its variables, so that the two end together."""
_SHOWS_ITS_VARIABLES = "a library's, whose variables others can see"
_NOT_CALLS = (_SHOWS_ITS_VARIABLES, roles.DRIVER)
_CODE = (FunctionType, ModuleType, type)
_MAX_CELLS = 100


@dataclass(eq=False, slots=True)
class CallContext:
    """What the program may change between a call and its capture, as it was at the call."""

    namespace: int
    """The identity of the calling module's globals."""
    variables: dict[str, object]
    cells: dict[int, object]
    """By the identity of the cell."""
    options: dict[str, object]
    meshes: tuple[Mesh | None, Mesh | None]


@dataclass(eq=False, slots=True)
class CallTemplate:
    function: weakref.ref[Callable[..., object]]
    """JAX's caches die with it, so only calls that are being held may keep it alive."""
    is_pmap: bool
    tree: PyTreeDef
    """Of the positional and the keyword arguments, with None for each static one."""
    static: dict[int | str, object]
    shardings: list[NamedSharding | None]
    context: CallContext


@dataclass(eq=False, slots=True)
class EagerCall:
    """A call of a Python function, the user's or a library's, that ran op by op."""

    code: CodeType
    namespace: dict[str, Any]
    values: dict[str, Any]
    """Its parameters and free variables."""
    caller: marks.Frame | None
    context: CallContext
    is_transformed: bool = False


class _Lowered(threading.local):
    template: tuple[int, CallTemplate] | None = None
    """With the identity of its equations. `lower` makes its `Function` once its entry is over."""


class Invocations(entries.EntryListener):
    feature = FEATURE

    def __init__(self, project: Project) -> None:
        self._project = project
        self._roles: dict[int, roles.CallRole | str] = {}
        """By the identity of a code object, as its hash is slow. For a library's, its owner."""
        self._codes: dict[int, weakref.ref[CodeType]] = {}
        self.large_arrays = LargeArrays()
        self._shared_names: dict[str, frozenset[str]] = {}
        self._lowered = _Lowered()
        self.transformed: dict[tuple[int, int], EagerCall] = {}
        """The latest eager `grad` or the like from each place, until it is saved."""

    def after(self, entry: entries.DispatchEntry) -> None:
        if not entry.is_call and entry.jaxpr is not None and not entry.is_transformed:
            self._lowered.template = _identity(entry.jaxpr), self._template(entry)

    def template_of(self, jaxpr: Jaxpr) -> CallTemplate | None:
        """For a function that is about to be compiled."""
        if guard.thread.ours or FEATURE in guard.failures:
            return None
        with guard.guarded(FEATURE):
            entry, template = entries.current(), None
            lowered, self._lowered.template = self._lowered.template, None
            if entry and entry.jaxpr is not None and not entry.is_transformed:
                template = self._template(entry)
            elif lowered and lowered[0] == _identity(jaxpr):
                template = lowered[1]
            if template and template.tree.num_leaves == len(jaxprs.opened(jaxpr)[0].invars):
                return template
        return None

    def of(self, function: Function) -> Callable[..., object] | EagerCall | None:
        """What a call of `function` must hold: its template's callable, or an `EagerCall`."""
        if function.template and (found := function.template.function()) is not None:
            return found
        try:
            return None if FEATURE in guard.failures else self._from_stack(bool(function.sites))
        except Exception as error:
            guard.fail(FEATURE, error)
            return None

    def _template(self, entry: entries.DispatchEntry) -> CallTemplate:
        static: dict[int | str, object] = {n: entry.args[n] for n in entry.static_argnums}
        static |= {k: v for k, v in entry.kwargs.items() if k in entry.static_argnames}
        args = [None if n in static else value for n, value in enumerate(entry.args)]
        kwargs = {k: None if k in static else value for k, value in entry.kwargs.items()}
        leaves, tree = jax.tree.flatten((args, kwargs))
        frame: FrameType | None = sys._getframe()
        while frame and self._project.owner(frame.f_code.co_filename) != "user":
            frame = frame.f_back
        # A template lives as long as the compiled code, and so must hold no arrays.
        context = self._context([entry.function], frame, lambda value: value)
        for values in (context.variables, context.cells):
            for key in [key for key, value in values.items() if not objects.is_plain(value)]:
                del values[key]  # type: ignore
        is_pmap = entry.kind == "pmap"
        shardings = [None if is_pmap else sharding_of(leaf) for leaf in leaves]
        function = weakref.ref(entry.jitted if is_pmap else entry.function)
        return CallTemplate(function, is_pmap, tree, static, shardings, context)

    def _from_stack(self, has_users_code: bool) -> EagerCall | None:
        is_transformed = not marks.is_plain_context()
        has_users_code |= is_transformed
        frames: list[FrameType] = []
        depth, frame, known = None, sys._getframe(2), self._roles
        while frame:
            role = known.get(id(frame.f_code)) or self._role(frame.f_code)
            if role == "jax":
                depth = None  # Whatever is inside a transformation is part of the call.
            elif isinstance(role, roles.CallRole):
                if role.drives or (role.loops and has_users_code):
                    depth = len(frames) if depth is None else depth
                    if not is_transformed:
                        break
                has_users_code |= not role.drives
            frames.append(frame)
            frame = frame.f_back
        if depth is None:  # A thread, whose target is the call.
            depth = max((n + 1 for n, f in enumerate(frames) if self._is_users(f)), default=0)
        for frame in reversed(frames[:depth]) if has_users_code else ():
            if known[id(frame.f_code)] in _NOT_CALLS:
                continue
            if invocation := self._noted_in(frame):
                if is_transformed and not invocation.is_transformed and invocation.caller:
                    invocation.is_transformed = True
                    self.transformed[id(invocation.caller[0]), invocation.caller[1]] = invocation
                return invocation
        return None

    def _noted_in(self, frame: FrameType) -> EagerCall | None:
        variables = frame.f_locals
        if _VARIABLE not in variables:
            variables[_VARIABLE] = self._read(frame, variables)
        invocation = variables[_VARIABLE]
        # Before Python 3.13 this is a copy, which would keep alive what the function deletes.
        # It stays if another holds it, or if a trace function may write it back into the frame.
        is_only_ours = sys.version_info < (3, 13) and sys.getrefcount(variables) <= 3
        if is_only_ours and not (frame.f_trace or sys.gettrace() or sys.getprofile()):
            variables.clear()
            variables[_VARIABLE] = invocation
        return invocation

    def _is_users(self, frame: FrameType) -> bool:
        return isinstance(self._roles[id(frame.f_code)], roles.CallRole)

    def _role(self, code: CodeType) -> roles.CallRole | str:
        role: roles.CallRole | str = self._project.owner(code.co_filename)
        if role == "user":
            role = roles.role_of(self._text(code), code)
        elif roles.shows_its_variables(code):
            role = _SHOWS_ITS_VARIABLES
        key = id(code)
        self._codes[key] = weakref.ref(code, lambda _: self._forget(key))
        self._roles[key] = role
        return role

    def _forget(self, key: int) -> None:
        """Libraries make code as they run, and its address is used again."""
        self._roles.pop(key, None)
        self._codes.pop(key, None)

    def _text(self, code: CodeType) -> str:
        return self._project.text(self._project.display(code.co_filename))

    def _read(self, frame: FrameType, variables: Mapping[str, object]) -> EagerCall | None:
        code, role, caller = frame.f_code, self._roles[id(frame.f_code)], frame.f_back
        if isinstance(role, roles.CallRole) and frame.f_lineno > role.arguments_last_until:
            return None
        copy = Copier(self.large_arrays).copy
        names = (*parameters_of(code), *code.co_freevars)
        values = {name: copy(variables[name]) for name in names if name in variables}
        place = caller and (caller.f_code, caller.f_lasti)
        context = self._context(values.values(), caller, copy)
        return EagerCall(code, frame.f_globals, values, place, context)

    def _context(
        self, values: Iterable[object], caller: FrameType | None, copy: Callable[[object], object]
    ) -> CallContext:
        cells = {}
        pending = [x for v in values for x in (v if type(v) is tuple else (v,))]
        while pending and len(cells) < _MAX_CELLS:
            value = pending.pop()
            for cell in value.__closure__ or () if type(value) is FunctionType else ():
                if (
                    id(cell) not in cells
                    and (content := objects.cell_value(cell)) is not objects.MISSING
                ):
                    cells[id(cell)] = copy(content)
                    pending.append(content)
        namespace = caller.f_globals if caller else {}
        variables = {
            name: copy(namespace[name])
            for name in (self._names_shared_in(caller.f_code) if caller else ())
            if name in namespace and not objects.is_a(namespace[name], _CODE)
        }
        options = {name: getattr(jax.config, name) for name in OPTIONS_THAT_SHAPE_A_TRACE}
        return CallContext(id(namespace), variables, cells, options, rebuilding.current_meshes())

    def _names_shared_in(self, code: CodeType) -> frozenset[str]:
        file = code.co_filename
        if file not in self._shared_names:
            try:
                tree = parse(self._text(code) if self._project.owner(file) == "user" else "").tree
            except SyntaxError:
                tree = ast.Module([], [])
            self._shared_names[file] = roles.globals_read_by_functions(tree)
        return self._shared_names[file]


def _identity(jaxpr: Jaxpr) -> int:
    """The same for a jaxpr and its twin."""
    return id(jaxprs.opened(jaxpr)[0].eqns)
