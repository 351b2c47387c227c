"""Compiling what was rewritten and running it on the program's devices, within time and memory."""

import contextlib
import math
import time
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxscope.engine.ir.memory import FreeMemory, OutOfMemory
from jaxscope.engine.ir.program import CannotExamine, is_inexact, is_key, is_small
from jaxscope.engine.jax_internals import jaxprs
from jaxscope.engine.jax_internals.aliases import read, sharding_on
from jaxscope.engine.jax_internals.calls import scratch_bytes

# For a program that runs once on small arrays, compiling is all of the cost.
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
_TIMES_OWN_SECONDS, _GRACE_SECONDS = 30, 2.0
_NO_ROOM = "no room"


class OutOfTime(CannotExamine):
    def __init__(self) -> None:
        super().__init__("it took too long; raise `examine-seconds` in [tool.jaxscope]")


class Deadline:
    def __init__(self, seconds: float = math.inf, grows: bool = False) -> None:
        self._end, self._grows = time.monotonic() + seconds, grows
        self._paused_at: float | None = None

    @property
    def seconds_left(self) -> float:
        return self._end - (self._paused_at or time.monotonic())

    @property
    def is_overdue(self) -> bool:
        """A launch cannot be stopped. After this, nobody waits for it."""
        return self.seconds_left < -_GRACE_SECONDS

    def check(self, needed_seconds: float = 0.0) -> None:
        if self.seconds_left < needed_seconds:
            raise OutOfTime

    def allow_for(self, own_seconds: float) -> None:
        """For examining calls that took the program so long."""
        self._end += _TIMES_OWN_SECONDS * own_seconds * self._grows

    def limit(self, seconds: float) -> None:
        self._end, self._grows = min(self._end, time.monotonic() + seconds), False

    def expire(self) -> None:
        self._end = -math.inf

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        is_outermost = self._paused_at is None
        self._paused_at = start = self._paused_at or time.monotonic()
        try:
            yield
        finally:
            if is_outermost:
                self._end, self._paused_at = self._end + time.monotonic() - start, None


@dataclass
class _Compiled:
    call: Any
    shardings: list[Any]
    facts: Any
    scratch_bytes: int
    name: str
    """Processes that have come to different programs can tell by it."""


Traced = Callable[..., tuple[Any, Any, Any]]
"""It gives arrays that stay on the device, readings for the host, and what tracing found out."""


class Runner:
    """Every launch of an examination goes through one, so that it can be refused."""

    def __init__(
        self,
        deadline: Deadline,
        shardings: Sequence[Any] = (),
        is_beside_program: bool = True,
        agree: Callable[[str], list[str]] | None = None,
    ) -> None:
        """It runs where arrays with these `shardings` lie.

        In a job, `agree` takes this process's vote, and gives back those of all.
        """
        self.deadline, self._agree = deadline, agree
        known = [sharding for sharding in shardings if sharding is not None]
        widest = max(known, key=_width, default=None)
        self.mesh = _mesh_of(widest) if widest and len(widest.device_set) > 1 else None
        if self.mesh:
            self._home: Any = NamedSharding(self.mesh, PartitionSpec())
        else:
            device = next(iter(widest.device_set)) if widest else jax.local_devices()[0]
            self._home = sharding_on(device)
        self._layouts: dict[tuple[int, ...], Any] = {}
        self._room = FreeMemory(self._home.addressable_devices, is_beside_program)

    @property
    def spans_processes(self) -> bool:
        return not self._home.is_fully_addressable

    def permit(self, size: int = 0, what: str = "") -> None:
        """Raise `CannotExamine`, unless there is time and room for a launch, in every process."""
        try:
            self.deadline.check()
            self._room.require(size)
        except CannotExamine as reason:
            if self._agree:
                self._agree(_NO_ROOM if isinstance(reason, OutOfMemory) else "no time")
            raise
        vote = f"go {what}"
        # A vote to go binds this process, so its program must not go on meanwhile.
        with self.deadline.paused():
            votes = set(self._agree(vote)) if self._agree else {vote}
        if _NO_ROOM in votes:
            raise OutOfMemory("another process of the job has not enough free memory")
        if votes != {vote}:
            raise CannotExamine("another process of the job gave up, or did not answer in time")

    def launch(
        self,
        cache: dict[Any, Any],
        key: Hashable,
        function: Traced,
        *arguments: Any,
        donated: Sequence[int] = (),
        is_brief: bool = False,
    ) -> tuple[Any, Any, Any]:
        """A `ShapeDtypeStruct` among the arguments stands for zeros, sharded as XLA sees fit."""
        leaves, tree = jax.tree.flatten(arguments)
        buffers = [self._adopted(leaf) for leaf in leaves]
        if (key := (key, self._home, *(x.shape for x in buffers))) not in cache:
            if not self._agree:
                self.deadline.check()
            owners = [i for i, argument in enumerate(arguments) for _ in jax.tree.leaves(argument)]
            gone = [position for position, owner in enumerate(owners) if owner in donated]
            cache[key] = self._compile(function, tree, leaves, buffers, gone, is_brief)
        compiled: _Compiled = cache[key]
        buffers.append(np.array(False))
        moving = [(x, s) for x, s in zip(buffers, compiled.shardings) if not _lies_at(x, s)]
        self.permit(
            compiled.scratch_bytes + sum(shard_bytes(*pair) for pair in moving), compiled.name
        )
        placed = [place(*pair) for pair in zip(buffers, compiled.shardings)]
        values, readings = jax.block_until_ready(compiled.call(*placed))
        return values, jax.tree.map(_local_copy, readings), compiled.facts

    def sharding_of(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The one that XLA would give its result. Nothing is run."""
        leaves, tree = jax.tree.flatten(arguments)
        buffers = [self._adopted(leaf) for leaf in leaves]
        traced: Traced = lambda *given: (function(*given), (), None)  # noqa: E731
        return self._compile(traced, tree, leaves, buffers, [], True).call.output_shardings[0]

    def fetch(self, array: Any) -> np.ndarray:
        """A small array on the host, even if it lies partly in other processes."""
        if not isinstance(array, jax.Array) or array.is_fully_addressable:
            return read(array)
        key = "fetch", array.shape, array.dtype
        return self.launch(_SHARED, key, lambda x: ((), x, None), array, is_brief=True)[1]

    def count(self, arrays: Sequence[Any]) -> list[tuple[int, int]]:
        """How many NaNs and infinities each has. None has none."""
        counts = [(0, 0)] * len(arrays)
        far = {}
        for position, x in enumerate(arrays):
            if x is None or not is_inexact(x):
                continue
            if isinstance(x, jax.Array) and not (is_small(x) and x.is_fully_addressable):
                far[position] = x
            elif not np.isfinite(host := read(x)).all():
                counts[position] = int(np.isnan(host).sum()), int(np.isinf(host).sum())
        # One at a time, since a model has many arrays and few shapes.
        for position, x in far.items():
            key = "count", x.shape, x.dtype, x.sharding
            nans, infs = self.launch(_SHARED, key, lambda x: ((), count(x), None), x)[1]
            counts[position] = int(nans), int(infs)
        return counts

    def _adopted(self, leaf: Any) -> Any:
        """As plain numbers, on a mesh that leaves every sharding to XLA."""
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        (x,) = jaxprs.buffers(leaf)
        if not isinstance(x, jax.Array):
            return np.asarray(x)
        if not (self.mesh and isinstance(x.sharding, NamedSharding)):
            return x
        sharding = self.sharding_like(x.sharding)
        if not is_small(x) and not sharding.is_fully_replicated:
            self._layouts.setdefault(x.shape, sharding)
            if sharding.spec[0] is None:
                self._layouts.setdefault(
                    x.shape[1:], sharding.update(spec=PartitionSpec(*sharding.spec[1:]))
                )
        if x.sharding == sharding or not _lies_at(x, sharding):
            return x
        shards = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

    def sharding_like(self, sharding: Any) -> Any:
        """Where an array that the program had there is given to a rewritten program."""
        if not self.mesh or sharding is None or sharding.device_set != self._home.device_set:
            return self._home
        if not isinstance(sharding, NamedSharding):
            return sharding
        spec = PartitionSpec(*getattr(sharding.spec, "partitions", sharding.spec))
        return NamedSharding(_mesh_of(sharding), spec)

    def _laid_out(self, y: Any) -> Any:
        """A gradient gets its sharding from the optimiser, which another launch has. Left to
        itself, XLA would put all of it on every device."""
        sharding = self._layouts.get(y.shape)
        return y if sharding is None else lax.with_sharding_constraint(y, sharding)

    def _compile(
        self,
        function: Traced,
        tree: Any,
        leaves: list[Any],
        buffers: list[Any],
        donated: list[int],
        is_brief: bool,
    ) -> _Compiled:
        facts = []

        def flat(*given: Any) -> Any:
            typed = [jaxprs.as_argument(*pair) for pair in zip(given, leaves)]
            values, readings, found = function(*tree.unflatten(typed))
            facts.append(found)
            if self.mesh:
                values = jax.tree.map(self._laid_out, values)
                readings = lax.with_sharding_constraint(readings, self._home)
            return values, readings

        wanted = [
            self._layouts.get(x.shape)
            if self.mesh and isinstance(x, jax.ShapeDtypeStruct)
            else self.sharding_like(getattr(x, "sharding", None))
            for x in buffers
        ]
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in zip(buffers, wanted)
        ]
        # One more argument ties it to the devices, in case no other does.
        anchor = jax.ShapeDtypeStruct((), bool, sharding=self._home)
        lowered = jax.jit(flat, donate_argnums=donated, keep_unused=True).lower(*shapes, anchor)
        call = lowered.compile(_QUICK_TO_COMPILE if is_brief and _is_cpu(self._home) else None)
        chosen: Any = call.input_shardings[0] if None in wanted else [*wanted, self._home]
        types = [(x.shape, x.dtype) for x in jax.tree.leaves([shapes, lowered.out_info])]
        name = str(zlib.crc32(repr(types).encode()))
        return _Compiled(call, list(chosen), facts[0], scratch_bytes(call), name)


_SHARED: dict[Any, Any] = {}


def shard_bytes(typed: Any, sharding: Any) -> int:
    return math.prod(sharding.shard_shape(typed.shape)) * typed.dtype.itemsize


def place(value: Any, sharding: Any, is_copy: bool = False) -> Any:
    """`device_put`, but one that compares nothing with other processes."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return jnp.zeros(value.shape, value.dtype, device=sharding)
    if _lies_at(value, sharding) or value.dtype == jax.dtypes.float0:
        return value
    if sharding.is_fully_addressable:
        array = jax.device_put(value, sharding)
        # On the CPU it shares the memory of an array that is aligned.
        return jnp.copy(array).block_until_ready() if is_copy and _is_cpu(sharding) else array
    if isinstance(value, np.ndarray) or value.is_fully_addressable:
        host = read(value)
        return jax.make_array_from_callback(host.shape, sharding, lambda i: np.array(host[i]))
    return jax.device_put(value, sharding)


def _is_cpu(sharding: Any) -> bool:
    return next(iter(sharding.device_set)).platform == "cpu"


def count(x: Any) -> Any:
    """Its NaNs and its infinities. One reduction for both is ten times as fast on a CPU."""
    kind = np.int32 if x.size < 2**31 else np.float32
    columns = [jnp.isnan(x).astype(kind), jnp.isinf(x).astype(kind)]
    axes = tuple(range(x.ndim))
    return lax.reduce(columns, [kind(0)] * 2, lambda a, b: [a[0] + b[0], a[1] + b[1]], axes)


def _lies_at(x: Any, sharding: Any) -> bool:
    return isinstance(x, jax.Array) and x.sharding.is_equivalent_to(sharding, x.ndim)


def _local_copy(reading: Any) -> np.ndarray:
    return np.asarray(reading if reading.is_fully_addressable else reading.addressable_data(0))


def _width(sharding: Any) -> tuple[int, bool]:
    return len(sharding.device_set), isinstance(sharding, NamedSharding)


def _mesh_of(sharding: Any) -> Any:
    if isinstance(sharding, NamedSharding):
        mesh: Any = sharding.mesh
        automatic = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
        return Mesh(mesh.devices, mesh.axis_names, axis_types=automatic)
    return None
