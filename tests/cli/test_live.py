"""Being told while the run is going, and `--stop-on`."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest

from programs import PRELUDE, jaxscope, python

STEP = """
import sys, time
@jax.jit
def step(w, t):
    return {"w": w["w"] + jnp.log(40.5 - t)}, w["w"].sum()
w = {"w": jnp.zeros(3)}
"""
LINE = "jaxscope: a NaN came out of `step` in call "


def write(folder, source, settings=""):
    (folder / "main.py").write_text(PRELUDE + STEP + textwrap.dedent(source))
    (folder / "pyproject.toml").write_text(f"[tool.jaxscope]\n{settings}\n")


def start(folder, *arguments):
    command = [sys.executable, *(arguments or ("-m", "jaxscope", "run", "main.py"))]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, **pipes)


def read_until(process, text):
    seen = b""
    while text.encode() not in seen:
        chunk = os.read(process.stderr.fileno(), 65536)
        assert chunk, seen.decode()
        seen += chunk
    return seen.decode()


def stored(folder):
    jaxscope(folder, "report", "--json", "report.json")
    return json.loads((folder / "report.json").read_text())


def on_screen(text):
    """The lines that a terminal shows, where a carriage return writes over the line."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


def test_the_line_and_the_finding_come_above_a_progress_bar(tmp_path):
    write(
        tmp_path,
        """
        from tqdm import tqdm
        with tqdm(total=100) as bar:
            for t in range(1, 61):
                w, loss = step(w, t)
                bar.update()
            sys.stdin.read()
        """,
    )
    with start(tmp_path) as process:
        early = read_until(process, "help: ")
        (finding,) = stored(tmp_path)["findings"]
        rest = process.communicate()[1].decode()
    lines = on_screen(early + rest)
    assert sum(line.startswith(LINE) and "result[0]['w']" in line for line in lines) == 1
    assert (finding["operation"], finding["moment"]["call"]) == ("log", 41)
    # Once while it runs, and once in the report.
    assert lines.count("error[nan]: `log` produced NaN from a negative input") == 2
    assert [bool(re.fullmatch(r" *60%\|.*\]", line)) for line in lines if "%|" in line] == [True]


@pytest.mark.parametrize("leaves", ["result", "callback"])
def test_a_run_that_is_killed_before_the_line_is_found_keeps_that_a_nan_came_out(tmp_path, leaves):
    ending = {
        "result": """
        from jaxscope.engine.session.session import Session
        Session.current.watcher.examiner.tasks.put(sys.stdin.read)
        for t in range(1, 42):
            w, loss = step(w, t)
        sys.stdin.read()
        """,
        "callback": """
        @jax.jit
        def train(x):
            jax.debug.print("{}", jnp.sqrt(x), ordered=True)
            jax.debug.callback(lambda: sys.stdin.read() and None, ordered=True)
        train(-1.0)
        """,
    }
    write(tmp_path, ending[leaves])
    with start(tmp_path) as process:
        told = read_until(process, "Looking for its origin\n")
        process.kill()
    (finding,) = stored(tmp_path)["findings"]
    moment = finding["moment"]
    assert (finding["code"], finding["severity"], finding["pending"]) == ("nan", "error", True)
    if leaves == "result":
        assert f"{LINE}{moment['call']}, in `result[0]['w']`" in told and moment["call"] == 41
    else:
        assert "a NaN left `train` through a callback, by call 1" in told


def test_stop_on_ends_the_program_before_its_next_checkpoint(tmp_path):
    write(
        tmp_path,
        """
        step = jax.jit(step, donate_argnums=0)
        try:
            for t in range(1, 100_000):
                try:
                    w, loss = step(w, t)
                    float(loss)
                except:
                    pass
                saved = t
        finally:
            print("last saved", saved, w["w"])
        """,
    )
    done = jaxscope(tmp_path, "run", "--stop-on", "error", "main.py")
    assert (done.returncode, done.stdout) == (1, "last saved 41 [nan nan nan]\n"), done.stderr
    assert "Traceback" not in done.stderr
    assert "was stopped by --stop-on; until then, 1 error" in done.stderr.splitlines()[-1]


def test_a_callback_that_ends_the_program_at_a_nan_loses_nothing(tmp_path):
    write(
        tmp_path,
        """
        import os
        @jax.jit
        def guarded(x):
            jax.debug.callback(lambda loss: np.isnan(loss) and os._exit(3), jnp.sqrt(x))
        guarded(-1.0)
        """,
    )
    assert jaxscope(tmp_path, "run", "main.py").returncode == 3
    assert stored(tmp_path)["findings"][0]["code"] == "nan"


def test_the_setting_stops_a_program_that_waits_for_its_child(tmp_path):
    write(
        tmp_path,
        """
        import subprocess
        if sys.argv[1:]:
            float(step(w, 50)[0]["w"][0])
            time.sleep(300)
        else:
            try:
                subprocess.run([sys.executable, __file__, "child"])
            finally:
                print("cleaned up")
        """,
        settings='stop-on = "error"',
    )
    done = jaxscope(tmp_path, "run", "main.py")
    assert (done.returncode, done.stdout) == (1, "cleaned up\n"), done.stderr
    assert "stopped the program: main.py:6: error[nan]: `log`" in done.stderr


def test_a_level_that_is_not_reached_stops_nothing(tmp_path):
    write(tmp_path, "print(np.nanmean(np.asarray(jnp.log(jnp.arange(3.0) - 0.5))[::2]) > 0)")
    done = jaxscope(tmp_path, "run", "--stop-on", "error", "main.py")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert jaxscope(tmp_path, "run", "--stop-on", "never", "main.py").returncode == 2


def test_watch_stops_its_block(tmp_path):
    write(
        tmp_path,
        """
        import jaxscope, threading
        def train(w, steps):
            try:
                with jaxscope.watch(stop_on="error") as run:
                    for t in range(1, steps):
                        w, _ = step(w, t)
                print("not stopped")
            except jaxscope.Stopped as stop:
                print(stop, run.findings[0].moment.call, t < 10**7)
        train(w, 10**8)
        train(w, 43)
        train(w, 9)
        thread = threading.Thread(target=train, args=(w, 10**8))
        thread.start()
        thread.join()
        try:
            jaxscope.watch(stop_on="nan")
        except ValueError as error:
            print(error)
        """,
    )
    done = python(tmp_path, "main.py")
    stopped = "main.py:6: error[nan]: `log` produced NaN from a negative input 41 True"
    refusal = "`stop_on` is 'nan'. Choose from: error, warning, info."
    assert done.stdout.splitlines() == [stopped, stopped, "not stopped", stopped, refusal]


def test_a_block_that_goes_on_is_told_in_one_line(tmp_path):
    write(
        tmp_path, "import jaxscope\nwith jaxscope.watch(): float(step(w, 50)[0]['w'][0]), input()"
    )
    with start(tmp_path, "main.py") as process:
        told = read_until(process, "from a negative input\n")
        process.communicate(b"\n")
    assert told.endswith(
        "\njaxscope: main.py:6: error[nan]: `log` produced NaN from a negative input\n"
    )
