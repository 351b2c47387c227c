"""Where the gradient stops, for the nodes that are differentiated and that no cotangent reaches."""

from collections.abc import Collection, Sequence

from jaxscope.engine.gradients import cuts, zeros
from jaxscope.engine.graph.outline import Outline
from jaxscope.engine.ir.flow import Flow, maker
from jaxscope.engine.ir.program import Atom, Program
from jaxscope.model.findings import Related


def stops_of(
    program: Program, inputs: Sequence[Atom], unreached: Collection[Atom], outline: Outline
) -> dict[Atom, Related]:
    """What leads only to another result, as a metric does, has no stop."""
    if not unreached:
        return {}
    flow = Flow(program)
    # A region's inputs were made in the call around it.
    outside = {op for op in map(maker, program.inputs) if op}
    ends = zeros.stops(flow, program.outputs, outside)
    found = {
        atom: Related(outline.span_of(ends[atom].place), zeros.spell_stop(ends[atom]))
        for atom in unreached
        if atom in ends
    }
    feeds = flow.backward(program.outputs, within=outside)
    for atom in (x for x in inputs if x in unreached and x not in feeds):
        # It is a copy of what the call differentiates, which the function may have read instead.
        original = op.inputs[:1] if (op := maker(atom)) and op.name == "copy" else []
        readers = (user for user, x in flow.users_of(original) if cuts.has_derivative(user, x))
        if reader := next((op for op in readers if not feeds.keys().isdisjoint(op.outputs)), None):
            found[atom] = Related(outline.span_of(reader.place), zeros.CLOSURE)
        elif node := outline.node_of(atom):
            found[atom] = Related(node.span, zeros.UNUSED)
    return found
