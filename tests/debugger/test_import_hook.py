import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from jaxscope.engine.import_hook import when_imported


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    finders = list(sys.meta_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("hooked")]:
        del sys.modules[name]
    assert sys.meta_path == finders


def test_acts_after_the_import_and_leaves_no_trace(folder):
    (folder / "hooked").mkdir()
    (folder / "hooked/__init__.py").write_text("")
    (folder / "hooked/part.py").write_text("loader = __loader__\nanswer = 42\n")
    seen = []
    when_imported("hooked.part", lambda module: seen.append(module.answer))
    assert "hooked" not in sys.modules

    assert "answer" in importlib.util.find_spec("hooked.part").loader.get_source("hooked.part")
    assert seen == []

    part = importlib.import_module("hooked.part")
    assert seen == [42]
    assert part.loader is part.__loader__ is part.__spec__.loader
    assert type(part.loader) is importlib.machinery.SourceFileLoader


def test_acts_at_once_on_a_module_that_is_there():
    seen = []
    when_imported("sys", seen.append)
    assert seen == [sys]


def test_namespace_package(folder):
    (folder / "hooked").mkdir()
    seen = []
    when_imported("hooked", seen.append)
    assert [importlib.import_module("hooked")] == seen
    assert "Namespace" in type(seen[0].__spec__.loader).__name__


def test_waits_for_an_import_that_succeeds(folder):
    (folder / "hooked.py").write_text("raise ImportError('not yet')\n")
    seen = []
    when_imported("hooked", seen.append)
    with pytest.raises(ImportError, match="not yet"):
        importlib.import_module("hooked")
    assert seen == []

    (folder / "hooked.py").write_text("")
    assert [importlib.import_module("hooked")] == seen


def test_a_failing_action_is_one_warning(folder, capsys):
    (folder / "hooked.py").write_text("")
    seen = []
    when_imported("hooked", lambda module: module.missing)
    when_imported("hooked", seen.append)
    assert [importlib.import_module("hooked")] == seen
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith("jaxscope: warning: cannot hook into `hooked`: AttributeError")
