"""One model, saved in many ways, gives one result: in a run, in the server and in the debugger."""

import json
import sys
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import pytest

from debugger.dap_client import Client
from programs import jaxscope

IMPORTS = "import jax, jax.numpy as jnp; first = lambda x: jnp.sin(x)"
MODEL = """{head}
{gap}
def {f}(x):
{indent}note = "{note}"; {y} = jnp.log(x)
{indent}return {y} * 2
note = "{note}"; step = jax.jit({f})
"""


@dataclass(frozen=True)
class Form:
    name: str
    encoding: str = "utf-8"
    end: str = "\n"
    indent: str = "    "
    head: str = IMPORTS
    gap: str = ""
    note: str = "é"
    f: str = "f"
    y: str = "y"
    is_link: bool = False

    @property
    def lines(self):
        return MODEL.format(**vars(self)).split("\n")

    def save(self, path):
        data = self.end.join(self.lines).encode(self.encoding)
        data = data.replace(b"stray", b"caf\xe9")
        if self.is_link:
            path.symlink_to(f"{path.stem}_target.py")
        path.write_bytes(data)

    @property
    def file(self):
        return f"{self.name}_target.py" if self.is_link else f"{self.name}.py"


FORMS = [
    Form("plain"),
    Form("bom", "utf-8-sig", "\r\n"),
    Form("latin", "latin-1", "\r\n", head="# coding: latin-1", gap=IMPORTS, y="µ"),
    Form("old_mac", end="\r"),
    Form("tabs", indent="\t"),
    Form("form_feed", gap="\f", note="\f\x1c\u2028"),
    Form("stray_byte", gap="# stray"),
    Form("emoji", note="👩‍🔬😀", f="ℓ", y="x̂"),
    Form("模型", f="损失", y="梯度"),
    Form("linked", is_link=True),
]
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: ascii(form.name))


def as_python_reads(name):
    return unicodedata.normalize("NFKC", name)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    real = tmp_path_factory.mktemp("saved") / "real [1] (é) #100%"
    real.mkdir()
    (real / "pyproject.toml").touch()
    for form in FORMS:
        form.save(real / f"{form.name}.py")
    calls = "".join(f"import {f.name}\nprint({f.name}.step(-1.0))\n" for f in FORMS)
    (real / "my [v2] run.py").write_text(calls, encoding="utf-8")
    (link := real.with_name("a link [to] it")).symlink_to(real)
    return link


@pytest.fixture(scope="module")
def report(root):
    done = jaxscope(root, "run", "--json", "r.json", "my [v2] run.py")
    assert done.returncode == 0 and "jaxscope: warning" not in done.stderr, done.stderr
    return json.loads((root / "r.json").read_text())


@each_form
def test_a_run(report, form):
    [finding] = [f for f in report["findings"] if f["file"] == form.file]
    line = form.lines[3]
    assert (finding["code"], finding["line"]) == ("nan", 4)
    if sys.version_info >= (3, 11):
        assert line[finding["column"] : finding["end_column"]] == "jnp.log(x)"
    [value] = [v for v in report["values"] if (v["file"], v["name"]) == (form.file, as_python_reads(form.y))]  # fmt: skip
    assert line[value["column"] : value["end_column"]] == form.y and value["value"]["nan"] == 1


@pytest.mark.parametrize(("encoding", "codec", "width"), [("utf-16", "utf-16-le", 2), ("utf-8", "utf-8", 1)])  # fmt: skip
async def test_the_server(start_editor, root, report, encoding, codec, width):
    def units(text):
        return len(text.encode(codec)) // width

    settings = {"trace": {"onType": False}}
    async with start_editor(root, encoding, settings=settings) as editor:
        for form in FORMS:
            path, lines = root / f"{form.name}.py", form.lines
            # VS Code drops a byte order mark, and some clients do not.
            mark = "\ufeff" if form.name == "bom" and encoding == "utf-8" else ""
            editor.open(path, mark + form.end.join(lines).replace("stray", "caf\ufffd"))
            [marker] = await editor.diagnostics(path)
            assert "stale" not in marker.message and marker.range.start.line == 3, form
            assert marker.range.end.character == units(lines[3]), form
            ends = {hint.position.character for hint in await editor.hints(path, 3, 3)}
            assert units(lines[3].partition(" = jnp")[0]) in ends, form

            jaxpr = f"{as_python_reads(form.y)}:f32[] = log x"
            assert jaxpr in await editor.hover(path, 2, len("def ")), form
            assert jaxpr in await editor.hover(path, 5, units(lines[5][: -len(form.f) - 1])), form
            at_lambda = units(mark + IMPORTS.partition("lambda")[0])
            assert "sin x" in await editor.hover(path, lines.index(IMPORTS), at_lambda), form
            listing = await editor.ask("listing", path, line=3, ir="stablehlo")
            assert [path.as_uri(), 3] in [chain[0] for chain in listing.sources if chain], form


def test_the_debugger(root):
    client = Client()
    try:
        started = client.send("launch", program=str(root / "my [v2] run.py"), cwd=str(root))
        client.event("initialized")
        for form in FORMS:
            source = {"path": str(root / f"{form.name}.py")}
            client.request("setBreakpoints", source=source, breakpoints=[{"line": 5}])
        client.request("setExceptionBreakpoints", filters=[])
        client.request("configurationDone")
        client.response(started)
        for form in FORMS:
            stop = client.stop()
            assert stop.stack[0] == (as_python_reads(form.f), 5), form
            assert Path(stop.frames[0]["source"]["path"]).samefile(root / form.file), form
            assert "nan" in stop.evaluate(form.y).lower(), form
            stop.go()
        assert client.finish() == 0
    finally:
        client.close()


def test_show_into_a_pipe_with_a_narrow_encoding(root, report):
    done = jaxscope(root, "show", "emoji.py:ℓ", env={"PYTHONIOENCODING": "cp1252"})
    assert "x\\u0302:f32[] = log x" in done.stdout, done.stderr
