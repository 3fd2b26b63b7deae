"""The kernels against NumPy and SciPy, at sizes that reach their vector tails, blocks and threads."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from scipy import sparse, special

from nbtensor_ops import cpu, formulas
from nbtensor_ops.summation import TERMS_PER_BLOCK

WIDTHS = [1, 2, 15, 16, 17, 33, 64, 65, 130]


def skewed_matrix(rng, rows, columns, entries):
    coordinates = [np.exp(rng.uniform(0, np.log(size), entries)).astype("i8") - 1 for size in (rows, columns)]
    matrix = sparse.csr_array((rng.normal(size=entries).astype("f"), coordinates), (rows, columns))
    return matrix, (matrix.indptr.astype("i8"), matrix.indices.astype("i8"), matrix.data)


@pytest.mark.parametrize(
    "formula,reference",
    [
        (formulas.exp, np.exp),
        (formulas.log, np.log),
        (formulas.log1p, np.log1p),
        (formulas.tanh, np.tanh),
        (formulas.sigmoid, special.expit),
        (formulas.softrelu, lambda x: np.logaddexp(0, x)),
    ],
)
def test_float32_series_are_accurate_over_the_whole_range(formula, reference):
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, 100_000, dtype="u4").view("f4")
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, 88.72, 88.73, -87.4, -103.9, -104.1]
    with np.errstate(all="ignore"):
        x = np.concatenate([any_bits, rng.normal(0, 3, 100_000), edges]).astype("f4")
        np.testing.assert_allclose(cpu.unary(formula, x), reference(x.astype("f8")).astype("f4"), rtol=5e-7, atol=1e-38)


@given(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=6, min_side=0, max_side=5), st.sampled_from([1, 19]))
def test_broadcasting(shapes, stretch):
    grown = [(*shape[:-1], shape[-1] * stretch) if shape and shape[-1] > 1 else shape for shape in shapes.input_shapes]
    a, b = (np.array(np.random.default_rng(seed).normal(size=shape)) for seed, shape in enumerate(grown))
    np.testing.assert_array_equal(cpu.binary(formulas.subtract, a, b), a - b, strict=True)


def test_broadcasting_across_chunks():
    a, b = np.arange(7 * 501.0).reshape(7, 1, 501), np.arange(31.0).reshape(31, 1)
    np.testing.assert_array_equal(cpu.binary(formulas.subtract, a, b), a - b)


@pytest.mark.parametrize("shape", [(3, 1, 5), (2, 0, 3), (5, 300, 17), (2, 5000, 1), (1, 3, 40_000)])
def test_reductions(shape):
    x = np.random.default_rng(1).normal(size=shape)
    for axes in itertools.chain.from_iterable(itertools.combinations(range(3), count) for count in (1, 2, 3)):
        np.testing.assert_allclose(cpu.reduce(formulas.add, x, axes), x.sum(axes, keepdims=True), atol=1e-9)
        np.testing.assert_array_equal(
            cpu.reduce(formulas.maximum, x, axes), x.max(axes, keepdims=True, initial=-np.inf)
        )


def test_a_long_float32_sum_stays_accurate():
    assert cpu.reduce(formulas.add, np.full(20_000_000, 0.1, "f"), (0,))[0] == pytest.approx(2e6, rel=1e-5)


@pytest.mark.parametrize("width", WIDTHS)
def test_long_sparse_sums_stay_accurate_and_pass_infinity_on(width, threads, monkeypatch):
    count = 60_001
    ids, tenths, table = np.zeros(count, "i8"), np.full(count, 0.1, "f"), np.arange(1, width + 1, dtype="f")[None]
    rows, indptr = cpu.broadcast(table, (count, width)), np.arange(count + 1)
    monkeypatch.setattr(cpu.sparse.transposed_products, "_BLOCK_BYTES", rows.nbytes // 200)  # each is one short sum

    def compute():
        transposed = cpu.csr_transposed_dot(indptr, ids, tenths, 1, rows, {})[1]
        return [
            cpu.csr_dot(indptr[::count].copy(), ids, tenths, table),
            cpu.sum_by_position(ids, 1, rows, tenths)[1],
            transposed,
        ]

    threads(1)
    sums = compute()
    np.testing.assert_allclose(sums, [table * 6000.1] * 3, 1e-5)
    threads(3)
    np.testing.assert_array_equal(compute(), sums)
    tenths[700] = np.inf
    assert np.isposinf(compute()).all()


@pytest.mark.parametrize("count", [0, 1, 1000, 150_000])
@pytest.mark.parametrize("limit", [1, 64, 65, 10_000, 2**31 + 5, 2**63 - 1])
def test_grouping(count, limit):
    ids = np.random.default_rng(3).integers(0, limit, count)
    ids[::3], ids[1::7] = limit - 1, 0
    for got, want in zip(cpu.group(ids, limit), np.unique(ids, return_inverse=True), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("count", [0, 1, 700, 8192, 8193])
@pytest.mark.parametrize("limit", [1, 2000, 10**6, 2**50, 2**50 + 1])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_sums_by_position_add_a_block_in_the_order_given(count, limit, is_scaled):
    rng = np.random.default_rng(count)
    ids, rows = rng.choice(rng.integers(0, limit, 300), count), rng.normal(size=(count, 5)).astype("f")
    ids[::9], ids[1::7] = limit - 1, 0
    scales = 2 ** rng.integers(0, 4, count).astype("f") if is_scaled else None  # products with these are exact
    unique, slots = np.unique(ids, return_inverse=True)
    expected = np.zeros((len(unique), 5), "f")
    np.add.at(expected, slots, rows * scales[:, None] if is_scaled else rows)
    distinct, sums = cpu.sum_by_position(ids, limit, rows, scales)
    np.testing.assert_array_equal(distinct, unique)
    is_short = np.bincount(slots) <= TERMS_PER_BLOCK
    np.testing.assert_array_equal(sums[is_short], expected[is_short])
    np.testing.assert_allclose(sums, expected, atol=5e-3)


@pytest.mark.parametrize("bad", [-(2**63), -1, 5, 2**63 - 1])
def test_an_integer_id_just_or_far_out_of_range_is_found(bad):
    ids = np.arange(100) % 5
    assert cpu.resolve_ids(ids, 5, "raise")[1] is None
    ids[37] = bad
    assert cpu.resolve_ids(ids, 5, "raise")[1] == 37
    np.testing.assert_array_equal(cpu.resolve_ids(ids, 5, "clip")[0], ids.clip(0, 4))


@pytest.mark.parametrize("width", WIDTHS)
def test_sparse_products(width):
    rng = np.random.default_rng(width)
    matrix, parts = skewed_matrix(rng, 700, 3000, 9000)
    left, right = (rng.normal(size=(size, width)).astype("f") for size in matrix.shape)
    np.testing.assert_allclose(cpu.csr_dot(*parts, right), matrix @ right, atol=2e-3)
    rows, sums = cpu.csr_transposed_dot(*parts, 3000, left, {})
    np.testing.assert_array_equal(rows, np.unique(matrix.indices))
    np.testing.assert_allclose(sums, (matrix.T @ left)[rows], atol=2e-3)
    np.testing.assert_allclose(
        cpu.sampled_dot(*parts[:2], left, right), (left @ right.T)[matrix.tocoo().coords], atol=1e-4
    )
    np.testing.assert_array_equal(cpu.gather_rows(right, parts[1]), right[parts[1]])


@pytest.mark.parametrize("width", WIDTHS[1:])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_route_of_a_transposed_product_gives_a_block_the_same_bits(width, dtype, monkeypatch):
    rng = np.random.default_rng(width)
    matrix, (indptr, indices, values) = skewed_matrix(rng, 4200, 90, 30_000)
    parts, dense = (indptr, 2 * indices + 1, values.astype(dtype)), rng.normal(size=(4200, width)).astype(dtype)
    rows, sums = cpu.csr_transposed_dot(*parts, 200, dense, {})
    np.testing.assert_array_equal(rows, np.unique(parts[1]))
    np.testing.assert_allclose(sums, (matrix.T @ dense)[rows // 2], atol=5e-3)
    is_short = np.bincount(parts[1])[rows] <= TERMS_PER_BLOCK
    assert 0 < is_short.sum() < len(rows)
    for columns, blocks in itertools.product((200, 10**4, 10**12), (1, 7)):  # no grouping, a bitmap, a sort
        monkeypatch.setattr(cpu.sparse.transposed_products, "_BLOCK_BYTES", dense.nbytes // blocks)
        shared = {}
        for _ in range(2):
            got = cpu.csr_transposed_dot(*parts, columns, dense, shared)
            assert [got[0].tobytes(), got[1][is_short].tobytes()] == [rows.tobytes(), sums[is_short].tobytes()]
            np.testing.assert_allclose(got[1], sums, atol=1e-3 if dtype == "f4" else 1e-11)
        assert ("groups" in shared, "transposed" in shared) == (columns > 200, blocks == 1)


@pytest.mark.parametrize("width", [2, 7, 16, 17])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_short_transposed_matrix_times_narrow_rows(width, dtype):
    rng = np.random.default_rng(width)
    matrix, (indptr, indices, values) = skewed_matrix(rng, 300, 900, 3000)
    dense = rng.normal(size=(300, width)).astype(dtype)
    rows, sums = cpu.csr_transposed_dot(indptr, indices, values.astype(dtype), 900, dense, {})
    np.testing.assert_array_equal(rows, np.unique(indices))
    np.testing.assert_allclose(sums, (matrix.T @ dense)[rows], atol=1e-4)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_partial_vector_is_stored_whole_and_touches_nothing_after_it(dtype):
    for width in range(1, 34):
        table, row = np.zeros((3, width), dtype), np.arange(1, width + 1, dtype=dtype)[None]
        cpu.put_rows(table, np.array([1]), row)
        np.testing.assert_array_equal(table, row * [[0], [1], [0]])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize("shift", [5, 100_003])
def test_a_large_assignment_keeps_every_bit_with_or_without_overlap(dtype, shift, threads):
    threads(3)
    memory = np.random.default_rng(0).integers(0, 256, 2_400_000, "u1").view(dtype)
    expected = memory.copy()
    expected[shift : shift + 100_003] = memory[:100_003]
    cpu.assign(memory[shift : shift + 100_003], memory[:100_003])
    assert memory.tobytes() == expected.tobytes()


def test_results_do_not_depend_on_the_thread_count(threads):
    rng = np.random.default_rng(4)
    _, parts = skewed_matrix(rng, 4000, 4000, 400_000)
    dense = rng.normal(size=(4000, 70)).astype("f")

    def compute():
        products = cpu.csr_dot(*parts, dense), cpu.csr_transposed_dot(*parts, 4000, dense, {})[1]
        others = cpu.reduce(formulas.add, dense, (0, 1)), cpu.matmul(dense, dense, True), cpu.softmax(dense, 0, False)
        return [result.tobytes() for result in (*products, *others, cpu.matmul(dense[:50], dense[:260], False, True))]

    threads(1)
    expected = compute()
    for count in (2, 5):
        threads(count)
        assert compute() == expected


def test_the_first_bad_id_is_the_one_reported(threads):
    threads(3)
    ids = np.zeros(200_000)
    ids[[70_001, 199_999]] = 9, np.nan
    assert cpu.resolve_ids(ids, 5, "raise")[1] == 70_001
    assert cpu.resolve_ids(ids, 5, "clip")[1] == 199_999


@pytest.mark.parametrize("bad", [np.ones(4, "f8"), np.ones(8, "f")[::2], np.ones(4, ">f4"), [1.0] * 4])
def test_the_launcher_refuses_a_buffer_of_the_wrong_dtype_or_layout(bad):
    with pytest.raises(TypeError, match="dtype or layout"):
        cpu.prepare_unary(formulas.square, (4,), np.dtype("f"))(bad)
