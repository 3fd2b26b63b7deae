"""The first few of each row of a product that is never stored."""

import numpy as np
import pytest

from nbtensor_ops import launcher
from nbtensor_ops.cpu.linalg.ranking import Ranking, rank_into
from nbtensor_ops.products import Epilogue, Product
from nbtensor_ops.routines import AT_ONCE


@pytest.mark.parametrize("seed", range(40))
def test_exact_scores_in_any_order_against_a_stable_sort(seed, threads):
    rng = np.random.default_rng(seed)
    rows, columns, depth = rng.choice([1, 5, 13, 200]), rng.choice([2, 17, 600, 9000]), rng.choice([2, 70])
    count, spread = min(rng.choice([1, 2, 17, 300]), columns), rng.choice([1, 3, 1000])
    a, b = rng.integers(-2, 3, (rows, depth)).astype("f"), rng.integers(-spread, spread, (columns, depth)).astype("f")
    if seed % 3 == 0:
        b = np.sort(b, 0)
    is_ascending, exact = bool(seed % 2), a @ b.T
    values, places = np.empty((rows, count), "f"), np.empty((rows, count), "i8")
    threads(int(rng.choice([1, 2, 5, 16])))
    product, ranking = Product(1, rows, depth, columns, False, True), Ranking(count, is_ascending, False)
    rank_into(AT_ONCE, values, places, (a, b), product, Epilogue(), False, ranking)
    np.testing.assert_array_equal(places, np.argsort(exact if is_ascending else -exact, kind="stable")[:, :count])
    np.testing.assert_array_equal(values, np.take_along_axis(exact, places, 1))


@pytest.mark.parametrize("count", [10, 1000])
@pytest.mark.parametrize("thread_count", [1, 64, launcher.MAX_THREADS])
def test_scratch_for_a_million_items_is_small(count, thread_count, threads):
    class Counting:
        held = 0

        def temporary(self, shape, dtype):
            buffer = np.broadcast_to(np.zeros((), dtype), shape)
            self.held += buffer.nbytes
            return buffer

        def launch(self, *arguments):
            pass

        release = launch

    stage, out = Counting(), np.empty((512, count))
    threads(thread_count)
    product = Product(1, 512, 64, 10**6, False, True)
    rank_into(stage, out, out, (None, None), product, Epilogue(), False, Ranking(count, False, True))
    assert 0 < stage.held < 50 << 20
