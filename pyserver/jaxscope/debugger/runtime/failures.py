"""A failure of ours is one warning, and never the program's crash."""

import contextlib
import sys

_warned: set[str] = set()


def warn_once(consequence: str, error: Exception) -> None:
    if consequence in _warned:
        return
    _warned.add(consequence)
    reason = f"{type(error).__name__}: {error}".splitlines()[0]
    with contextlib.suppress(OSError, ValueError):  # the program may have closed stderr
        print(f"jaxscope: warning: {consequence} ({reason})", file=sys.stderr)
