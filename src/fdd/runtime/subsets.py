"""Deterministic subsampling of a sequence."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def select_evenly_spaced(items: Sequence[T], max_count: int | None) -> list[T]:
    """Return up to `max_count` evenly spaced `items`, or all of them if `max_count` is None or 0.

    >>> select_evenly_spaced(range(10), 3)
    [0, 3, 6]
    """
    count = min(max_count or len(items), len(items))
    return [items[index * len(items) // count] for index in range(count)]
