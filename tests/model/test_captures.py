import json
import platform
import shutil
from importlib.metadata import version
from pathlib import Path

import ml_dtypes
import numpy as np

import programs
from jaxscope.model.captures import read_capture

# Written by a real run, and never to be changed: every later version must open it.
CAPTURE_1 = Path(__file__).parent / "capture-1"


def test_its_metadata_opens():
    capture = read_capture(CAPTURE_1 / "fault.npz")
    (finding,) = capture.findings
    assert (capture.name, capture.number, capture.problem) == ("step", 3, None)
    assert (finding.code, finding.span.file, finding.span.line) == ("nan", "train.py", 9)
    assert capture.sources == {"train.py": (CAPTURE_1 / "train.py").read_text()}
    assert [span.line for span in capture.stack] == [15]
    assert capture.functions == {"train.py": ("step",)}


def test_its_arrays_open_with_numpy_alone():
    with np.load(CAPTURE_1 / "fault.npz") as archive:
        metadata = json.loads(archive["capture.json"])
        arrays = {about["name"]: archive[str(n)] for n, about in enumerate(metadata["arrays"])}
    assert metadata["version"] == 1
    assert arrays["params['w']"].tolist() == [2.0, 0.5]
    assert arrays["params['b']"].view(ml_dtypes.bfloat16).tolist() == [1.5, -2.0]
    assert arrays["key"].tolist() == [0, 7]
    assert arrays["TARGET"].tolist() == [0.0, 1.0]


def test_it_replays_with_its_own_versions_and_says_so_with_others(tmp_path):
    folder = shutil.copytree(CAPTURE_1, tmp_path / "project")
    (folder / "pyproject.toml").touch()
    done = programs.jaxscope(folder, "replay", "--capture", "fault.npz")
    is_same = (platform.python_version_tuple()[:2], version("jax")) == (("3", "12"), "0.12.1")
    words = "train.py:9 remains in call 3" if is_same else "from JAX 0.12.1 on Python 3.12"
    assert words in done.stdout, done.stdout + done.stderr
