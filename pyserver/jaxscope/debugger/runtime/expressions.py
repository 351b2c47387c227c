"""The Python expressions that the user gives a breakpoint."""

import ast
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It needs JAX, which the program may not have imported yet.
    from jaxscope.debugger.runtime.frames import Frame


def names_in(expression: str | None) -> set[str]:
    try:
        tree = ast.parse((expression or "").strip(), mode="eval")
    except (SyntaxError, ValueError):
        return set()
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def namespace_of(frame: "Frame | FrameType") -> dict[str, object]:
    """One dict, because a comprehension in `eval` sees only globals."""
    return {**frame.f_globals, **frame.f_locals}
