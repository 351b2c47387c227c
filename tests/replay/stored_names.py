"""All that a stored capture may name of jaxscope's. Entries may be added, and never changed."""

import itertools
import pickle
import pickletools
import zipfile

from jaxscope.model.captures import CODE

CLOUDPICKLE = "jaxscope._cloudpickle"
"""Its names are cloudpickle's own, which that library keeps."""
PICKLES = "jaxscope.engine.capture.pickles"
PARAMETERS = {
    "Gap": ["reason"],
    "jit": ["function", "numbers", "names"],
    "_blank": ["kind"],
    "_compiled_call": ["function", "is_compiled", "tree", "leaves", "static"],
    "_device": ["platform", "number"],
    "_fill": ["function", "state"],
    "_function": ["code", "module"],
    "_member": ["module", "name", "depth"],
    "_set_attributes": ["value", "attributes"],
}


def check(path):
    """Gives the names of `PICKLES` that the capture has."""
    with zipfile.ZipFile(path) as archive:
        values = pickle.loads(archive.read(CODE))["values"] if CODE in archive.namelist() else []
    return {name for data in values if isinstance(data, bytes) for name in check_pickle(data)}


def check_pickle(data):
    """It is read, and not loaded. A name follows its module, for `pickle` and `_member` alike."""
    memo, pushed = [], []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name != "FRAME":
            pushed.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
    modules = {text for text in pushed if isinstance(text, str) and text.startswith("jaxscope.")}
    names = {name for module, name in itertools.pairwise(pushed) if module == PICKLES}
    assert modules <= {PICKLES, CLOUDPICKLE}
    assert names <= PARAMETERS.keys()
    return names
