"""Walking the program's objects."""

import collections
import functools
import types

from jaxscope.engine import objects

Pair = collections.namedtuple("Pair", "first second")


def paths_to(wanted, root, **options):
    parts = objects.walk([objects.variable("root", root)], **options)
    return [part.path for part in parts if part.value is wanted]


def test_paths_are_expressions_and_the_shortest_comes_first():
    class Base:
        __slots__ = ("slot", "unset")

    class Model(Base):
        pass

    wanted, root = object(), Model()
    root.slot = {"table": [0, Pair(1, wanted)]}
    root.queue = collections.deque([wanted])
    root.options = types.SimpleNamespace(nested=(wanted,))
    paths = paths_to(wanted, root)
    assert paths == ["root.queue[0]", "root.options.nested[0]", "root.slot['table'][1].second"]
    assert all(eval(path, {"root": root}) is wanted for path in paths)


def test_functions_hold_their_variables():
    wanted = object()

    def function(x, default=wanted):
        return wanted, not_yet

    assert paths_to(wanted, function) == ["wanted", "default"]
    assert paths_to(wanted, functools.partial(print, wanted, end=wanted)) == ["", "end"]
    assert paths_to(wanted, [{wanted}, {wanted: 1}]) == ["", ""]
    not_yet = None


def test_cycles_end_and_long_walks_are_cut():
    wanted = object()
    cycle = [wanted]
    cycle.append(cycle)
    assert paths_to(wanted, cycle) == ["root[0]"]
    chain = [wanted]
    for _ in range(5000):
        chain = [chain]
    assert paths_to(wanted, chain) == ["root" + "[0]" * 5001]
    assert paths_to(wanted, chain, limit=5000) == []


def test_a_long_container_gives_both_ends():
    for kind in (list, tuple, collections.deque, lambda numbers: {n: n for n in numbers}):
        for size, kept in [(2, [0, 1]), (3, [0, 1, 2]), (9, [0, 1, 7, 8])]:
            parts = objects.items(kind(range(size)), limit=2)
            assert [(part.key, part.value) for part in parts] == [(n, n) for n in kept]


def test_none_of_the_programs_code_runs():
    ran = []

    def record(*args):
        ran.append(args)
        raise AssertionError

    hooks = ("__getattribute__", "__iter__", "__len__", "__eq__", "__repr__", "__reversed__")
    members = dict.fromkeys((*hooks, "__getitem__", "items"), record)
    meta = type("Meta", (type,), members)
    members |= {"__class__": property(record), "__hash__": object.__hash__}
    wanted = object()
    proxy = meta("Proxy", (), members)()
    object.__setattr__(proxy, "held", wanted)
    root = [
        proxy,
        meta("Sequence", (list,), members)([wanted] * 2),
        meta("Table", (dict,), members)(key=wanted),
        meta("Bound", (functools.partial,), members)(print, end=wanted),
        {proxy: 1},
    ]
    paths = paths_to(wanted, root)
    assert not ran
    assert paths == ["root[0].held", "root[1][0]", "root[1][1]", "root[2]['key']", "end"]
