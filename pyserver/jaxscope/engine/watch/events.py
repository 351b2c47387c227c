"""What the watcher tells its listeners. It knows none of them: `session/features.py` adds them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, ParamSpec

import jax

from jaxscope.engine.nans.origins import Birth
from jaxscope.engine.watch.records import Call, Function, Held, Slot, Value, Window
from jaxscope.engine.watch.resources import Vote
from jaxscope.engine.watch.roll_forward import RollForward
from jaxscope.model.findings import Finding

P = ParamSpec("P")


class Event(list[Callable[P, object]], Generic[P]):
    """Its listeners, which are called in order."""

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self:
            listener(*args, **kwargs)


CallEvent = Event[Call, list[Value], Sequence[jax.Array]]
"""A call, with its arguments and its results."""


@dataclass(frozen=True)
class Events:
    """Listeners are added and never replaced, so whoever emits an event may keep its list."""

    # On the program's threads, which wait for the listeners.

    new_function: Event[Function] = field(default_factory=Event)
    """A jaxpr is about to be compiled. A listener may add to the function's `on_call`."""
    call_recorded: CallEvent = field(default_factory=Event)
    """With the ledger's lock held, at every call that has a float result or a sink."""
    sample_due: CallEvent = field(default_factory=Event)
    """With the lock held, when the function's `calls_until_sample` is 1 or less."""
    joint_call: CallEvent = field(default_factory=Event)
    """With the lock free, at a call that spans processes."""
    call_returned: Event[Function, list[Value], Sequence[jax.Array]] = field(default_factory=Event)
    """With the lock free, at every call. A listener may wait for the checker."""
    between_calls: Event[[]] = field(default_factory=Event)
    """With the lock free, after the call that follows `Ledger.ask_to_wait`."""
    array_read: Event[jax.Array] = field(default_factory=Event)
    """The program has taken an array to the host."""
    nan_read: Event[Slot] = field(default_factory=Event)
    """The program has read a number that is NaN."""
    nan_in_callback: Event[bool] = field(default_factory=Event)
    """A callback with no results was handed a NaN. True if that was a single number."""
    uncaught_error: Event[Exception] = field(default_factory=Event)
    """The program, or a test or a cell of it, has ended in this error."""
    program_ended: Event[[]] = field(default_factory=Event)
    """Its last calls have yet to be checked."""
    can_afford_samples: list[Callable[[list[Call]], bool]] = field(default_factory=list)
    """Before the processes of a job meet: whether there is time to sample these calls."""

    # On the checker's thread, which frees what the ledger holds, and so must not be kept long.

    window_closed: Event[Window] = field(default_factory=Event)
    """Before its check, while its results still have their calls."""
    non_finite_found: Event[list[Slot]] = field(default_factory=Event)
    """The results of one window that are not finite."""
    examination_queued: Event[[]] = field(default_factory=Event)
    """A non-finite result is to be examined, while the program runs on."""
    alert_raised: Event[[]] = field(default_factory=Event)
    """A NaN has come out, whose origin is not yet known. Also on a callback's thread."""

    # On the examiner's thread, where a listener may compile and run calls.

    births_found: Event[RollForward, list[tuple[int, Finding]]] = field(default_factory=Event)
    """An examination, and its new findings with the serials of the calls that gave birth."""
    new_nan: Event[Birth, int, Finding, list[Held]] = field(default_factory=Event)
    """An examination's first new NaN: its birth, element and finding, and its call if held."""
    examination_ended: Event[list[Held]] = field(default_factory=Event)
    """With the calls that gave birth to new faults, if any."""
    faults_changed: Event[tuple[Finding, ...], Held | None] = field(default_factory=Event)
    """An examination has changed the findings. With the first fault comes its call."""
    joint_samples_due: Event[list[Call], Held | None, Vote, bool] = field(default_factory=Event)
    """A job's processes have met: calls to sample, the faulty one, and whether the job ends."""
    idle: list[Callable[[], bool]] = field(default_factory=list)
    """There is nothing to examine. A listener says whether it has news for the store."""
    settling: Event[bool] = field(default_factory=Event)
    """The faults are known, and a report follows. True if nothing is watched after it."""
    restart: Event[[]] = field(default_factory=Event)
    """What comes next is a program of its own, as the next test is."""

    # On any thread.

    changed: Event[[]] = field(default_factory=Event)
    """There is news for the store."""
    message: Event[str] = field(default_factory=Event)
    """A line for the user, while the program runs."""
