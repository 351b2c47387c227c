"""Charts that are one line of text."""

import math
import statistics
from collections.abc import Sequence

from jaxscope.model.values import Instance, Summary

_BARS = "▁▂▃▄▅▆▇█"
_BROKEN, _MISSING = "×", "·"
_USUAL_BAR, _LEAST_STEP = 3, 0.5
"""The median's bar, and the doublings from one bar to the next."""
_LOG_FROM = 100
"""Norms that differ by more than this factor are drawn on a log scale."""


def bars(heights: list[float]) -> tuple[str, bool]:
    """And whether their scale is logarithmic."""
    finite = [height for height in heights if math.isfinite(height)] or [0.0]
    least = min((height for height in finite if height > 0), default=0.0)
    # The last leap before an overflow would flatten all the rest.
    top = min(max(finite), _LOG_FROM * max(finite[:-1], default=0.0) or math.inf)
    is_log = max(finite) > _LOG_FROM * least > 0

    def scaled(height: float) -> float:
        return math.log(min(max(height, least), top)) if is_log else height

    low, high = scaled(min(finite)), scaled(max(finite))
    levels = ((scaled(height) - low) / (high - low or 1) * (len(_BARS) - 1) for height in heights)
    return "".join(
        _BARS[round(level)] if math.isfinite(height) else _BROKEN
        for height, level in zip(heights, levels)
    ), is_log


def depth_bars(instances: Sequence[Instance], is_gradient: bool, width: int) -> str:
    """Their norms in order, on a log scale around the median, so that a healthy model looks flat.

    Where several share a bar, it is that of the least usual.
    """
    summaries = [each.grad if is_gradient else each.value for each in instances]
    # NaNs and infinities that every instance has are a mask.
    is_masked = all(summary and (summary.nan or summary.inf) for summary in summaries)
    logs = [summary and _log_norm(summary, is_masked) for summary in summaries]
    finite = [log for log in logs if log is not None and math.isfinite(log)] or [0.0]
    usual, above = statistics.median(finite), len(_BARS) - 1 - _USUAL_BAR
    step = max(_LEAST_STEP, (max(finite) - usual) / above, (usual - min(finite)) / _USUAL_BAR)

    def bar(group: list[float | None]) -> str:
        log = max((x for x in group if x is not None), key=lambda x: abs(x - usual), default=None)
        if log is None or math.isinf(log):
            return _MISSING if log is None else _BROKEN if log > 0 else _BARS[0]
        return _BARS[_USUAL_BAR + round((log - usual) / step)]

    size, count = len(logs), min(len(logs), width)
    return "".join(bar(logs[i * size // count : (i + 1) * size // count]) for i in range(count))


def _log_norm(summary: Summary, is_masked: bool) -> float:
    if summary.norm is None or ((summary.nan or summary.inf) and not is_masked):
        return math.inf
    return math.log2(summary.norm) if summary.norm > 0 else -math.inf
