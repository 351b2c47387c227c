"""One run of a program with many faults, and then a replay of each of many edits."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import programs
from jaxscope.model.captures import CaptureStore, read_capture
from replay import stored_names


@dataclass
class Edit:
    fault: str
    """A piece of the faulty line."""
    changes: dict[str, str]
    verdict: str
    words: str = ""
    new: str | None = None
    """The operation of the NaN that the edit brings."""
    code: str | None = None
    """That of a fault that stays finite."""


def replay_all(folder, source, edits, others=None, libraries=(), devices=1, settings=""):
    for file, text in (others or {}).items():
        (folder / file).write_text(text)
    outcome = programs.run(folder, source, devices=devices, settings=settings)
    files = {"main.py": outcome.source, **(others or {})}
    for path in CaptureStore(folder).paths():
        stored_names.check(path)
    captures = {
        files[fault.span.file].split("\n")[fault.span.line - 1]: str(path)
        for path in CaptureStore(folder).paths(kind="fault")
        for fault in read_capture(path).findings
    }
    orders = {}
    for name, edit in edits.items():
        if not re.search(os.environ.get("JAXSCOPE_TEST_EDITS", ""), name):
            continue
        found = [path for line, path in captures.items() if edit.fault in line]
        assert len(found) == 1, f"{edit.fault} is not captured\n{outcome.process.stderr}"
        texts = dict(files)
        for old, new in edit.changes.items():
            (file,) = [file for file, text in texts.items() if old in text]
            assert texts[file].count(old) == 1, old
            texts[file] = texts[file].replace(old, new)
        orders[name] = found[0], texts
    script = Path(__file__).with_name("forking.py")
    environment = {"JAX_NUM_CPU_DEVICES": str(devices)}
    done = programs.python(folder, script, *libraries, input=json.dumps(orders), env=environment)
    assert done.returncode == 0 and "jaxscope: warning" not in done.stderr, done.stderr
    assert "the script ran" not in done.stderr
    return json.loads(done.stdout)


def check(result, edit):
    said = " ".join([result["message"], *result["notes"]])
    assert result["verdict"] == edit.verdict and edit.words in said, said
    codes = {
        finding["code"] for finding in result["run"]["findings"] if finding["severity"] != "info"
    }
    if edit.new:
        errors = [f for f in result["run"]["findings"] if f["severity"] == "error"]
        assert [finding["operation"] for finding in errors] == [edit.new]
        codes.remove("nan")
    if edit.verdict == "remains":
        assert codes & ({edit.code} if edit.code else {"nan", "inf", "blowup"})
    else:
        assert codes == ({"unchecked"} if edit.verdict == "unknown" else set())
