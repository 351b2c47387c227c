"""The codes that findings have, each with its title."""

import re
from functools import cache
from pathlib import Path

_CHECKS = Path(__file__).parent.parent / "engine" / "checks"
_HEADING = re.compile(r'"""`([a-z][a-z0-9-]*)`: (.+?)\.(?:"""|\n)')

SILENT_CODES = ("out-of-bounds", "overflow", "broadcast", "no-gradient", "divergence", "precision")


def page_of(code: str) -> str | None:
    if code == "differs":
        return "docs/compare.md"
    return f"docs/codes/{code}.md" if code in (*SILENT_CODES, "out-of-memory") else None


@cache
def of_checks() -> dict[str, tuple[str, str]]:
    """By module or package. They are read from its docstring, since importing it would load JAX."""
    files = {file.stem: file for file in _CHECKS.glob("*.py")}
    files |= {file.parent.name: file for file in _CHECKS.glob("*/__init__.py")}
    headings = ((n, _HEADING.match(files[n].read_text(encoding="utf-8"))) for n in sorted(files))
    return {name: (heading[1], heading[2]) for name, heading in headings if heading}


def codes() -> dict[str, str]:
    return {
        "nan": "A NaN came out of the program",
        "inf": "An infinity came out of the program",
        "blowup": "A gradient is far too large",
        "vanish": "A gradient is far too small",
        **dict(of_checks().values()),
        "differs": "A line gives other numbers, beyond rounding",
        "unchecked": "Something could not be examined",
    }
