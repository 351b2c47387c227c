import json
from dataclasses import replace
from pathlib import Path

import pytest

from jaxscope.model import store as store_module
from jaxscope.model.codec import encode
from jaxscope.model.runs import Part, Run
from jaxscope.model.spelling import spell_number
from jaxscope.model.store import Store, StoreError

# Written by a real run, and never to be changed: every later version must open it whole.
FORMAT_1 = Path(__file__).parent / "format-1"


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def test_format_1_opens_whole():
    store = Store(FORMAT_1)
    (path,) = store.paths()
    run = store.read(path)
    stored = json.loads(path.read_text())
    assert stored.pop("version") == 1
    assert contains(encode(run), stored)
    (finding,) = run.findings
    assert (finding.code, finding.pass_, finding.span.line, finding.moment.call) == (
        "nan",
        "backward",
        7,
        3,
    )
    assert "jnp.sqrt" in run.sources["train.py"].split("\n")[6]
    assert finding.fix and finding.related and run.signatures
    assert any(value.leaves and value.grad for value in run.values)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 1, "id": "a", "findi', "Run the program again"),
        ("[]", "no format version"),
        ('{"version": 1, "id": "a", "findings": [{"line": "five"}]}', "expected"),
        ('{"version": 99}', "Upgrade jaxscope"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(StoreError, match=message):
        Store(tmp_path).read(tmp_path / "run.json")


def test_a_run_past_the_size_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "run.json", "wb") as file:
        file.truncate(store_module.MAX_RUN_BYTES + 1)
    with pytest.raises(StoreError, match="larger than 500 MB"):
        Store(tmp_path).read(tmp_path / "run.json")


def test_a_job_of_many_processes_counts_as_one_run(tmp_path):
    store = Store(tmp_path)
    store.write(Run("0"))
    for process in range(32):
        store.write(Run(f"{process + 1:03}", part=Part("1", process, 32)))
    assert [len(parts) for parts in store.groups()] == [32, 1]


def test_only_the_newest_runs_are_kept(tmp_path):
    store = Store(tmp_path)
    for number in range(store_module.MAX_RUNS + 5):
        store.write(Run(f"{number:03}"))
    store.write(replace(Run("024"), status="finished"))
    runs = [store.read(path) for path in store.paths()]
    assert [run.id for run in runs] == [f"{number:03}" for number in range(24, 4, -1)]
    assert runs[0].status == "finished"


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (0.02, "0.02"),
        (3.1e-4, "3.1e-4"),
        (1e-3, "1e-3"),
        (250.4, "250"),
        (-1.26e7, "-1.3e7"),
        (0, "0"),
    ],
)
def test_numbers_are_short(number, text):
    assert spell_number(number) == text
