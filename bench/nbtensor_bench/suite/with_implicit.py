"""The benchmark for implicit, through the search that its models' `recommend` calls."""

import numpy as np
from implicit.cpu.topk import topk

from nbtensor_bench.suite.data import Problem, Step, in_turn
from nbtensor_bench.suite.problems import RETRIEVED


class Steps:
    """Each public method sets up the benchmark of its name."""

    def __init__(self, problem: Problem, threads: int) -> None:
        self._problem, self._threads = problem, threads

    def retrieval(self) -> Step:
        (items,) = self._problem.weights
        return in_turn(
            lambda queries, seen: topk(items, queries, RETRIEVED, filter_query_items=seen, num_threads=self._threads)[
                0
            ],
            self._problem.batches,
            np.asarray,
        )
