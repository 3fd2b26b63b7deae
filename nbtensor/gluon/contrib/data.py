"""The sampler that MXNet keeps under `contrib`."""

from collections.abc import Iterator

from nbtensor.core.arguments import as_bool
from nbtensor.gluon.data.sampler import Sampler, at_least
from nbtensor.missing import explain_missing

__all__ = ["IntervalSampler"]


class IntervalSampler(Sampler):
    """Every `interval`-th index below `length`, from 0. With `rollover` it goes on from 1, from 2, and so on."""

    def __init__(self, length: int, interval: int, rollover: bool = True) -> None:
        self._interval = at_least(1, interval, "interval")
        self._length = at_least(self._interval, length, "length, which must hold one interval,")
        self._rollover = as_bool(rollover, "rollover")

    def __iter__(self) -> Iterator[int]:
        for start in range(self._interval if self._rollover else 1):
            yield from range(start, self._length, self._interval)

    def __len__(self) -> int:
        return self._length if self._rollover else len(range(0, self._length, self._interval))


explain_missing(__name__)
