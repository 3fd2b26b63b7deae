"""The ranks of a run that `mpiexec` has started."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.core.launch import launched_ranks
from nbtensor.io.table.ranks import ALONE, Ranks, Result
from nbtensor_ops.backend import HostArray


class _Launched(Ranks):
    def __init__(self) -> None:
        from nbtensor.kvstore.world import the_world  # starts MPI

        self._world = the_world()
        self.index, self.count = self._world.rank, self._world.size

    def rows(self, own: HostArray) -> HostArray:
        self._world.meet("joining rows")
        return self._world.gather_rows(np.ascontiguousarray(own), self._world.gather(np.array([len(own)]))[:, 0])

    def values(self, own: object) -> list[Any]:
        self._world.meet("comparing values")
        return self._world.gather_json(own)

    def together(self, purpose: str, attempt: Callable[[], Result]) -> Result:
        return self._world.together(purpose, attempt)


def ranks_of_this_run() -> Ranks:
    """All the processes that were launched together, or this one alone."""
    return _Launched() if launched_ranks() > 1 else ALONE
