"""What an edit outdates, within one step."""

import pytest

from jaxscope.source import dependents

SOURCE = """\
SCALE = 2

class Block:
    def __call__(self, x):
        inner = x * SCALE
        return inner + 1

def penalty(w):
    return w * w

def loss(block, w, x):
    early = w + 1
    side = penalty(early)
    h = block(x)
    h = h * 3
    print(h)
    return h + side

def main():
    w = 1
    for _ in range(9):
        w = w - loss(Block(), w, 2)
"""
TRACED = {"Block.__call__", "penalty", "loss"}


@pytest.mark.parametrize(
    ("old", "new", "lines", "functions"),
    [
        ("h * 3", "h * 4", {15, 17}, set()),
        ("w + 1\n    side", "w + 2\n    side", {9, 12, 13, 17}, {"penalty"}),
        ("inner + 1", "inner + 2", {6, 14, 15, 17}, set()),
        ("SCALE = 2", "SCALE = 3", {5, 6, 14, 15, 17}, set()),
        ("    h = h * 3\n", "    # h = h * 3\n", {17}, set()),
        ("h * 3", "h*3  # three", set(), set()),
        ("print(h)", "print(h, w)", set(), set()),
        ("h * 3", "h *", set(), set()),
    ],
)
def test_only_what_follows_from_an_edit_depends_on_it(old, new, lines, functions):
    found = dependents.of_edits({"a.py": SOURCE}, {"a.py": SOURCE.replace(old, new)}, TRACED, ())
    assert {line for _, line in found.lines if line in (5, 6, 9, 12, 13, 14, 15, 17)} == lines
    assert found.functions == functions


def test_a_layer_feeds_the_next():
    now = {"a.py": SOURCE.replace("inner + 1", "inner + 2")}
    found = dependents.of_edits({"a.py": SOURCE}, now, TRACED, {"Block.__call__"})
    assert ("a.py", 5) in found.lines and found.functions == {"Block.__call__"}
