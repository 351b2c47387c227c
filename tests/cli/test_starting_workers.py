"""Starting jaxscope's own processes."""

import os
import subprocess
import sys

from jaxscope import workers


def test_a_worker_needs_no_installing_and_imports_nothing_from_the_working_directory(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "typing.py").write_text("raise SystemExit('shadowed')")
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    command = workers.command("debugger.probe:report", "code", "", python=[sys.executable, "-S"])
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "JAX is missing" in done.stdout


def test_an_old_python_is_told_so():
    package = workers.cli_command()[1]
    start = (
        "import runpy, sys; sys.version_info = 3, 9; runpy.run_path(sys.argv[1], {}, '__main__')"
    )
    done = subprocess.run([sys.executable, "-c", start, package], capture_output=True, text=True)
    assert done.returncode == workers.TOO_OLD
    assert done.stderr.startswith(f"{sys.executable} is Python")
    assert done.stderr.endswith("jaxscope needs 3.10 or newer\n")
