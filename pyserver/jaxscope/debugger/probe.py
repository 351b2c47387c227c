"""A worker in the user's interpreter, which says why the program cannot start.

It imports neither JAX nor the program.
"""

import importlib.metadata
import importlib.util
import os
import sys

from jaxscope.model.versions import OLDEST_JAX, is_too_old

MARKER = "jaxscope-probe:"
_NOT_SOURCE = (".pyc", ".pyz", ".pyzw", ".zip")


def report(kind: str, target: str) -> None:
    sys.stdout.buffer.write(f"{MARKER}{_problem(kind, target)}\n".encode(errors="replace"))


def _problem(kind: str, target: str) -> str:
    try:
        jax_version = importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:
        jax_version = None  # a source checkout has no metadata
    # Only now, since the program's folder may hold a `random.py` of the user's.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path.insert(0, os.path.dirname(target) if kind == "program" else "")

    if importlib.util.find_spec("jax") is None:
        return (
            f"JAX is missing from {sys.executable}. "
            "Install it there (pip install jax), or select another interpreter."
        )
    if jax_version and is_too_old(jax_version):
        return (
            f"{sys.executable} has JAX {jax_version}, and jaxscope needs {OLDEST_JAX} or newer. "
            "Upgrade it (pip install -U jax), or select another interpreter."
        )
    if (kind, target) == ("module", "jaxscope"):
        return ""  # The debugger brings its own copy, which is how a capture is debugged.
    # Looking for a submodule would run its package's code.
    if kind == "module" and not importlib.util.find_spec(target.lstrip(".").split(".")[0] or "?"):
        return (
            f"{sys.executable} has no module named {target}. "
            'Install it, or correct "module" or "cwd" in the launch configuration.'
        )
    if kind == "program" and os.path.isfile(target) and not target.endswith(_NOT_SOURCE):
        return _syntax_problem(target)
    return ""


def _syntax_problem(path: str) -> str:
    try:
        with open(path, "rb") as file:
            compile(file.read(), path, "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"Syntax error at {path}:{error.lineno or 1}: {error.msg}. Fix it and start again."
    except (OSError, ValueError) as error:
        return f"Cannot read {path}: {error}. Choose a Python file to debug."
    return ""
