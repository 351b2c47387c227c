"""Checks a launch before debugpy sees it, which would answer with a time-out or a traceback."""

import os
import subprocess
import sys
from typing import Any

from jaxscope import workers
from jaxscope.debugger import probe
from jaxscope.debugger.proxy import Refusal

_PROBE_SECONDS = 30


def checked(launch: dict[str, Any]) -> dict[str, Any]:
    """The arguments to give debugpy. Raises `Refusal` if the program cannot start."""
    targets = [key for key in ("program", "module", "code") if key in launch]
    if len(targets) != 1 or not launch[targets[0]]:
        raise Refusal('Set one of "program", "module" and "code" in the launch configuration.')
    [kind] = targets
    for key in ("program", "module", "cwd"):
        if key in launch and not isinstance(launch[key], str):
            raise Refusal(f'"{key}" must be a string. Correct it in the launch configuration.')
    cwd = launch.get("cwd") or None
    if cwd and not os.path.isdir(cwd):
        raise Refusal(
            f'The folder {cwd} does not exist. Correct "cwd" in the launch configuration.'
        )
    if kind == "program":
        # debugpy changes to the program's folder first, and would then miss a relative path.
        launch = {**launch, "program": os.path.abspath(os.path.join(cwd or "", launch["program"]))}
        cwd = cwd or os.path.dirname(launch["program"])
        if not os.path.exists(launch["program"]):
            raise Refusal(
                f"The program {launch['program']} does not exist. "
                'Save the file, or correct "program" in the launch configuration.'
            )
    _ask_interpreter(launch, kind, cwd)
    return launch


def _ask_interpreter(launch: dict[str, Any], kind: str, cwd: str | None) -> None:
    python = _words(launch.get("python") or launch.get("pythonPath") or sys.executable)
    target = "" if kind == "code" else launch[kind]
    next_step = 'Select another interpreter, or correct "python" in the launch configuration.'
    flags = _words(launch.get("pythonArgs") or [])
    try:
        answer = subprocess.run(
            workers.command("debugger.probe:report", kind, target, python=[*python, *flags]),
            cwd=cwd,
            env=_environment(launch.get("env") or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Refusal(f"Cannot start the interpreter {python[0]}: {reason}. {next_step}") from error
    except subprocess.TimeoutExpired as error:
        raise Refusal(f"The interpreter {python[0]} does not answer. {next_step}") from error
    _, marker, verdict = answer.stdout.decode(errors="replace").rpartition(probe.MARKER)
    if not marker:
        last_words = answer.stderr.decode(errors="replace").strip().splitlines()[-1:]
        reason = last_words[0] if last_words else f"exit code {answer.returncode}"
        if answer.returncode == workers.TOO_OLD:
            raise Refusal(f"{reason}. Select another interpreter.")
        raise Refusal(f"{python[0]} is not a working Python interpreter ({reason}). {next_step}")
    if problem := verdict.partition("\n")[0].strip():
        raise Refusal(problem)


def _words(value: Any) -> list[str]:
    return [str(word) for word in (value if isinstance(value, list) else [value])]


def _environment(changes: Any) -> dict[str, str]:
    if not isinstance(changes, dict):
        raise Refusal('"env" must be an object. Correct it in the launch configuration.')
    merged = {**os.environ, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}
