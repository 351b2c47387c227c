"""`%load_ext jaxscope`: each cell is watched, and its findings are shown under it."""

import ast
import html
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from jaxscope.cli import tables
from jaxscope.cli.terminal import finding_text
from jaxscope.engine import guard
from jaxscope.engine.session.sections import Section, Sections
from jaxscope.hosts import timed_cells
from jaxscope.model.findings import Finding
from jaxscope.model.runs import Run
from jaxscope.source.text import read_source

if TYPE_CHECKING:
    from jaxscope.engine.capture.capturing import LiveCall
    from jaxscope.engine.session.features import Features

_USAGE = """\
%jaxscope values [FUNCTION]           each variable's statistics, by layer
%jaxscope model                       each parameter's norm, gradient, update and zeros
%jaxscope history VARIABLE            its statistics at each sampled step
%jaxscope graph FUNCTION(ARGUMENTS)   draw the gradient graph of that call
%jaxscope graph                       draw the call that went wrong in the cell just run
%jaxscope graph on|off                whether a NaN's graph is drawn unasked
%jaxscope trace-twice on|off          whether later cells are searched for frozen side effects"""
_PATCHED = (
    "jaxscope: the lines above may be wrong, as `%autoreload` loses an edited function's line "
    "numbers. Run `%autoreload 2 --full`, and save the file again."
)
_COLOURS = {"error": "#e5484d", "warning": "#d9930d", "info": "#3b8eea"}

_kernels: dict[InteractiveShell, "_Kernel"] = {}


def load_ipython_extension(shell: InteractiveShell) -> None:
    if shell not in _kernels:
        _kernels[shell] = _Kernel(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    if kernel := _kernels.pop(shell, None):
        kernel.stop()


class _Kernel:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._sections = Sections.of_process(Path.cwd(), [_notebook_name(shell)])
        self._project = self._sections.session.project
        self._switches = {"graph": True, "trace-twice": False}
        self._faulty_call: LiveCall | None = None
        self._cell: Any = None
        """IPython's account of the cell under way. None for the one that loaded us."""
        self._section: Section | None = self._sections.begin(after_unwatched_calls=True)
        self._sections.when_watching(self._attach)
        self._restore_timing = timed_cells.install(shell, self._raw_text)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        shell.register_magic_function(self._magic, "line", "jaxscope")

    def stop(self) -> None:
        self._after_cell(None)
        self._faulty_call = None
        self._restore_timing()
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        del self._shell.magics_manager.magics["line"]["jaxscope"]

    def _attach(self, features: "Features") -> None:
        features.captures.saves_samples = False
        features.captures.on_fault.append(self._keep_call)

    def _keep_call(self, call: "LiveCall") -> None:
        if self._section:
            self._faulty_call = self._faulty_call or call

    def _raw_text(self) -> str:
        return self._cell.raw_cell if self._cell else ""

    def _before_cell(self, cell: Any) -> None:
        # `%%capture` and `%run` run cells within a cell.
        if self._section:
            return
        # It holds arrays, which the next step may need room for.
        if not cell.raw_cell.lstrip().startswith("%jaxscope"):
            self._faulty_call = None
        with guard.guarded("watching a cell"):
            self._cell = cell
            self._section = self._sections.begin(self._switches["trace-twice"])

    def _after_cell(self, result: Any) -> None:
        is_inner = result is not None and self._cell is not None and result.info is not self._cell
        if self._section is None or is_inner:
            return
        key = getattr(self._cell, "cell_id", None) or self._raw_text()
        try:
            with guard.guarded("showing a cell's findings"):
                self._show(self._sections.end(self._section, result and result.error_in_exec, key))
        except KeyboardInterrupt:
            self._say("jaxscope was interrupted, so some of this cell may be unchecked.")
        finally:
            self._section = None

    def _show(self, run: Run) -> None:
        if not run.findings:
            return
        texts = [self._name_cells(finding_text(f, run, self._project.root)) for f in run.findings]
        blocks = [_as_html(finding, text) for finding, text in zip(run.findings, texts)]
        self._publish({"text/plain": "\n\n".join(texts), "text/html": "".join(blocks)})
        if self._may_have_wrong_lines(run):
            self._say(_PATCHED)
        # A terminal cannot show a graph.
        if self._faulty_call and self._switches["graph"] and hasattr(self._shell, "kernel"):
            from jaxscope.hosts.cell_graphs import CellCall, may_draw_unasked

            is_error = run.findings[0].severity == "error"
            if is_error and may_draw_unasked(CellCall(*self._faulty_call[:3]), self._project):
                self._draw(*self._faulty_call)
            else:
                self._say("To draw this call's gradient graph, run `%jaxscope graph` next.")

    def _may_have_wrong_lines(self, run: Run) -> bool:
        """IPython 9 patches an edited function with code whose lines count from its `def`."""
        magics = self._shell.magics_manager.registry.get("AutoreloadMagics")
        patcher = getattr(getattr(magics, "_reloader", None), "deduper_reloader", None)
        return getattr(patcher, "enabled", False) and any(
            read_source(self._project.root / file) not in (None, text)
            for file, text in run.sources.items()
        )

    def _magic(self, line: str) -> None:
        command, rest = (*line.split(maxsplit=1), "", "")[:2]
        if command in self._switches and rest.strip() in ("on", "off"):
            self._switches[command] = rest.strip() == "on"
        elif command in ("values", "model") or (command == "history" and rest):
            self._show_tables(command, rest.strip())
        elif command != "graph":
            raise UsageError(f"choose from:\n{_USAGE}")
        elif call := self._evaluate(rest) if rest else self._faulty_call:
            self._draw(*call)
        else:
            raise UsageError(
                "the cell just run left no faulty call. Name one, as in `%jaxscope graph loss(x)`."
            )

    _magic.__doc__ = _USAGE

    def _show_tables(self, command: str, name: str) -> None:
        if self._section:
            self._sections.so_far(self._section)
        run = self._sections.session.snapshot()
        if command == "values":
            found = tables.of_values(run, name)
        else:
            found = (
                tables.of_parameters(run) if command == "model" else tables.of_history(run, name)
            )
        if not found:
            what = f"`{name}`" if name else "parameters" if command == "model" else "variables"
            raise UsageError(f"there are no statistics of {what}. Run a cell that computes some.")
        found = [replace(table, title=self._name_cells(table.title)) for table in found]
        text, page = "\n\n".join(t.text() for t in found), "".join(t.html() for t in found)
        self._publish({"text/plain": text, "text/html": page})

    def _evaluate(self, text: str) -> tuple[Any, ...]:
        """A call's function and arguments, without making it."""
        try:
            node = ast.parse(text, mode="eval").body
        except SyntaxError:
            node = None
        if not isinstance(node, ast.Call):
            raise UsageError(f"`{text}` is not a call. Write one, as in `%jaxscope graph loss(x)`.")
        function, node.func = node.func, ast.parse("lambda *a, **k: (a, k)", mode="eval").body
        return self._shell.ev(ast.unparse(function)), *self._shell.ev(ast.unparse(node))

    def _draw(self, function: Any, args: Any, kwargs: Any, options: Any = None) -> None:
        from jaxscope.engine.ir.program import CannotExamine
        from jaxscope.engine.jax_internals.rebuilding import using_options
        from jaxscope.hosts.cell_graphs import CellCall, draw

        try:
            with using_options(options or {}):
                self._publish(
                    draw(CellCall(function, args, kwargs), self._project, self._name_cells)
                )
        except CannotExamine as reason:
            self._say(f"jaxscope cannot draw this call's graph: {reason}")

    def _name_cells(self, text: str) -> str:
        """As IPython's tracebacks name them."""
        for filename, name in self._project.cells().items():
            if name in text:
                text = text.replace(name, " ".join(self._shell.compile.format_code_name(filename)))
        return text

    def _say(self, text: str) -> None:
        self._publish({"text/plain": text})

    def _publish(self, by_mime_type: dict[str, str]) -> None:
        self._shell.display_pub.publish(by_mime_type)


def _notebook_name(shell: InteractiveShell) -> str:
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
