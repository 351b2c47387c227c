"""JAX's private API stays in one package, and every patch is in its registry."""

import ast
import functools
import json
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxscope.bundle import PACKAGE
from jaxscope.engine.jax_internals import inventory, jax_frames, patching
from programs import python

INTERNALS = PACKAGE / "engine/jax_internals"
PYTHONS_OWN = {"_getframe", "_replace", "_fields", "_make"}
PATCHING = "jaxscope.engine.jax_internals.patch"


@functools.cache
def sources():
    return {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


@functools.cache
def nodes_of(tree):
    kinds = ast.Import, ast.ImportFrom, ast.Attribute, ast.Call
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def imports(tree):
    """The line, the full name, and the name that it is bound to."""
    for node in nodes_of(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.Import):
                yield node.lineno, alias.name, alias.asname or alias.name.partition(".")[0]
            else:
                yield node.lineno, f"{node.module}.{alias.name}", alias.asname or alias.name


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def jax_names(tree):
    return {bound for _, name, bound in imports(tree) if name.split(".")[0] in ("jax", "jaxlib")}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in PYTHONS_OWN


def private_attributes(tree):
    """Those that it reads of other objects, and does not define itself."""
    nodes = [n for n in nodes_of(tree) if isinstance(n, ast.Attribute) and is_private(n.attr)]
    own = {n.attr for n in nodes if getattr(n.value, "id", None) in ("self", "cls")}
    return [node for node in nodes if node.attr not in own]


def assignments_to_jax(tree):
    names = jax_names(tree)
    for node in nodes_of(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            changed = node
        elif isinstance(node, ast.Call) and root_of(node.func) in ("setattr", "delattr"):
            changed = node.args[0]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith("def_"):
            changed = node.func
        else:
            continue
        if root_of(changed) in names:
            yield node.lineno


@functools.cache
def private_to_jax():
    trees = (tree for path, tree in sources().items() if path.parent == INTERNALS)
    return {node.attr for tree in trees for node in private_attributes(tree)}


def trespasses(tree):
    """The lines that would belong in `jax_internals`."""
    known = private_to_jax()
    lines = set(assignments_to_jax(tree))
    for line, name, _ in imports(tree):
        is_hidden = name.startswith("jax.") and any(map(is_private, name.split(".")))
        if is_hidden or name.startswith(("jaxlib", "jax.interpreters", PATCHING)):
            lines.add(line)
    names = jax_names(tree)
    lines |= {n.lineno for n in private_attributes(tree) if n.attr in known or root_of(n) in names}
    return sorted(lines)


def test_no_other_module_uses_private_jax_or_patches_it():
    found = {
        str(path.relative_to(PACKAGE)): lines
        for path, tree in sources().items()
        if path.parent != INTERNALS and (lines := trespasses(tree))
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "from jax._src import core",
        "from jax import _src",
        "import jaxlib.xla_client",
        "import jax; jax._src.core",
        "import jax; jax.jit = None",
        "from jax import lax; setattr(lax, 'scan', None)",
        "from jax import lax; lax.sin_p.def_impl(None)",
        "tracer._trace",
        "from jaxscope.engine.jax_internals import patches",
    ],
)
def test_a_trespass_is_noticed(source):
    assert trespasses(ast.parse(source)) == [1]


def test_the_package_itself_patches_only_through_the_registry():
    for path, tree in sources().items():
        if path.parent == INTERNALS:
            assert list(assignments_to_jax(tree)) == [], path
            calls = [n for n in nodes_of(tree) if isinstance(n, ast.Call)]
            makes_patches = any(getattr(n.func, "id", None) == "Patch" for n in calls)
            assert makes_patches == (path.name == "patches.py"), path


# What source cannot show, such as an assignment through another name, shows in the running JAX.
CHANGED_BY_INSTALLING = """
import json, pathlib, sys
import jax, jax.numpy as jnp, numpyro.distributions, numpyro.infer
from jax._src import core
from jaxscope.engine.jax_internals import collectives, inventory, jax_debug, patches
from jaxscope.engine.session.session import Session
from jaxscope.engine.stops import gradient_stops, lane_guards, origins

def functions():
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in ("jax", "jaxlib")]
    values = [value for module in modules for value in vars(module).values()]
    owners = [*modules, *(v for v in values if issubclass(type(v), (type, core.Primitive)))]
    tables = [(o, vars(o)) for o in owners] + [(v, v) for v in values if type(v) is dict]
    return {
        (id(owner), name): value
        for owner, table in tables
        for name, value in list(table.items())
        if isinstance(name, (str, core.Primitive)) and (callable(value) or type(value) is property)
    }

def is_listed(owner, name):
    for patch in filter(lambda patch: patch.exists(), patches.ALL):
        place, attribute = patch._place()
        heirs = place.__subclasses__() if isinstance(place, type) else ()
        if id(patch.current()) == owner or (attribute == name and owner in map(id, (place, *heirs))):
            return True
    return False

missing = inventory.missing()
before = functions()
gradient_stops.install(), lane_guards.install(), collectives.install()
jax_debug.locate_prints(print), jax_debug.replace_breakpoint(lambda stock: lambda: None)
Session(pathlib.Path.cwd(), ["test"], None).start()
origins.follow_callbacks_staged_by(functions)
changed = [key for key, value in functions().items() if before.get(key, value) is not value]
unlisted = [str(name) for owner, name in changed if not is_listed(owner, name)]
print(json.dumps({"missing": missing, "changed": len(changed), "unlisted": unlisted}))
"""


def test_every_target_is_there_and_nothing_else_changes(tmp_path):
    process = python(tmp_path, "-c", CHANGED_BY_INSTALLING)
    assert (process.returncode, process.stderr) == (0, "")
    found = json.loads(process.stdout)
    assert (found["missing"], found["unlisted"]) == ([], [])
    assert found["changed"] > 50


@pytest.fixture
def library(monkeypatch):
    """A module to patch, and a registry that forgets the test's patches."""
    module = types.ModuleType("made_up")
    module.run = lambda: "run"
    monkeypatch.setitem(sys.modules, "made_up", module)
    monkeypatch.setattr(patching, "REGISTRY", [])
    return module


def patch(target, **versions):
    return patching.Patch(target, "why", "a feature", "nothing", **versions)


def labelling(label):
    return lambda function: lambda: f"{label}({function()})"


def test_patches_nest_as_they_are_listed(library):
    inner, outer = patch("made_up:run"), patch("made_up:run")
    outer.apply(labelling("outer"))
    inner.apply(labelling("inner"))
    assert library.run() == "outer(inner(run))"
    with inner.applied(labelling("brief")):
        assert library.run() == "brief(outer(inner(run)))"
    inner.remove()
    assert library.run() == "outer(run)"


def test_the_programs_own_patch_stays(library):
    inner, outer = patch("made_up:run"), patch("made_up:run")
    outer.apply(labelling("outer"))
    library.run = labelling("theirs")(library.run)
    inner.apply(labelling("inner"))
    assert library.run() == "inner(theirs(outer(run)))"


def test_a_target_that_has_gone_is_named(library, monkeypatch):
    gone = patch("made_up:walk"), patch("made_up:crawl", until="0.5.0"), patch("moved|made_up:run")
    monkeypatch.setattr(inventory.patches, "ALL", gone)
    assert inventory.missing() == ["made_up:walk, which is patched for a feature"]


def test_frames_are_known_by_their_code():
    stacks = []

    def trace_to_jaxpr_dynamic(x):
        frame, codes = sys._getframe(), []
        while frame:
            codes.append(frame.f_code)
            frame = frame.f_back
        stacks.append(codes)
        return jnp.tanh(x) + 1

    def scan(x):
        return lax.cond(x > 0, trace_to_jaxpr_dynamic, lambda x: x, x)

    jax.make_jaxpr(jax.grad(scan))(1.0)
    (codes,) = stacks
    for functions in (jax_frames.STAGING, jax_frames.CONTROL_FLOW, jax_frames.DIFFERENTIATION):
        found = [code for code in codes if code in functions]
        assert found and all(map(jax_frames.is_jax_code, found))
    loops = {code.co_name.lstrip("_") for code in codes if code in jax_frames.CONTROL_FLOW}
    assert loops == {"cond"}

    eqn = jax.make_jaxpr(trace_to_jaxpr_dynamic)(1.0).eqns[-1]
    assert trace_to_jaxpr_dynamic.__code__ in dict(jax_frames.lines_of(eqn))
