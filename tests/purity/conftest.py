import json
import re
import textwrap

import pytest

from programs import PRELUDE, Outcome, jaxscope


class Traced(Outcome):
    def of(self, code):
        return {f["line"]: f for f in self.findings if f["code"] == code}

    def check(self):
        """Require exactly the `impure` findings that the program's comments expect."""
        lines, found, story = self.source.split("\n"), self.of("impure"), self.process.stderr
        matches = {
            n: re.search(r'# expect: impure "(.*)"', line) for n, line in enumerate(lines, 1)
        }
        expected = {n: match[1] for n, match in matches.items() if match}
        assert not [lines[n - 1] for n in expected.keys() - found.keys()], f"missing\n{story}"
        assert not [lines[n - 1] for n in found.keys() - expected.keys()], f"unwanted\n{story}"
        assert not [found[n]["message"] for n in found if expected[n] not in found[n]["message"]]
        related = {(p["line"], p["message"]) for f in found.values() for p in f["related"]}
        for number, line in enumerate(lines, 1):
            if match := re.search(r'# related: "(.*)"', line):
                assert any(n == number and match[1] in text for n, text in related), line


@pytest.fixture(scope="session")
def run_program(tmp_path_factory):
    def run(source, *, flags=("--trace-twice",), worker=True, settings="", status=0):
        folder, source = tmp_path_factory.mktemp("purity"), PRELUDE + textwrap.dedent(source)
        (folder / "main.py").write_text(source, encoding="utf-8")
        # On a busy machine, statistics that are given up would add notices of their own.
        settings = f"[tool.jaxscope]\nexamine-seconds = 600\n{settings}\n"
        (folder / "pyproject.toml").write_text(settings)
        env = {"JAX_NUM_CPU_DEVICES": "2", "JAXSCOPE_NO_FORK": "0" if worker else "1"}
        process = jaxscope(folder, "run", "--json", "report.json", *flags, "main.py", env=env)
        assert process.returncode == status, process.stderr
        assert "jaxscope: warning" not in process.stderr, process.stderr
        outcome = Traced(source, process, json.loads((folder / "report.json").read_text()))
        outcome.folder = folder
        return outcome

    return run
