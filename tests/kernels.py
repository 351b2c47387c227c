"""A real ipykernel, driven as a notebook drives it."""

import contextlib
import os
import sys
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec


@dataclass
class Output:
    number: int = 0
    stdout: str = ""
    error: str | None = None
    displays: list[dict] = field(default_factory=list)

    @property
    def text(self):
        return "\n".join(display["text/plain"] for display in self.displays)


class Kernel:
    def __init__(self, client):
        self._client = client

    def run(self, code, cell=None):
        """`cell` is the id that a notebook sends, which stays when the cell is edited."""
        content = {"code": code, "silent": False, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata={"cellId": cell})
        self._client.shell_channel.send(request)
        # Before 7.4, ipykernel may overlook a request that comes while it sends a reply.
        while self._client.get_shell_msg(timeout=300)["msg_type"] != "execute_reply":
            pass
        output = Output()
        while True:
            message = self._client.get_iopub_msg(timeout=300)
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            match message["msg_type"], message["content"]:
                case "execute_input", content:
                    output.number = content["execution_count"]
                case "stream", content:
                    output.stdout += content["text"]
                case "display_data", content:
                    output.displays.append(content["data"])
                case "error", content:
                    output.error = content["ename"]
                case "status", {"execution_state": "idle"}:
                    assert "jaxscope: warning" not in output.stdout, output.stdout
                    return output


@contextlib.contextmanager
def kernel(folder, notebook):
    manager = KernelManager(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=command, language="python")
    settings = {"IPYTHONDIR": str(folder / ".ipython"), "JPY_SESSION_NAME": notebook}
    manager.start_kernel(cwd=str(folder), env=os.environ | settings | {"JAXSCOPE_DEBUG": "1"})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=600)
        yield Kernel(client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
