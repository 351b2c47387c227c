"""`[tool.jaxscope]` in the project's pyproject.toml."""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from jaxscope import bundle
from jaxscope.model.codes import codes
from jaxscope.model.findings import SEVERITIES, Severity
from jaxscope.source.text import read_source


@dataclass(frozen=True)
class Settings:
    ignore: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    hold_megabytes: float = 256
    examine_seconds: float | None = None
    capture_megabytes: float = 256
    stop_on: Severity | None = None

    @property
    def hold_bytes(self) -> int:
        return int(self.hold_megabytes * 2**20)


def read_settings(root: Path) -> tuple[Settings, list[str]]:
    """The settings, and what was wrong with them. A bad value gives way to its default."""
    path = root / "pyproject.toml"
    text = read_source(path) or ""
    if "jaxscope" not in text:
        return Settings(), []
    try:
        table = _parse(text).get("tool", {}).get("jaxscope", {})
        items = table.items()
    except (ValueError, AttributeError, ImportError, RecursionError) as error:
        return Settings(), [f"cannot read [tool.jaxscope] in {path}: {error}. Using the defaults."]
    values, problems = {}, []
    for key, value in items:
        if problem := _problem(key, value):
            problems.append(f"`{key}` under [tool.jaxscope] in {path} {problem}. It is not used.")
        else:
            values[key.replace("-", "_")] = tuple(value) if isinstance(value, list) else value
    return Settings(**values), problems


def _problem(key: str, value: Any) -> str | None:
    defaults = {field.name.replace("_", "-"): field.default for field in fields(Settings)}
    if key not in defaults:
        return f"is not one of {', '.join(defaults)}"
    if key == "stop-on":
        return None if value in SEVERITIES else f"must be one of {', '.join(SEVERITIES)}"
    if not isinstance(defaults[key], tuple):
        return (
            None if type(value) in (int, float) and 0 < value < 1e9 else "must be a positive number"
        )
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        return "must be a list of strings"
    if key == "ignore" and not set(value) <= set(codes()):
        return f"may hold only {', '.join(codes())}"
    return None


def _parse(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib

        return tomllib.loads(text)
    sys.path.append(str(bundle.LIBS))
    try:
        import tomli

        return tomli.loads(text)
    finally:
        sys.path.pop()
        # The program must get its own copy, if it imports one.
        for name in [name for name in sys.modules if name.partition(".")[0] == "tomli"]:
            del sys.modules[name]
