"""The link from a diagnostic to its page of the manual."""

from functools import cache

from lsprotocol import types

from jaxscope.bundle import PACKAGE
from jaxscope.model.codes import page_of


@cache
def link_for(code: str) -> types.CodeDescription | None:
    """The extension and a checkout have the page beside the server. A wheel has none."""
    path = PACKAGE.parent.parent / (page_of(code) or "")
    return types.CodeDescription(path.as_uri()) if path.is_file() else None
