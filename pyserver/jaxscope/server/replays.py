"""The lenses and actions of a fault that was captured. A capture holds code, so all need trust."""

import asyncio
import contextlib
import itertools
import json
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pygls.lsp.server import LanguageServer

from jaxscope import workers
from jaxscope.model.captures import CAPTURED_CODES, Capture, CaptureError, CaptureStore
from jaxscope.replay.export import export, test_name
from jaxscope.server.file_versions import file_version
from jaxscope.server.lsp import messages
from jaxscope.server.lsp.documents import Document, path_of
from jaxscope.server.lsp.progress import progress
from jaxscope.server.runs import findings
from jaxscope.server.runs.overlay import Marker
from jaxscope.server.state import State
from jaxscope.source.changes import current_texts

REPLAY, CHECK_FIX, EXPORT = "jaxscope.replay", "jaxscope.checkFix", "jaxscope.exportTest"
_DEBUG = "_jaxscope.debugCapture"
"""The extension's own."""

_APPLY = "Apply the fix"
_VERDICTS = {
    "gone": ("the fault is gone", types.MessageType.Info),
    "replaced": ("the fault is gone, but there is a new one", types.MessageType.Error),
    "remains": ("the fault remains", types.MessageType.Error),
    "unknown": ("cannot tell", types.MessageType.Warning),
}


@dataclass(frozen=True)
class _Fault:
    marker: Marker
    path: Path
    capture: Capture


class Replays:
    def __init__(self, server: LanguageServer, state: State, refresh: Callable[[], None]) -> None:
        self._server, self._state, self._refresh = server, state, refresh
        self._overlay = state.overlay
        self._found: dict[Any, tuple[Path, Capture] | None] = {}
        self._running: dict[Path, asyncio.Task[Any]] = {}
        self._verdicts: dict[Path, tuple[dict[str, str], str]] = {}
        """With the texts that it is true of."""
        for name, act in ((REPLAY, self._replay), (CHECK_FIX, self._check), (EXPORT, self._export)):
            self._register(name, act)

    def lenses(self, document: Document) -> list[types.CodeLens]:
        found, seen = [], set()
        for marker in self._overlay.markers(document):
            if (fault := self._fault(marker)) and fault.path not in seen:
                seen.add(fault.path)
                line = marker.place.span.line
                found += [document.lens(line, command) for command in self._commands(fault)]
        return found

    def actions(self, marker: Marker) -> list[types.CodeAction]:
        fault, fix = self._fault(marker), findings.quick_fix(self._overlay, marker)
        if not (fault and fix) or fault.capture.problem:
            return []
        title = f"Check by replay: {fix.title[0].lower()}{fix.title[1:]}"
        command = types.Command(title, CHECK_FIX, arguments=_address(marker))
        return [types.CodeAction(title, fix.kind, fix.diagnostics, command=command)]

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()

    def _commands(self, fault: _Fault) -> list[types.Command]:
        address = _address(fault.marker)
        if fault.capture.problem:
            return [types.Command("Not captured: see why", REPLAY, arguments=address)]
        texts, verdict = self._verdicts.get(fault.path, (None, ""))
        title = "Replay"
        if fault.path in self._running:
            title = "Replaying… (click to stop)"
        elif texts and texts == self._texts(fault):
            title = f"Replay: {_VERDICTS[verdict][0]}"
        root = str(fault.marker.stored.root)
        debug = types.Command("Debug this capture", _DEBUG, arguments=[root, str(fault.path)])
        return [
            types.Command(title, REPLAY, arguments=address),
            *[debug] * self._state.has_views,
            types.Command("Export as test", EXPORT, arguments=address),
        ]

    def _fault(self, marker: Marker) -> _Fault | None:
        finding, stored = marker.finding, marker.stored
        if self._state.tracer is None or finding.code not in CAPTURED_CODES:
            return None
        captures = CaptureStore(stored.root)
        key = stored.root, stored.run.id, finding.span, file_version(captures.folder)
        if key not in self._found:
            self._found = {k: v for k, v in self._found.items() if k[3] == key[3]}
            self._found[key] = captures.of_finding(stored.run.id, finding)
        found = self._found[key]
        return found and _Fault(marker, *found)

    def _texts(self, fault: _Fault) -> dict[str, str]:
        unsaved = self._state.documents.texts()
        return current_texts(fault.capture.sources, fault.marker.stored.root, unsaved)

    def _register(self, name: str, act: Callable[[_Fault], Any]) -> None:
        @messages.command(self._server, name)
        async def _(arguments: Sequence[object]) -> object:
            if [type(argument) for argument in arguments] != [str, int]:
                raise JsonRpcInvalidParams("expected the arguments that a lens or an action gave")
            if self._state.tracer is None:
                return self._say("a capture holds code, so it needs a trusted workspace.")
            if fault := self._at(list(arguments)):
                return await act(fault)
            return self._say("that capture is gone. Run the program again to record one.")

    def _at(self, address: list[Any]) -> _Fault | None:
        document = self._state.documents.open.get(address[0])
        markers = self._overlay.markers(document) if document else []
        faults = (self._fault(marker) for marker in markers if _address(marker) == address)
        return next(filter(None, faults), None)

    async def _replay(self, fault: _Fault) -> Any:
        if running := self._running.get(fault.path):
            running.cancel()
            return None
        texts = self._texts(fault)
        if report := await self._run(fault, self._state.documents.texts()):
            self._verdicts = {fault.path: (texts, _outcome(report))}
            self._say(_spell(report), _VERDICTS[_outcome(report)][1])
            self._refresh()
        return report

    async def _check(self, fault: _Fault) -> Any:
        fix = findings.quick_fix(self._overlay, fault.marker)
        if fix is None or fix.edit is None or fault.path in self._running:
            return self._say("that fix no longer fits, or a replay is under way. Try again.")
        texts = self._state.documents.texts() | self._with(fix.edit)
        if report := await self._run(fault, texts):
            kind, text = _VERDICTS[_outcome(report)][1], f"with this fix, {_spell(report)}"
            if _outcome(report) == "gone":
                await self._offer(fault, text, texts)
            else:
                self._say(text, kind)
        return report

    async def _offer(self, fault: _Fault, text: str, checked: dict[str, str]) -> None:
        if await messages.pick(self._server, f"jaxscope: {text}", [_APPLY]) is not None:
            # The user may have typed meanwhile.
            now = self._at(_address(fault.marker))
            fix = now and findings.quick_fix(self._overlay, now.marker)
            if not (fix and fix.edit):
                return self._say("the line has changed since, so the fix was not applied.")
            texts = current_texts(fault.capture.sources, fault.marker.stored.root, checked)
            self._verdicts = {fault.path: (texts, "gone")}
            await self._server.workspace_apply_edit_async(types.ApplyWorkspaceEditParams(fix.edit))

    def _with(self, edit: types.WorkspaceEdit) -> dict[str, str]:
        texts = {}
        for uri, changes in (edit.changes or {}).items():
            path = path_of(uri)
            if document := path and self._state.documents.at(path.resolve()):
                for change in sorted(changes, key=lambda c: c.range.start, reverse=True):
                    partial = types.TextDocumentContentChangePartial(change.range, change.new_text)
                    document = document.edited(partial)
                texts[str(document.path)] = document.text
        return texts

    async def _run(self, fault: _Fault, texts: dict[str, str]) -> dict[str, Any] | None:
        assert self._state.tracer
        interpreter = self._state.tracer.interpreter_for(fault.marker.place.document.path)
        task = self._running[fault.path] = asyncio.create_task(_replay(interpreter, fault, texts))
        self._refresh()
        try:
            async with progress(self._server, "Replaying", is_wanted=True):
                await asyncio.wait([task])
            return None if task.cancelled() else task.result()
        except (CaptureError, OSError) as error:
            return self._say(f"cannot replay: {error}", types.MessageType.Error)
        finally:
            task.cancel()
            del self._running[fault.path]
            self._refresh()

    async def _export(self, fault: _Fault) -> str | None:
        root = fault.marker.stored.root
        folder = root / "tests" if (root / "tests").is_dir() else root
        endings = itertools.chain([""], (f"_{n}" for n in itertools.count(2)))
        names = (folder / f"{test_name(fault.capture)}{ending}.py" for ending in endings)
        test = next(n for n in names if not n.exists() and not n.with_suffix(".zip").exists())
        try:
            await asyncio.to_thread(export, fault.path, root, test)
        except CaptureError as error:
            return self._say(str(error), types.MessageType.Error)
        uri, window = self._state.documents.uri_of(test), self._server.client_capabilities.window
        self._say(f"wrote {test.name}, and its data in {test.stem}.zip.", types.MessageType.Info)
        if window and window.show_document and window.show_document.support:
            self._server.window_show_document(types.ShowDocumentParams(uri, take_focus=True))
        return uri

    def _say(self, text: str, kind: types.MessageType = types.MessageType.Warning) -> None:
        messages.show(self._server, kind, f"jaxscope: {messages.inert(text)}")


async def _replay(interpreter: str, fault: _Fault, texts: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="jaxscope-") as folder:
        unsaved, report = Path(folder, "texts.json"), Path(folder, "report.json")
        unsaved.write_text(json.dumps(texts), encoding="ascii")
        options = ("--capture", fault.path, "--texts", unsaved, "--json", report)
        process = await asyncio.create_subprocess_exec(
            *workers.cli_command("replay", *options, python=interpreter),
            cwd=fault.marker.stored.root,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=PIPE,
        )
        try:
            errors = (await process.communicate())[1].decode(errors="replace").strip()
        finally:
            # Its workers end with it.
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        if not report.exists():
            last = errors.rpartition("\n")[2].removeprefix("jaxscope: error: ")
            raise CaptureError(last or f"it ended with status {process.returncode}")
        return json.loads(report.read_bytes())


def _address(marker: Marker) -> list[Any]:
    """The line is the one that ran, which edits do not move."""
    return [marker.place.document.uri, marker.finding.span.line]


def _outcome(report: dict[str, Any]) -> str:
    has_error = any(finding["severity"] == "error" for finding in report["findings"])
    return "replaced" if report["verdict"] == "gone" and has_error else report["verdict"]


def _spell(report: dict[str, Any]) -> str:
    """A replay leaves no markers, so its findings are told here."""
    texts = [report["message"]]
    for finding in report["findings"]:
        if finding["severity"] != "info" and finding["code"] != "unchecked":
            texts += [f"at {finding['file']}:{finding['line']}, {finding['message']}"]
            texts += filter(None, [finding["help"]])
    first, *notes = (text.rstrip(".") + "." for text in (*texts, *report["notes"]))
    return messages.inert(" ".join([first, *(note[0].upper() + note[1:] for note in notes)]))
