"""The style sheets' colours: the editor's where there is one, and else our own."""

import re
from importlib import resources

_MONOSPACE = "Menlo, Consolas, 'DejaVu Sans Mono', monospace"
# Each with VS Code's name for it, and its light and dark values.
_COLOURS = {
    "page": ("editor-background", "#ffffff", "#1f1f1f"),
    "box": ("editorWidget-background", "#f4f5f7", "#2b2c2f"),
    "text": ("editor-foreground", "#1f2328", "#dddddd"),
    "dim": ("descriptionForeground", "#626a73", "#9da3a9"),
    "border": ("editorLineNumber-foreground", "#aab1b9", "#60666d"),
    "focus": ("focusBorder", "#0969da", "#3794ff"),
    "hot": ("charts-purple", "#8250df", "#b180d7"),
    "faulty": ("editorError-foreground", "#d1242f", "#f85149"),
    "found": ("editor-findMatchHighlightBackground", "#fff1a8", "#5a4a12"),
}


def asset(name: str) -> str:
    return resources.files("jaxscope.drawing").joinpath(name).read_text("utf-8")


def variables() -> str:
    """For a page, which may be shown in an editor."""

    def declared(column: int) -> str:
        pairs = (f"--{k}: var(--vscode-{v[0]}, {v[column]});" for k, v in _COLOURS.items())
        return f":root {{ --mono: {_MONOSPACE}; {' '.join(pairs)} }}"

    return f"{declared(1)}\n@media (prefers-color-scheme: dark) {{ {declared(2)} }}\n"


def spelt_out(style: str) -> str:
    """For an SVG file, as few programs but browsers know CSS variables."""

    def filled(column: int) -> str:
        values = {"mono": _MONOSPACE} | {name: v[column] for name, v in _COLOURS.items()}
        return re.sub(r"var\(--(\w+)\)", lambda match: values[match[1]], style)

    return f"{filled(1)}@media (prefers-color-scheme: dark) {{\n{filled(2)}}}\n"
