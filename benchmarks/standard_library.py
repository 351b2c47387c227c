"""Runs all that reads or cuts source over the standard library. See `docs/limits.md`.

python benchmarks/standard_library.py [--sample FILES] [--seed N] [FOLDER]
"""

import argparse
import ast
import gc
import inspect
import random
import sys
import sysconfig
import time
import tokenize
import traceback
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from jaxscope.engine.checks.impure.reordering import _Wrapper
from jaxscope.engine.checks.impure.statements import ParsedFile
from jaxscope.model.findings import Span
from jaxscope.source import calls, changes, fixes, reach, roles, stores, work
from jaxscope.source.definitions import definition_of
from jaxscope.source.functions import Function, Module, read_module
from jaxscope.source.sites import FileSites
from jaxscope.source.slicing import slice_body, without_nonlocal
from jaxscope.source.usage import usage_of

CAUSES = ("double-where", "norm-at-zero", "log-of-zero", "exp-overflow", "arccos-at-one")
FOLLOWED_PER_FILE = 3
"""Following calls and names reads the whole file for each function."""
SHARE_WITH_IMPORTS = 0.05
"""Of the files. Following imports reads up to 50 more."""

counts = Counter[str]()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=sysconfig.get_path("stdlib"))
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    gc.set_threshold(100_000)
    warnings.simplefilter("ignore")
    chance, start = random.Random(options.seed), time.process_time()
    found = options.folder.rglob("*.py")
    files = sorted(p for p in found if "site-packages" not in p.relative_to(options.folder).parts)
    for path in chance.sample(files, options.sample) if options.sample else files:
        began = time.process_time()
        try:
            check(path, chance)
        except Exception:
            counts["failures"] += 1
            print(f"{path}\n{traceback.format_exc(-2)}", flush=True)
        if (seconds := time.process_time() - began) > 5:
            print(f"{path} took {seconds:.0f} s", flush=True)
    tally = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    print(f"Python {sys.version.split()[0]}: {tally} in {time.process_time() - start:.0f} s")
    return int(counts["failures"] > 0)


def check(path: Path, chance: random.Random) -> None:
    try:
        whole = compile(path.read_bytes(), "file", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        counts["files that Python rejects"] += 1
        return
    module = read_module(path, {})
    counts.update(files=1, lines=len(module.lines))
    with tokenize.open(path) as file:
        assert module.text == file.read()
    check_sites(module, whole)
    check_slices(module, whole)
    check_fixes(module)
    check_reversal(module, whole, chance)
    check_readers(module, whole, chance)
    if chance.random() > SHARE_WITH_IMPORTS:
        path = path.parent / "nowhere" / path.name
    for function in chance.sample(module.functions, min(len(module.functions), FOLLOWED_PER_FILE)):
        follow(function, module, path)


def check_sites(module: Module, whole: CodeType) -> None:
    """Each variable's span holds its name."""
    sites = FileSites("file", module.text)
    for code in codes_in(whole):
        if function := sites.of(code):
            bound = {site for statement in function.statements.values() for site in statement.binds}
            for site in (*function.parameters, *bound):
                text = module.lines[site.span.line - 1][site.span.column :]
                assert unicodedata.normalize("NFKC", text).startswith(site.name), site
                counts["variables"] += 1


def check_slices(module: Module, whole: CodeType) -> None:
    """Whatever a trace may run alone compiles, and its functions keep their lines."""
    lines = {(code.co_name, code.co_firstlineno): lines_of(code) for code in codes_in(whole)}
    loops = [node for node in ast.walk(module.tree) if isinstance(node, ast.For | ast.While)]
    for owner in (module.tree, *(f.node for f in (*module.functions, *module.lambdas)), *loops):
        for statement in (s for s in slice_body(owner) if s.runnable and (s.binds or s.amends)):
            node = statement.node if owner is module.tree else without_nonlocal(statement.node)
            code = compile(ast.Module([node], []), "file", "exec", dont_inherit=True)
            counts["statements"] += 1
            for inner in codes_in(code):
                # The whole file has no code for a function in a branch that is never taken.
                expected = lines.get((inner.co_name, inner.co_firstlineno))
                if expected and inner.co_flags & inspect.CO_OPTIMIZED and inner.co_name[0] != "<":
                    assert lines_of(inner) == expected, (inner, lines_of(inner) ^ expected)
                    counts["functions"] += 1


def check_fixes(module: Module) -> None:
    """`math.sqrt` stands in for `jnp.sqrt`, by an import that moves no line."""
    lines = [*module.lines, "import jax, jax.numpy as math"]
    names = ("math.sqrt(", "math.log(", "math.exp(", "math.acos(", "jnp.sqrt(", "jnp.log(")
    suspects = [n for n, line in enumerate(lines, 1) if any(name in line for name in names)]
    for line in suspects[:FOLLOWED_PER_FILE]:
        if fix := fixes.suggest(CAUSES, "\n".join(lines), Span("file", line)):
            *insertions, edit = fix.edits
            first, last = edit.span.line, edit.span.end_line or 0
            before, after = (
                lines[first - 1][: edit.span.column],
                lines[last - 1][edit.span.end_column :],
            )
            fixed = [*lines[: first - 1], before + edit.text + after, *lines[last:]]
            for insertion in insertions:
                fixed.insert(insertion.span.line - 1, insertion.text)
            compile("\n".join(fixed), "file", "exec", dont_inherit=True)
            assert first < last or "\n" not in edit.text, edit
            counts["fixes"] += 1


def check_reversal(module: Module, whole: CodeType, chance: random.Random) -> None:
    """The one rewriter, which turns a loop over a set around, moves no line."""
    loops = [n.iter for n in ast.walk(module.tree) if isinstance(n, ast.For | ast.comprehension)]
    if loops:
        tree = _Wrapper(chance.choice(loops)).visit(ast.parse(module.text))
        changed = compile(ast.fix_missing_locations(tree), "file", "exec", dont_inherit=True)
        for before, after in zip(codes_in(whole), codes_in(changed), strict=True):
            # A constant that is looped over may have been folded, and lost its lines.
            assert before.co_firstlineno == after.co_firstlineno, before
            assert lines_of(before) <= lines_of(after), before
        counts["reversed loops"] += 1


def check_readers(module: Module, whole: CodeType, chance: random.Random) -> None:
    """A replay sees no change in a comment, and the checks for side effects do not raise."""
    assert not changes.compare({"file": module.text}, {"file": module.text + "\n#"}).changes
    list(stores.lasting_stores(module.text))
    file, codes = ParsedFile("file", module.text), list(codes_in(whole))
    for code in chance.sample(codes, min(len(codes), FOLLOWED_PER_FILE)):
        file.body_of(code)
        roles.role_of(module.text, code)


def follow(function: Function, module: Module, path: Path) -> None:
    """These have no answer to compare with, and must not raise."""
    module.chosen_arguments(function)
    calls.calls_of(module, function)
    calls.is_always_compiled(module, function)
    for parameter in function.positional[-1:]:
        usage_of(module, function, parameter)
    work.work_of(function)
    work.is_driver(function)
    reach.reaches_jax(function, module, path, path.parent, {})
    if call := next((n for n in ast.walk(function.node) if isinstance(n, ast.Call)), None):
        definition_of(call.func, module, path, path.parent, {})


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


def lines_of(code: CodeType) -> set[int]:
    return {line for _, _, line in code.co_lines() if line} - {code.co_firstlineno}


if __name__ == "__main__":
    sys.exit(main())
