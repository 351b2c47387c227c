"""Whose file a path is. Nothing else decides that."""

import importlib.util
import os
import re
import sysconfig
from collections.abc import Iterable
from functools import cache
from typing import Literal

from jaxscope.bundle import LIBS, PACKAGE, is_bundled

Owner = Literal["user", "library", "jax", "other"]
"""`other` is Python itself, jaxscope, a command's launcher, or code that has no file."""

_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_OURS = tuple(f"{folder}{os.sep}" for folder in (PACKAGE, *[LIBS] * is_bundled()))


def owner_of(path: str, adopted: Iterable[str] = ()) -> Owner:
    """Of a file or folder, which need not exist. `adopted` packages count as the user's."""
    if path.startswith("<"):
        return "other"
    real = os.path.realpath(path) + os.sep
    if real.startswith(_OURS):
        return "other"
    if real.startswith(_jax_folders()):
        return "jax"
    if (module := _installed_module(real)) is None:
        return "other" if real.startswith(standard_library()) or _is_launcher(real) else "user"
    return "user" if any(f"{module}.".startswith(f"{name}.") for name in adopted) else "library"


@cache
def is_users(path: str) -> bool:
    return owner_of(path) == "user"


def is_installed(path: str) -> bool:
    """By its spelling alone, which is quick, and holds for a path from another machine."""
    return not _INSTALL_FOLDERS.isdisjoint(_folders(path))


@cache
def standard_library() -> str:
    return os.path.realpath(sysconfig.get_path("stdlib")) + os.sep


def _is_launcher(path: str) -> bool:
    """Whether an installer wrote it to start a command, as it does `bin/pytest`."""
    folder, name = os.path.split(path.rstrip(os.sep))
    return not name.endswith(".py") and folder in _script_folders()


@cache
def _script_folders() -> set[str]:
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    return {os.path.realpath(sysconfig.get_path("scripts", scheme)) for scheme in schemes}


def _installed_module(path: str) -> str | None:
    parts = _folders(path.rstrip(os.sep).removesuffix(".py"))
    ends = [end for end, part in enumerate(parts, 1) if part in _INSTALL_FOLDERS]
    return ".".join(parts[ends[-1] :]) if ends else None


def _folders(path: str) -> list[str]:
    return re.split(r"[/\\]", path)


def _jax_folders() -> tuple[str, ...]:
    specs = (importlib.util.find_spec(name) for name in ("jax", "jaxlib"))
    folders = (folder for spec in specs if spec for folder in spec.submodule_search_locations or ())
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)
