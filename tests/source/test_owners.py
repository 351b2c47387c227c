"""Whose file a path is."""

import json
import os
import sysconfig

import jax
import numpy
import pytest

import jaxscope
import programs
from jaxscope.source.owners import is_installed, owner_of

SCRIPTS = sysconfig.get_path("scripts")


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        (jax.__file__, "jax"),
        (numpy.__file__, "library"),
        (json.__file__, "other"),
        (os.path.dirname(os.__file__), "other"),
        (jaxscope.__file__, "other"),
        (os.path.join(SCRIPTS, "pytest"), "other"),
        (os.path.join(SCRIPTS, "train.py"), "user"),
        ("/home/me/bin/train", "user"),
        ("<string>", "other"),
        ("/home/me/research-packages/train.py", "user"),
        ("/home/me/jax/train.py", "user"),
        ("/env/site-packages", "library"),
        ("/env/dist-packages/models/layers.py", "user"),
        ("/env/site-packages/models_extra/layers.py", "library"),
        ("/env/site-packages/tools/losses.py", "user"),
        ("/env/site-packages/tools/other.py", "library"),
    ],
)
def test_owner(path, owner):
    assert owner_of(path, adopted=["models", "tools.losses"]) == owner


def test_a_path_from_another_machine():
    assert is_installed(r"C:\env\Lib\site-packages\optax\base.py")
    assert not is_installed(r"C:\research-packages\train.py")


def test_the_installed_command_is_not_among_the_users_calls(tmp_path):
    (tmp_path / "main.py").write_text("import jax.numpy as jnp\nprint(jnp.log(-jnp.ones(2)))\n")
    command = os.path.join(SCRIPTS, "jaxscope")
    done = programs.python(tmp_path, command, "run", "--json", "report.json", "main.py")
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [frame["file"] for frame in finding["stack"]] == ["main.py"]
    assert command not in done.stdout + done.stderr
