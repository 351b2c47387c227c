"""A graph's numbers in a few characters, and on the scale of its colours."""

import functools
import math
from collections.abc import Iterable

from jaxscope.model.graph import Amplifier, Graph, magnitude
from jaxscope.model.spelling import spell_number
from jaxscope.model.values import Summary

KEY = (
    "Values flow down, and gradients up. ∇ is the gradient's norm, μ the value's mean, and ∂ the "
    "elementwise partial. A gain is the norm of the cotangent that leaves over that which enters."
)
LEVELS = 8
_MIN_DECADES = 2
_MAX_DECADES = 60
_FEW_VARIABLES = 8


class Scale:
    """From the graph's smallest gradient to its largest, in equal ratios."""

    def __init__(self, graph: Graph) -> None:
        # Between two variables there is often the rounding error of what should be zero.
        named = [node for node in graph.nodes if node.name and node.grad]
        nodes = named if len(named) > _FEW_VARIABLES else graph.nodes
        readings = (r for node in nodes for r in (node, *node.iterations))
        logs = [math.log10(m) for r in readings if 0 < (m := magnitude(r.grad)) < math.inf]
        self.high = math.ceil(max(logs, default=0))
        low = max(math.floor(min(logs, default=0)), self.high - _MAX_DECADES)
        self.low = min(low, self.high - _MIN_DECADES)

    def tone(self, grad: Summary | None) -> str:
        """A class of the style sheet's."""
        size = magnitude(grad)
        if size in (0, math.inf):
            return "faulty" if size else "none"
        share = (math.log10(size) - self.low) / (self.high - self.low)
        return f"m{min(max(int(share * LEVELS), 0), LEVELS - 1)}"


def pooled(summaries: Iterable[Summary | None]) -> Summary | None:
    known = [summary for summary in summaries if summary]
    if len(known) < 2:
        return known[0] if known else None
    finite = [summary for summary in known if summary.norm is not None]
    return Summary(
        min((s.min or 0.0 for s in finite), default=None),
        max((s.max or 0.0 for s in finite), default=None),
        None,
        math.hypot(*(s.norm or 0.0 for s in finite)) if finite else None,
        sum(s.nan for s in known),
        sum(s.inf for s in known),
    )


def numbers(value: Summary | None, grad: Summary | None, is_scalar: bool) -> str:
    """A scalar with its sign. An array by its mean, and its gradient by its norm."""
    if value is None and grad is None:
        return "no value"
    parts = []
    if value and (word := _fault(value)):
        parts.append(f"= {word}" if is_scalar else f"has {word}")
    elif value and value.mean is not None:
        is_one = is_scalar and value.min == value.max
        parts.append(f"{'=' if is_one else 'μ'} {_number(value.mean)}")
    if grad:
        is_one = is_scalar and grad.min == grad.max and grad.norm == abs(grad.mean or 0)
        parts.append(f"∇ {_fault(grad) or _number(grad.mean if is_one else grad.norm)}")
    return "  ".join(parts)


def partial(summary: Summary | None, is_elementwise: bool) -> str:
    if summary is None:
        return ""
    prefix = "∂" if is_elementwise else "gain"
    if word := _fault(summary):
        return f"{prefix} {word}"
    if summary.min == summary.max:
        return f"{prefix} {_number(summary.min)}"
    return f"{prefix} {spell_number(summary.min or 0)}…{spell_number(summary.max or 0)}"


def norm(number: float | None) -> str:
    return "not finite" if number is None else spell_number(number)


# A group has the numbers of its last node.
@functools.lru_cache(2**16)
def in_full(summary: Summary | None) -> str:
    if summary is None:
        return "none"
    fields = {"min": summary.min, "max": summary.max, "mean": summary.mean, "norm": summary.norm}
    parts = [f"{name} {spell_number(x, 4)}" for name, x in fields.items() if x is not None]
    parts += [f"{n:,} {word}" for n, word in ((summary.nan, "NaN"), (summary.inf, "inf")) if n]
    return ", ".join(parts)


def factor(amplifier: Amplifier) -> str:
    if amplifier.gain is None:
        return "not finite"
    each = spell_number(amplifier.gain ** (1 / amplifier.passes), 3)
    passes = f" (×{each}, {amplifier.passes:,} times)" if amplifier.passes > 1 else ""
    return f"×{spell_number(amplifier.gain)}{passes}"


def path_title(graph: Graph) -> str:
    if graph.path is None:
        return "No gradient reaches an input"
    node = graph.nodes[graph.path.node]
    if graph.path.reason == "gradient":
        return f"The path that adds most to the gradient of {node.name or 'an input'}"
    where = f"{node.text} at {node.span.file}:{node.span.line}"
    if node.kind == "input":
        return f"The path from {node.name or 'an input'}, which is not finite"
    return f"The path of the NaN or infinity born in the {graph.path.reason} pass, in {where}"


def shortened(text: str, length: int) -> str:
    # XML has no way to write most control characters, and UTF-8 has none for half a pair.
    text = "".join(c if c.isprintable() else "�" for c in text) if not text.isprintable() else text
    return text if len(text) <= length else text[: length - 1] + "…"


@functools.lru_cache(2**16)
def _number(number: float | None) -> str:
    return spell_number((number or 0.0) + 0.0, 3)


def _fault(summary: Summary) -> str | None:
    return "NaN" if summary.nan else "inf" if summary.inf else None
