"""Running a program from start to exit, plainly or watched, for its time and its peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

JAXSCOPE, REPORT = ("-m", "jaxscope"), ("--json", "report.json")
MAX_BYTES = 20 * 2**30
"""A run that passes it is stopped, so that it does not take the machine with it."""


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    """The RSS of the whole process, or of its largest child."""
    output: str
    report: dict[str, Any]

    def require_line(self, script: Path, text: str) -> None:
        findings = self.report["findings"]
        assert findings and text in script.read_text().split("\n")[findings[0]["line"] - 1], (
            findings
        )

    def require_health(self) -> None:
        assert all(f["severity"] == "info" for f in self.report["findings"]), self.report[
            "findings"
        ]


def measure(script: Path, *arguments: object, flags: tuple[str, ...] | None = None) -> Measured:
    """With `flags`, even none, it runs under `jaxscope run`."""
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "pyproject.toml").touch()
        prefix = [] if flags is None else [*JAXSCOPE, "run", *REPORT, *flags]
        return measure_python(Path(scratch), *prefix, script, *arguments)


def measure_python(folder: Path, *arguments: object, status: int = 0) -> Measured:
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=err)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if _resident_bytes(process.pid) > MAX_BYTES:
                process.kill()
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(ended[1])
    assert process.returncode == status, (folder / "out").read_text() + (folder / "err").read_text()
    report = json.loads((folder / REPORT[1]).read_text()) if REPORT[1] in arguments else {}
    return Measured(seconds, 1024 * ended[2].ru_maxrss, (folder / "out").read_text(), report)


def _resident_bytes(process: int) -> int:
    """With its children's."""
    try:
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    except OSError:
        return 0  # It has just ended.
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(_resident_bytes(int(c)) for c in children)


def both(
    script: Path, *arguments: object, flags: tuple[str, ...] = ()
) -> tuple[Measured, Measured]:
    return measure(script, *arguments), measure(script, *arguments, flags=flags)
