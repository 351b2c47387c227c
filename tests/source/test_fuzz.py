"""Each parser gives the right value, or its own error, whatever it is fed."""

import asyncio
import contextlib
import copy
import io
import itertools
import json
import os
import random
import sys

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from lsprotocol import converters

from jaxscope.cli.terminal import print_run
from jaxscope.model.packing import unpack
from jaxscope.model.store import Store, StoreError, run_to_json
from jaxscope.server.hints import hints
from jaxscope.server.hover import hover
from jaxscope.server.lsp.documents import Documents
from jaxscope.server.lsp.settings import ClientSettings
from jaxscope.server.on_type.traces import OpenFileTraces
from jaxscope.server.runs import findings
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.runs.stored import Poller
from jaxscope.server.state import State
from jaxscope.source.functions import parse
from jaxscope.source.listings import read_hlo, read_stablehlo
from jaxscope.source.settings import Settings, read_settings
from jaxscope.source.sites import FileSites
from jaxscope.source.text import decode_source
from programs import run

EXAMPLES = int(os.environ.get("JAXSCOPE_TEST_EXAMPLES", "60"))
fuzz = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=EXAMPLES,
    suppress_health_check=list(HealthCheck),
)

awkward = st.text("az/\\\"'{}()[], =#%\t\n1é∇😀", max_size=12)
EXTREMES = [None, True, 0, -1, 999, 2**31, 10**400, 1e308, float("nan"), "", "\0", "\ud800"]
data = st.recursive(
    st.sampled_from(EXTREMES) | st.integers(-3, 30) | awkward,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(awkward, inner, max_size=2),
    max_leaves=3,
)


def soup(*words):
    return st.lists(st.sampled_from(words), max_size=25).map("".join)


@st.composite
def damaged(draw, text):
    """With a few stretches dropped, repeated or replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        cut = text[start : start + draw(st.integers(0, 30))]
        patch = draw(st.sampled_from(["", cut * 2, "9" * 5000]) | awkward)
        text = text[:start] + patch + text[start + len(cut) :]
    return text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.fixture(scope="module")
def read_arguments():
    from jaxscope.engine.hover.explicit import read_arguments
    from jaxscope.engine.loading.scopes import Scope
    from jaxscope.engine.loading.work_guard import WorkGuard

    module = parse("def f(x, *rest, y=1, **more): pass")
    scope = Scope(module.tree, "m.py", {}, WorkGuard({}))
    return lambda text: read_arguments(text, module.functions[0], scope)


@fuzz
@given(soup("f32[", "key[", "key<a>[", "]", "[", "(", ")", "), (", "1", "-", ", ", "x=", "*", "'", "\\", "#", "\n", "\0", "{", "}"))  # fmt: skip
def test_any_arguments(read_arguments, text):
    from jaxscope.engine.hover.explicit import BadArguments

    with contextlib.suppress(BadArguments):
        assert read_arguments(text).keys() <= {"x", "rest", "y", "more"}


@fuzz
@given(st.lists(st.integers(0, 9), max_size=3), soup("f32[2]", "'", '"', "\\", ",", "é"))
def test_arguments_mean_what_they_say(read_arguments, shape, text):
    found = read_arguments(f"bf16{shape}, {text!r}, a=1, more=2, rest=3")
    assert (found["x"].shape, found["x"].dtype.name) == (tuple(shape), "bfloat16")
    assert (found["rest"], found["more"]) == ((text,), {"a": 1, "more": 2, "rest": 3})


@pytest.mark.parametrize("text", ["1), (2", "-" * 100_000 + "1", "[" * 1000], ids=len)
def test_arguments_that_escape_the_list(read_arguments, text):
    from jaxscope.engine.hover.explicit import BadArguments

    with pytest.raises(BadArguments, match="not a list of arguments"):
        read_arguments(text)


def lowered(file, scope):
    import jax

    namespace = {"jax": jax, "scope": scope}
    code = "def f(x):\n    with jax.named_scope(scope):\n        return jax.lax.sin(x)\n"
    exec(compile(code, file, "exec"), namespace)
    return jax.jit(namespace["f"]).lower(1.0)


@settings(fuzz, max_examples=EXAMPLES // 4)
@given(awkward, awkward)
def test_metadata_as_xla_writes_it(name, scope):
    file, scope = f"/project/{name}.py", f"a{scope}z"
    program = lowered(file, scope)
    users_file = {file: "mine"}.get
    _, instructions = read_hlo(program.compile().as_text(), users_file)
    [sine] = [instruction for instruction in instructions if instruction.opcode == "sine"]
    assert sine.op_name.endswith(f"/{scope}/sin") and sine.lines == (("mine", 3),)
    listing = read_stablehlo(program.as_text(debug_info=True), users_file)
    rows = zip(listing.text.split("\n"), listing.rows, strict=True)
    assert [listing.sources[at] for row, at in rows if "sine" in row] == [(("mine", 3),)]


@pytest.fixture(scope="module")
def hlo():
    return lowered("/project/é.py", "a").compile().as_text()


@fuzz
@given(st.data())
def test_damaged_hlo(hlo, data):
    text = data.draw(damaged(hlo))
    listing, _ = read_hlo(text, str)
    assert len(listing.rows) in (0, listing.text.count("\n") + 1)
    assert unpack(text) is None


def places_in(item, path=()):
    yield path
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield from places_in(item[key], (*path, key))


@pytest.fixture(scope="module")
def stored(folder):
    """A real run, with a finding, statistics, a timeline and a compiled program."""
    source = """
        step = jax.jit(jax.grad(lambda x: jnp.sqrt(jnp.sum(x * x))))
        for size in (2.0, 1.0, 0.0):
            print(step(jnp.full(3, size)))
    """
    run(folder, source)
    [path] = Store(folder).paths()
    whole = json.loads(path.read_text())
    # One item of each list stands for the rest.
    places = [place for place in places_in(whole) if place and not {*range(1, 999)} & {*place}]
    return path, whole, places


@fuzz
@given(st.data(), data)
def test_a_damaged_run(stored, data, patch):
    path, whole, places = stored
    is_refused_or_shown(path, whole, data.draw(st.sampled_from(places)), patch)


def test_an_extreme_in_each_field_of_a_run(stored):
    path, whole, places = stored
    unharmed = is_refused_or_shown(path, whole, ("calls",), 3)
    assert all(words in unharmed for words in ("infinite at 0", "f32[3]", "newText", "Forward:"))
    cases = list(itertools.product(places, EXTREMES))
    for place, patch in random.Random(0).sample(cases, min(len(cases), 3 * EXAMPLES)):
        is_refused_or_shown(path, whole, place, patch)


def is_refused_or_shown(path, whole, place, patch):
    holder = changed = copy.deepcopy(whole)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = patch
    path.write_text(json.dumps(changed))
    store = Store(root := path.parents[2])
    try:
        found = store.read(path)
    except StoreError as error:
        assert str(path) in str(error)
        return None
    print_run(found, root, io.StringIO())
    assert json.loads(run_to_json(found))["id"] == found.id

    overlay = Overlay(Documents())
    overlay.documents.did_open(uri := (root / "main.py").as_uri(), whole["sources"]["main.py"])
    runs, problems = Poller().poll([root], [])
    assert runs or problems
    overlay.runs = runs or overlay.runs
    shown = asyncio.run(all_that_is_shown(State(overlay), overlay.documents.open[uri]))
    return json.dumps(CONVERTER.unstructure(shown), allow_nan=False)


async def all_that_is_shown(explorer, document):
    overlay, checks = explorer.overlay, OpenFileTraces(explorer, lambda: None)
    shown = [*await hints(explorer, checks, document)]
    for marker in overlay.markers(document):
        shown += [findings.diagnostic(overlay, marker), findings.quick_fix(overlay, marker)]
    inside = document.line(3).index("jnp.sqrt")
    return [*shown, await hover(explorer, checks, document, (3, inside))]


CONVERTER = converters.get_converter()
SETTINGS = '[tool.jaxscope]\nignore = ["vanish"]\nlibraries = ["a.b"]\nhold-megabytes = 12.5\n'


@fuzz
@given(damaged(SETTINGS) | st.sampled_from(["tool = 1 # jaxscope", "[[tool.jaxscope]]", "jaxscope = " + "[" * 5000]))  # fmt: skip
def test_damaged_settings(folder, text):
    (folder := folder / "settings").mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(text, encoding="utf-8")
    found, problems = read_settings(folder)
    assert all("pyproject.toml" in problem for problem in problems)
    assert isinstance(found, Settings) and found.hold_megabytes > 0
    assert all(isinstance(item, str) for item in (*found.ignore, *found.libraries))


@fuzz
@given(data, data, data)
@example(None, 10**400, None)
def test_any_client_settings(trace, seconds, show):
    for given_ in ({"trace": trace}, {"trace": {"timeoutSeconds": seconds}, "inlayHints": {"show": show}}):  # fmt: skip
        found = ClientSettings.read(given_)
        assert 0 < float(found.limits.seconds) < sys.float_info.max
        assert isinstance(found.hint_mode, str)


@settings(fuzz, max_examples=EXAMPLES * 2)
@given(
    st.sampled_from([("utf-8", ""), ("utf-8-sig", ""), ("latin-1", "# coding: latin-1"), ("gb18030", "# coding=gb18030")]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([" ", "\t", "\f    "]),
    st.text("a \t\f\x1c\x85é\u2028😀", max_size=5),
    st.sampled_from(["y", "é", "µ", "ℓ", "x̂", "损失"]),
)  # fmt: skip
def test_a_variables_span_holds_its_name(saved_as, end, indent, noise, name):
    encoding, first = saved_as
    if encoding == "latin-1" and max(noise + name) > "ÿ":
        encoding, first = "utf-8", ""
    lines = [first, f"#{noise}", "def f(x):", f"{indent}'{noise}'; {name} = x", ""]
    text = decode_source(end.join(lines).encode(encoding))
    assert text == "\n".join(lines)
    [site] = FileSites("m.py", text).find(3, "f", {"x"}).statements[4].binds
    assert lines[site.span.line - 1][site.span.column : site.span.end_column] == name


@fuzz
@given(st.lists(st.sampled_from([b"# coding: ", b"hex", b"utf-16", b"nope", b"\n", b"\r", b"\xef\xbb\xbf", b"\xff", b"\0", b"x", b"(", b"\\"]), max_size=8))  # fmt: skip
def test_any_bytes(parts):
    text = decode_source(b"".join(parts))
    assert "\r" not in text
    with contextlib.suppress(SyntaxError):
        assert parse(text).functions == []
