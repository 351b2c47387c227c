"""`with jaxscope.watch() as run:`, in a program that plain Python runs."""

import json

import pytest

from programs import jaxscope, python

PROGRAM = """\
import json, random, sys
import jaxscope
was_light = not {"jax", "numpy", "jaxscope.engine", "jaxscope.hosts"} & set(sys.modules)
import jax, jax.numpy as jnp

traces, seen = [], {"was_light": was_light}

def note(name, findings):
    seen[name] = [[f.code, f.line, f.pass_, f.moment and f.moment.call, f.message] for f in findings]

@jax.jit
def early(x):
    traces.append(1)
    return jnp.log(x).sum()  # early

@jax.jit
@jax.grad
def early_gradient(x):
    return jnp.sqrt(x * x).sum()  # early gradient

@jax.jit
@jax.grad
def late_gradient(x):
    return jnp.sqrt(x * x).sum()  # late gradient

@jax.jit
@jax.grad
def steep(x):
    for _ in range(30):
        x = 3.0 * x  # steep
        x = x - jnp.floor(x)
    return 1.0 + x

def update(x):
    return jnp.sqrt(x - 1.5)  # donating
update = jax.jit(update, donate_argnums=0)

ones, zeros = jnp.ones(3), jnp.zeros(3)
for _ in range(2):
    early(ones), early_gradient(ones), jnp.arccos(ones), jax.grad(jnp.arcsin)(0.5)

with jaxscope.watch() as run:
    early(ones), early(ones)
    print(early(-ones))
    print(early_gradient(zeros))
    print(late_gradient(zeros))
    print(jnp.arccos(ones * 2))  # eager
    print(jax.grad(lambda x: jnp.arcsin(x))(1.0))  # eager gradient
note("first", run.findings)
seen["traces"], seen["text"], seen["file"] = len(traces), str(run), run.findings[0].file

print(jnp.log1p(-2 * ones))  # unwatched
state = update(update(ones * 100))

with jaxscope.watch() as run:
    print(early(ones))
note("clean", run.findings)

with jaxscope.watch() as outer:
    print(update(state), jnp.log2(-ones))  # before inner
    with jaxscope.watch() as inner:
        print(early(-ones))
        note("so far", inner.findings)
        held = jnp.sqrt(-ones)  # held
note("outer", outer.findings), note("inner", inner.findings)

state = update(ones * 2)
try:
    with jaxscope.watch() as run:
        print(update(state))
        raise KeyError("mine")
except KeyError:
    note("raised", run.findings)

with jaxscope.watch() as run:
    steep(0.3)
note("steep", run.findings)

def noisy(x):
    return x + random.random()  # noisy

for twice in (True, False):
    with jaxscope.watch(trace_twice=twice) as run:
        f = jax.jit(lambda x: noisy(x))
        f(ones), f(ones)
    note(f"twice {twice}", run.findings)

for misuse in (run.__enter__, lambda: jaxscope.watch().findings):
    try:
        misuse()
    except RuntimeError as error:
        seen.setdefault("errors", []).append(str(error))
json.dump(seen, open("seen.json", "w"))
"""


def line(comment):
    (number,) = [
        n for n, text in enumerate(PROGRAM.split("\n"), 1) if text.endswith(f"# {comment}")
    ]
    return number


def launch(folder, launcher, *arguments):
    (folder / "main.py").write_text(PROGRAM)
    (folder / "pyproject.toml").touch()
    process = launcher(folder, *arguments, "main.py")
    assert process.returncode == 0, process.stderr
    (stored,) = (folder / ".jaxscope/runs").glob("*.json")
    seen = json.loads((folder / "seen.json").read_text())
    return {**seen, "stderr": process.stderr, "stored": json.loads(stored.read_text())}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("api"), python)


def lines(findings):
    return {finding[1] for finding in findings}


def test_importing_jaxscope_loads_nothing_else(seen):
    assert seen["was_light"]


def test_functions_that_were_compiled_before_are_watched_and_not_traced_again(seen):
    found = {number: (pass_, call) for _, number, pass_, call, _ in seen["first"]}
    assert found == {
        line("early"): ("forward", 3),
        line("early gradient"): (None, 1),
        line("late gradient"): ("backward", 1),
        line("eager"): ("forward", 1),
        line("eager gradient"): ("backward", 1),
    }
    assert seen["traces"] == 1
    assert seen["text"].count("it was traced before watching began") == 1


def test_it_prints_nothing_and_gives_the_report_as_text(seen):
    # An examination that takes long, as on a busy machine, says how far it has come.
    assert [line for line in seen["stderr"].splitlines() if not line.endswith(" s so far)")] == []
    assert seen["file"] == "main.py"
    assert f"--> main.py:{line('early')}" in seen["text"]


def test_a_later_block_has_only_its_own_findings(seen):
    assert seen["clean"] == []


def test_blocks_nest(seen):
    assert lines(seen["so far"]) == {line("early")}
    assert lines(seen["inner"]) == {line("early"), line("held")}
    assert lines(seen["outer"]) == {line("before inner"), line("early"), line("held")}


def test_an_error_passes_through_and_state_from_outside_can_be_donated(seen):
    assert [finding[:4] for finding in seen["raised"]] == [["nan", line("donating"), "forward", 1]]


def test_the_size_of_gradients_is_checked(seen):
    assert [finding[:2] for finding in seen["steep"]] == [["blowup", line("steep")]]


def test_one_block_can_be_traced_twice(seen):
    assert [finding[:2] for finding in seen["twice True"]] == [["impure", line("noisy")]]
    assert seen["twice False"] == []


def test_misuse_names_the_next_step(seen):
    reused, unused = seen["errors"]
    assert "for each block" in reused
    assert "with jaxscope.watch() as run" in unused


def test_the_store_has_every_block_and_nothing_from_between(seen):
    stored = {finding["line"]: finding["count"] for finding in seen["stored"]["findings"]}
    assert stored[line("early")] == 2
    assert {line("steep"), line("donating")} <= stored.keys()
    assert line("unwatched") not in stored
    assert seen["stored"]["status"] == "finished"


def test_a_feature_that_failed_leaves_every_later_block_with_calls_unchecked(tmp_path):
    program = """
import jax.numpy as jnp, jaxscope
from jaxscope.engine import guard
for work in (lambda: guard.fail("counting", KeyError()), lambda: jnp.sin(1.0), lambda: None):
    with jaxscope.watch() as run:
        work()
    print([finding.message for finding in run.findings])
"""
    failed = "['counting failed (KeyError)']"
    assert python(tmp_path, "-c", program).stdout.splitlines() == [failed, failed, "[]"]


def test_cached_calls_are_seen_after_jax_has_used_debug_nans_itself(tmp_path):
    program = """
import jax, jax.numpy as jnp, jaxscope
jnp.var(jnp.ones(2))
with jaxscope.watch() as run:
    log = jax.jit(lambda x: jnp.log(x))
    [float(log(x)) for x in (2.0, 1.0, -1.0)]
print([finding.moment.call for finding in run.findings])
"""
    (tmp_path / "main.py").write_text(program)
    assert python(tmp_path, "main.py").stdout == "[3]\n"


def test_a_jax_that_taps_would_break_is_watched_without_them(tmp_path):
    (tmp_path / "main.py").write_text("""
import jax, jaxscope
from jax._src.interpreters.partial_eval import JaxprStackFrame as Frame
add = Frame.add_eqn
Frame.add_eqn = lambda self, eqn: "jaxscope" in eqn.primitive.name or add(self, eqn)
def length(x):
    return jax.numpy.sqrt(x * x)
with jaxscope.watch() as run:
    print(jax.jit(jax.grad(length))(0.0))
print([(finding.code, finding.line) for finding in run.findings])
""")
    done = python(tmp_path, "main.py")
    assert done.stdout.splitlines() == ["nan", "[('nan', 7), ('unchecked', 1)]"]
    assert done.stderr.count("jaxscope: warning: recording variables failed") == 1


def test_inside_jaxscope_run_both_get_their_findings(tmp_path, seen):
    nested = launch(tmp_path, jaxscope, "run")
    for block in ("first", "clean", "inner", "outer", "raised", "steep"):
        assert lines(nested[block]) == lines(seen[block]), block
    assert {line("unwatched"), line("early")} <= {f["line"] for f in nested["stored"]["findings"]}
    assert "jaxscope: warning" not in nested["stderr"]
