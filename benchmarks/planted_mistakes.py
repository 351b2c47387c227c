"""How many planted mistakes of shape are underlined. See `docs/explorer.md`.

python benchmarks/planted_mistakes.py [--seed N] [--count N] [--unchanged] [FILE ...]

The programs are the examples and those of the tests, or else the files that are named. A mistake
counts if the program, really run, dies inside JAX. It is found if the line that it dies on is
underlined. It needs `fork`, so that JAX is imported only once.
"""

import argparse
import ast
import asyncio
import multiprocessing
import os
import random
import runpy
import sys
import textwrap
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import jax

from editor import Editor, cold_server, project
from jaxscope.source.functions import last_name
from jaxscope.source.owners import owner_of

ROOT = Path(__file__).parents[1]
PRELUDE = "import jax, jax.numpy as jnp, numpy as np; from jax import lax\n"
SECONDS = 15


def programs() -> Iterator[tuple[str, str]]:
    yield from ((path.name, path.read_text()) for path in sorted(ROOT.glob("examples/*.py")))
    for path in sorted(ROOT.glob("tests/engine/test_*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            is_plain = isinstance(node, ast.Call) and last_name(node.func) == "check"
            match getattr(node, "args", None) if is_plain else None:
                case [_, ast.Constant(str(text))] if "trace-error" not in text:
                    yield (
                        f"{path.name}:{getattr(node, 'lineno', 0)}",
                        PRELUDE + textwrap.dedent(text),
                    )


def rewrites(node: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """Slips of the kind that people make, each as a part of the node and what replaces it."""
    match node:
        case ast.BinOp(left, ast.MatMult(), right):
            yield node, f"(({ast.unparse(right)}) @ ({ast.unparse(left)}))"
            yield right, f"({ast.unparse(right)}).T"
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), ast.Name() | ast.Subscript()):
            yield left, f"({ast.unparse(left)})[1:]"
        case ast.Attribute(value, "T"):
            yield node, ast.unparse(value)
        case ast.Subscript(value, ast.Tuple(parts), ast.Load()):
            if any(getattr(part, "value", 0) is None for part in parts):
                yield node, ast.unparse(value)
        case ast.keyword("axis", value):
            yield value, f"({ast.unparse(value)}) + 1"
        case ast.keyword("keepdims", value):
            yield value, "False"
        case ast.Call(callee, arguments):
            name = last_name(callee)
            for shape in arguments if name in _TAKE_SHAPES else ():
                for size in shape.elts if isinstance(shape, ast.Tuple) else [shape]:
                    if isinstance(size, ast.Constant) or last_name(size).isupper():
                        yield size, f"({ast.unparse(size)} + 1)"
            if isinstance(callee, ast.Name) and all(isinstance(a, ast.Name) for a in arguments[:2]):
                swapped = ast.Call(callee, [*arguments[1::-1], *arguments[2:]], node.keywords)
                yield from [(node, ast.unparse(swapped))] * (len(arguments) > 1)


_TAKE_SHAPES = {"ones", "zeros", "full", "normal", "uniform", "reshape", "arange", "eye", "split"}


def mutants(text: str) -> list[str]:
    lines, found = [line.encode() for line in text.split("\n")], []
    for part, new in (pair for node in ast.walk(ast.parse(text)) for pair in rewrites(node)):
        if part.lineno == part.end_lineno:
            row, line = part.lineno - 1, lines[part.lineno - 1]
            changed = line[: part.col_offset] + new.encode() + line[part.end_col_offset :]
            found.append(b"\n".join([*lines[:row], changed, *lines[row + 1 :]]).decode())
    return found


def run(path: Path, answer: Connection) -> None:
    os.chdir(path.parent)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    sys.argv = [path.name]
    jax.config.update("jax_traceback_filtering", "off")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = max(n for n, frame in enumerate(frames) if frame.filename == str(path))
        is_in_jax = any(owner_of(frame.filename) == "jax" for frame in frames[last:])
        if is_in_jax or type(error).__name__.endswith("ShapeError"):
            answer.send(frames[last].lineno)
    finally:
        os._exit(0)


def refused_on(path: Path) -> int | None:
    """The line on which JAX refuses the program, when it is really run."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run, args=(path, theirs))
    process.start()
    process.join(SECONDS)
    process.kill()
    return ours.recv() if ours.poll() else None


async def underlined(editor: Editor, path: Path) -> dict[int, str]:
    editor.open(path)
    errors = await editor.errors(path)
    editor.close(path)
    return {
        line + 1: e.message[:150]
        for e in errors
        for line in range(e.range.start.line, e.range.end.line + 1)
    }


async def main(options: argparse.Namespace) -> None:
    named = [(str(path), path.read_text()) for path in options.files] or list(programs())
    choice, alarms, found, refused = random.Random(options.seed), 0, 0, 0
    pools = [(name, text, each) for name, text in named if (each := mutants(text))]
    # The examples are longer, and more like what people write.
    weights = [len(each) for _, _, each in pools]
    with project() as root:
        async with cold_server(root) as editor:
            for number, (name, text) in enumerate(named if options.unchanged else ()):
                (path := root / f"unchanged{number}.py").write_text(text)
                if (lines := await underlined(editor, path)) and refused_on(path) not in lines:
                    alarms += 1
                    print(f"false alarm in {name}: {lines}")
            for number, (name, text, each) in enumerate(
                choice.choices(pools, weights, k=options.count)
            ):
                if not each:
                    continue
                (path := root / f"mutant{number}.py").write_text(
                    new := each.pop(choice.randrange(len(each)))
                )
                line, lines = refused_on(path), await underlined(editor, path)
                refused, found = refused + bool(line), found + (line in lines)
                if line not in lines and (line or lines):
                    planted = set(new.split("\n")) - set(text.split("\n"))
                    print(f"{name}: {planted} is refused on {line}, and underlined on {lines}")
    if options.unchanged:
        print(f"{alarms} of {len(named)} unchanged programs have an underline")
    print(f"{found} of {refused} refused mistakes are underlined ({found / max(refused, 1):.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=150, help="how many mistakes to plant")
    parser.add_argument("--unchanged", action="store_true", help="also check each as it is")
    asyncio.run(main(parser.parse_args()))
