"""Whether a file has changed. `jaxscope graph` needs this where there is no lsprotocol."""

from pathlib import Path

FileVersion = tuple[int, int, int] | None


def file_version(path: Path) -> FileVersion:
    """Differs whenever the file's content does. None if it is missing."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
