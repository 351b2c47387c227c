"""`%load_ext jaxscope`: each cell is watched, and its findings are shown under it."""

import html
import os
import sys
from pathlib import Path
from typing import Any

from jaxscope.cli.terminal import finding_text
from jaxscope.engine import guard
from jaxscope.engine.stretches import Stretch, Stretches
from jaxscope.hosts import timed_cells
from jaxscope.model.findings import Finding
from jaxscope.model.runs import Run

_USAGE = "usage: %jaxscope graph FUNCTION(ARGUMENTS)\n       %jaxscope trace-twice (on | off)"
_COLOURS = {"error": "#e5484d", "warning": "#d9930d", "info": "#3b8eea"}

_kernels: dict[Any, "_Kernel"] = {}


def load_ipython_extension(shell: Any) -> None:
    if shell not in _kernels:
        _kernels[shell] = _Kernel(shell)


def unload_ipython_extension(shell: Any) -> None:
    if kernel := _kernels.pop(shell, None):
        kernel.stop()


class _Kernel:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._stretches = Stretches.of_process(Path.cwd(), [_notebook_name(shell)])
        self._project = self._stretches.session.project
        self._trace_twice = False
        self._cell: Any = None
        """IPython's account of the cell under way. None for the one that loaded us."""
        self._stretch: Stretch | None = self._stretches.begin(after_unwatched_calls=True)
        self._restore_timing = timed_cells.install(shell, self._raw_text)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        shell.register_magic_function(self._magic, "line", "jaxscope")

    def stop(self) -> None:
        self._after_cell(None)
        self._restore_timing()
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        del self._shell.magics_manager.magics["line"]["jaxscope"]

    def _raw_text(self) -> str:
        return self._cell.raw_cell if self._cell else ""

    def _before_cell(self, cell: Any) -> None:
        # `%%capture` and `%run` run cells within a cell.
        if self._stretch is None:
            with guard.guarded("watching a cell"):
                self._cell, self._stretch = cell, self._stretches.begin(self._trace_twice)

    def _after_cell(self, result: Any) -> None:
        is_inner = result is not None and self._cell is not None and result.info is not self._cell
        if self._stretch is None or is_inner:
            return
        stretch, self._stretch = self._stretch, None
        key = getattr(self._cell, "cell_id", None) or self._raw_text()
        with guard.guarded("showing a cell's findings"):
            run = self._stretches.end(stretch, result and result.error_in_exec, key)
            if run.findings:
                self._show_findings(run)

    def _show_findings(self, run: Run) -> None:
        texts = [self._spell(finding, run) for finding in run.findings]
        blocks = [_as_html(finding, text) for finding, text in zip(run.findings, texts)]
        self._shell.display_pub.publish(
            {"text/plain": "\n\n".join(texts), "text/html": "".join(blocks)}
        )

    def _spell(self, finding: Finding, run: Run) -> str:
        """With cells named as IPython's tracebacks name them."""
        text = finding_text(finding, run, self._project.root)
        for filename, name in self._project.cells().items():
            if name in text:
                text = text.replace(name, " ".join(self._shell.compile.format_code_name(filename)))
        return text

    def _magic(self, line: str) -> None:
        """`%jaxscope graph f(x)` draws the gradient graph of a call.

        `%jaxscope trace-twice on` looks for frozen side effects in the cells that follow.
        """
        from IPython.core.error import UsageError

        command, _, rest = line.strip().partition(" ")
        if command == "trace-twice" and rest.strip() in ("on", "off"):
            self._trace_twice = rest.strip() == "on"
        else:
            raise UsageError(_USAGE)


def _notebook_name(shell: Any) -> str:
    """VS Code and Jupyter each have a way to tell the kernel."""
    names = (shell.user_ns.get(name) for name in ("__vsc_ipynb_file__", "__session__"))
    known = (name for name in (*names, os.environ.get("JPY_SESSION_NAME")) if isinstance(name, str))
    return next(known, os.path.basename(sys.argv[0]))


def _as_html(finding: Finding, text: str) -> str:
    headline, _, rest = text.partition("\n")
    style = f"border-left:3px solid {_COLOURS[finding.severity]};padding-left:.8em;margin:.5em 0"
    return (
        f'<pre class="tex2jax_ignore mathjax_ignore" style="{style};white-space:pre-wrap">'
        f"<b>{html.escape(headline)}</b>\n{html.escape(rest)}</pre>"
    )
