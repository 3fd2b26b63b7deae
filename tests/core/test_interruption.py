"""Whatever interrupts a write, and whichever thread reads meanwhile, every array is well formed."""

import operator
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from interruption import ERRORS, interrupted_everywhere
from nbtensor import autograd, nd

OLD, NEW = np.zeros((2, 5, 2), "float32")
OLD[[1, 4]], NEW[[0, 2, 4]] = 1, 2


def accumulate(target, source):
    x = nd.ones(target.shape)
    autograd.mark_variables(x, target, "add")
    with autograd.record():
        y = x * source
    y.backward()


WRITES = {
    "copy": (lambda target, source: source.copyto(target), NEW),
    "add": (operator.iadd, OLD + NEW),
    "clear": (lambda target, source: operator.setitem(target, slice(None), 0), OLD * 0),
    "backward": (accumulate, OLD + NEW),
}


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
@pytest.mark.parametrize("name", WRITES)
def test_an_interrupted_write_leaves_the_old_values_or_the_new(name, stype, error):
    (write, after), source = WRITES[name], nd.array(NEW).tostype(stype)

    def prepare():
        target = nd.array(OLD).tostype(stype)
        return lambda: write(target, source), target

    for target in interrupted_everywhere(prepare, error):
        assert pickle.loads(pickle.dumps(target)).tolist() in (OLD.tolist(), after.tolist())


@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
def test_a_reader_never_pairs_new_values_with_old_indices(stype):
    versions = [nd.array(values).tostype(stype) for values in (OLD, NEW)]
    table, ids, seen, done = versions[0].copy(), nd.arange(5), set(), threading.Event()

    def read():
        while not done.is_set():
            for result in (table[ids], table * 1, table):
                try:
                    seen.add(result.asnumpy().tobytes())
                except Exception as error:
                    seen.add(error)

    reader, interval = threading.Thread(target=read), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        reader.start()
        for turn in range(3000):
            versions[turn % 2].copyto(table)
    finally:
        done.set()
        reader.join()
        sys.setswitchinterval(interval)
    assert seen and seen <= {OLD.tobytes(), NEW.tobytes()}


def test_two_threads_can_add_rows_to_one_table():
    table = nd.sparse.zeros("row_sparse", (600, 2))

    def write(first):
        for row in range(first, 600, 2):
            grad = nd.sparse.row_sparse_array(([[-row, -row]], [row]), shape=table.shape)
            nd.sparse.sgd_update(table, grad, lr=1.0, out=table)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, (0, 1)))
    assert table.tolist() == [[row, row] for row in range(600)]
