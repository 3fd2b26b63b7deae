"""Every way of writing in place leaves a record, and names all the rows that it changes."""

import weakref

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import nd
from nbtensor.core import writes

SHAPE, ROWS = (6, 3), [1, 4]


def sparse_rows(dtype="float32"):
    return nd.sparse.row_sparse_array((np.full((2, 3), 0.5, dtype), ROWS), shape=SHAPE)


def table(stype="default", dtype="float32"):
    return nd.array(np.arange(1, 19).reshape(SHAPE), dtype=dtype).tostype(stype)


def reported_rows(x, write):
    """The rows reported for `write(x)`, or None for any. Checks them against those that really changed."""
    reports, before, time = [], x.asnumpy(), writes.last_write(x)
    writes.watch_rows(x, reports.append)
    write(x)
    changed = np.flatnonzero((x.asnumpy() != before).any(1)).tolist()
    assert changed and reports and writes.last_write(x) > time
    if any(rows is None for rows in reports):
        return None
    rows = np.unique(np.concatenate(reports)).tolist()
    assert set(changed) <= set(rows)
    return rows


@pytest.mark.parametrize(
    "write,rows",
    [
        (lambda x: x.__setitem__([4, 1, 4], 0), ROWS),
        (lambda x: x.__iadd__(sparse_rows()), ROWS),
        (lambda x: nd.sgd_update(x, sparse_rows(), lr=1, out=x), ROWS),
        (lambda x: nd.sgd_update(x, sparse_rows(), lr=1, wd=0.1, lazy_update=False, out=x), None),
        (lambda x: x.__setitem__(slice(None), 0), None),
        (lambda x: x.__setitem__((slice(2, 4), 1), 0), None),
        (lambda x: x.__setitem__(([0, 5], [1, 2]), 0), None),
        (lambda x: x[3:].__setitem__([0], 0), None),
        (lambda x: x.__imul__(2), None),
        (lambda x: nd.exp(x, out=x), None),
        (lambda x: nd.ones(SHAPE).copyto(x), None),
        (lambda x: mx.init.Uniform()(mx.init.InitDesc("x_weight"), x), None),
    ],
)
def test_writes_report_their_rows(write, rows):
    assert reported_rows(table(), write) == rows


@pytest.mark.parametrize("name", ["sgd", "adam", "adagrad", "ftrl", "rmsprop", "adamax", "nadam"])
@pytest.mark.parametrize("is_lazy", [True, False])
@pytest.mark.parametrize("stype,dtype", [("default", "float32"), ("row_sparse", "float32"), ("default", "float16")])
def test_a_lazy_step_reports_the_rows_of_its_gradient(name, is_lazy, stype, dtype):
    optimizer = mx.optimizer.create(name, learning_rate=0.5, wd=0.1, lazy_update=is_lazy, multi_precision=True)
    rows = reported_rows(table(stype, dtype), lambda x: mx.optimizer.get_updater(optimizer)(0, sparse_rows(dtype), x))
    assert rows == (ROWS if is_lazy else None)


def test_views_share_memory_and_copies_do_not():
    x = table()
    assert all(writes.shares_memory(x, view) for view in (x[1], x[2:4], x.reshape(-1), x.detach()))
    assert not any(writes.shares_memory(x, other) for other in (x.copy(), x + 0, x[[1]]))


def test_watching_does_not_keep_an_array_alive():
    x = table()
    writes.watch_rows(x, print)
    reference = weakref.ref(x)
    del x
    assert reference() is None
