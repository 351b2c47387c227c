"""`out-of-memory`: An allocation failed."""

import contextlib
import re
import threading
import traceback
import weakref
from collections import Counter
from typing import Any

import jax

from jaxscope.engine import guard
from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.code_lines import defined_at
from jaxscope.engine.ir.places import user_span
from jaxscope.engine.ir.program import CannotExamine
from jaxscope.engine.jax_internals import compilations, isolation, jaxprs
from jaxscope.engine.memory import estimates, holders, peaks
from jaxscope.engine.memory.hlo import Module
from jaxscope.engine.memory.holders import Held
from jaxscope.engine.watch.records import Function
from jaxscope.engine.watch.reruns import precision_of
from jaxscope.engine.watch.resources import is_exhaustion
from jaxscope.model.findings import Finding, Moment, Related, Span
from jaxscope.model.spelling import spell_bytes, spell_type
from jaxscope.source.listings import Line

_NEXT_FEW = 3
_HELP = {
    "saved": "wrap its layer in `jax.checkpoint`, or use a smaller batch",
    "argument": "shard it, store it in fewer bits, or donate it with `donate_argnums`",
}
_ANY_HELP = "compute it a part at a time, as `lax.map` does with `batch_size`, or shard it"


class OutOfMemory(Check):
    urgency = 9

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._executables: weakref.WeakKeyDictionary[Function, weakref.ref[Any] | None]
        self._executables = weakref.WeakKeyDictionary()
        self._latest: dict[int, weakref.ref[Function]] = {}
        """By thread, the one that is about to be compiled."""

    def start(self) -> None:
        compilations.install(self._note_compilation)

    def on_function(self, function: Function) -> None:
        if not guard.thread.ours:
            self._executables[function] = None
            self._latest[threading.get_ident()] = weakref.ref(function)

    def _note_compilation(self, compilation: compilations.Compilation) -> None:
        latest = self._latest.pop(threading.get_ident(), None)
        if function := latest and latest():
            self._executables[function] = weakref.ref(compilation.executable)

    def on_error(self, error: BaseException) -> None:
        if not isinstance(error, RuntimeError | ValueError) or not is_exhaustion(error):
            return
        frames = traceback.walk_tb(error.__traceback__)
        mine = [
            (f.f_code.co_filename, n) for f, n in frames if self._users_file(f.f_code.co_filename)
        ]
        if not mine:
            return
        raised = self.project.display(mine[-1][0]), mine[-1][1]
        failed = self.context.compilations.failed_call(error)
        asked = re.search(r"(\d+) bytes", str(error))
        with isolation.ours():
            self.report(self._explain(raised, failed, int(asked[1]) if asked else 0))

    def _explain(self, raised: Line, failed: Moment | None, asked: int) -> Finding:
        function, need = self._suspect(failed, asked)
        live, live_note = _live_arrays()
        if function is None or need < asked or need < live / 10:
            amount = f" for {spell_bytes(asked)} more" * bool(asked)
            message = f"the device has no room{amount}: {live_note}"
            advice = "look for arrays that pile up, as in a list that grows with each step"
            return Finding(self.code, "error", Span(*raised), message, help=advice, moment=failed)
        executable = self._executable(function)
        held = (
            self._compiled(function, executable, raised)
            if executable
            else self._estimated(function, raised)
        )
        (line, (first, *_)), *others = holders.by_line(held, function.jaxpr).items()
        total = sum(each.shape.bytes for each in held if each.line == line)
        subject = f"`{function.name}`" if function.is_named else "this call"
        notes = (
            []
            if executable
            else ["XLA could not compile it, so these sizes are reckoned from its equations"]
        )
        return Finding(
            self.code,
            "error",
            Span(*line),
            f"{subject} needs {spell_bytes(need)}, and this line holds the most: {first.spell()}",
            label=f"holds {spell_bytes(total)}",
            notes=(*notes, *[live_note] * (live > need / 10)),
            help=_HELP.get(first.use, _ANY_HELP),
            moment=failed,
            related=tuple(
                Related(Span(*place), f"holds {found[0].spell()}")
                for place, found in others[:_NEXT_FEW]
                if found[0].bytes > first.bytes / 1000
            ),
        )

    def _suspect(self, failed: Moment | None, asked: int) -> tuple[Function | None, int]:
        """An allocation may fail after its call has returned. It was then that of the neediest."""
        functions = list(self._executables)
        named = [each for each in functions if failed and each.name == failed.function]
        compiled = [each for each in functions if self._executable(each)]
        needs = {f: self._need(f) for f in named or dict.fromkeys([*compiled, *functions[-1:]])}
        # A needier one may have failed before, and the program have caught that.
        exact = {f: need for f, need in needs.items() if asked and asked in self._allocations(f)}
        return max((exact or needs).items(), key=lambda item: item[1], default=(None, 0))

    def _allocations(self, function: Function) -> tuple[int, ...]:
        sizes = (executable := self._executable(function)) and executable.memory_analysis()
        return (sizes.temp_size_in_bytes, sizes.output_size_in_bytes) if sizes else ()

    def _need(self, function: Function) -> int:
        if executable := self._executable(function):
            return holders.needed_bytes(executable)
        held = self._estimated(function, ("", 0))
        return function.total_in_bytes + sum(each.shape.bytes for each in held) if held else 0

    def _executable(self, function: Function) -> Any:
        return (reference := self._executables.get(function)) and reference()

    def _compiled(self, function: Function, executable: Any, raised: Line) -> list[Held]:
        module, held = Module(executable.as_text(), self._users_file), []
        path, number = defined_at(jaxprs.opened(function.jaxpr)[0].debug_info)
        home = (file, number) if (file := self._users_file(path)) and number else raised
        for buffer in peaks.of_module(module, holders.needed_bytes(executable)):
            if buffer.use == "argument":
                held.append(
                    Held(home, buffer.shape, "argument", holders.argument_name(buffer.writer))
                )
                continue
            source = holders.source_of(buffer, module, lambda node: bool(node.instruction.lines))
            line = source.instruction.lines[0] if source else home
            held.append(Held(line, buffer.shape, holders.use_of(buffer, source, module)))
        return held

    def _estimated(self, function: Function, raised: Line) -> list[Held]:
        with contextlib.suppress(CannotExamine), precision_of(function):
            buffers = estimates.of_program(function.program)
            spans = (user_span(buffer.writer.place, self.project) for buffer in buffers)
            lines = ((span.file, span.line) if span else raised for span in spans)
            return [Held(line, each.shape, each.use) for line, each in zip(lines, buffers)]
        return []

    def _users_file(self, path: str) -> str | None:
        return self.project.display(path) if self.project.owner(path) == "user" else None


def _live_arrays() -> tuple[int, str]:
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for array in jax.live_arrays():
        # The result of the call that failed has a size, and no memory.
        with contextlib.suppress(Exception):
            array.block_until_ready()
            sizes[kind := spell_type(array.dtype.name, array.shape)] += array.nbytes
            counts[kind] += 1
    total = sum(sizes.values())
    most = "".join(f", most of it as {counts[kind]:,} × {kind}" for kind, _ in sizes.most_common(1))
    return total, f"the program's arrays take {spell_bytes(total)}{most}"
