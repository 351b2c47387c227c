"""Run with `-c` by the user's interpreter, to say why the program cannot start.

It imports neither JAX nor the program, and its syntax must suit a Python that is too old.
"""

import sys

MARKER = "jaxscope-probe:"
_OLDEST_PYTHON = (3, 10)
_NOT_SOURCE = (".pyc", ".pyz", ".pyzw", ".zip")


def _problem(kind: str, target: str, oldest_jax: str) -> str:
    if sys.version_info < _OLDEST_PYTHON:
        return (
            f"{sys.executable} is Python {sys.version.split()[0]}, and jaxscope needs 3.10 or "
            "newer. Select another interpreter."
        )
    # The working directory may hold a `random.py` of the user's, so import before it counts.
    searches_own_folder = sys.path[0] == ""
    if searches_own_folder:
        del sys.path[0]
    import importlib.metadata
    import importlib.util
    import os
    import re

    try:
        jax_version = importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:
        jax_version = None  # a source checkout has no metadata
    if searches_own_folder:
        sys.path.insert(0, os.path.dirname(target) if kind == "program" else "")

    if importlib.util.find_spec("jax") is None:
        return (
            f"JAX is missing from {sys.executable}. "
            "Install it there (pip install jax), or select another interpreter."
        )
    found, oldest = (list(map(int, re.findall(r"\d+", v or ""))) for v in (jax_version, oldest_jax))
    if jax_version and found < oldest:
        return (
            f"{sys.executable} has JAX {jax_version}, and jaxscope needs {oldest_jax} or newer. "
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


if __name__ == "__main__":
    verdict = f"{MARKER}{_problem(*sys.argv[1:])}\n"
    sys.stdout.buffer.write(verdict.encode(errors="replace"))
