"""Whose doing an op is: the user's, a library's, or a step inside one of JAX's routines."""

from collections.abc import Collection, Iterable

from jaxscope.engine.ir.flow import Flow
from jaxscope.engine.ir.places import locate, phase_of
from jaxscope.engine.ir.program import Atom, Op, is_integer
from jaxscope.engine.ir.stand_ins import ReadsTape
from jaxscope.engine.jax_internals.marks import Frame
from jaxscope.engine.project import Project


def is_forward(op: Op) -> bool:
    return phase_of(op.place.full_stack, op.name).pass_ == "forward"


def written_at(op: Op, project: Project) -> Frame | None:
    """The call, in the user's code or a library's, that asked JAX for it."""
    frames = op.place.all_frames()
    return next((f for f in frames if project.owner(f[0].co_filename) in ("user", "library")), None)


def is_asked_for(op: Op, functions: Collection[str | None], project: Project) -> bool:
    """Whether one of these functions of JAX's was called for it. None stands for an operator."""
    if any(isinstance(entry, ReadsTape) for entry in op.place.full_stack):
        return False
    return is_forward(op) and locate(op.place, None, project).called in (*functions, op.name)


def is_users_doing(op: Op, integers: Iterable[Atom], flow: Flow, project: Project) -> bool:
    """Inside a library, that takes integers which come from a variable of the user's."""
    if not locate(op.place, None, project).library:
        return True
    theirs = [each for each in flow.around[op] if locate(each.place, None, project).library]
    sources = flow.backward(integers, lambda _, atom: is_integer(atom.aval), theirs)
    return any(atom in flow.taps for atom in sources)
