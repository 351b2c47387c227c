"""Making one of JAX's requests for a trace again, here or in another process."""

import contextlib
import mmap
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import jax
import numpy as np
from jax._src import core, linear_util, mesh, pjit, tree_util, xla_bridge
from jax._src.interpreters import partial_eval as pe

from jaxscope.engine import objects
from jaxscope.engine.jax_internals import jaxprs, rebuilding, traces
from jaxscope.engine.jax_internals.core import AbstractValue
from jaxscope.engine.jax_internals.traces import Traced, TraceRequest

# The options that are about the machine, or about running and debugging, and not about a jaxpr.
_NOT_OF_A_TRACE = re.compile(
    "platform|device|backend|cuda|rocm|gpu|collectives|cache|dump|log_|logging|pgle|profile|debug|"
    "disable_jit|no_tracing|no_execution|transfer_guard|check_tracer_leaks|enable_checks"
)

Registration = tuple[Callable[..., Any], Callable[..., Any]]
"""How a class is flattened and unflattened."""


class RepeatedTrace:
    """Traces again when called. JAX's caches count on the function being free to die."""

    def __init__(self, request: TraceRequest) -> None:
        function = request.function
        self._kind, self._tracer = request.kind, request.entry_point
        self._arguments, self._options = request.arguments, request.options
        self._axes = core.trace_ctx.axis_env
        self._wrapping = None
        if isinstance(function, linear_util.WrappedFun):
            stores = [store is not None for store in function.stores]
            layers = list(zip(function.transforms, stores))
            self._wrapping = dict(function.params), function.debug_info, layers
            function = function.f
        try:
            self._function = weakref.ref(function)
        except TypeError:
            self._function = lambda: function

    def request(self) -> TraceRequest:
        function: Any = self._function()
        if self._wrapping:
            # Each layer's store can be filled only once.
            params, info, layers = self._wrapping
            function = linear_util.wrap_init(function, params, debug_info=info)
            for layer, has_store in reversed(layers):
                function = function.wrap(*layer, linear_util.Store() if has_store else None)
        return TraceRequest(self._kind, function, self._arguments, self._options, self._tracer)

    def __call__(self) -> Traced:
        function, before = self.request().function, core.trace_ctx.axis_env
        core.trace_ctx.set_axis_env(self._axes)
        try:
            return traces.result_of(self._tracer(function, *self._arguments, **self._options))
        finally:
            core.trace_ctx.set_axis_env(before)

    def __getstate__(self) -> dict[str, Any]:
        is_dynamic = getattr(self._tracer, "__name__", "") == "trace_to_jaxpr_dynamic"
        tracer = "trace_to_jaxpr_dynamic" if is_dynamic else "trace_to_jaxpr"
        return vars(self) | {"_tracer": tracer, "_function": self._function()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a process where `traces.install` has been called."""
        tracer = getattr(pe, state["_tracer"]).__wrapped__
        vars(self).update(state, _tracer=tracer, _function=lambda: state["_function"])

    def outside_its_caller(self) -> contextlib.AbstractContextManager[object]:
        """What `nnx.jit` hands to `jax.jit` works only in a context that its wrapper opens."""
        function = self._function()
        tag = objects.attributes(function).get("ctxtag")
        if tag is None or not objects.class_module(type(function)).startswith("flax.nnx"):
            return contextlib.nullcontext()
        return sys.modules["flax.nnx"].update_context(tag)


@dataclass(frozen=True)
class TraceContext:
    """The meshes that a thread has entered."""

    meshes: tuple[jax.sharding.Mesh | None, jax.sharding.Mesh | None]
    abstract_mesh: jax.sharding.AbstractMesh | None

    @classmethod
    def current(cls) -> "TraceContext":
        return cls(rebuilding.current_meshes(), mesh.get_abstract_mesh())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(rebuilding.using_meshes(*self.meshes))
            if self.abstract_mesh is not None and not self.abstract_mesh.empty:
                stack.enter_context(mesh.use_abstract_mesh(self.abstract_mesh))
            yield


def current_options() -> dict[str, object]:
    return {
        name: value
        for name, value in jax.config.values.items()
        if (objects.is_plain(value) or isinstance(value, Enum)) and not _NOT_OF_A_TRACE.search(name)
    }


def set_options(options: dict[str, object]) -> None:
    """For the whole process. A library that is not loaded here may have defined some."""
    now = jax.config.values
    for name, value in options.items():
        if name in now and now[name] != value:
            jax.config.update(name, value)


def device_count() -> int:
    """Without starting a backend, which the program may yet configure."""
    return jax.device_count() if xla_bridge._backends else 1


def reduce_jit(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """As `__reduce__`, if `value` came from `jax.jit`. All of its options are kept."""
    return rebuilding.parts_of_jit(value) and (_jit, (value._fun, value._jit_info))


def _jit(function: Callable[..., Any], info: Any) -> Callable[..., Any]:
    return pjit._cpp_pjit(function, info)


def pytree_registration(cls: type) -> Registration | None:
    entry = tree_util._registry.get(cls)
    return entry and (entry.to_iter, entry.from_iter)


def register_pytree(cls: type, registration: Registration) -> None:
    """Unless its base class has done so."""
    if cls in tree_util._registry:
        return
    flatten: Any = registration[0]
    fields = objects.closure(flatten) if hasattr(flatten, "__closure__") else {}
    if {"data_fields", "meta_fields"} <= fields.keys():
        jax.tree_util.register_dataclass(cls, fields["data_fields"], fields["meta_fields"])
    else:
        jax.tree_util.register_pytree_node(cls, *registration)


def is_ref(value: object) -> bool:
    return type(value) is (getattr(core, "Ref", None) or getattr(core, "MutableArray"))  # noqa: B009


def type_of(array: Any) -> AbstractValue:
    """Of an array, a tracer or a ref."""
    return array.aval


def array_like(
    aval: Any, contents: np.ndarray | None, sharding: jax.sharding.Sharding | None, identity: int
) -> Any:
    """With no `contents`, it is zeros that take no memory, and starts with its `identity`."""
    inner = getattr(aval, "inner_aval", aval)
    if contents is None:
        physical: Any = core.physical_aval(inner)
        size = physical.size * physical.dtype.itemsize
        pages = mmap.mmap(-1, max(size, mmap.PAGESIZE), access=mmap.ACCESS_COPY)
        if size > mmap.PAGESIZE:
            pages[:8] = identity.to_bytes(8, "little")
        contents = np.frombuffer(pages, physical.dtype, physical.size).reshape(physical.shape)
    array = jax.device_put(contents, sharding)
    array = rebuilding.weakly_typed(array) if inner.weak_type else array
    array = jaxprs.as_argument(array, inner)
    if inner is aval:
        return array
    return (getattr(core, "new_ref", None) or getattr(core, "mutable_array"))(array)  # noqa: B009
