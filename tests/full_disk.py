import resource
from contextlib import contextmanager


@contextmanager
def simulate_full_disk(max_file_size=1000):
    """Simulate a full disk: a write beyond `max_file_size` bytes of any file fails."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
