"""The buffers at the peak by line, with the variables that they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxscope.engine.jax_internals import jaxprs, tap_primitives
from jaxscope.engine.jax_internals.calls import scratch_bytes
from jaxscope.engine.jax_internals.core import Jaxpr
from jaxscope.engine.memory.hlo import CONTAINERS, Module, Node, Shape
from jaxscope.engine.memory.peaks import Buffer
from jaxscope.model.profiles import Holder, Use
from jaxscope.source.listings import Line

_MAX_NEIGHBOURS = 200
_CARRIERS = ("dynamic_update_slice", "dynamic_slice", "while", "broadcast_in_dim", "squeeze")


class Held(NamedTuple):
    line: Line
    shape: Shape
    use: Use
    name: str | None = None


def neighbours(node: Node, module: Module, is_upstream_first: bool) -> Iterator[Node]:
    """It, and then those near it. XLA leaves many an instruction without a source."""
    sides = ("operands", "users") if is_upstream_first else ("users", "operands")
    yield from (node, *reversed(module.inside(node)))
    for side in sides:
        found = list(getattr(node, side))
        for each in found:
            yield from (each, *reversed(module.inside(each)))
            if len(found) < _MAX_NEIGHBOURS and each.opcode not in CONTAINERS:
                found += [other for other in getattr(each, side) if other not in found]
    if caller := module.callers.get(node.instruction.computation):
        yield from neighbours(caller, module, is_upstream_first)


def source_of(
    buffer: Buffer[Node], module: Module, has_line: Callable[[Node], bool]
) -> Node | None:
    """What a loop stacks belongs to the line that computed it."""
    is_stacked = buffer.writer.instruction.op_name.endswith("dynamic_update_slice")
    near = neighbours(buffer.writer, module, True)
    known = [node for node in near if node.opcode != "constant" and has_line(node)]
    computing = (n for n in known if not (is_stacked and n.instruction.op_name.endswith(_CARRIERS)))
    return next(computing, known[0] if known else None)


def use_of(buffer: Buffer[Node], source: Node | None, module: Module) -> Use:
    if buffer.use != "temporary" or source is None or buffer.last_reader is None:
        return buffer.use
    name = source.instruction.op_name
    readers = (node.instruction.op_name for node in neighbours(buffer.last_reader, module, False))
    is_forward = "jvp(" in name and "transpose(" not in name
    return (
        "saved" if is_forward and "transpose(" in next(filter(None, readers), "") else "temporary"
    )


def argument_name(node: Node) -> str | None:
    """As in `params`, for each of its leaves."""
    found = re.match(r"\w+(?:\[\d+\])?", node.instruction.op_name)
    return found and found[0]


def by_line(held: Iterable[Held], jaxpr: Jaxpr) -> dict[Line, list[Holder]]:
    """The largest first, of lines and on each. `jaxpr` has its taps."""
    names: dict[Line, dict[str, int]] = defaultdict(dict)
    for eqn in jaxprs.walk(jaxpr):
        for tap in eqn.params["taps"] if eqn.primitive is tap_primitives.observe_p else ():
            if (site := tap.binding.variable.site).role == "variable":
                names[site.span.file, site.span.line].setdefault(site.name, tap.size)
    counts: Counter[Held] = Counter()
    for each in held:
        sizes = names.get(each.line, {})
        name = next(
            (n for n, size in sizes.items() if size == each.shape.size), next(iter(sizes), None)
        )
        counts[each._replace(name=each.name or name)] += 1
    found: dict[Line, list[Holder]] = defaultdict(list)
    trees: dict[tuple[Line, str | None], list[Holder]] = defaultdict(list)
    for (line, shape, use, name), count in counts.items():
        holder = Holder(name, str(shape), use, shape.bytes * count, count)
        (trees[line, name] if use == "argument" else found[line]).append(holder)
    for (line, name), (first, *rest) in trees.items():
        count, size = (sum(getattr(h, key) for h in (first, *rest)) for key in ("count", "bytes"))
        found[line].append(Holder(name, f"{count:,} arrays", "argument", size) if rest else first)
    # Of lines that are as good as equal, the first, whose array the others most often take after.
    totals = {line: float(f"{sum(each.bytes for each in own):.2g}") for line, own in found.items()}
    ranked = sorted(found.items(), key=lambda item: (-totals[item[0]], item[0]))
    return {line: sorted(holders, key=lambda each: -each.bytes) for line, holders in ranked}


def needed_bytes(executable: object) -> int:
    """XLA's own figure for one device, with the arguments."""
    sizes = executable.memory_analysis()  # type: ignore
    return sizes.argument_size_in_bytes + scratch_bytes(executable) if sizes else 0
