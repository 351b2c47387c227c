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
        folder = Path(scratch)
        (folder / "pyproject.toml").touch()
        prefix = [] if flags is None else ["-m", "jaxscope", "run", "--json", "report.json", *flags]
        command = [sys.executable, *prefix, str(script), *map(str, arguments)]
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            start = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=err)
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                if pages * os.sysconf("SC_PAGE_SIZE") > MAX_BYTES:
                    process.kill()
                time.sleep(0.02)
            seconds, process.returncode = time.perf_counter() - start, ended[1]
        assert process.returncode == 0, (folder / "err").read_text()
        report = {} if flags is None else json.loads((folder / "report.json").read_text())
        return Measured(seconds, 1024 * ended[2].ru_maxrss, (folder / "out").read_text(), report)


def both(
    script: Path, *arguments: object, flags: tuple[str, ...] = ()
) -> tuple[Measured, Measured]:
    return measure(script, *arguments), measure(script, *arguments, flags=flags)
