"""Whose file a path is."""

import json
import os

import jax
import numpy
import pytest

import jaxscope
from jaxscope.source.installed import is_installed, owner_of


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        (jax.__file__, "jax"),
        (numpy.__file__, "library"),
        (json.__file__, "other"),
        (os.path.dirname(os.__file__), "other"),
        (jaxscope.__file__, "other"),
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
