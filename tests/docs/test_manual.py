"""The manual's links resolve, it names every option, and its examples show what is printed."""

import dataclasses
import functools
import importlib
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import jaxscope
from jaxscope import cli
from jaxscope.model.codes import codes
from jaxscope.source.settings import Settings
from programs import python

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *(ROOT / "extension").rglob("*.md")])

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
HEADLINE = re.compile(r"(error|warning)\[| *--> |jaxscope: the NaN |\w+\(.*\) -> ")
"""The rest of an output has times and counts, which vary with the machine and with JAX."""

CONTINUED_BY = {"nans.md": ["replay.md"]}
"""Pages whose example goes on from the files that another's has left."""
MAIN_PAGES = ["nans.md", "hover.md"]


def read(path):
    return path.read_text(encoding="utf-8")


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", read(page)))
    targets = re.findall(r'\]\(([^)\s]+)\)|src="([^"]+)"', prose)
    return [link or image for link, image in targets if not re.match(r"\w+:", link or image)]


@functools.cache
def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def target(page, link):
    file, _, anchor = link.partition("#")
    return (page.parent / file).resolve() if file else page, anchor


def resolves(page, link):
    path, anchor = target(page, link)
    return path.exists() and (not anchor or anchor in anchors(path))


def test_every_link_resolves():
    assert [
        f"{page.relative_to(ROOT)}: {link}"
        for page in PAGES
        for link in links(page)
        if not resolves(page, link)
    ] == []


def test_every_page_is_linked_from_another():
    linked = {path for p in PAGES for link in links(p) if (path := target(p, link)[0]) != p}
    assert {page.resolve() for page in DOCS.rglob("*.md")} - linked == set()


def first_cells(page, heading):
    """Of the tables from that heading to the next."""
    section = read(DOCS / page).split(f"# {heading}\n")[1].split("\n#")[0]
    return re.findall(r"^\| (.*?) \|", section, re.M)


def names_in(page, heading):
    return set(re.findall(r"`([^`]+)`", " ".join(first_cells(page, heading))))


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_the_reference_has_the_flags_of_each_command(command, capsys):
    (usage,) = [u for u in names_in("reference.md", "Commands") if u.split()[0] == command]
    with pytest.raises(SystemExit):
        importlib.import_module(cli._COMMANDS[command][0]).main(["--help"])
    options = re.findall(r"^  (-\S+)", capsys.readouterr().out, re.M)
    assert set(FLAG.findall(usage)) == set(options) - {"-h,"}


def test_the_reference_has_every_setting_and_code():
    settings = {field.name.replace("_", "-") for field in dataclasses.fields(Settings)}
    assert names_in("reference.md", "Project settings") == settings
    assert names_in("reference.md", "Codes") == set(codes())


@pytest.mark.parametrize("page", ["editor.md", "../extension/README.md"])
def test_the_editors_settings_are_listed(page):
    manifest = json.loads(read(ROOT / "package.json"))
    assert names_in(page, "Settings") == set(manifest["contributes"]["configuration"]["properties"])


def test_the_python_api_is_listed():
    listed = {name.partition("(")[0] for name in names_in("python.md", "The API")}
    assert {f"jaxscope.{name}" for name in jaxscope.__all__} <= listed


def run_console(folder, text):
    command, *shown = text.splitlines()
    program, *arguments = shlex.split(command.removeprefix("$ "))
    process = python(folder, *([] if program == "python" else ["-m", program]), *arguments)
    output = process.stdout + process.stderr
    assert "jaxscope: warning" not in output, output
    expected = [line for line in shown if HEADLINE.match(line)] or shown
    assert set(expected) - {"...", *output.splitlines()} == set(), output


def apply_diff(folder, text):
    header, old, new = text.splitlines()
    path = folder / header.removeprefix("--- ")
    assert old[1:] in read(path)
    path.write_text(read(path).replace(old[1:], new[1:]), encoding="utf-8")


def pages_to_run():
    if os.environ.get("JAXSCOPE_TEST_PAGES") != "all":
        return MAIN_PAGES
    pages = {p.relative_to(DOCS).as_posix() for p in DOCS.rglob("*.md") if "```console" in read(p)}
    return sorted(pages.difference(*CONTINUED_BY.values()))


@pytest.mark.parametrize("page", pages_to_run())
def test_the_example_prints_the_headlines_that_are_shown(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns(".*"))
    (tmp_path / "pyproject.toml").touch()
    for name in [page, *CONTINUED_BY.get(page, [])]:
        blocks = BLOCK.findall(read(DOCS / name))
        assert "console" in dict(blocks)
        for language, text in blocks:
            if language == "python" and (file := re.match(r"# (\w+\.py)\n", text)):
                (tmp_path / file[1]).write_text(text, encoding="utf-8")
            elif language == "diff":
                apply_diff(tmp_path, text)
            elif language == "console":
                run_console(tmp_path, text)
