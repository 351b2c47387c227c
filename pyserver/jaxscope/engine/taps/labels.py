"""Which layer an equation belongs to, as the user would write it: `blocks[2].attn`."""

from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from jaxscope.engine.ir.places import InLoop, Place
from jaxscope.engine.jax_internals import marks
from jaxscope.engine.jax_internals.core import NameStackEntry
from jaxscope.engine.taps.layers import InLayer, Layer
from jaxscope.model.values import MAX_INSTANCES

_JAX_SCOPES = ("checkpoint", "rematted_computation", "shard_map")
# No name has this character, so it can stand for a loop's index until that is known.
_INDEX = "\0"


class Label(NamedTuple):
    template: str
    """Empty outside the model's layers."""
    over_layers: tuple[bool, ...]
    """For each loop, outermost first, whether its iterations are layers."""
    passes: tuple[int, ...]
    """Through the Python loops around it."""

    def at(self, iterations: Sequence[int | None]) -> str:
        """None stands for all of a loop's iterations."""
        text = self.template
        for number, is_layer in zip(
            (*iterations, *[None] * len(self.over_layers)), self.over_layers
        ):
            if is_layer:
                text = text.replace(_INDEX, ":" if number is None else str(number), 1)
        return text


def layer_at(place: Place, caller: Place | None, iterations: Sequence[int] = ()) -> str | None:
    """`caller` is where the program called the compiled function that holds `place`."""
    stack = (*(caller.stack if caller else ()), *place.stack_with_loops)
    return label_of(stack).at(iterations) or None


def layers_of_functions(
    stack: Sequence[NameStackEntry], iterations: Sequence[int]
) -> list[tuple[CodeType, str]]:
    """The label of each function that is under way, outermost first."""
    last = {entry.owner: n for n, entry in enumerate(stack) if isinstance(entry, InLayer)}
    cuts = (stack[: position + 1] for position in last.values())
    return [(cut[-1].code, label_of(cut).at(iterations)) for cut in cuts]  # type: ignore


def label_of(stack: Sequence[NameStackEntry]) -> Label:
    text, is_model, passes = "", False, ()
    over_layers: list[bool] = []
    outer: InLayer | None = None
    base, loops, linen_loops = "", [], dict[int, int]()
    for entry in _innermost_of_each_trace(stack):
        if isinstance(entry, InLoop):
            loops.append(entry)
            over_layers.append(False)
            continue
        layer, first_loop = entry.layer, len(over_layers) - len(loops)
        if layer.path.startswith("/"):
            depth = _depth(outer.layer) if outer and outer.layer.path.startswith("/") else None
            if depth is not None and loops and _depth(layer) > depth and _may_be_layers(loops[-1]):
                linen_loops[depth] = len(over_layers) - 1
            parts = layer.path[1:].split("/")
            text = "/".join(p + f"[{_INDEX}]" * (n in linen_loops) for n, p in enumerate(parts))
            over_layers = [n in linen_loops.values() for n in range(len(over_layers))]
        elif layer.is_absolute and layer.is_model:
            base, text = "", _joined("", layer)
            over_layers = [False] * len(over_layers)
        else:
            given, position = _handed_over(outer, loops, is_model)
            if given:
                text, is_model = _joined("" if given.is_absolute else base, given), True
            if given and position is not None:
                text = f"{text or given.root}[{_INDEX}]"
                over_layers[first_loop + position] = True
            # With no telling which part was handed over, the two halves are not joined.
            base = text + " " * bool(outer and text and not given)
            text = _joined(base, layer).rstrip() if layer.is_model or is_model else text
        is_model, passes = is_model or layer.is_model, (*passes, *entry.passes)
        outer, loops = entry, []
    return Label(text, tuple(over_layers), passes)


def scopes_of(stack: Sequence[NameStackEntry]) -> str:
    """The user's named scopes."""
    names = (e.name for e in stack if type(e) is marks.Scope and e.name not in _JAX_SCOPES)
    return "/".join(dict.fromkeys(names))


def callers_of(stack: Sequence[NameStackEntry]) -> tuple[InLayer, ...]:
    """The statements that entered each trace. They tell apart the uses of one that JAX cached."""
    return tuple(e for e in _innermost_of_each_trace(stack) if isinstance(e, InLayer))


def _innermost_of_each_trace(stack: Sequence[NameStackEntry]) -> Iterator[InLayer | InLoop]:
    # JAX repeats parts of a name stack when it transposes.
    found: dict[object, InLayer | InLoop] = {}
    for entry in stack:
        if isinstance(entry, InLayer | InLoop):
            found[entry.trace if isinstance(entry, InLayer) else entry] = entry
    return iter(found.values())


def _handed_over(
    outer: InLayer | None, loops: Sequence[InLoop], is_model: bool
) -> tuple[Layer | None, int | None]:
    """The part of the model that an inner trace was given, and which of `loops` scans over it."""
    parts = [part for part in outer.given if part.is_model or is_model] if outer else []
    for position, loop in enumerate(loops):
        stacked = [part for part in parts if part.length == loop.length and _may_be_layers(loop)]
        if stacked:
            # What is scanned comes after the carry.
            return _likeliest(stacked)[-1], position
    parts = _likeliest(parts)
    return (parts[0] if len({part.path for part in parts}) == 1 else None), None


def _likeliest(parts: list[Layer]) -> list[Layer]:
    best = max(((part.is_model, not part.is_array) for part in parts), default=None)
    return [part for part in parts if (part.is_model, not part.is_array) == best]


def _may_be_layers(loop: InLoop) -> bool:
    return 0 < (loop.length or 0) <= MAX_INSTANCES


def _joined(base: str, layer: Layer) -> str:
    if base and not base.endswith(" "):
        return base + layer.path
    return base + (layer.root + layer.path if layer.path[:1] == "[" else layer.path[1:])


def _depth(layer: Layer) -> int:
    return len(layer.path.rstrip("/").split("/")) - 1
