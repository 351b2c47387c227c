"""Remembering facts about a syntax tree, without keeping the tree alive."""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def while_alive(compute: Callable[[K], V]) -> Callable[[K], V]:
    """`lru_cache` would keep a tree for every keystroke. A result must not refer to its key."""
    known: weakref.WeakKeyDictionary[K, V] = weakref.WeakKeyDictionary()

    @functools.wraps(compute)
    def recall(key: K) -> V:
        if key not in known:
            known[key] = compute(key)
        return known[key]

    return recall
