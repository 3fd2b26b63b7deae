"""What reading needs to know of the processes that share a file."""

from collections.abc import Callable
from typing import Any, TypeVar

from nbtensor_ops.backend import HostArray

Result = TypeVar("Result")


class Ranks:
    """One process, which reads every row. With several, each must make the same calls in the same order."""

    index, count = 0, 1

    def rows(self, own: HostArray) -> HostArray:
        """The arrays of all ranks, joined along the first axis."""
        return own

    def values(self, own: object) -> list[Any]:
        """The JSON value of each rank."""
        return [own]

    def together(self, purpose: str, attempt: Callable[[], Result]) -> Result:
        """The result of `attempt`. If it fails on any rank, this raises on all."""
        return attempt()


ALONE = Ranks()
