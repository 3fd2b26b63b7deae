"""The benchmark for implicit, through the search that its models' `recommend` calls."""

import itertools
from typing import Any

import numpy as np
from implicit.cpu.topk import topk

from nbtensor_bench.suite.data import Problem, Step, in_turn
from nbtensor_bench.suite.problems import RETRIEVED

_BLOCK = 65_536


class Steps:
    """Each public method sets up the benchmark of its name."""

    def __init__(self, problem: Problem, threads: int) -> None:
        self._problem, self._threads = problem, threads

    def retrieval(self) -> Step:
        """Searches blocks of items and merges their best, which is faster than one call on all of them."""
        (items,), ((queries, seen),) = self._problem.weights, self._problem.batches
        bounds = np.linspace(0, len(items), 2 + len(items) // _BLOCK).astype(int)
        blocks = [(start, items[start:end], seen[:, start:end]) for start, end in itertools.pairwise(bounds)]

        def search() -> Any:
            ids, scores = [], []
            for start, block, skipped in blocks:
                found = topk(block, queries, RETRIEVED, filter_query_items=skipped, num_threads=self._threads)
                ids.append(start + found[0])
                scores.append(found[1])
            return np.take_along_axis(np.hstack(ids), np.argsort(-np.hstack(scores))[:, :RETRIEVED], 1)

        return in_turn(search, [[]], np.asarray)
