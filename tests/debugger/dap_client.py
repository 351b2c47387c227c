"""A Debug Adapter Protocol client that drives `jaxscope dap` as an editor would."""

import json
import queue
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np

# Only a hang reaches this.
PATIENCE_SECONDS = 120

PRELUDE = "import jax, jax.numpy as jnp; from jax import lax\n"


class Program:
    """A script whose interesting lines end in a `# @name` comment."""

    def __init__(self, path: Path, source: str, prelude: str = PRELUDE):
        self.path = path
        self.source = prelude + textwrap.dedent(source)
        path.write_text(self.source)

    def line(self, name):
        lines = enumerate(self.source.splitlines(), 1)
        [number] = [number for number, text in lines if text.endswith(f"# @{name}")]
        return number


class Refused(Exception):
    pass


class Client:
    def __init__(self, command=(sys.executable, "-m", "jaxscope", "dap"), **options):
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
        )
        self.history = []
        self._unread = []
        self._inbox = queue.SimpleQueue()
        self._seq = 0
        threading.Thread(target=self._read, daemon=True).start()
        self.capabilities = self.request(
            "initialize",
            adapterID="jaxscope",
            pathFormat="path",
            linesStartAt1=True,
            columnsStartAt1=True,
            supportsRunInTerminalRequest=True,
            supportsStartDebuggingRequest=True,
        )

    def launch(self, program, breakpoints=(), exceptions=(), **arguments):
        started = self.send("launch", program=str(program.path), **arguments)
        self.configure(started, program, breakpoints, exceptions)

    def configure(self, started, program=None, breakpoints=(), exceptions=()):
        first = self.wait(lambda m: m.get("event") == "initialized" or _answers(m, started))
        if first["type"] == "response":
            raise Refused(first.get("message"))
        if breakpoints:
            self.set_breakpoints(program, breakpoints)
        self.request("setExceptionBreakpoints", filters=list(exceptions))
        self.request("configurationDone")
        self.response(started)

    def set_breakpoints(self, program, breakpoints):
        """Takes the names of lines, or a dict from them to a condition and the like."""
        fields = breakpoints if isinstance(breakpoints, dict) else {n: {} for n in breakpoints}
        lines = [{"line": program.line(name), **each} for name, each in fields.items()]
        self.request("setBreakpoints", source={"path": str(program.path)}, breakpoints=lines)

    def stop(self):
        event = self.wait(lambda m: m.get("event") in ("stopped", "terminated"))
        assert event["event"] == "stopped", f"the program ended:\n{self.output('stderr')}"
        return Stop(self, event["body"])

    def finish(self):
        """The exit code of a program that must not stop again."""
        event = self.wait(lambda m: m.get("event") in ("stopped", "exited"))
        assert event["event"] == "exited", Stop(self, event["body"]).stack
        self.event("terminated")
        return event["body"]["exitCode"]

    def output(self, category="stdout"):
        bodies = [m["body"] for m in self.history if m.get("event") == "output"]
        return "".join(body["output"] for body in bodies if body.get("category") == category)

    def linked_output(self):
        bodies = [m["body"] for m in self.history if m.get("event") == "output"]
        return [
            (b["output"], b["line"]) for b in bodies if "line" in b and b["category"] == "stdout"
        ]

    def request(self, command, **arguments):
        return self.response(self.send(command, **arguments))

    def send(self, command, **arguments):
        return self._write({"type": "request", "command": command, "arguments": arguments})

    def answer(self, request, **body):
        reply = {"request_seq": request["seq"], "command": request["command"], "body": body}
        self._write({"type": "response", "success": True, **reply})

    def response(self, seq):
        response = self.wait(lambda m: _answers(m, seq))
        if not response["success"]:
            raise Refused(response.get("message"))
        return response.get("body")

    def event(self, name):
        return self.wait(lambda m: m.get("event") == name).get("body")

    def reverse_request(self, command):
        return self.wait(lambda m: m["type"] == "request" and m["command"] == command)

    def wait(self, wanted):
        while True:
            for index, message in enumerate(self._unread):
                if wanted(message):
                    return self._unread.pop(index)
            message = self._inbox.get(timeout=PATIENCE_SECONDS)
            assert message is not None, f"the adapter hung up:\n{self.output('stderr')}"
            self.history.append(message)
            self._unread.append(message)

    def close(self):
        self.process.stdin.close()
        self.process.wait(PATIENCE_SECONDS)

    def _write(self, message):
        self._seq += 1
        body = json.dumps({"seq": self._seq, **message}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()
        return self._seq

    def _read(self):
        with self.process.stdout as stream:
            while header := stream.readline():
                stream.readline()
                self._inbox.put(json.loads(stream.read(int(header.split(b":")[1]))))
        self._inbox.put(None)


def arrive(client, program, name, reason="breakpoint", **values):
    """The next stop, which must be on this line, and have these values."""
    stop = client.stop()
    where = stop.reason, stop.line
    assert where == (reason, program.line(name)), (where, client.output("stderr"))
    stop.check(**values)
    return stop


class Stop:
    def __init__(self, client, event):
        self.client = client
        self.reason = event["reason"]
        self.thread = event["threadId"]
        self.frames = client.request("stackTrace", threadId=self.thread)["stackFrames"]
        self.stack = [(frame["name"], frame["line"]) for frame in self.frames]
        self.names = [name for name, _ in self.stack]
        self.line = self.stack[0][1]

    def scopes(self, frame=0):
        scopes = self.client.request("scopes", frameId=self.frames[frame]["id"])["scopes"]
        return {scope["name"]: scope["variablesReference"] for scope in scopes}

    def locals_reference(self, frame=0):
        return self.scopes(frame)["Locals"]

    def choose_lane(self, lane):
        scope = self.scopes()["JAX"]
        self.client.request("setVariable", variablesReference=scope, name="lane", value=lane)

    def variables(self, *path, frame=0, scope="Locals"):
        """What the Variables view shows, after opening the rows named in `path`."""
        rows = self._rows(self.scopes(frame)[scope])
        for name in path:
            rows = self._rows(rows[name]["variablesReference"])
        return {name: row["value"] for name, row in rows.items()}

    def evaluate(self, expression, frame=0, context="watch"):
        arguments = {"frameId": self.frames[frame]["id"], "context": context}
        return self.client.request("evaluate", expression=expression, **arguments)["result"]

    def check(self, **values):
        for expression, value in values.items():
            np.testing.assert_allclose(self.array(expression), value, rtol=1e-5, err_msg=expression)

    def array(self, expression, frame=0):
        text = self.evaluate(f"__import__('json').dumps(({expression}).tolist())", frame)
        return np.array(json.loads(text.strip("'")))

    def go(self, command="continue"):
        self.client.request(command, threadId=self.thread)

    def _rows(self, reference):
        rows = self.client.request("variables", variablesReference=reference)["variables"]
        return {row["name"]: row for row in rows}


def _answers(message, seq):
    return message["type"] == "response" and message["request_seq"] == seq
