"""Call sites, lines, hints, lenses, errors and listings of code that has never run."""

import pytest
from pygls.exceptions import JsonRpcInvalidParams

pytestmark = pytest.mark.asyncio(loop_scope="module")

RNN = """import jax, jax.numpy as jnp
def unroll(w, xs):
    def cell(state, x):
        with jax.named_scope("cell"):
            new = jnp.tanh(w @ state + x)
        return new, None
    with jax.named_scope("unroll"):
        last, _ = jax.lax.scan(cell, jnp.zeros(8), xs)
    unused = jnp.cos(w)
    return last.sum()
@jax.jit
def step(w, xs):
    return w - jax.grad(unroll)(w, xs)
step(jnp.ones((8, 8)), jnp.ones((5, 8)))
"""


@pytest.fixture
def write(editor, project):
    def write(text, name="model.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text, encoding="utf-8")
        editor.open(project / name)
        return project / name

    yield write
    editor.configure({})
    editor.close_all()


async def line_hover(editor, path, text):
    """The first hover starts XLA's compilation, and does not wait long for it."""
    await editor.hover_on(path, text)
    await editor.wait_until(lambda: editor.statuses[-1][0] == "ready")
    hover = await editor.hover_on(path, text)
    assert "still compiling" not in hover
    return hover


async def labels(editor, path, mode):
    editor.configure({"inlayHints": {"show": mode}})
    await editor.lenses(path)
    return [(hint.position.line + 1, hint.label) for hint in await editor.hints(path)]


async def test_a_function_shows_its_totals_and_the_users_names(editor, write):
    hover = await editor.hover_on(write(RNN), "def u^nroll")
    assert hover.startswith("`unroll(w: f32[8,8], xs: f32[5,8]) -> f32[]`")
    # Five times 128 + 8 + 8, then 64 for the cosine and 8 for the sum.
    assert "7 equations, 792 FLOP" in hover
    assert "last:f32[8] = scan[length=5" in hover and "new:f32[8] = tanh" in hover


async def test_a_line_shows_both_passes_its_cost_and_its_hlo(editor, write):
    path = write(RNN)
    hover = (await line_hover(editor, path, "@ state")).replace("jit(main)/", "")
    hover = hover.replace("closed_call/", "")
    assert "`jit(step)/jvp(unroll)/while/body/cell`: dot\\_general, add" in hover
    assert "∇ `jit(step)/transpose(jvp(unroll))/while/body/cell`" in hover
    assert "for the backward pass: " in hover and "`f32[5,8]`" in hover
    assert "HLO (cpu): " in hover and "tanh)" in hover.partition("HLO (cpu)")[2].replace(",", ")")
    assert "HLO (cpu): optimised away" in await line_hover(editor, path, "unused")
    assert await editor.hover_on(path, "import") is None


async def test_a_product_that_xla_rewrites_is_not_called_optimised_away(editor, write):
    path = write("import jax\n@jax.jit\ndef f(w, x):\n    return w @ x\n")
    assert "dot" in (await line_hover(editor, path, "w @ x")).partition("HLO (cpu)")[2]


async def test_remat_is_seen_to_save_memory(editor, write):
    path = write(
        "import jax, jax.numpy as jnp\n"
        "def block(x):\n"
        "    return jnp.sin(jnp.sin(x))\n"
        "@jax.jit\n"
        "def loss(x):\n"
        "    h = block(x)\n"
        "    h = jax.checkpoint(block)(h)\n"
        "    return h.sum()\n"
        "loss(jnp.ones(1000))\n"
    )
    # Two cosines, and the input of the checkpoint.
    assert "Saves **12 kB**" in await editor.hover_on(path, "h = block")
    assert "None of its results is saved" in await editor.hover_on(path, "h = jax")


async def test_calls_into_other_files_methods_and_lambdas(editor, write):
    write("from .ops import scale as scaled\n", "src/net/__init__.py")
    ops = write("import jax.numpy as jnp\ndef scale(x):\n    return jnp.exp(x)\n", "src/net/ops.py")
    write(
        "import jax.numpy as jnp\nfrom . import ops\n"
        "class Layer:\n"
        "    def __init__(self, n):\n        self.w = jnp.ones((n, 2))\n"
        "    def __call__(self, x):\n        return self.inner(x) @ self.w\n"
        "    def inner(self, x):\n        return ops.scale(jnp.sin(x))\n",
        "src/net/layers.py",
    )
    main = write(
        "import jax, jax.numpy as jnp, net\nfrom net.layers import Layer\n"
        "net.scaled(jnp.ones(7))\n"
        "layer = Layer(3)\nlayer(jnp.ones((6, 3)))\nlayer.inner(jnp.ones(9))\n"
        "pair = jax.jit(lambda a: jnp.cos(a)), jax.jit(lambda b: jnp.log(b))(jnp.ones(5))\n",
        "scripts/main.py",
    )
    assert "`scale(x: f32[7]) -> f32[7]`" in await editor.hover_on(main, "scaled")
    assert "x: f32[6,3]) -> f32[6,2]`" in await editor.hover_on(main, "layer(jnp")
    assert "x: f32[9]) -> f32[9]`" in await editor.hover_on(main, "inner")
    assert "cos a" in await editor.hover_on(main, "lambda a")
    assert "(b: f32[5])" in await editor.hover_on(main, "lambda b")
    editor.type(ops, (2, 15), (2, 18), "tan")
    assert "tan x" in await editor.hover_on(main, "scaled")


async def test_hint_modes(editor, write):
    path = write(RNN)
    assert {(5, "f32[8]"), (8, "f32[8]")} <= set(await labels(editor, path, "shapes"))
    assert dict(await labels(editor, path, "scopes"))[5].endswith("/cell")
    assert dict(await labels(editor, path, "cost"))[9].startswith(("64 FLOP, 512 B", "128 FLOP"))


async def test_flags(editor, write):
    path = write(
        "import jax.numpy as jnp\n"
        "# jaxscope: args bf16[4], f32[4]\n"
        "def f(x, scale):\n"
        "    silent = x * scale\n"
        "    meant = x.astype(jnp.float32) * scale\n"
        "    kept = jnp.sum(x * 2.0)\n"
        "    return silent, meant, kept\n"
        "def loop(scale: Float[Array, '4']):\n"
        "    for _ in range(600):\n"
        "        scale = jnp.sin(scale) + 1\n"
        "    for _ in range(3):\n"
        "        scale = jnp.cos(scale)\n"
        "    return scale\n"
    )
    flags = [hint for hint in await labels(editor, path, "shapes") if "⚠" in hint[1]]
    assert flags == [(4, "⚠ bf16 → f32"), (9, "⚠ unrolls into 1,200 equations")]
    assert "`bfloat16` is silently promoted" in await editor.hover_on(path, "silent")
    hover = await editor.hover_on(path, "loop")
    assert "model.py:9" in hover and hover.count("\n") < 30


async def test_errors_as_you_type(editor, write):
    path = write(
        "import jax, jax.numpy as jnp\n"
        "def product(a, b):\n    return jnp.dot(a, b)\n"
        "@jax.jit\ndef branch(x):\n    if x.sum() > 0:\n        return x\n    return -x\n"
        "def carry(xs):\n    return jax.lax.scan(lambda c, x: (c + x, x), 0.0, xs)\n"
        "def eager(x):\n    return jnp.sin(x) if x.sum() > 0 else x\n"
        "def never_called(x):\n    return jnp.ravel(x).reshape(7, 11, 13, 17)\n"
        "def made_up(x: Float[Array, 'n']):\n    return jnp.ones(64) + x\n"
        "product(jnp.ones((2, 3)), jnp.ones(4))\n"
        "branch(jnp.ones(2)), carry(jnp.ones((5, 3))), eager(jnp.ones(2))\n"
    )
    assert "Cannot trace" in await editor.hover_on(path, "never_called")
    errors = await editor.diagnostics(path, lambda found: len(found) >= 6)
    found = {d.range.start.line + 1: d for d in errors}
    assert found[17].message.startswith("`product(a: f32[2,3], b: f32[4])` fails on line 3: ")
    assert [d.range.start.character for d in errors if d.range.start.line == 17] == [0, 21]
    assert set(found) == {3, 6, 10, 17, 18} and {d.code for d in found.values()} == {"trace-error"}
    assert "the inner sizes are 3 and 4" in found[3].message
    assert "Python branches on a traced value" in found[6].message
    assert "`c` goes in as `f32[]` and comes out as `f32[3]`" in found[10].message
    editor.type(path, (16, 35), (16, 36), "3")
    await editor.diagnostics(path, lambda found: len(found) == 4)
    editor.configure({"trace": {"onType": False}})
    await editor.diagnostics(path, lambda found: not found)


async def test_a_call_into_another_file_is_marked_in_both(editor, write, project):
    (project / "ops.py").write_text("def mix(a, b):\n    return a @ b\n")
    path = write(
        "import jax.numpy as jnp, ops\ndef main():\n    ops.mix(jnp.ones(2), jnp.ones(3))\n"
    )
    (call,), (line,) = await editor.diagnostics(path), await editor.diagnostics(project / "ops.py")
    assert (call.range.start.line, line.range.start.line) == (2, 1)
    assert "fails on line 2 of ops.py: incompatible shapes" in call.message


async def test_the_source_wins_over_a_run(editor, write):
    path = write(
        "import jax, jax.numpy as jnp\n@jax.jit\ndef f(x):\n    return x.reshape(2, 3)\n"
        "f(jnp.ones(6))\n"
    )
    await editor.run(path)
    editor.type(path, (4, 11), (4, 12), "8")
    assert {d.range.start.line for d in await editor.diagnostics(path)} == {3, 4}
    editor.type(path, (3, 24), (3, 25), "4")
    assert "f(x: f32[8]) -> f32[2,4]" in await editor.hover(path, 2, 4)
    await editor.lenses(path)
    await editor.diagnostics(path, lambda found: not found)


async def test_a_run_supplies_what_the_source_does_not_until_its_caller_changes(editor, write):
    path = write(
        "import os, jax, jax.numpy as jnp\n@jax.jit\ndef f(x):\n    return x.reshape(2, 3)\n"
        "f(jnp.ones(int(os.environ['SIZE']) * 1))\n"
    )
    await editor.run(path, SIZE="6")
    editor.type(path, (3, 24), (3, 25), "6")
    assert [d.range.start.line for d in await editor.diagnostics(path)] == [3]
    editor.type(path, (4, 37), (4, 38), "2")
    await editor.diagnostics(path, lambda found: not found)


async def test_a_constructor_shows_its_parameters(editor, write):
    path = write(
        "import jax\nclass Stack:\n    def __init__(self, key, depth=3):\n"
        "        self.layers = [jax.random.normal(key, (10, 20)) for _ in range(depth)]\n"
    )
    hover = await editor.hover_on(path, "__init__")
    assert "600 parameters in 3 arrays, 2.4 kB. Arguments guessed." in hover
    assert "`layers[*]`" in hover and "3 × `f32[10,20]`" in hover


async def test_arguments_that_make_no_sense_are_refused_and_not_kept(editor, write):
    path = write(RNN)
    for text, words in [
        ("f32[3, f33[2]", "not a list"),
        ("f33[2]", "no dtype"),
        ("1, 2, 3", "takes 2"),
    ]:
        assert words in (await editor.ask("checkArguments", path, line=1, text=text)).problem
    with pytest.raises(JsonRpcInvalidParams, match="not a list"):
        await editor.execute((await editor.lenses(path))[1], "f32[3, f33[2]")
    assert (await editor.ask("signatures", path, line=1)).choice is None


async def test_typed_arguments_are_remembered(editor, write, start_editor, project):
    path = write(RNN)
    lens = (await editor.lenses(path))[1]
    assert lens.title == "(w: f32[8,8], xs: f32[5,8]) -> f32[] · from a call"
    await editor.execute(lens, "f32[8,8], f32[70,8]")
    assert "f32[70,8]) -> f32[] · your arguments" in (await editor.lenses(path))[1].title
    async with start_editor(project, trusted=False) as later:
        assert (await later.ask("signatures", path, line=2)).function == "unroll.cell"
        assert (await later.ask("signatures", path, line=1)).choice == "f32[8,8], f32[70,8]"
    await editor.execute(lens, None)
    assert (await editor.lenses(path))[1].title == lens.title


@pytest.mark.parametrize("ir", ["jaxpr", "stablehlo", "hlo"])
async def test_a_listing_leads_back_to_the_source(editor, write, ir):
    path = write(RNN, "modèle (1).py")
    editor.type(path, (0, 0), (0, 0), "\n")
    for saved, line in ((False, 5), (True, 4)):
        listing = await editor.ask("listing", path, function="unroll", ir=ir, saved=saved)
        rows = zip(listing.text.split("\n"), listing.rows, strict=True)
        [row] = [row for text, row in rows if "tanh " in text.replace("(", " ") and " = " in text]
        assert listing.sources[row][0] == [path.as_uri(), line]
    assert ("cpu" in listing.heading[-1]) == (ir != "jaxpr")
    assert "loc(" not in listing.text and "stack_frame" not in listing.text


async def test_a_listing_says_why_there_is_none(editor, write):
    path = write(RNN)
    assert "no function `gone`" in (await editor.ask("listing", path, function="gone")).problem
    assert "cursor in a function" in (await editor.ask("scopes", path, line=0)).problem
    editor.type(path, (9, 0), (9, 0), ")")
    assert "syntax error" in (await editor.ask("listing", path, function="step")).problem


async def test_scopes_add_up(editor, write):
    [root] = (await editor.ask("scopes", write(RNN), line=9)).scopes
    top = root.children[0] if root.children[0].name == "jit(main)" else root
    children = {child.name: child for child in top.children}
    assert children["unroll"].cost.startswith("720 FLOP") and children["unroll"].line == 7
    assert children["transpose(jvp(unroll))"].backward
