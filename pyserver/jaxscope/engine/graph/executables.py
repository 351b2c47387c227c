"""Running a program's ops one at a time through XLA, with as little compiling as can be.

Compiling an op takes a thousand times as long as running it. So equal ops share an executable, an
elementwise primitive has one for all shapes, and other threads compile while this one traces.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxscope.engine.graph.activity import Array, is_elementwise_primitive
from jaxscope.engine.ir import rewrite
from jaxscope.engine.ir.program import Atom, Op, Program, shape_dtype
from jaxscope.engine.ir.structure import Leaf
from jaxscope.engine.jax_internals import callbacks, isolation

_MIN_CHUNK, _MAX_CHUNK = 2**8, 2**13
_MAX_THREADS = 4
_ALIGNMENT = 64
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}

Function = Callable[..., Sequence[Any]]
"""From arrays to a list of arrays."""


class ArrayType(NamedTuple):
    """Much quicker to make and to hash than a `ShapeDtypeStruct`."""

    shape: tuple[int, ...]
    dtype: np.dtype


def types_of(atoms: Sequence[Atom]) -> tuple[ArrayType, ...]:
    return tuple(ArrayType(atom.aval.shape, atom.aval.dtype) for atom in atoms)


@contextlib.contextmanager
def executables_for(program: Program) -> Iterator["Executables"]:
    ops = filter(is_elementwise_primitive, program.walk())
    # A derivative has twice the elements of its op.
    largest = 2 * max((math.prod(op.outputs[0].aval.shape) for op in ops), default=1)
    threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "jaxscope-graph")
    try:
        yield Executables(threads, min(max(largest, _MIN_CHUNK), _MAX_CHUNK))
    finally:
        threads.shutdown(cancel_futures=True)


class Executables(rewrite.EagerRule):
    """As a rule, it runs a program with them."""

    def __init__(self, threads: Executor, chunk: int) -> None:
        """An elementwise executable takes flat arrays of `chunk` elements."""
        super().__init__()
        self._threads, self._chunk = threads, chunk
        self._by_key: dict[Hashable, Function] = {}
        self._by_op: dict[Op, Function] = {}

    def apply(self, op: Op, inputs: Sequence[ArrayLike]) -> list[Array]:
        """An elementwise op takes operands of any shapes that broadcast."""
        return list(self.of_op(op)(*inputs))

    def of_op(self, op: Op) -> Function:
        """Ask for it early, and it is compiled by the time that it is needed."""
        if op not in self._by_op:
            self._by_op[op] = self._of_op(op)
        return self._by_op[op]

    def of_scalars(self, program: Program) -> Function:
        """A program of scalars, compiled whole, for operands of any shapes that broadcast."""
        each = functools.partial(rewrite.evaluate, program)
        dtypes = [var.aval.dtype for var in program.inputs]
        return self._elementwise(program, lambda *xs: jax.vmap(each)(xs), dtypes)

    def add(self, first: Array, second: Array) -> Array:
        key = lax.add_p, (), (first.dtype, second.dtype)
        return self._elementwise(key, lambda x, y: [lax.add(x, y)], key[2])(first, second)[0]

    def of_sum(self, shape: tuple[int, ...], operand: ArrayType) -> Function:
        """It takes a cotangent of `shape` back to an operand that was broadcast to that."""
        if shape == operand.shape:
            return lambda x: [x]
        axes = [i for i, size in enumerate(shape) if not operand.shape or operand.shape[i] != size]
        return self.compiled(
            ("sum", shape, operand),
            lambda x: [lax.reduce_sum(x, axes).reshape(operand.shape)],
            [ArrayType(shape, operand.dtype)],
        )

    def compiled(self, key: Hashable, function: Function, types: Sequence[ArrayType]) -> Function:
        """What cannot be compiled runs eagerly, and gives any error only then."""
        if key not in self._by_key:
            self._by_key[key] = eagerly(function)
            if not any(_is_extended(each.dtype) for each in types):
                with contextlib.suppress(Exception):
                    self._by_key[key] = _Executable(function, types, self._threads)
        return self._by_key[key]

    def _of_op(self, op: Op) -> Function:
        def function(*inputs: ArrayLike) -> list[jax.Array]:
            return rewrite.apply(op, inputs)

        if op.name in callbacks.ALL or not isinstance(op.structure, Leaf):
            return eagerly(function)
        if is_elementwise_primitive(op):
            dtypes = tuple(atom.aval.dtype for atom in op.inputs)
            return self._elementwise(key_of(op, dtypes), function, dtypes)
        types = types_of(op.inputs)
        return self.compiled((key_of(op, types), op.context), function, types)

    def _elementwise(
        self, key: Hashable, function: Function, dtypes: Sequence[np.dtype]
    ) -> Function:
        if key not in self._by_key:
            types = [ArrayType((self._chunk,), dtype) for dtype in dtypes]
            buffers = [_aligned(self._chunk, dtype) for dtype in dtypes]
            flat = self.compiled(key, function, types)
            self._by_key[key] = functools.partial(_in_chunks, flat, buffers)
        return self._by_key[key]


def key_of(op: Op, operands: Hashable) -> Hashable:
    """Equal for ops that compute the same, if `operands` describes theirs well enough."""
    key = op.primitive, tuple(op.params.items()), operands
    try:
        hash(key)
    except TypeError:
        # Old JAX allows parameters that cannot be hashed.
        return op, operands
    return key


def eagerly(function: Function) -> Function:
    return lambda *arrays: list(map(to_host, function(*arrays)))


def to_host(array: Any) -> Any:
    """NumPy has no type for a random key."""
    if array is None or type(array) is np.ndarray or _is_extended(array.dtype):
        return array
    return np.asarray(array)


@functools.cache
def _is_extended(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.extended)


class _Executable:
    def __init__(self, function: Function, types: Sequence[ArrayType], threads: Executor) -> None:
        self._dtypes = [each.dtype for each in types]
        self._lowered = jax.jit(function).lower(*map(shape_dtype, types))
        self._is_for_cpu = jax.default_backend() == "cpu"
        self._future = threads.submit(self._compile)
        self._call: Function | None = None

    def _compile(self) -> Function:
        with isolation.ours():
            return self._lowered.compile(_QUICK_TO_COMPILE if self._is_for_cpu else None)

    def __call__(self, *arrays: ArrayLike) -> list[Array]:
        if self._call is None:
            # Sooner than wait for those that are ahead of it.
            self._call = self._compile() if self._future.cancel() else self._future.result()
        return list(map(to_host, self._call(*map(np.asarray, arrays, self._dtypes))))


def _in_chunks(
    function: Function, buffers: Sequence[np.ndarray], *operands: ArrayLike
) -> list[np.ndarray]:
    """Each operand is broadcast and flattened, and goes to `function` through its buffer."""
    shape, chunk = np.broadcast(*operands).shape, len(buffers[0])
    size = math.prod(shape)
    if size <= chunk:
        for buffer, operand in zip(buffers, operands):
            buffer[:size].reshape(shape)[...] = operand
        # Copies, or a scalar would keep a whole chunk alive.
        return [y[:size].reshape(shape).copy() for y in function(*buffers)]
    flat = [np.broadcast_to(operand, shape).reshape(-1) for operand in operands]
    parts = [
        _in_chunks(function, buffers, *(x[start : start + chunk] for x in flat))
        for start in range(0, size, chunk)
    ]
    return [np.concatenate(y, out=_aligned(size, y[0].dtype)).reshape(shape) for y in zip(*parts)]


def _aligned(size: int, dtype: np.dtype) -> np.ndarray:
    """XLA reads such an array where it lies, and copies any other."""
    memory = np.zeros(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size * dtype.itemsize].view(dtype)
