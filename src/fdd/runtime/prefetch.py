"""Prefetching and batching of iterables, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch_map(function: Callable[[T], R], items: Iterable[T], prefetch_count: int = 2) -> Iterator[R]:
    """Yield `function` of each item in order, with up to `prefetch_count` calls running in background threads.

    >>> list(prefetch_map(str, range(3)))
    ['0', '1', '2']
    """
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(prefetch_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (len(pending) > prefetch_count or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def batch_by_size(items: Iterable[T], get_size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yield consecutive batches of `items`. A batch ends as soon as the sum of its sizes reaches `limit`.

    >>> list(batch_by_size([1, 2, 9, 1], int, 3))
    [[1, 2], [9], [1]]
    """
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += get_size(item)
        if total >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
