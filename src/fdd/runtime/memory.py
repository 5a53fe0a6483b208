"""Reporting a failed allocation as an error of one input, so that a job continues with the next."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fdd.errors import MediaError

# PyTorch raises a plain RuntimeError for a failed host allocation.
ALLOCATION_FAILURE = re.compile(r"DefaultCPUAllocator|bad_alloc|bad allocation|out of memory")


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Raise `MediaError` if an allocation in the block fails."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not ALLOCATION_FAILURE.search(str(error)):
            raise
        raise MediaError("out of memory; free some memory, or use a smaller image") from error
