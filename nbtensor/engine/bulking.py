"""MXNet's hint of how many operators its engine should queue at a time. nbtensor queues none, so it has no effect."""

import contextlib
from collections.abc import Iterator

from nbtensor.core.arguments import as_int

_size = 0


def set_bulk_size(size: int) -> int:
    """Note the hint, and return the earlier one."""
    global _size
    earlier, _size = _size, as_int(size, "size")
    return earlier


@contextlib.contextmanager
def bulk(size: int) -> Iterator[None]:
    """A `with` block in which the hint is `size`."""
    earlier = set_bulk_size(size)
    try:
        yield
    finally:
        set_bulk_size(earlier)
