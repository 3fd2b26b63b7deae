"""How a table's numbers are scaled and bucketed, which is worked out from a sample of its rows."""

import math
from typing import NamedTuple

import numpy as np

from nbtensor_ops.backend import HostArray

_SAMPLED_NUMBERS = 2**21
_MOST_BUCKETS = 64


class Sample:
    """A fair sample of the rows of a matrix that comes in blocks. A few million numbers are all kept."""

    def __init__(self, width: int, seed: int) -> None:
        self._size, self._random = _SAMPLED_NUMBERS // (width + 1) + 1, np.random.default_rng([seed, width])
        self._rows, self._lots = [np.zeros((0, width))], [np.zeros(0)]
        self._bar, self._count = 1.0, 0

    def add(self, rows: HostArray) -> None:
        """Each row draws a lot, and the lowest lots stay."""
        lots = self._random.random(len(rows))
        chosen = np.flatnonzero(lots < self._bar)
        self._rows.append(rows[chosen])
        self._lots.append(lots[chosen])
        self._count += len(chosen)
        if self._count > 1.5 * self._size:
            self.rows()

    def rows(self) -> HostArray:
        """The sample so far."""
        rows, lots = np.concatenate(self._rows), np.concatenate(self._lots)
        if len(lots) > self._size:
            self._bar = np.partition(lots, self._size)[self._size]
            rows, lots = rows[lots < self._bar], lots[lots < self._bar]
        self._rows, self._lots, self._count = [rows], [lots], len(lots)
        return rows


def centre_and_scale(numbers: HostArray, weights: HostArray | None = None) -> tuple[float, float]:
    """The mean and the standard deviation of finite numbers, or 1 for that if they are all equal."""
    unit = float(np.abs(numbers).max(initial=0)) or 1.0  # whose squares cannot overflow
    shrunk = numbers / unit if len(numbers) else np.zeros(1)
    centre = float(np.average(shrunk, weights=weights))
    deviation = math.sqrt(np.average((shrunk - centre) ** 2, weights=weights))
    return centre * unit, deviation * unit if deviation > 1e-15 else 1.0


def _edges(ordered: HostArray, buckets: int) -> HostArray:
    """Half the edges share out the rows and half the distinct numbers, so that a spike cannot use up all."""
    distinct = np.unique(ordered)
    places = np.arange(len(distinct))
    if len(distinct) > buckets:
        shares = np.arange(1, buckets // 2 + 1) / (buckets // 2 + 1)
        by_rows = distinct.searchsorted(ordered[(shares * len(ordered)).astype(np.int64)])
        places = np.union1d(by_rows, (shares * len(distinct)).astype(np.int64))
    places = places[places > 0][: buckets - 1]
    return distinct[places - 1] / 2 + distinct[places] / 2  # between numbers, where their rounding changes no bucket


class NumberCoding(NamedTuple):
    """For each column, the `edges` between its buckets, padded with NaN, and its bounds, centre and scale."""

    edges: HostArray
    scalings: HostArray

    @staticmethod
    def of(sample: HostArray, buckets: int | None = None) -> "NumberCoding":
        """A coding with up to so many `buckets`. By default there are more of them for more rows."""
        buckets = buckets or min(_MOST_BUCKETS, max(2, math.isqrt(len(sample)) // 3))
        edges, scalings = np.full((sample.shape[1], buckets - 1), np.nan), np.zeros((sample.shape[1], 4))
        for column, numbers in enumerate(sample.T):
            ordered = np.sort(numbers[np.isfinite(numbers)])
            found = _edges(ordered, buckets)
            edges[column, : len(found)] = found
            low, high = ordered[[0, -1]].tolist() if len(ordered) else (0.0, 0.0)
            # A trend may go on for as far again as it has been seen, but one wild number must not swamp the rest.
            bounds = np.nan_to_num([low - (high - low), high + (high - low)])
            scalings[column] = *bounds, *centre_and_scale(ordered)
        return NumberCoding(edges, scalings)

    @property
    def sizes(self) -> list[int]:
        """Each column's number of buckets, and one more for a missing number."""
        return (np.isfinite(self.edges).sum(axis=1) + 2).tolist()
