"""What `jax.checkpoint` or donating would save, found by compiling the step that way."""

import contextlib
import inspect
import io
import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from gc import get_objects
from types import CellType, CodeType, FunctionType
from typing import Any

import jax

from jaxscope.engine import guard
from jaxscope.engine.capture.pickles import CompiledCall
from jaxscope.engine.code_lines import with_inner
from jaxscope.engine.ir.places import InLoop, Place
from jaxscope.engine.jax_internals import isolation, jaxprs, rebuilding
from jaxscope.engine.memory.holders import needed_bytes
from jaxscope.engine.profile.programs import Program
from jaxscope.engine.project import Project
from jaxscope.engine.taps.layers import InLayer
from jaxscope.model.findings import Span
from jaxscope.model.profiles import Saving
from jaxscope.source.quiet import ignoring_warnings

_LEAST_SHARE, _LEAST_BYTES, _MAX_LAYERS = 0.05, 2**20, 2
_HOOK = "the hook"


def of_step(
    program: Program,
    function: Callable[..., object],
    saved: Iterable[tuple[Place, int]],
    fed_back: Collection[int],
    project: Project,
) -> Iterator[Saving]:
    """`saved` has what is kept for the backward pass. It clears JAX's caches, so it comes last."""
    needed = needed_bytes(program.executable.compiled)
    least = max(_LEAST_SHARE * needed, _LEAST_BYTES)
    variants, donated = _Variants(program, function), set(program.function.donated)
    # The program may since have changed what its function reads, such as a flag for training.
    is_as_it_was = cache(lambda: abs(variants.need(donated, 0) - needed) < least / 2)
    more = [n for n in fed_back if n not in donated and n < len(variants.avals)]
    may_help = sum(map(variants.bytes_of, more)) > least
    gain = needed - variants.need({*donated, *more}, needed) if may_help else 0
    if program.home and gain > least and is_as_it_was():
        names = ", ".join(f"`{name}`" for name in variants.names_of(more)) or "its state"
        yield Saving(Span(*program.home), f"donating {names} with `donate_argnums`", gain)
    for code in _layers(saved, least):
        with _checkpointed(code) as used:
            gain = needed - variants.need(donated, needed)
        if gain > least and used and is_as_it_was():
            span = Span(project.display(code.co_filename), code.co_firstlineno)
            name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
            yield Saving(span, f"`{used[0]}` around `{name}`", gain)
            break


class _Variants:
    def __init__(self, program: Program, function: Callable[..., object]) -> None:
        self._program, self._template = program, program.function.template
        self._call = CompiledCall(function, False, self._template.tree, [], self._template.static)
        self._body = jaxprs.opened(program.function.jaxpr)[0]
        self.avals = [var.aval for var in self._body.invars]

    def bytes_of(self, position: int) -> int:
        return self.avals[position].size * self.avals[position].dtype.itemsize

    def names_of(self, positions: Iterable[int]) -> list[str]:
        names = self._body.debug_info.arg_names or ()
        found = (names[n].partition("[")[0].partition(".")[0] for n in sorted(positions) if names)
        return [name for name in dict.fromkeys(found) if name not in ("args", "kwargs", "")]

    def need(self, donated: Collection[int], otherwise: int) -> int:
        def step(*leaves: jax.Array) -> object:
            callee, args, kwargs = self._call.live(list(leaves))
            return jax.tree.leaves(callee(*args, **kwargs))

        executable, context = self._program.executable, self._template.context
        shardings = [s if executable.is_spread else None for s in executable.shardings]
        given = [
            jax.ShapeDtypeStruct(
                aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
            )
            for aval, sharding in zip(self.avals, shardings)
        ]
        jax.clear_caches()
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(isolation.ours())
                stack.enter_context(rebuilding.using_options(context.options))
                stack.enter_context(rebuilding.using_meshes(*context.meshes))
                # The user's Python runs again, and has had its say.
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
                stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
                stack.enter_context(ignoring_warnings())
                stack.callback(logging.disable, logging.root.manager.disable)
                logging.disable()
                return needed_bytes(
                    jax.jit(step, donate_argnums=sorted(donated)).lower(*given).compile()
                )
        except Exception as error:
            # The user's code may not allow it, and then there is nothing to recommend.
            guard.show_traceback(error)
            return otherwise


def _layers(saved: Iterable[tuple[Place, int]], least: float) -> list[CodeType]:
    """The functions that save the most, of those that run several times in a step."""
    sizes: Counter[CodeType] = Counter()
    runs: dict[CodeType, set[object]] = defaultdict(set)
    for place, size in saved:
        loops, codes = (), set[CodeType]()
        for entry in place.stack_with_loops:
            if isinstance(entry, InLoop):
                loops = (0, -1)
            elif isinstance(entry, InLayer):
                codes.add(entry.code)
                runs[entry.code].update((entry.owner, *loops))
        sizes.update(dict.fromkeys(codes, size))
    ranked = [code for code, size in sizes.most_common() if size > least and len(runs[code]) > 1]
    return ranked[:_MAX_LAYERS]


@contextlib.contextmanager
def _checkpointed(code: CodeType) -> Iterator[list[str]]:
    """As if the function had the decorator. Yields a list that gets the decorator's name."""
    used: list[str] = []

    def call(scope: FunctionType, *args: Any, **kwargs: Any) -> object:
        function = FunctionType(code, scope.__globals__, closure=scope.__closure__)
        # Flax's own lets a module's state change inside.
        for module, name in (("flax.nnx", "nnx.remat"), ("flax.linen", "nn.remat")):
            if (flax := sys.modules.get(module)) and args and isinstance(args[0], flax.Module):
                used.append(name)
                return flax.remat(lambda self: function(self, *args[1:], **kwargs))(args[0])
        used.append("jax.checkpoint")
        return jax.checkpoint(lambda: function(*args, **kwargs))()

    def swapped(outer: CodeType) -> CodeType:
        inner = (swapped(c) if isinstance(c, CodeType) else c for c in outer.co_consts)
        return _stand_in(code, call) if outer is code else outer.replace(co_consts=tuple(inner))

    functions = (f for f in get_objects() if type(f) is FunctionType)
    nearby = (f for f in functions if f.__code__.co_filename == code.co_filename)
    originals = {f: f.__code__ for f in nearby if any(c is code for c in with_inner(f.__code__))}
    try:
        for function, original in originals.items():
            function.__code__ = swapped(original)
        yield used
    finally:
        for function, original in originals.items():
            function.__code__ = original


def _stand_in(code: CodeType, call: Callable[..., object]) -> CodeType:
    """With the same parameters and closure. `call` gets a function that has that closure first."""
    cells = tuple(CellType() for _ in code.co_freevars)
    signature = inspect.signature(FunctionType(code, {}, closure=cells))
    forms = {"VAR_POSITIONAL": "*{0}", "VAR_KEYWORD": "**{0}", "KEYWORD_ONLY": "{0}={0}"}
    passed = (forms.get(p.kind.name, "{0}").format(p.name) for p in signature.parameters.values())
    free = ", ".join(code.co_freevars)
    text = (
        f"def outer({free}):\n def inner{signature}:\n"
        f"  return {_HOOK!r}.__call__(lambda: [{free}], {', '.join(passed)})"
    )
    inner = next(
        c for c in with_inner(compile(text, "<checkpoint>", "exec")) if c.co_name == "inner"
    )
    return inner.replace(co_consts=tuple(call if c == _HOOK else c for c in inner.co_consts))
