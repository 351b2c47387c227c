"""Letting the other CPU devices wait at a collective for as long as one is stopped.

XLA ends the process when they have waited for 40 seconds. Only its flags change that, and it reads
those once.
"""

import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import jax
import jaxlib
from jax._src.lib import xla_client  # pyright: ignore[reportPrivateImportUsage]

from jaxscope.engine.guard import warning_on_failure
from jaxscope.engine.jax_internals import patches

_FLAGS = (
    "xla_cpu_collective_call_terminate_timeout_seconds",
    "xla_cpu_collective_call_warn_stuck_timeout_seconds",
    "xla_cpu_collective_timeout_seconds",
)
_A_WEEK = 7 * 24 * 3600


def install() -> None:
    patches.CPU_CLIENT.apply(_patient)


def _patient(make_client: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(make_client)
    def make_patient_client(*args: object, **kwargs: object) -> object:
        with warning_on_failure("a long stop in sharded code may end the program"):
            _lengthen_timeouts()
        return make_client(*args, **kwargs)

    return make_patient_client


def known_flags() -> list[str]:
    """XLA ends the process on a flag that it does not know, and has no way to ask which it does."""
    libraries = (path for path in Path(jaxlib.__path__[0]).glob("*jax_common.*") if path.is_file())
    library = max(libraries, key=lambda path: path.stat().st_size, default=None)
    # JAX before 0.8 has none, and searching in vain takes a second.
    if library is None or jax.__version_info__ < (0, 8):
        return []
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return [flag for flag in _FLAGS if data.find(flag.encode()) >= 0]


def _lengthen_timeouts() -> None:
    """The variable is put back: a plugin's XLA, or a subprocess's, may not know these flags."""
    given = os.environ.get("XLA_FLAGS")
    own = given or ""
    if own.strip() and not own.lstrip().startswith("--"):
        own = Path(own).read_text()
    os.environ["XLA_FLAGS"] = " ".join([own, *(f"--{flag}={_A_WEEK}" for flag in known_flags())])
    try:
        xla_client.CompileOptions()  # Its defaults come from the flags, so XLA reads them now.
    finally:
        if given is None:
            del os.environ["XLA_FLAGS"]
        else:
            os.environ["XLA_FLAGS"] = given
