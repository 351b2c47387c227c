"""The libraries that the editor extension ships beside this package."""

import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
LIBS = PACKAGE.parent / "libs"


def is_bundled() -> bool:
    return (LIBS / "pygls").is_dir()


def prefer_bundled_libs() -> None:
    """Put our libraries first. Only for processes that never run the user's code."""
    if is_bundled():
        sys.path.insert(0, str(LIBS))
