"""For how many functions and modules a hover has a jaxpr, in files that never ran.

python benchmarks/hover_coverage.py [-v] [LIBRARY ...]

The files are copied into a workspace, so that they count as the user's. See `docs/hover.md`.
"""

import asyncio
import importlib.util
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from editor import cold_server, project
from jaxscope.source.functions import Function, Module, parse

LIBRARIES = {
    "optax": ("losses/*.py", "projections/*.py"),
    "flax": (
        *(f"linen/{name}.py" for name in ("attention", "pooling", "linear", "normalization")),
        *(f"nnx/nn/{name}.py" for name in ("attention", "linear", "normalization", "stochastic")),
    ),
    "equinox": ("nn/*.py",),
    "numpyro": ("distributions/util.py",),
}
COMPUTE_NOTHING = {
    *("MaxFun", "PromoteDtypeFn"),  # protocols
    *(
        "make_fenchel_young_loss",
        "validate_sample",
        "lazy_property",
        "named_scope",
    ),  # give functions
    *("canonicalize_axes", "canonicalize_padding", "assert_one_of", "all_sequences", "Shared"),
    *("is_identically_zero", "is_identically_one", "is_prng_key"),
    *("inference_mode", "delete_init_state", "make_with_state"),
}
"""The rest of them only look at Python objects, or rearrange a pytree."""


def counted(module: Module) -> Iterator[Function]:
    """Public functions, and the `__call__` of public classes, but for overloads and stubs."""
    for function in module.functions:
        names = function.qualified_name.split(".")
        is_entry = len(names) == 1 or (function.is_method and names[1:] == ["__call__"])
        is_stub = {"overload", "abstractmethod"} & set(function.decorators)
        if is_entry and not (is_stub or names[0].startswith("_") or names[0] in COMPUTE_NOTHING):
            yield function


def copy(file: Path, package: Path, root: Path) -> Path:
    parts = (package.name, *file.relative_to(package).parts)

    def absolute(match: re.Match[str]) -> str:
        return f"from {'.'.join(filter(None, (*parts[: -len(match[1])], match[2])))} import"

    path = root / "_".join(parts)
    path.write_text(re.sub(r"from (\.+)([\w.]*) import", absolute, file.read_text()))
    return path


async def sweep(library: str, is_verbose: bool) -> None:
    spec = importlib.util.find_spec(library)
    assert spec and spec.origin, f"{library} is not installed"
    package = Path(spec.origin).parent
    files = [
        f for p in LIBRARIES[library] for f in sorted(package.glob(p)) if "_test" not in f.name
    ]
    start, missed, count = time.perf_counter(), [], 0
    with project() as root:
        async with cold_server(root) as editor:
            for path in (copy(file, package, root) for file in files):
                editor.open(path)
                for function in counted(parse(path.read_text())):
                    count += 1
                    hover = await editor.hover(path, function.node.lineno, function.node.col_offset)
                    if "```jaxpr" not in hover:
                        missed.append(function.qualified_name.removesuffix(".__call__"))
                        if is_verbose:
                            print(f"{path.name}: {missed[-1]}: {hover.partition('To give it')[0]}")
                editor.close(path)
    shown, taken = count - len(missed), time.perf_counter() - start
    print(f"{library:8} {shown} of {count} ({shown / count:.0%}) in {taken:.1f} s")
    print(f"         missed: {', '.join(missed) or 'none'}")


if __name__ == "__main__":
    for name in [word for word in sys.argv[1:] if word != "-v"] or LIBRARIES:
        asyncio.run(sweep(name, "-v" in sys.argv))
