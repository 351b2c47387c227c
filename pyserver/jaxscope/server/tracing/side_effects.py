"""`impure` warnings as the user types: which functions to trace twice, and what to show."""

import ast

from lsprotocol import types

from jaxscope.model.findings import Finding, Span
from jaxscope.server.documents import Document
from jaxscope.server.tracing.subjects import Subject
from jaxscope.source.calls import unwrapped
from jaxscope.source.edits import follow
from jaxscope.source.functions import Function, Module, last_name
from jaxscope.source.silencing import is_silenced
from jaxscope.source.traces import Request

CODE = "impure"

_COMPILERS = {"jit", "pjit", "pmap", "filter_jit", "filter_pmap"}
_TAKE_A_BODY = {*_COMPILERS, "scan", "fori_loop", "while_loop"}


def compiled_functions(module: Module) -> tuple[set[Function], set[Function]]:
    """Those that the file hands to `jit` or a loop, and those in which it does so."""
    compiled = {f for f in module.functions if _COMPILERS.intersection(f.decorators)}
    compiling = set()
    for call in ast.walk(module.tree):
        if isinstance(call, ast.Call) and last_name(call.func) in _TAKE_A_BODY:
            bodies = (unwrapped(argument, ("partial", "shard_map")) for argument in call.args[:3])
            compiled.update(filter(None, (_function_named(module, body) for body in bodies)))
            if last_name(call.func) not in _COMPILERS:
                compiling.add(module.function_around(call.lineno))
    return compiled, {function for function in compiling if function}


def request_for(
    subject: Subject, compiled: set[Function], compiling: set[Function]
) -> Request | None:
    """A side effect does not depend on shapes, so a compiled function's may be guessed."""
    has_run_compiled = any(map(subject.is_defined_here, subject.programs))
    is_compiled = has_run_compiled or subject.function in compiled
    if not (is_compiled or (subject.function in compiling and subject.function.parameters)):
        return None
    return subject.request(ir="purity", may_guess=is_compiled, was_compiled=is_compiled)


def diagnostic(finding: Finding, traced_text: str, document: Document) -> types.Diagnostic | None:
    """None if its line has been edited since, or is silenced."""

    def where(span: Span) -> Span | None:
        followed = follow(span, traced_text, document.text)
        return None if followed.stale or span.file != finding.span.file else followed.span

    span = where(finding.span)
    if span is None or is_silenced(document.text, span, CODE):
        return None
    related = [
        types.DiagnosticRelatedInformation(
            types.Location(document.uri, document.range(there)), other.message
        )
        for other in finding.related
        if (there := where(other.span))
    ]
    return types.Diagnostic(
        range=document.range(span),
        message="\n".join([finding.message, *finding.notes, f"help: {finding.help}"]),
        severity=types.DiagnosticSeverity.Warning,
        code=CODE,
        source="jaxscope",
        related_information=related or None,
    )


def _function_named(module: Module, node: ast.expr) -> Function | None:
    if isinstance(node, ast.Lambda):
        return module.function_at(node.lineno, node.col_offset)
    return module.resolve(node.id, node.lineno) if isinstance(node, ast.Name) else None
