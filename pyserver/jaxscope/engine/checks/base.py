"""What a check is. To add one, put a file beside this one; nothing else need list it.

The file's docstring begins with the code of its findings and a title, as in
"`big-cast`: A large value is cast to float16." The file defines a subclass of `Check`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxscope.engine.checks.compilations import Compilations
from jaxscope.engine.ir.places import locate, phase_of, stack_of
from jaxscope.engine.ir.program import Op
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.taps.labels import layer_at
from jaxscope.engine.watch.records import Function
from jaxscope.model.findings import Finding, Moment


@dataclass(frozen=True)
class Context:
    """What a check is given of the run."""

    project: Project
    compilations: Compilations
    is_thorough: Callable[[], bool]
    """Whether the user has asked for the costlier checks, with `--trace-twice`."""
    report: Callable[[Finding, int], None]
    """Takes a finding, and its place among those of its code. Any thread may call it."""
    withdraw: Callable[[Finding], None]


class Check:
    """Override what you need. A method that raises costs the user one warning, and no more."""

    code: str
    feature: str = ""
    """Completes "... failed". By default it names the code."""
    urgency = 0
    """Among findings of one severity, those of the more urgent check are listed first."""

    def __init__(self, context: Context) -> None:
        self.context, self.project = context, context.project
        self.feature = self.feature or f"the `{self.code}` check"

    # A check of values overrides these three. They see the sampled calls, on the examiner's thread.

    def applies_to(self, op: Op) -> bool:
        """Asked of each op that has no bodies, and of each `while_loop`, with calls inlined."""
        return False

    def measure(self, op: Op, inputs: list[jax.Array], outputs: list[jax.Array]) -> ArrayLike:
        """One number. It is traced, and compiled with the statistics of the call."""
        return 1

    def on_reading(self, op: Op, reading: float, call: CallInfo) -> None:
        """`reading` is the largest that `measure` gave in this call, if the op ran at all."""

    # A check of what Python does overrides these.

    def start(self) -> None:
        """JAX has been imported. This is the time for `entries.listen`."""

    def on_function(self, function: Function) -> None:
        """A compiled function is about to be called for the first time. The program waits."""

    def on_error(self, error: BaseException) -> None:
        """The program, or a test or a cell of it, has ended in this error."""

    def poll(self, is_last: bool) -> None:
        """Put what was noticed in words. It runs now and then on the examiner's thread."""

    def restart(self) -> None:
        """What comes next is a program of its own, such as the next test."""

    def report(self, finding: Finding, place: int = 0) -> None:
        self.context.report(finding, place)

    def warn_at(self, op: Op, call: CallInfo, message: str, **fields: Any) -> None:
        """Report a warning on the user's line behind `op`. `fields` are those of `Finding`."""
        if span := locate(op.place, call.caller, self.project).span:
            finding = Finding(
                self.code,
                "warning",
                span,
                message,
                pass_=phase_of(call.stack + op.place.full_stack, op.name).pass_,
                operation=op.name,
                moment=Moment(call.function, call.number, layer=layer_at(op.place, call.caller)),
                stack=stack_of(op.place, call.caller, self.project),
                **fields,
            )
            self.report(finding, call.serial)
