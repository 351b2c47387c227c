"""`%load_ext jaxscope`, in a real ipykernel. The tests share it, and each has its own names."""

import html
import json
import os
import time

import pytest

from kernels import kernel as start_kernel

DISTANCE = """\
@jax.jit
def distance(x):
    square = (x * x).sum()
    return jnp.sqrt(square)"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    with start_kernel(folder, "work.ipynb") as kernel:
        kernel.run(
            "import jax, jax.numpy as jnp\nearly = jax.jit(lambda x: jnp.log(x))\nearly(1.0)"
        )
        kernel.loading = kernel.run("%load_ext jaxscope\nprint(early(-1.0))")
        yield kernel


def stored(folder):
    (path,) = folder.glob(".jaxscope/runs/*.json")
    return json.loads(path.read_text())


def blamed_lines(folder):
    run = stored(folder)
    return [run["sources"][f["file"]].split("\n")[f["line"] - 1].strip() for f in run["findings"]]


def test_it_watches_the_rest_of_its_own_cell_and_earlier_cells_functions(kernel):
    assert kernel.loading.stdout == "nan\n"
    assert "--> Cell In[1]:2" in kernel.loading.text


def test_a_finding_is_shown_under_the_cell_that_caused_it_until_it_is_fixed(kernel, folder):
    defining = kernel.run(DISTANCE, "define")
    assert kernel.run("print(jax.grad(distance)(jnp.ones(2)))").displays == []
    for _ in range(2):
        calling = kernel.run("g = jax.grad(distance)(jnp.zeros(2))", "call")
        assert "the derivative of `sqrt` is infinite at 0" in calling.text
        assert f"--> Cell In[{defining.number}]:4" in calling.text
        assert "4 |     return jnp.sqrt(square)" in calling.text
        assert f"see: Cell In[{calling.number}]:1" in calling.text
    assert "return jnp.sqrt(square)" in blamed_lines(folder)
    assert kernel.run("print(g + 1)").displays == []

    kernel.run(DISTANCE.replace("(square)", "(square + 1)"), "define")
    assert kernel.run("g = jax.grad(distance)(jnp.zeros(2))", "call").displays == []
    assert "return jnp.sqrt(square)" not in blamed_lines(folder)


def test_the_users_text_stays_text(kernel):
    (display, *_) = kernel.run("print(jnp.log(-1.0))  # <img src=x>").displays
    assert "&lt;img src=x&gt;" in display["text/html"]
    assert "<img" not in display["text/html"]


def test_a_cell_that_raises_keeps_its_error(kernel):
    output = kernel.run("assert jnp.arccos(2.0) > 0")
    assert output.error == "AssertionError"
    assert "arccos" in output.text
    assert kernel.run("def (").error == "SyntaxError"
    assert kernel.run("").displays == []


def test_timed_and_captured_cells(kernel):
    timed = kernel.run("%%time\nimport math\ndef root(x):\n    return jnp.sqrt(x)")
    output = kernel.run("%%time\nx = -jnp.ones(2)\nprint(root(x))")
    assert f"--> Cell In[{timed.number}]:4" in output.text
    assert "Wall time" in output.stdout
    warmed = kernel.run("x = 1.0; print(jnp.log(x))\nx = -x\n%time print(jnp.log(x))")
    assert f"--> Cell In[{warmed.number}]:3" in warmed.text
    assert "log1p" in kernel.run("%%capture\nprint(jnp.log1p(-2.0))").text


def test_a_module_that_is_edited_and_reloaded_is_read_again(kernel, folder):
    helper = "import jax.numpy as jnp\ndef f(x):\n    return jnp.log(x)\n"
    (folder / "helper.py").write_text(helper)
    assert "3 |     return jnp.log(x)" in kernel.run("import helper\nhelper.f(-1.0)").text
    (folder / "helper.py").write_text(
        helper.replace("return jnp.log", "x = x\n    return jnp.log2")
    )
    assert "3 |     return jnp.log(x)" in kernel.run("helper.f(-2.0)").text
    output = kernel.run("import importlib; importlib.reload(helper)\nhelper.f(-1.0)")
    assert "4 |     return jnp.log2(x)" in output.text
    assert [f["line"] for f in stored(folder)["findings"] if f["file"] == "helper.py"] == [4]


def test_autoreload_gives_the_right_line_or_says_that_it_cannot(kernel, folder):
    def edit(lines):
        path = folder / "edited.py"
        path.write_text(
            "import jax.numpy as jnp\ndef f(x):\n"
            + "    x = x\n" * lines
            + "    return jnp.log(x)\n"
        )
        os.utime(path, (time.time() + 10 * lines,) * 2)
        return kernel.run("import edited\nprint(edited.f(-1.0))").text

    kernel.run("%load_ext autoreload\n%autoreload 2")
    *_, text = map(edit, range(3))
    assert "edited.py:5" in text or "%autoreload 2 --full" in text
    kernel.run("%autoreload 2 --full" * ("--full" in text))
    text = edit(3)
    assert "6 |     return jnp.log(x)" in text
    assert "--full" not in text
    kernel.run("%autoreload off")


def test_the_api_works_in_a_cell(kernel):
    code = "import jaxscope\nwith jaxscope.watch() as run:\n    jnp.log10(-1.0)\nprint(run.findings[0].line)"
    output = kernel.run(code)
    assert output.stdout == "3\n"
    assert "log10" in output.text


def test_a_bad_magic_gives_the_usage(kernel):
    assert "%jaxscope trace-twice" in kernel.run("%jaxscope draw").stdout
    assert "is not a call" in kernel.run("%jaxscope graph 1 +").stdout
    assert "left no faulty call" in kernel.run("%jaxscope graph").stdout


def test_a_nans_graph_is_drawn_under_its_cell_each_time_and_prints_nothing(kernel):
    defining = kernel.run(
        "def norm(w):\n    print('traced')\n    power = w * w\n    return jnp.sqrt(power.sum())"
    )
    kernel.run("step = jax.jit(jax.grad(norm))")
    for call, prints in (("step", 1), ("step", 0), ("jax.grad(norm)", 1)):
        output = kernel.run(f"g = {call}(jnp.zeros(2))")
        _, graph = output.displays
        assert "power" in graph["image/svg+xml"]
        assert f"Cell In[{defining.number}]" in html.unescape(graph["text/html"])
        assert output.stdout.count("traced") == prints
    kernel.run("%jaxscope graph off")
    assert len(kernel.run("g = step(jnp.zeros(2))").displays) == 1
    kernel.run("%jaxscope graph on")


def test_other_calls_are_drawn_only_on_request(kernel):
    kernel.run(
        "runs = []\ndef evaluate(x):\n    runs.append(1)\n    shifted = x - 2\n    return jnp.log(shifted)"
    )
    assert "%jaxscope graph" in kernel.run("print(evaluate(jnp.ones(())))\nassert runs == [1]").text
    assert "shifted" in kernel.run("%jaxscope graph").displays[0]["image/svg+xml"]
    assert kernel.run("print(len(runs))").stdout == "2\n"
    (graph,) = kernel.run("%jaxscope graph evaluate(x=jnp.ones(()) + 5)").displays
    assert "0.25" in graph["image/svg+xml"]


def test_tracing_twice(kernel):
    kernel.run("import random\n%jaxscope trace-twice on")
    output = kernel.run(
        "@jax.jit\ndef noisy(x):\n    return x + random.random()\nnoisy(1.0), noisy(1.0)"
    )
    kernel.run("%jaxscope trace-twice off")
    assert "[impure]" in output.text
    assert f"Cell In[{output.number}]:3" in output.text


def test_tracing_twice_reads_a_reloaded_module_again(kernel, folder):
    kernel.run("%jaxscope trace-twice on")
    for padding in (0, 2):
        body = "    x = x\n" * padding + "    return x + random.random()\n"
        (folder / "drawn.py").write_text(f"import random\ndef f(x):\n{body}")
        output = kernel.run("import drawn, importlib\njax.jit(importlib.reload(drawn).f)(1.0)")
        assert f"drawn.py:{3 + padding}" in output.text
        assert "`random` is drawn from only while tracing" in output.text
    kernel.run("%jaxscope trace-twice off")


def test_a_graph_is_drawn_with_the_settings_of_its_call(kernel):
    kernel.run("def narrow(x):\n    gap = 1 - x\n    return jnp.log(gap)")
    output = kernel.run("with jax.enable_x64(True):\n    print(jax.jit(narrow)(1 + 2e-10))")
    assert "2e-10" in output.displays[1]["image/svg+xml"]


def test_it_can_be_unloaded_and_loaded_again(kernel):
    kernel.run("%unload_ext jaxscope")
    assert kernel.run("print(jnp.sqrt(-3.0))").displays == []
    kernel.run("%load_ext jaxscope")
    assert "sqrt" in kernel.run("print(jnp.sqrt(-3.0))").text


def test_tables_of_statistics(kernel):
    kernel.run("""
def scaled_by(weights, x):
    scaled = x * weights["<b>"]
    return scaled
def chain(params, x):
    for weights in params:
        x = scaled_by(weights, x)
    return x
descent = jax.jit(lambda p: jax.tree.map(lambda w, g: w - g / 10, p, jax.grad(chain)(p, 1.0)))
stack = [{"<b>": jnp.float32(2)}, {"<b>": jnp.float32(5)}]
descent(descent(stack))""")

    def rows(line):
        (shown,) = kernel.run(f"%jaxscope {line}").displays
        assert "<table>" in shown["text/html"] and "'<b>'" not in shown["text/html"]
        return [row.split() for row in shown["text/plain"].split("\n")]

    assert ["params[1]", "7.2", "7.2", "7.2", "7.2", "1"] in rows("values scaled_by")
    assert ["params[0]['<b>']", "f32[]", "1.5", "4.8", "0.32", "0%", "0%"] in rows("model")
    assert ["1", "params[0]", "2", "2", "2", "2", "5"] in rows("history scaled")
    assert "no statistics of `nothing`" in kernel.run("%jaxscope history nothing").stdout
