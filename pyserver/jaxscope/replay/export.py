"""A capture as a pytest file, which needs neither the store nor jaxscope to be installed."""

import importlib.util
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from jaxscope import bundle
from jaxscope.model.captures import Capture, CaptureError, read_capture

_MARK = "Written by `jaxscope replay --export`."
_NOT_NEEDED = ("server", "debugger")

_TEST = '''\
"""A call that once went wrong, made again with the same arguments against today's source.

{mark} The archive has the arguments (`capture.npz`, which
`numpy.load` opens) and the code that makes the call. It needs Python {python}.
"""

import subprocess
import sys
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ARCHIVE = HERE / {archive!r}
PROJECT = HERE / {root!r}
FAULT = {fault!r}


def {name}(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    command = [sys.executable, tmp_path / "check.py", PROJECT.resolve()]
    call = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert call.returncode == 0, f"{{call.stdout}}{{call.stderr}}\\nThe original fault: {{FAULT}}"
'''

_CHECK = """\
import sys
from pathlib import Path

from jaxscope.cli.replay import check

sys.exit(check(Path(__file__).with_name("capture.npz"), Path(sys.argv[1])))
"""


def export(path: Path, root: Path, test: Path) -> tuple[Path, Path]:
    """Returns the test and its archive. Raises `CaptureError`."""
    capture = read_capture(path)
    if capture.problem or not capture.findings:
        reason = capture.problem or "it is a healthy sample"
        raise CaptureError(f"there is no failing call to export, as {reason}.")
    if test.suffix != ".py":
        raise CaptureError(f"{test} is no Python file. Name one such as {test_name(capture)}.py.")
    data = test.with_suffix(".zip")
    try:
        is_ours = test.exists() and _MARK.encode() in test.read_bytes()
        if taken := [file for file in (test, data) if file.exists() and not is_ours]:
            raise CaptureError(f"{taken[0]} exists, and is no exported test. Choose another name.")
        test.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.write(path, "capture.npz")
            archive.writestr("check.py", _CHECK)
            for file, name in _runtime():
                archive.write(file, name)
        test.write_text(_text(capture, data.name, root, test), encoding="utf-8")
    except (OSError, ValueError) as error:
        raise CaptureError(f"cannot write {test}: {error}. Choose another place.") from None
    return test, data


def test_name(capture: Capture) -> str:
    words = f"test {capture.name or 'call'} has no {capture.findings[0].code}"
    return re.sub(r"[\W_]+", "_", words, flags=re.ASCII)


def _text(capture: Capture, archive: str, root: Path, test: Path) -> str:
    fault = capture.findings[0]
    return _TEST.format(
        mark=_MARK,
        python=".".join(re.findall(r"\d+", capture.python)[:2]),
        archive=archive,
        root=Path(os.path.relpath(root, test.resolve().parent)).as_posix(),
        fault=f"{fault.span.file}:{fault.span.line}: {fault.message}",
        name=test_name(capture),
    )


def _runtime() -> Iterator[tuple[Path, str]]:
    for file in sorted(bundle.PACKAGE.rglob("*.py")):
        name = file.relative_to(bundle.PACKAGE.parent)
        if name.parts[1] not in _NOT_NEEDED:
            yield file, name.as_posix()
    pickler = bundle.LIBS / "cloudpickle" / "cloudpickle.py"
    if not pickler.is_file():
        spec = importlib.util.find_spec("cloudpickle")
        if spec is None or spec.origin is None:
            raise CaptureError("cloudpickle is missing. Install it beside jaxscope.")
        pickler = Path(spec.origin).with_name("cloudpickle.py")
    yield pickler, f"{bundle.LIBS.name}/cloudpickle/cloudpickle.py"
