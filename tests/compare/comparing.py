"""Running a small program, and then the real `jaxscope compare`."""

import json
import re
import subprocess
import textwrap

from programs import PRELUDE, Outcome, jaxscope, run

_DIFFERS = re.compile(r'# differs(?: "(.*)")?')


def commit(folder, source):
    (folder / "main.py").write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")
    who = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (["init", "-q"], ["add", "main.py"], [*who, "commit", "-qm", "Before"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)


def compared(folder, other, *arguments):
    """Require exactly the findings that the comments of `main.py` expect."""
    process = jaxscope(folder, "compare", "--with", other, "--json", "out.json", *arguments)
    story = process.stdout + process.stderr
    assert process.returncode in (0, 1) and "jaxscope: warning" not in story, story
    source = (folder / "main.py").read_text(encoding="utf-8")
    outcome = Outcome(source, process, json.loads((folder / "out.json").read_text()))
    lines = enumerate(source.split("\n"), 1)
    expected = {n: match[1] or "" for n, line in lines if (match := _DIFFERS.search(line))}
    assert [f["line"] for f in sorted(outcome.findings, key=lambda f: f["line"])] == list(
        expected
    ), story
    assert all(expected[f["line"]] in f["message"] for f in outcome.findings), story
    assert process.returncode == bool(expected)
    return outcome


def check(folder, source, other, devices=1):
    run(folder, source, devices=devices)
    return compared(folder, other)
