"""What a check is. To add one, put a file beside this one; nothing else need list it.

The file's docstring begins with the code of its findings and a title, as in
"`big-cast`: A large value is cast to float16." The file defines a subclass of `Check`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxscope.engine.checks.compilations import Compilations
from jaxscope.engine.checks.wording import warning_at
from jaxscope.engine.history.examined import Examined, OtherCalls
from jaxscope.engine.ir.program import Op, Program
from jaxscope.engine.jax_internals.core import Jaxpr
from jaxscope.engine.nans.origins import CallInfo
from jaxscope.engine.project import Project
from jaxscope.engine.watch.findings import Follows
from jaxscope.engine.watch.records import Function, Sample
from jaxscope.model.codes import of_checks
from jaxscope.model.findings import Finding, Span
from jaxscope.source.functions import parse
from jaxscope.source.roles import function_of


@dataclass(frozen=True)
class Context:
    """What a check is given of the run."""

    project: Project
    compilations: Compilations
    is_thorough: Callable[[], bool]
    """Whether the user has asked for the costlier checks, with `--trace-twice`."""
    is_replay: bool
    """One saved call is made, which must speak for the run that it came from."""
    report: Callable[[Finding, int, Sample | None], None]
    """Takes a finding, its place among those of its code, and a call to save for replay."""
    withdraw: Callable[[Finding], None]


kinds: list[type["Check"]] = []


class Check:
    """Override what you need. A method that raises costs the user one warning, and no more."""

    code: str
    """From the file's docstring."""
    feature: str = ""
    """Completes "... failed". By default it names the code."""
    urgency = 0
    """Among findings of one severity, those of the more urgent check are listed first."""
    follows: Follows = None
    """The errors under which its findings are listed, as a part of their story."""

    def __init_subclass__(cls) -> None:
        name = cls.__module__.removesuffix(".check").rpartition(".")[2]
        if name not in of_checks():
            raise ValueError('its docstring must begin as in "`big-cast`: A title."')
        cls.code = of_checks()[name][0]
        kinds.append(cls)

    def __init__(self, context: Context) -> None:
        self.context, self.project = context, context.project
        self.feature = self.feature or f"the `{self.code}` check"

    # A check of values overrides these three. They see the sampled calls, on the examiner's thread.

    def applies_to(self, op: Op) -> bool:
        """Asked of each op that has no bodies, and of each `while_loop`, with calls inlined."""
        return False

    def measure(self, op: Op, inputs: list[jax.Array], outputs: list[jax.Array]) -> ArrayLike:
        """One number, compiled with the call's statistics. Arrays may be empty, or hold NaNs."""
        return 1

    def on_reading(self, op: Op, reading: float, call: CallInfo) -> None:
        """`reading` is the largest that `measure` gave in this call, if the op ran at all."""

    # One that needs more than an op at a time overrides these.

    def ops_in(self, program: Program) -> Iterable[Op]:
        """Those to `measure`."""
        return filter(self.applies_to, program.walk())

    def on_program(self, sample: Sample) -> None:
        """Once for each compiled function. If it is too slow to examine, there are no arguments."""

    def on_sample(self, examined: Examined, readings: Mapping[Op, float]) -> None:
        """Samples come in no fixed order."""
        for op, reading in readings.items():
            self.on_reading(op, reading, examined.sample.info)

    def conclude(self, others: OtherCalls) -> None:
        """There will be no more samples, at least until the next test or cell."""

    # A check of what Python does overrides these.

    def on_trace(self, function: FunctionType, jaxpr: Jaxpr) -> None:
        """`jit` has traced one of the user's functions, outside any other. The program waits."""

    def start(self) -> None:
        """JAX has been imported. For more than `on_trace`, this is the time to `entries.listen`."""

    def on_function(self, function: Function) -> None:
        """A compiled function is about to be called for the first time. The program waits."""

    def on_error(self, error: BaseException) -> None:
        """The program, or a test or a cell of it, has ended in this error."""

    def poll(self, is_last: bool) -> None:
        """Put what was noticed in words. It runs now and then on the examiner's thread."""

    def restart(self) -> None:
        """What comes next is a program of its own, such as the next test."""

    def report(self, finding: Finding, place: int = 0, sample: Sample | None = None) -> None:
        """Any thread may call it, but only the examiner's with a `sample`."""
        self.context.report(finding, place, sample)

    def warn_at_function(self, function: FunctionType, message: str, **fields: Any) -> None:
        """Report a warning on its `def`."""
        file = self.project.display(function.__code__.co_filename)
        found = function_of(parse(self.project.text(file)), function.__code__)
        span = Span(file, found.node.lineno if found else function.__code__.co_firstlineno)
        self.report(Finding(self.code, "warning", span, message, **fields))

    def warn_at(self, op: Op, call: CallInfo, message: str, **fields: Any) -> None:
        """Report a warning on the user's line behind `op`. `fields` are those of `Finding`."""
        if finding := warning_at(self.code, op, call, self.project, message, **fields):
            self.report(finding, call.serial)
