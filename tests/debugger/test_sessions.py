"""Starting, attaching and ending."""

import importlib.util
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from debugger.dap_client import PATIENCE_SECONDS, Program, Refused
from jaxscope import bundle

STOPS_ONCE = """
    @jax.jit
    def double(x):
        jax.debug.breakpoint()  # @double
        return x * 2
"""


def folder_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


def bare_interpreter(folder):
    """A new environment with nothing in it: its Python, and its site-packages."""
    venv.create(folder, symlinks=True)
    return folder / "bin/python", next(folder.glob("lib/*/site-packages"))


def descendants(pid):
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = [tuple(map(int, row.split())) for row in table.splitlines()]
    found = [pid]
    for parent in found:
        found += [child for child, its_parent in pairs if its_parent == parent]
    return found


def wait_until_gone(pids):
    deadline = time.monotonic() + PATIENCE_SECONDS
    command = ["ps", "-o", "stat=,args=", "-p", ",".join(map(str, pids))]
    while True:
        rows = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        running = [row for row in rows if not row.strip().startswith("Z")]
        if not running:
            return
        assert time.monotonic() < deadline, running
        time.sleep(0.2)


def test_bundled_copy_is_a_guest(connect, write, tmp_path):
    """As the extension starts it: the interpreter has JAX, and neither debugpy nor jaxscope."""
    bundled = tmp_path / "an extension [1]/bundled"
    shutil.copytree(bundle.PACKAGE, bundled / "jaxscope")
    shutil.copytree(folder_of("debugpy"), bundled / "libs/debugpy")
    (bundled / "libs/pygls").mkdir()
    (bundled / "neighbour.py").touch()
    python, site_packages = bare_interpreter(tmp_path / "env")
    for entry in folder_of("jax").parent.iterdir():
        if re.match(r"(jax|jaxlib|numpy|scipy|ml_dtypes|opt_einsum)\b", entry.name):
            (site_packages / entry.name).symlink_to(entry)
    program = write(
        """
        import importlib.util, json, os, sys
        early = "jax" in sys.modules or "numpy" in sys.modules
        import jax

        @jax.jit
        def double(x):
            if "--stop" in sys.argv:
                jax.debug.breakpoint()  # @double
            return x * 2

        result = float(double(1.5))  # @call
        found = [name for name in ("pygls", "neighbour") if importlib.util.find_spec(name)]
        environment = [os.environ.get(name) for name in ("PYTHONPATH", "COLOUR")]
        loader = type(jax.__loader__).__name__
        print(json.dumps([result, early, found, environment, loader, os.getcwd(), sys.path]))
        sys.exit(3)
        """,
        prelude="",
    )
    options = {"cwd": str(tmp_path / "env"), "env": {"COLOUR": "red"}}
    plain = subprocess.run(
        [python, program.path],
        capture_output=True,
        cwd=options["cwd"],
        env=os.environ | options["env"],
    )

    client = connect([python, bundled / "jaxscope", "dap"])
    client.launch(program, args=["--stop"], **options)
    stop = client.stop()
    assert stop.stack == [("double", program.line("double")), ("<module>", program.line("call"))]
    assert stop.variables()["x"] == "f32[] 1.5"
    stop.go()

    assert client.finish() == plain.returncode == 3
    assert json.loads(client.output()) == json.loads(plain.stdout)
    assert client.output("stderr") == ""


def test_module_in_a_terminal_with_a_subprocess(connect, write, tmp_path):
    program = write(
        STOPS_ONCE
        + """
    if __name__ == "__main__":
        import subprocess, sys
        subprocess.run([sys.executable, "-c", "import train; print(train.double(4.0))"])
        # No editor ever attaches to this one, so it would wait for ever.
        print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    """
    )
    parent = connect()
    started = parent.send("launch", module="train", cwd=str(tmp_path), console="integratedTerminal")
    request = parent.reverse_request("runInTerminal")
    command = request["arguments"]
    with subprocess.Popen(command["args"], cwd=command["cwd"], stdout=subprocess.PIPE) as terminal:
        try:
            parent.answer(request, processId=terminal.pid)
            parent.configure(started)

            request = parent.reverse_request("startDebugging")
            child = connect()
            child.configure(child.send("attach", **request["arguments"]["configuration"]))
            parent.answer(request)
            stop = child.stop()
            assert stop.stack[0] == ("double", program.line("double"))
            assert stop.variables()["x"] == "f32[] 4.0"
            stop.go()

            assert parent.finish() == 0
            assert terminal.stdout.readline() == b"8.0\n"
            orphan = int(terminal.stdout.readline())
        finally:
            parent.close()
            terminal.kill()
    wait_until_gone([orphan])

    listening = [m["body"]["sockets"] for m in parent.history if m.get("event") == "debugpySockets"]
    assert {each["host"] for sockets in listening for each in sockets} <= {"127.0.0.1", "::1"}
    assert any(listening)


def test_attach_after_jax_was_imported_and_detach(client, write):
    program = write(
        STOPS_ONCE
        + """
    import debugpy
    print(debugpy.listen(("127.0.0.1", 0))[1], flush=True)
    debugpy.wait_for_client()
    print(double(1.0), double(2.0))
    """
    )
    with subprocess.Popen([sys.executable, program.path], stdout=subprocess.PIPE) as process:
        try:
            assert select.select([process.stdout], [], [], PATIENCE_SECONDS)[0]
            port = int(process.stdout.readline())
            client.configure(client.send("attach", connect={"host": "127.0.0.1", "port": port}))
            assert client.stop().variables()["x"] == "f32[] 1.0"
            client.request("disconnect")
            assert process.communicate(timeout=PATIENCE_SECONDS)[0] == b"2.0 4.0\n"
            assert process.returncode == 0
        finally:
            process.kill()


def test_run_without_debugging(client, write):
    program = write("print('plain'); raise SystemExit(4)", prelude="")
    client.request("launch", program=str(program.path), noDebug=True)
    assert client.finish() == 4
    assert client.output() == "plain\n"


def test_disconnecting_at_a_compiled_stop_leaves_no_process(client, write):
    client.launch(write(STOPS_ONCE + "\n    double(1.0)"))
    client.stop()
    pids = descendants(client.process.pid)
    assert client.event("process")["systemProcessId"] in pids
    client.request("disconnect", terminateDebuggee=True)
    wait_until_gone(pids)


@pytest.mark.parametrize("ending", ["terminate", "hang up", "signal"])
def test_a_stuck_program_is_ended(client, write, ending):
    # `PyDLL` keeps the GIL, so debugpy's threads in the program cannot answer.
    source = "import ctypes; libc = ctypes.PyDLL(None); libc.write(1, b'stuck', 5); libc.sleep(600)"
    client.launch(write(source, prelude=""))
    client.wait(lambda message: "stuck" in client.output())
    pids = descendants(client.process.pid)
    if ending == "terminate":
        client.request("terminate")
        client.event("terminated")
        client.request("disconnect")
    elif ending == "hang up":
        client.close()
    else:
        client.process.terminate()
    wait_until_gone(pids)


def test_bad_input_gets_one_clear_message(client, write, tmp_path):
    good = str(write("").path)
    broken = Program(tmp_path / "broken.py", "x = 1\ndef f(:\n", prelude="").path
    no_jax, _ = bare_interpreter(tmp_path / "no-jax")
    old_jax, site_packages = bare_interpreter(tmp_path / "old-jax")
    (site_packages / "jax.py").touch()
    (site_packages / "jax-0.4.30.dist-info").mkdir()
    (site_packages / "jax-0.4.30.dist-info/METADATA").write_text("Name: jax\nVersion: 0.4.30\n")

    def refusal(command="launch", **arguments):
        with pytest.raises(Refused) as refused:
            client.request(command, **arguments)
        [message] = str(refused.value).splitlines()
        return message

    assert 'gone.py does not exist. Save the file, or correct "program"' in refusal(
        program=str(tmp_path / "gone.py")
    )
    assert refusal(program=str(broken)).startswith(f"Syntax error at {broken}:2: ")
    assert "no module named gone.train. Install it" in refusal(module="gone.train")
    assert 'Correct "cwd"' in refusal(program=good, cwd=str(tmp_path / "gone"))
    assert 'Set one of "program"' in refusal()
    assert '"program" must be a string' in refusal(program=7)
    assert "Cannot start the interpreter" in refusal(program=good, python=str(tmp_path / "gone"))
    assert "not a working Python" in refusal(program=good, python=shutil.which("false"))
    assert f"JAX is missing from {no_jax}. Install" in refusal(program=good, python=str(no_jax))
    assert "has JAX 0.4.30, and jaxscope needs 0.6.2" in refusal(program=good, python=str(old_jax))
    assert "needs a port" in refusal("attach", connect={})
    assert "Check the arguments" in refusal("setExceptionBreakpoints", filterOptions=7)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        assert "Start the program first" in refusal("attach", connect={"port": port})

    # The adapter is still good for a launch that works, here by a relative path.
    write("print('fine')", prelude="")
    client.configure(client.send("launch", program="train.py", cwd=str(tmp_path)))
    assert client.finish() == 0
    assert client.output() == "fine\n"
