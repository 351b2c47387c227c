"""A failure of ours is one warning, and never the program's crash."""

import contextlib
import sys
from collections.abc import Iterator

from jaxscope.engine import guard

_warned: set[str] = set()


def warn_once(consequence: str, error: Exception) -> None:
    if consequence in _warned:
        return
    _warned.add(consequence)
    with contextlib.suppress(OSError, ValueError):  # the program may have closed stderr
        print(f"jaxscope: warning: {consequence} ({guard.describe_error(error)})", file=sys.stderr)
    guard.show_traceback(error)


@contextlib.contextmanager
def warning_on_failure(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(consequence, error)
