"""The codes that findings have, each with its title."""

import re
from functools import cache
from pathlib import Path

_CHECKS = Path(__file__).parent.parent / "engine" / "checks"
_HEADING = re.compile(r'"""`([a-z][a-z0-9-]*)`: (.+?)\.(?:"""|\n)')


@cache
def codes() -> dict[str, str]:
    """A check's are read from its docstring, since importing it would load JAX."""
    files = sorted((*_CHECKS.glob("*.py"), *_CHECKS.glob("*/__init__.py")))
    headings = (_HEADING.match(file.read_text(encoding="utf-8")) for file in files)
    return {
        "nan": "A NaN came out of the program",
        "inf": "An infinity came out of the program",
        "blowup": "A gradient is far too large",
        "vanish": "A gradient is far too small",
        **{heading[1]: heading[2] for heading in headings if heading},
        "unchecked": "Something could not be examined",
    }
