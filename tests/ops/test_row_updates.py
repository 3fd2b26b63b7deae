"""The generated kernels on sparse tables, against SciPy and the update of a stored gradient."""

import numpy as np
import pytest
import scipy.sparse

from nbtensor_ops import cpu, formulas, launcher, update_rules
from nbtensor_ops.codegen.entries import OWN, Applied, Entries, Scales
from nbtensor_ops.codegen.pooling import Pooling, record_poolings
from nbtensor_ops.codegen.row_steps import RowUpdate, Sum, Term
from nbtensor_ops.codegen.row_updates import record_row_updates
from nbtensor_ops.recording import Recording

INT64, HYPER = np.dtype("int64"), (0.1, 0.01, 0.5, 2.0, 0.1, 0.2, 0.3, 0.4)
SLOW = pytest.mark.slow


def bags(seed, count, rows, table_rows, dtype="float32", ids=None):
    """Unsorted bags with a few hot ids, padding, and often an empty bag and a long one."""
    rng = np.random.RandomState(seed)
    if ids is None:
        ids = np.where(rng.rand(count) < 0.4, rng.randint(-1, 3, count), rng.randint(0, table_rows, count))
    indptr = np.r_[0, np.sort(count * rng.rand(rows - 1) ** 4).astype(INT64), count]
    return ids, indptr, rng.randn(count).astype(dtype)


def as_matrix(ids, indptr, values, table_rows):
    rows, kept = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr)), ids >= 0
    return scipy.sparse.coo_matrix((values[kept].astype("f8"), (rows[kept], ids[kept])), (len(indptr) - 1, table_rows))


def places(recording, batch, arrays):
    ids, indptr = recording.input(0, None, None, INT64), recording.input(1, None, batch[1].shape, INT64)
    others = [recording.input(3 + at, None, x.shape, x.dtype) for at, x in enumerate(arrays)]
    return Entries(ids, indptr, True), recording.input(2, None, None, batch[2].dtype), others


def fused_step(rule, batch, rows, tables, hyper=HYPER):
    recording, arrays = Recording(), [np.array(hyper, "f8"), rows, *[table.copy() for table in tables]]
    entries, values, (numbers, source, weight, *states) = places(recording, batch, arrays)
    record_row_updates(
        recording, [RowUpdate(rule, weight, states, numbers, Sum((Term(entries, source, Scales(values)),)))]
    )
    recording.finish()(*batch, *arrays)
    return arrays[2:]


def stored_step(rule, batch, rows, tables):
    matrix, (weight, *states) = as_matrix(*batch, len(tables[0])), [table.copy() for table in tables]
    used = np.unique(matrix.col).astype(INT64)
    gradient = (matrix.T @ rows)[used].astype(rows.dtype)
    if len(used) and rule is update_rules.row_adagrad:
        cpu.update_by_row(used, gradient, weight, *states, HYPER)
    elif len(used):
        cpu.update(rule, used, gradient, weight, states, HYPER)
    return weight, *states


def operands(rule, rows, table_rows, width, dtype="float32"):
    rng, shape = np.random.RandomState(0), (table_rows, width)
    states = [(table_rows, 1)] if rule is update_rules.row_adagrad else [shape] * update_rules.STATE_COUNTS[rule]
    return rng.randn(rows, width).astype(dtype), [rng.uniform(0.5, 1, x).astype(dtype) for x in (shape, *states)]


@pytest.fixture
def threads():
    before = launcher.get_num_threads()
    yield launcher.set_num_threads
    launcher.set_num_threads(before)


@pytest.mark.parametrize(
    ("rule", "width", "dtype"),
    [
        (update_rules.sgd, 1, "float32"),
        (update_rules.adam, 21, "float32"),
        pytest.param(update_rules.row_adagrad, 1, "float32", marks=SLOW),
        pytest.param(update_rules.row_adagrad, 35, "float64", marks=SLOW),
        pytest.param(update_rules.ftrl, 1, "float64", marks=SLOW),
        pytest.param(update_rules.adagrad, 2, "float32", marks=SLOW),
        pytest.param(update_rules.ftml, 3, "float32", marks=SLOW),
        pytest.param(update_rules.sgd_momentum, 1000, "float32", marks=SLOW),
    ],
)
def test_a_fused_step_is_that_of_the_stored_gradient(rule, width, dtype):
    for seed, (count, rows, table_rows) in enumerate([(0, 3, 5), (1, 1, 5), (70, 9, 50), (9000, 200, 2000)]):
        batch, (source, tables) = (
            bags(seed, count, rows, table_rows, dtype),
            operands(rule, rows, table_rows, width, dtype),
        )
        unused = np.setdiff1d(np.arange(table_rows), batch[0])
        results = fused_step(rule, batch, source, tables), stored_step(rule, batch, source, tables), tables
        for got, want, before in zip(*results, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
            assert np.array_equal(got[unused], before[unused])


@pytest.mark.parametrize(("width", "shift"), [(21, 0), (1, 4)])
def test_a_bucket_with_more_rows_than_slots_steps_each_row_once(width, shift):
    candidates = np.arange(200_000)
    crowded = candidates[((candidates >> shift) * 0x9E3779B1 & 0xFFFFFFFF) < 2**32 // 100]  # all in the first bucket
    batch = bags(0, 6000, 50, 0, ids=np.random.RandomState(0).choice(crowded, 6000))
    source, tables = operands(update_rules.adam, 50, len(candidates), width)
    results = [step(update_rules.adam, batch, source, tables) for step in (fused_step, stored_step)]
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_a_fused_step_has_the_same_bits_for_any_thread_count(threads):
    batch, results = bags(0, 60_000, 500, 3000), []
    source, tables = operands(update_rules.sgd, 500, 3000, 1)
    for count in (1, 2, 7):
        threads(count)
        results.append(fused_step(update_rules.sgd, batch, source, tables, (1, 0, 1, 0, 0, 0, 0, 0))[0].tobytes())
    assert len(set(results)) == 1


def test_the_sum_of_a_hot_row_does_not_drift():
    count, table = 2_000_000, np.zeros((2, 1), "f")
    batch = np.ones(count, INT64), np.array([0, count]), np.full(count, 0.1, "f")
    (weight,) = fused_step(update_rules.sgd, batch, np.ones((1, 1), "f"), [table], (1, 0, 1, 0, 0, 0, 0, 0))
    np.testing.assert_allclose(weight.ravel(), [0, -0.1 * count], rtol=1e-5)
    np.testing.assert_allclose(pooled(batch, [table + 1, np.ones((2, 5), "f")])[1], 0.01 * count, rtol=1e-5)


def pooled(batch, tables):
    """The product with the first table, and that of the squares with the others."""
    recording, square = Recording(), Applied(formulas.square, (OWN,))
    entries, values, inputs = places(recording, batch, tables)
    poolings = [
        Pooling(recording.output((len(batch[1]) - 1, x.shape[1]), x.dtype), x, Scales(values, formula), formula)
        for x, formula in zip(inputs, [OWN, *[square] * len(tables)], strict=False)
    ]
    record_poolings(recording, entries, poolings)
    return recording.finish()(*batch, *tables)


@pytest.mark.parametrize(
    ("widths", "table_rows", "dtype"),
    [
        ((1, 5), 40, "float32"),
        pytest.param((200, 17, 64), 3000, "float32", marks=SLOW),
        pytest.param((33, 16), 12000, "float64", marks=SLOW),
    ],
)
def test_pooling_gives_the_products(widths, table_rows, dtype):
    tables = [np.random.RandomState(width).randn(table_rows, width).astype(dtype) for width in widths]
    for seed, (count, rows) in enumerate([(0, 2), (1, 1), (512, 1), (513, 1), (1024, 1), (9000, 60)]):
        ids, indptr, values = batch = bags(seed, count, rows, table_rows, dtype)
        for at, (got, table) in enumerate(zip(pooled(batch, tables), tables, strict=True)):
            power = 2 if at else 1
            want = as_matrix(ids, indptr, values**power, table_rows) @ table**power
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)
