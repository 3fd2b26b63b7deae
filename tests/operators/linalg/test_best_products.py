"""`topk_dot` against a stable sort of all scores, on every route."""

import numpy as np
import pytest
import scipy.sparse

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.operators.linalg import best_products


def reference(queries, items, k, seen):
    with np.errstate(invalid="ignore"):
        all_scores = (queries[:, None].astype("f8") * items).sum(2)
    scores, indices = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
    for at, row in enumerate(all_scores):
        order = np.lexsort((-np.nan_to_num(row, posinf=np.inf, neginf=-np.inf), ~np.isnan(row)))
        kept = order[~seen[at, order]][:k]
        scores[at, : len(kept)], indices[at, : len(kept)] = row[kept], kept
    return scores, indices


def stored_zeros(seen):
    return nd.array(scipy.sparse.csr_array(seen), dtype="float32") * 0


def check(queries, items, k, seen, dtype="float32", stype="default"):
    arrays = [nd.array(x, dtype=dtype).tostype(stype) for x in (queries, items)]
    with nd.sparse.strict_mode():
        found = nd.topk_dot(*arrays, k, stored_zeros(seen) if seen.any() else None)
    assert [x.dtype for x in found] == [np.dtype(dtype), np.int64]
    for got, want in zip(found, reference(queries, items, k, seen), strict=True):
        np.testing.assert_array_equal(got.asnumpy(), want)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(best_products, "_BLOCK_ELEMENTS", 3000)
    monkeypatch.setattr(best_products, "_FEWEST_COLUMNS", 100)
    monkeypatch.setattr(best_products, "most_rows", lambda count: 7)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("seed", range(60))
def test_whole_scores_with_ties_and_exclusions(seed):
    rng = np.random.default_rng(seed)
    rows, columns, depth = rng.choice([1, 2, 20]), rng.choice([1, 30, 700, 4000]), rng.choice([1, 3, 5])
    queries, items = rng.integers(-3, 4, (rows, depth)) * 1.0, rng.integers(-9, 9, (columns, depth)) * 1.0
    items[rng.random(columns) < 0.2] = 0
    if seed % 4 == 0:
        items[rng.integers(0, columns, 3), 0] = np.nan, np.inf, -np.inf
    seen = rng.random((rows, columns)) < rng.choice([0, 0.1, 0.999, 1], (rows, 1)) * (seed % 5 > 0)
    dtype, stype = ("float32", "float64", "float32")[seed % 3], {0: "row_sparse", 1: "csr"}.get(seed % 7, "default")
    check(queries, items, rng.choice([1, 5, 40, 900]), seen, dtype, stype)


@pytest.mark.parametrize("columns", [5, 5000])
def test_an_item_that_scores_minus_infinity_is_still_found(columns):
    seen = np.arange(columns)[None] < columns - 2
    check(np.ones((1, 1)), np.full((columns, 1), -np.inf), 3, seen)


@pytest.mark.parametrize("rows,columns,depth,k", [(0, 4, 2, 3), (3, 0, 2, 3), (3, 400, 0, 3), (3, 4, 2, 0)])
def test_empty_axes(rows, columns, depth, k):
    check(np.ones((rows, depth)), np.ones((columns, depth)), k, np.zeros((rows, columns), bool))


def test_threads_that_share_the_items_skip_the_same_ones():
    rng = np.random.default_rng(0)
    queries, items = rng.integers(-3, 4, (3, 16)), rng.integers(-9, 9, (60_000, 16))
    check(queries, items, 10, rng.random((3, 60_000)) < [[0.9999], [0.5], [0]])


def test_float16_is_ranked_before_it_is_rounded():
    items = np.array([[2048, 0], [2048, 1], [2048, 0.5]])
    indices = nd.topk_dot(nd.ones((1, 2), dtype="float16"), nd.array(items, dtype="float16"), 3)[1]
    assert indices.asnumpy().tolist() == [[1, 2, 0]]


def test_only_chosen_items_get_a_gradient_and_places_left_over_give_none():
    queries, items = nd.array([[1, 2]]), nd.array([[9, 9], [1, 0], [8, 8], [0, 3]])
    queries.attach_grad()
    items.attach_grad(stype="row_sparse")
    with autograd.record(), nd.sparse.strict_mode():
        scores, _ = nd.topk_dot(queries, items, 3, stored_zeros([[1, 0, 1, 0]]))
        scores.backward(nd.array([[10, 1, np.nan]]))
    assert queries.grad.asnumpy().tolist() == [[1, 30]]
    assert items.grad.indices.asnumpy().tolist() == [1, 3]
    assert items.grad.data.asnumpy().tolist() == [[1, 2], [10, 20]]


@pytest.mark.parametrize(
    "items,k,exclude,message",
    [
        (nd.ones((5, 2)), 1, None, "one width"),
        (nd.ones(3), 1, None, "matrices"),
        (nd.ones((5, 3), dtype="float64"), 1, None, "one dtype"),
        (nd.ones((5, 3)), -1, None, "negative"),
        (nd.ones((5, 3)), 1.5, None, "integer"),
        (nd.ones((5, 3)), 1, nd.sparse.zeros("csr", (3, 5)), r"exclude.*\(2, 5\)"),
        (nd.ones((5, 3)), 1, scipy.sparse.eye(2, 5), "'exclude' must be an NDArray"),
    ],
)
def test_bad_arguments(items, k, exclude, message):
    with pytest.raises(mx.MXNetError, match=message):
        nd.topk_dot(nd.ones((2, 3)), items, k, exclude)


def test_a_bfloat16_table_is_searched_and_differentiated_as_its_float32_values():
    rng, results = np.random.default_rng(0), []
    queries, table = nd.array(rng.normal(size=(5, 8))), nd.array(rng.normal(size=(700, 8))).astype("bfloat16")
    for items in (table, table.astype("float32")):
        for x in (queries, items):
            x.attach_grad()
        with autograd.record():
            scores, found = nd.topk_dot(queries, items, 3)
        scores.backward()
        results.append([x.asnumpy() for x in (scores, found, queries.grad, items.grad)])
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)
