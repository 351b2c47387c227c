"""`jaxscope doctor`."""

import argparse
import importlib.util
import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxscope import __version__, bundle, workers
from jaxscope.model.versions import OLDEST_JAX

# Each line that ends in a name is one of the things that jaxscope assumes of JAX's internals.
_PROGRAM = """\
import json, pathlib, jax, jax.experimental, jax.numpy as jnp
from jaxscope.engine.jax_internals import inventory
found = {"patches": len(inventory.expected()), "missing": inventory.missing()}
pathlib.Path("inventory.json").write_text(json.dumps(found))
@jax.jit
def plain(x):
    return jnp.log1p(x)  # fast path
[float(plain(x)) for x in (0.0, 0.0, -9.0)]
@jax.jit
def fast(x):
    return jnp.log(jnp.var(x) - x[0])  # replaced hook
for first in (0.0, 0.0, 9.0):
    float(fast(jnp.array([first, 8.0])))
float(jnp.sqrt(jnp.array(-1.0)))  # eager
def backward(x):
    return jnp.sqrt(x).sum()  # backward
str(jax.jit(jax.grad(backward))(jnp.zeros(2)))
def unjitted(x):
    ratio = x / 0.0  # eager backward
    return jnp.where(True, 1.0, ratio / 2.0)
str(jax.grad(unjitted)(1.0))
def replica(x):
    return jnp.arctanh(x)  # pmap
mapped = jax.pmap(replica)
[str(mapped(jnp.full(1, x))) for x in (0.0, 0.0, 2.0)]
def step(carry, x):
    return carry, jnp.log(x)  # loop
str(jax.vmap(lambda xs: jax.lax.scan(step, 0.0, xs))(jnp.array([[1.0, 1.0], [1.0, -1.0]])))
def healthy(x):
    twice = 2 * x  # taps
    return twice * twice
jax.jit(jax.grad(healthy))(3.0)
assert "jaxscope" not in str(jax.make_jaxpr(healthy)(3.0))
def early(x):
    return jnp.arccos(x)  # ahead of time
str(jax.jit(early).lower(2.0).compile()(2.0))
def hosted(x):
    jax.debug.callback(str, jnp.arcsin(x))  # callback
    return jnp.log2(jax.pure_callback(abs, x, x) - 9)  # recorded
str(jax.jit(hosted)(2.0))
def mutate(cell):
    cell[...] = jnp.log10(cell[...])  # ref
cell = (getattr(jax, "new_ref", None) or jax.experimental.mutable_array)(jnp.array(0.5))
[jax.jit(mutate)(cell) for _ in range(2)], str(cell[...])
for n in range(4):
    jax.jit(lambda x, n: abs(x), static_argnums=1)(1.0, n)  # entries
key = jax.random.key(0)
drawn = jax.jit(jax.random.bits)(key)
drawn = jax.random.split(key)  # keys
def frozen(x):
    return x * rate  # frozen
for rate in (1.0, 2.0):
    jax.jit(frozen)(1.0)
"""

Report = dict[str, Any]


def _at(name: str, items: list[Report]) -> Report:
    line = next(n for n, text in enumerate(_PROGRAM.split("\n"), 1) if text.endswith(f"# {name}"))
    return {item["line"]: item for item in reversed(items)}[line]


_CHECKS: dict[str, Callable[[Report], bool]] = {
    "compiled calls": lambda r: all(
        _at(name, r["findings"])["moment"]["call"] == 3 for name in ("fast path", "replaced hook")
    ),
    "eager operations": lambda r: _at("eager", r["findings"])["operation"] == "sqrt",
    "ahead-of-time executables": lambda r: _at("ahead of time", r["findings"])["code"] == "nan",
    "the backward pass": lambda r: _at("backward", r["findings"])["pass"] == "backward",
    "eager gradients": lambda r: _at("eager backward", r["findings"])["pass"] == "backward",
    "pmap": lambda r: _at("pmap", r["findings"])["moment"]["call"] == 3,
    "loop iterations": lambda r: _at("loop", r["findings"])["moment"]["iterations"] == [1],
    "vmap lanes": lambda r: _at("loop", r["findings"])["moment"]["lanes"] == [1],
    "callbacks": lambda r: all(
        _at(n, r["findings"])["operation"] for n in ("callback", "recorded")
    ),
    "mutable arrays": lambda r: _at("ref", r["findings"])["moment"]["call"] == 2,
    "values and gradients": lambda r: _at("taps", r["values"])["grad"]["max"] == 12,
    "cache misses": lambda r: "4 times" in _at("entries", r["findings"])["message"],
    "PRNG keys": lambda r: _at("keys", r["findings"])["code"] == "key-reuse",
    "tracing twice": lambda r: (
        _at("frozen", r["findings"])["code"] == "impure"
        and any(note.startswith("traced now") for note in _at("frozen", r["findings"])["notes"])
    ),
}


def main(argv: list[str]) -> int:
    about = "Say which interpreter and JAX are used, and which features work with them."
    argparse.ArgumentParser(prog="jaxscope doctor", description=about).parse_args(argv)
    print(f"jaxscope {__version__} in {bundle.PACKAGE}")
    print(f"Python {platform.python_version()} at {sys.executable}")
    if importlib.util.find_spec("jax") is None:
        print("JAX is missing. Install it for this interpreter with `pip install jax`.")
        return 1
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "pyproject.toml").touch()
        (folder / "probe.py").write_text(_PROGRAM)
        ran = _jaxscope(folder, "run", "--trace-twice", "--json", "report.json", "probe.py")
        shown = _jaxscope(folder, "show", "probe.py:healthy", "--args", "1.0")
        report, inventory = _read(folder / "report.json"), _read(folder / "inventory.json")
    print(f"JAX {report.get('jax') or 'could not be imported'}")
    if inventory and not inventory["missing"]:
        print(f"All {inventory['patches']} targets of jaxscope's patches are there.")
    print()
    results = {f"finding {name}": False for name in inventory.get("missing", ())}
    results |= {name: _passes(check, report) for name, check in _CHECKS.items()}
    results["jaxprs stay as they were"] = ran.returncode == 0
    results["jaxpr on hover"] = "mul" in shown.stdout
    for name, library in (("language server", "pygls"), ("debugger", "debugpy")):
        results[f"{name} ({library})"] = bundle.is_bundled() or bool(
            importlib.util.find_spec(library)
        )
    for name, works in results.items():
        print(f"{'ok' if works else 'FAILED':8}{name}")
    if all(results.values()):
        return 0
    problems = [line for line in ran.stderr.splitlines() if line.startswith("jaxscope: warning")]
    print("", *problems, *(ran.stderr.splitlines()[-3:] if ran.returncode else ()), sep="\n")
    print(f"jaxscope needs JAX {OLDEST_JAX} or later. If yours is very new, upgrade jaxscope.")
    return 1


def _jaxscope(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = workers.cli_command(*arguments)
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


def _read(path: Path) -> Report:
    return json.loads(path.read_text()) if path.exists() else {}


def _passes(check: Callable[[Report], bool], report: Report) -> bool:
    try:
        return check(report)
    except (KeyError, TypeError):
        return False
