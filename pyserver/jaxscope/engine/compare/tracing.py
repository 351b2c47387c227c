"""A saved call as a program, traced from one version of the source."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxscope.engine import guard
from jaxscope.engine.capture.restoring import Restored, Restorer
from jaxscope.engine.ir import structure
from jaxscope.engine.ir.flatten import flatten
from jaxscope.engine.ir.program import Program
from jaxscope.engine.ir.runner import Deadline, Runner
from jaxscope.engine.jax_internals import decisions, isolation, marks
from jaxscope.engine.project import Project
from jaxscope.engine.taps import hooks
from jaxscope.engine.taps.tapper import Tapper
from jaxscope.model.captures import CaptureError
from jaxscope.model.replays import ReplayRequest
from jaxscope.source.settings import read_settings


@dataclass(frozen=True)
class Traced:
    program: Program
    arguments: list[Any]
    paths: list[str]
    """Of its results."""

    @property
    def runner(self) -> Runner:
        shardings = [getattr(x, "sharding", None) for x in self.arguments]
        return Runner(Deadline(), shardings, is_beside_program=False)


class Tracer:
    """A `frame_events.Follower`, for whichever version is being traced. JAX is hooked only once."""

    def __init__(self, root: Path) -> None:
        self._root, self._libraries = root, read_settings(root)[0].libraries
        self._owners = Project(root, self._libraries)
        self._tapper: Tapper | None = None
        marks.hide_our_frames()
        marks.install(structure.runs_jaxprs)
        hooks.install(self, lambda *_, **__: None)

    def wants(self, filename: str) -> bool:
        return self._owners.owner(filename) == "user"

    def enter(self, frame: FrameType) -> bool:
        return self._tapper is not None and self._tapper.enter(frame)

    def line(self, frame: FrameType, line: int) -> None:
        assert self._tapper
        self._tapper.line(frame, line)

    def leave(self, frame: FrameType, returned: bool, result: object) -> None:
        assert self._tapper
        self._tapper.leave(frame, returned, result)

    def project_of(self, request: ReplayRequest) -> Project:
        project = Project(self._root, self._libraries)
        read = project.text
        project.text = lambda file: (
            request.texts.get(os.path.realpath(self._root / file)) or read(file)
        )
        return project

    @contextlib.contextmanager
    def tapping(self, project: Project) -> Iterator[None]:
        self._tapper = Tapper(project)
        try:
            yield
        finally:
            self._tapper = None


def trace(call: Restored) -> Traced:
    """Raises `CaptureError`."""
    leaves, tree = jax.tree.flatten((call.args, call.kwargs))
    positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]
    arrays, paths = [leaves[n] for n in positions], []

    def flat(*given: jax.Array) -> list[jax.Array]:
        traced = dict(zip(positions, given))
        args, kwargs = tree.unflatten([traced.get(n, x) for n, x in enumerate(leaves)])
        results = jax.tree_util.tree_flatten_with_path(call.function(*args, **kwargs))[0]
        results = [(path, y) for path, y in results if isinstance(y, jax.Array)]
        paths[:] = [jax.tree_util.keystr(path) for path, _ in results]
        return [y for _, y in results]

    jax.clear_caches()
    try:
        try:
            jaxpr = jax.jit(flat).trace(*arrays).jaxpr
        except decisions.NEEDS_A_VALUE:
            with decisions.given(decisions.record(lambda: flat(*map(jax.numpy.array, arrays)))):
                jaxpr = jax.jit(lambda *given: flat(*given)).trace(*arrays).jaxpr
    except (CaptureError, SyntaxError):
        raise
    except Exception as error:
        guard.show_traceback(error)
        raise CaptureError(f"the call raised {guard.describe_error(error)}") from None
    with isolation.ours():
        return Traced(flatten(jaxpr, keeps_shardings=True), arrays, paths)


class OnOneDevice(Restorer):
    """Each mesh comes back with its first device alone, and all of its axes of size 1."""

    devices = 1
    """Of the largest that it met."""

    def stand_in(self, original: Any) -> Any:
        is_mesh = original is Mesh or getattr(original, "__name__", "") == "_unpickle_mesh"
        if not is_mesh:
            return original

        def shrunk(_: type, devices: np.ndarray, *args: Any, **kwargs: Any) -> Mesh:
            self.devices = max(self.devices, devices.size)
            return original(devices[(slice(1),) * devices.ndim], *args, **kwargs)

        return type("Mesh", (), {"__new__": shrunk})
