"""Which calls are saved, and writing them. Runs on the examiner's thread."""

import inspect
import math
import os
import platform
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import CellType, FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxscope.engine import guard
from jaxscope.engine.capture import pickles, stored_code
from jaxscope.engine.capture.copies import PlacedArray, Unwrapper, host_copy
from jaxscope.engine.capture.invocations import (
    FEATURE,
    CallContext,
    CallTemplate,
    EagerCall,
    Invocations,
)
from jaxscope.engine.capture.serializer import CaptureTooLarge, Serializer
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.jax_internals import jaxprs, rebuilding
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.watch.records import Function, Sample
from jaxscope.engine.watch.resources import Budget, attempt
from jaxscope.engine.watch.roll_forward import RollForward
from jaxscope.model.captures import AUTOMATIC_PLATFORMS, CODE, Capture, CaptureError, CaptureStore
from jaxscope.model.findings import Finding, Span
from jaxscope.source.compiled import parameters_of
from jaxscope.source.settings import Settings

_MAX_FAULTS, _MAX_FILES, _MAX_UNREPORTED = 16, 64, 16
_TOO_LARGE = "it is too large"
_NO_FUNCTION = (
    "it was born in the program's top level or its main loop, which a replay does not run. "
    "Move that code into a function that returns its result"
)


class LiveCall(NamedTuple):
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    options: dict[str, object]
    """JAX's own, as they were at the call."""


@dataclass
class _Serialized:
    """One that waits to be written holds nothing of the program's, and nothing on a device."""

    capture: Capture
    code: bytes = b""
    arrays: tuple[jax.Array | np.ndarray, ...] = ()

    @property
    def size(self) -> int:
        return len(self.code) + sum(array.nbytes for array in self.arrays)

    def write_into(self, archive: zipfile.ZipFile) -> None:
        """Only one array at a time is on the host."""
        for position, array in enumerate(map(host_copy, self.arrays)):
            is_native = array.dtype.isbuiltin != 2 and array.dtype.kind != "V"
            with archive.open(f"{position}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(
                    member, array if is_native else array.view(f"u{array.itemsize}")
                )
        if self.code:
            archive.writestr(CODE, self.code, zipfile.ZIP_DEFLATED)


class _Unreported(NamedTuple):
    place: tuple[str, Span | None]
    """The function, and the line that called it."""
    serialized: _Serialized


class Captures:
    def __init__(self, project: Project, invocations: Invocations, settings: Settings) -> None:
        self._project, self._store = project, CaptureStore(project.root)
        self._max_bytes = int(settings.capture_megabytes * 2**20)
        self._budget = Budget(allowance=1.0, share=0.002)
        self._invocations = invocations
        invocations.large_arrays.max_bytes = self._max_bytes
        self.run: str | None = None
        """The run's id. Without one, nothing is saved."""
        self.saves_samples = True
        self.on_fault: list[Callable[[LiveCall], None]] = []
        self._places: set[tuple[str, int]] = set()
        self._faults = 0
        self._samples: set[int] = set()
        self._unreported: dict[int, _Unreported] = {}
        """By serial, calls whose non-finite results have not come out, and may never."""
        self._has_failed_to_write = False

    def note_births(self, history: RollForward, findings: Iterable[tuple[int, Finding]]) -> None:
        """After an examination. `findings` are the new ones, with the serials of their calls."""
        if self.run is None:
            return
        by_call: dict[int, list[Finding]] = {}
        for serial, finding in sorted(findings, key=lambda pair: pair[0]):
            if self._is_new(finding):
                by_call.setdefault(serial, []).append(finding)
        with guard.guarded(FEATURE):
            for serial, found in by_call.items():
                earlier = self._unreported.pop(serial, None)
                serialized = earlier and earlier.serialized
                if serialized is None or serialized.capture.problem:
                    serialized = self._serialize_birth(history, serial, None)
                self._write_fault(serialized, serial, found)
            for serial in sorted(history.mothers.keys() - by_call.keys())[:_MAX_UNREPORTED]:
                self._keep_unreported(history, serial)

    def note_finding(self, sample: Sample, finding: Finding) -> None:
        if self.run and self._is_new(finding):
            with guard.guarded(FEATURE):
                serialized = self._serialize_sample(sample, None)
                self._write_fault(serialized, sample.info.serial, [finding])

    def note_sample(self, sample: Sample) -> Path | None:
        """Returns where it was saved, if it could be."""
        if self.run and self.saves_samples and sample.function.template:
            with guard.guarded(FEATURE):
                return self._write_sample(self._serialize_sample(sample, self._max_bytes // 4))
        return None

    def tend(self, is_last: bool = False) -> None:
        """Save the latest eager derivatives if there is time, and let go of them in any case."""
        with guard.guarded(FEATURE):
            self._invocations.large_arrays.spill()
        waiting = self._invocations.transformed
        for place in list(waiting):
            invocation = waiting.pop(place)
            if self.run and self.saves_samples and (is_last or self._budget.allows(0.01)):
                with guard.guarded(FEATURE), self._budget.spending(at_least=0.05):
                    info = CallInfo(None, None, None)
                    self._write_sample(
                        self._serialize(None, info, invocation, list, self._max_bytes // 4)
                    )

    def restart(self) -> None:
        self._places.clear()
        self._unreported.clear()

    def _is_new(self, finding: Finding) -> bool:
        place = finding.span.file, finding.span.line
        is_new = place not in self._places and len(self._places) < _MAX_FAULTS
        if is_new:
            self._places.add(place)
        return is_new

    def _keep_unreported(self, history: RollForward, serial: int) -> None:
        """The first of each function is kept, since a finding tells of its first birth."""
        call, kept = history.mothers[serial], self._unreported.values()
        info = call.info()
        place = info.function or call.function.name, next(self._stack(info, call.invocation), None)
        if len(kept) < _MAX_UNREPORTED and all(other.place != place for other in kept):
            room = self._max_bytes // 4 - sum(other.serialized.size for other in kept)
            self._unreported[serial] = _Unreported(
                place, self._serialize_birth(history, serial, room)
            )

    def _serialize_birth(self, history: RollForward, serial: int, room: int | None) -> _Serialized:
        call = history.mothers.get(serial)
        if call is None:
            reason = "it came out long after its call, whose arguments had been let go"
            return _Serialized(Capture(self.run or "", "", problem=reason))

        def arguments() -> list[Any]:
            if call.executable.spans_processes:
                raise CaptureError("its arguments lie partly in other processes of the job")
            if serial in history.birth_calls:
                return history.birth_calls[serial][1]
            return attempt(lambda: RollForward(self._project, history.limits).arguments(call))

        return self._serialize(call.function, call.info(), call.invocation, arguments, room)

    def _serialize_sample(self, sample: Sample, room: int | None) -> _Serialized:
        held = sample.function, sample.info, sample.call.invocation
        return self._serialize(*held, lambda: sample.arguments, room)

    def _serialize(
        self,
        function: Function | None,
        info: CallInfo,
        invocation: object,
        arguments: Callable[[], list[Any]],
        room: int | None,
    ) -> _Serialized:
        """A call that has no finding gets only some `room`."""
        max_bytes = self._max_bytes if room is None else room
        name = info.function or (function.name if function else "")
        stack = tuple(self._stack(info, invocation))
        seconds = function.total_seconds if function else 0.0
        capture = Capture(self.run or "", name, info.number, stack=stack, seconds=seconds)
        try:
            if isinstance(invocation, EagerCall):
                context, (call, named) = invocation.context, _eager_call(invocation)
            elif function and function.ref_positions:
                raise CaptureError("it uses a mutable array, which a replay cannot make")
            elif function and function.template and invocation is not None:
                if room is not None and function.total_in_bytes > room:
                    raise CaptureTooLarge
                context = function.template.context
                call, named = _compiled_call(function, invocation, arguments())
            else:
                raise CaptureError(_NO_FUNCTION)
            for listener in self.on_fault if room is None else ():
                listener(_live(call, invocation, context))
            serializer = Serializer(
                self._project, context, max_bytes, counts_arrays=room is not None
            )
            serializer.serialize((call, context.meshes), named)
            if not serializer.functions:
                raise CaptureError(_NO_FUNCTION)
        except CaptureTooLarge:
            size = function.total_in_bytes if function and room is not None else None
            return _Serialized(replace(capture, problem=self._too_large(size)))
        except (CaptureError, CannotExamine) as reason:
            return _Serialized(replace(capture, problem=str(reason)))
        if isinstance(invocation, EagerCall):
            capture = self._as_eager(capture, invocation, info, serializer)
        files = {*self._project.loaded_files(), *serializer.code.modules, *(s.file for s in stack)}
        capture = replace(
            capture,
            functions={
                file: tuple(dict.fromkeys(names)) for file, names in serializer.functions.items()
            },
            arrays=tuple(about for about, _ in serializer.arrays),
            sources={file: self._project.text(file) for file in sorted(files)},
            python=platform.python_version(),
            jax=jax.__version__,
            platform=jax.default_backend(),
            environment=_environment(),
        )
        arrays = tuple(array for _, array in serializer.arrays)
        return _Serialized(capture, stored_code.dumps(serializer.code), arrays)

    def _as_eager(
        self, capture: Capture, invocation: EagerCall, info: CallInfo, serializer: Serializer
    ) -> Capture:
        """It is named for the user's outermost function, and not for the op that failed."""
        is_users = self._project.owner(invocation.code.co_filename) == "user"
        first = next(iter(serializer.functions.values()))[0].rpartition(".")[2]
        name = invocation.code.co_name if is_users else info.function or first
        if is_users and not invocation.code.co_argcount:  # A decorator's `wrapper(*args)`.
            wrapped = (v.__name__ for v in invocation.values.values() if type(v) is FunctionType)
            name = next(wrapped, name)
        return replace(capture, name=name, number=info.number if name == info.function else None)

    def _too_large(self, healthy_bytes: int | None) -> str:
        cap, target = f"the cap of {self._max_bytes / 2**20:.4g} MB", ""
        why = f"apart from arrays, its arguments take more than {cap}"
        if healthy_bytes is not None:
            why = f"a healthy call is saved only if it takes a quarter of {cap}, or less"
            needed = math.ceil(4.2 * healthy_bytes / 2**20)
            target = f" to {needed}" * (needed * 2**20 > self._max_bytes)
        return (
            f"{_TOO_LARGE}: {why}. Raise `capture-megabytes`{target} under [tool.jaxscope] "
            "in pyproject.toml, and run the program again"
        )

    def _stack(self, info: CallInfo, invocation: object) -> Iterator[Span]:
        """The user's lines that led to the call, innermost first."""
        frames = list(info.caller.frames()) if info.caller else []
        if isinstance(invocation, EagerCall) and invocation.caller:
            codes = [code for code, _ in frames]
            code = invocation.caller[0]
            frames = [
                invocation.caller,
                *(frames[codes.index(code) + 1 :] if code in codes else ()),
            ]
        return (frame.span for frame in reversed(self._project.stack(frames)))

    def _write_fault(self, serialized: _Serialized, serial: int, findings: list[Finding]) -> None:
        self._faults += 1
        if self._faults > _MAX_FILES:
            return
        capture = replace(serialized.capture, findings=tuple(findings))
        try:
            self._store.make_room(serialized.size, self._max_bytes, capture.run)
            self._write(serialized, capture, serial)
        except CaptureError as reason:
            bare = Capture(
                capture.run,
                capture.name,
                capture.number,
                capture.findings,
                str(reason),
                capture.stack,
            )
            self._write(_Serialized(bare), bare, serial)

    def _write_sample(self, serialized: _Serialized) -> Path | None:
        """It replaces the one before from the same place. One that is too large leaves word."""
        capture = serialized.capture
        number = zlib.crc32(repr((capture.name, capture.site)).encode())
        is_news = capture.problem is None or (
            capture.problem.startswith(_TOO_LARGE) and number not in self._samples
        )
        if not is_news or (number not in self._samples and len(self._samples) >= _MAX_FILES):
            return None
        self._samples.add(number)
        path = self._write(serialized, capture, number)
        return None if capture.problem else path

    def _write(self, serialized: _Serialized, capture: Capture, number: int) -> Path | None:
        path = None
        try:
            path = self._store.write(capture, number, serialized.write_into)
        except OSError as error:
            # A store that takes nothing at all has its own warning.
            if capture.findings and self._store.folder.is_dir() and not self._has_failed_to_write:
                self._has_failed_to_write = True
                guard.warn(
                    f"warning: cannot save a capture in {self._store.folder}: "
                    f"{error.strerror or error}. Free some space to replay the next fault."
                )
        self._store.prune(2 * self._max_bytes, capture.run)
        return path


_Call = tuple[Any, dict[str, object]]
"""What unpickles as the function, `args` and `kwargs`, and those arguments by name."""


def _compiled_call(function: Function, callee: object, values: list[Any]) -> _Call:
    template: CallTemplate = function.template
    is_partial = any(s is not None and not s.is_fully_addressable for s in template.shardings)
    if is_partial or (template.is_pmap and jax.process_count() > 1):
        raise CaptureError("its arguments lie partly in other processes of the job")
    weak = (getattr(aval, "weak_type", False) for aval in function.in_avals)
    leaves = [PlacedArray(*parts) for parts in zip(values, weak, template.shardings)]
    names = jaxprs.opened(function.jaxpr)[0].debug_info.arg_names or ()
    call = pickles.CompiledCall(callee, template.is_pmap, template.tree, leaves, template.static)
    return call, dict(zip(names, leaves))


def _live(call: Any, invocation: object, context: CallContext) -> LiveCall:
    with rebuilding.using_options(context.options):
        if isinstance(invocation, EagerCall):
            unwrap = Unwrapper().copy
            values = {name: unwrap(value) for name, value in invocation.values.items()}
            function, args, kwargs = _eager_call(replace(invocation, values=values))[0]
        else:
            function, args, kwargs = call.live([leaf.on_device() for leaf in call.leaves])
    return LiveCall(function, args, kwargs, context.options)


def _eager_call(invocation: EagerCall) -> _Call:
    code, values = invocation.code, invocation.values
    cells = tuple(CellType(*[values[n]] if n in values else []) for n in code.co_freevars)
    function = FunctionType(code, invocation.namespace, closure=cells)
    names = list(parameters_of(code))
    extra = values.get(names.pop(), {}) if code.co_flags & inspect.CO_VARKEYWORDS else {}
    rest = values.get(names.pop(), ()) if code.co_flags & inspect.CO_VARARGS else ()
    if not values.keys() >= set(names):
        raise CaptureError(f"`{code.co_name}` had deleted one of its arguments")
    args = (*(values[name] for name in names[: code.co_argcount]), *rest)
    kwargs = {name: values[name] for name in names[code.co_argcount :]} | extra
    return (function, args, kwargs), {n: values[n] for n in parameters_of(code) if n in values}


def _environment() -> dict[str, str]:
    count = getattr(jax.config, "jax_num_cpu_devices", -1)
    wanted = {
        "XLA_FLAGS": os.environ.get("XLA_FLAGS"),
        "JAX_PLATFORMS": getattr(jax.config, "jax_platforms", None),
        "JAX_NUM_CPU_DEVICES": str(count) if count > 0 else None,
    }
    return {name: value for name, value in wanted.items() if value and value != AUTOMATIC_PLATFORMS}
