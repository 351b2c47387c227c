"""A run's findings as SARIF 2.1.0, which code-scanning services read."""

import json
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import quote

from jaxscope import __version__
from jaxscope.model.codes import codes, page_of
from jaxscope.model.findings import Finding, Fix, Frame, Span
from jaxscope.model.runs import Run
from jaxscope.model.sharing import shared_findings

_LEVELS = {"error": "error", "warning": "warning", "info": "note"}
_ROOT = "SRCROOT"


def run_to_sarif(run: Run, root: Path) -> str:
    found = list(dict.fromkeys(finding.code for finding in run.findings))
    rules = list(map(_rule, found))
    analysis = {
        "tool": {"driver": {"name": "jaxscope", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": run.status == "finished"}],
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [
            _result(finding, found.index(finding.code)) for finding in shared_findings(run)
        ],
    }
    return json.dumps({"version": "2.1.0", "runs": [analysis]}, indent=2)


def _rule(code: str) -> dict[str, Any]:
    """The manual has no address, and a path on this machine would mean nothing to a service."""
    rule = {"id": code, "shortDescription": {"text": codes().get(code, code)}}
    page = page_of(code)
    return rule | ({"help": {"text": f"See {page} in jaxscope's manual."}} if page else {})


def _result(finding: Finding, rule: int) -> dict[str, Any]:
    lines = [finding.message, *(f"note: {note}" for note in finding.notes)]
    lines += [f"help: {finding.help}"] if finding.help else []
    return {
        "ruleId": finding.code,
        "ruleIndex": rule,
        "level": _LEVELS[finding.severity],
        "message": _message("\n".join(lines)),
        "locations": [_location(finding.span)] if finding.span.file else [],
        "relatedLocations": [
            {"id": number, "message": _message(related.message), **_location(related.span)}
            for number, related in enumerate(finding.related)
        ],
        "stacks": [{"frames": [*map(_frame, reversed(finding.stack))]}] if finding.stack else [],
        "occurrenceCount": finding.count,
        "fixes": [_fix(finding.fix)] if finding.fix else [],
        "properties": {"pass": finding.pass_} if finding.pass_ else {},
    }


def _frame(frame: Frame) -> dict[str, Any]:
    function = {"name": frame.function, "kind": "function"}
    return {"location": {**_location(frame.span), "logicalLocations": [function]}}


def _message(text: str) -> dict[str, str]:
    """Even in plain text, SARIF takes `[a](b)` for a link."""
    return {"text": text.replace("](", "] (")}


def _location(span: Span) -> dict[str, Any]:
    return {"physicalLocation": {"artifactLocation": _artifact(span.file), "region": _region(span)}}


def _artifact(file: str) -> dict[str, str]:
    if PurePosixPath(file).is_absolute() or PureWindowsPath(file).is_absolute():
        return {"uri": "file:///" + quote(file.lstrip("/"), safe="/:", errors="surrogateescape")}
    return {"uri": quote(file, errors="surrogateescape"), "uriBaseId": _ROOT}


def _region(span: Span) -> dict[str, int]:
    region = {"startLine": span.line, "endLine": span.end_line or span.line}
    if span.column is not None and span.end_column is not None:
        region.update(startColumn=span.column + 1, endColumn=span.end_column + 1)
    return region


def _fix(fix: Fix) -> dict[str, Any]:
    changes = [
        {
            "artifactLocation": _artifact(file),
            "replacements": [
                {"deletedRegion": _region(edit.span), "insertedContent": {"text": edit.text}}
                for edit in fix.edits
                if edit.span.file == file
            ],
        }
        for file in dict.fromkeys(edit.span.file for edit in fix.edits)
    ]
    return {"description": _message(fix.title), "artifactChanges": changes}
