"""The user's files as a git revision has them. The working tree is not touched."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from jaxscope.model.captures import CaptureError
from jaxscope.source.text import decode_source


def texts_at(revision: str, files: Iterable[str], root: Path) -> dict[str, str]:
    """By absolute path, without those that it lacks. Raises `CaptureError`."""
    others = "or compare with float64, eager or one-device"
    if (inside := _git(root, "rev-parse", "--git-dir")).returncode:
        why = inside.stderr.decode(errors="replace").strip().removeprefix("fatal: ").split("\n")[0]
        raise CaptureError(
            f"`{revision}` is taken for a git revision, and git finds no repository at {root} "
            f"({why}). Run it inside one, {others}."
        )
    found = _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if found.returncode:
        raise CaptureError(
            f"git knows no revision `{revision}`. Name a commit, a branch or a tag, {others}."
        )
    commit, texts = found.stdout.decode().strip(), {}
    for file in files:
        if not (blob := _git(root, "cat-file", "blob", f"{commit}:./{file}")).returncode:
            texts[os.path.realpath(root / file)] = decode_source(blob.stdout)
    if not texts:
        raise CaptureError(f"`{revision}` has none of the call's files. Name a revision that does.")
    return texts


def _git(root: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, check=False)
    except OSError as error:
        raise CaptureError(
            f"cannot run git: {error.strerror}. Install it, and try again."
        ) from None
