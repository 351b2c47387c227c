"""Print StableHLO and HLO as the views show them, as JSON, with the operations that they hold."""

import json

import jax
import jax.numpy as jnp
from print_jaxpr import varied

from jaxscope.source.listings import read_hlo, read_stablehlo


def operations(operation):
    yield operation.name
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from operations(inner.operation)


lowered = jax.jit(varied).lower(jnp.ones((3, 2)), jax.random.key(0))
hlo, instructions = read_hlo(lowered.compile().as_text(), lambda file: file)
names = set(operations(lowered.compiler_ir().operation))
listings = {
    "stablehlo": {
        "text": read_stablehlo(lowered.as_text(debug_info=True), lambda file: file).text,
        "operations": sorted(name for name in names if not name.startswith(("func.", "builtin."))),
    },
    "hlo": {"text": hlo.text, "operations": sorted({i.opcode for i in instructions})},
}
print(json.dumps(listings))
