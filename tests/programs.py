"""Running a small program under the real `jaxscope run`, and checking what it reports.

A program states what it expects in comments on its own lines:

    return jnp.log(x)  # expect: nan forward "negative input"
    y = x - 2  # related: "its input"

`nonfinite` stands for `nan` or `inf`, where XLA's simplifications decide which comes out.
"""

import json
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

PRELUDE = "import jax, jax.numpy as jnp, numpy as np; from jax import lax\n"
WAITING = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import waiting; {PRELUDE}"
"""A prelude that also imports `waiting.py`."""
_EXPECT = re.compile(r'# expect: ([\w-]+)(?: (forward|backward|tangent))?(?: "(.*)")?')
_RELATED = re.compile(r'# related: "(.*)"')


@dataclass
class Outcome:
    source: str
    process: subprocess.CompletedProcess
    report: dict

    @property
    def findings(self):
        return self.report["findings"]

    def line(self, text):
        (number,) = [n for n, line in enumerate(self.source.split("\n"), 1) if text in line]
        return number

    def finding(self, text):
        """The finding on the one line that holds `text`."""
        (finding,) = [f for f in self.findings if f["line"] == self.line(text)]
        return finding

    def value(self, function, name):
        values = self.report["values"]
        (value,) = [v for v in values if (v["function"], v["name"]) == (function, name)]
        return value


def jaxscope(folder, *arguments, env=None, **options):
    return python(folder, "-m", "jaxscope", *arguments, env=env, **options)


def python(folder, *arguments, env=None, **options):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "JAXSCOPE_DEBUG": "1", **(env or {})},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
        **options,
    )


def run(folder: Path, source, *, prelude=PRELUDE, settings="", devices=1, status=0):
    source = prelude + textwrap.dedent(source)
    (folder / "main.py").write_text(source, encoding="utf-8")
    (folder / "pyproject.toml").write_text(f"[tool.jaxscope]\n{settings}\n")
    env = {"JAX_NUM_CPU_DEVICES": str(devices)}
    process = jaxscope(folder, "run", "--json", "report.json", "main.py", env=env)
    assert process.returncode == status, process.stderr
    assert "jaxscope: warning" not in process.stderr, process.stderr
    return Outcome(source, process, json.loads((folder / "report.json").read_text()))


def check(folder, source, **options):
    """Run it, and require exactly the findings that its comments expect."""
    outcome = run(folder, source, **options)
    lines = dict(enumerate(outcome.source.split("\n"), 1))
    expected = {(n, m[1]): m for n, line in lines.items() if (m := _EXPECT.search(line))}
    found = {
        (f["line"], "nonfinite" if (f["line"], "nonfinite") in expected else f["code"]): f
        for f in outcome.findings
    }
    story = outcome.process.stderr
    assert not expected.keys() - found.keys(), f"missing {expected.keys() - found.keys()}\n{story}"
    assert not found.keys() - expected.keys(), f"unwanted {found.keys() - expected.keys()}\n{story}"
    for key, match in expected.items():
        assert match[2] in (None, found[key]["pass"]), story
        assert (match[3] or "") in found[key]["message"], story
    related = [place for finding in outcome.findings for place in finding["related"]]
    for number, line in lines.items():
        if match := _RELATED.search(line):
            assert any(p["line"] == number and match[1] in p["message"] for p in related), story
    return outcome


def check_unchanged(folder, source, **options):
    """Require no findings, and the very output of a plain run."""
    outcome = check(folder, source, **options)
    plain = python(folder, "main.py", env={"JAX_NUM_CPU_DEVICES": str(options.get("devices", 1))})
    assert plain.stdout.strip()
    assert (outcome.process.stdout, outcome.process.returncode) == (plain.stdout, plain.returncode)
    return outcome
