"""`# jaxscope: ignore` and `# jaxscope: ignore[nan, inf]`."""

import io
import re
import tokenize
from functools import lru_cache

from jaxscope.model.findings import Span

_DIRECTIVE = re.compile(r"#\s*jaxscope:\s*ignore(?:\s*\[([^\]]*)\]|(?![\w\[-]))")


def is_silenced(text: str, span: Span, code: str) -> bool:
    """Whether a comment on one of the span's lines silences findings with this code."""
    if "jaxscope" not in text:
        return False
    directives = _directives(text)
    lines = range(span.line, (span.end_line or span.line) + 1)
    return any(codes is None or code in codes for line, codes in directives if line in lines)


@lru_cache(maxsize=16)
def _directives(text: str) -> list[tuple[int, list[str] | None]]:
    found = []
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT and (match := _DIRECTIVE.search(token.string)):
                found.append(
                    (token.start[0], None if match[1] is None else re.findall(r"[\w-]+", match[1]))
                )
    except (tokenize.TokenError, SyntaxError):
        pass
    return found
