"""The CPU's dense products on every route, against NumPy in float64."""

import itertools

import numpy as np
import pytest

from nbtensor_ops import cpu, formulas
from nbtensor_ops.cpu.linalg import blocks, zero_skipping
from nbtensor_ops.products import Epilogue, Product

FLIPS = list(itertools.product((False, True), repeat=2))
EPILOGUES = [
    Epilogue(has_bias=True),
    Epilogue(has_residual=True, low=0.0),
    Epilogue(True, True, -0.5, 0.7),
    Epilogue(has_bias=True, activation=formulas.sigmoid),
    Epilogue(activation=formulas.tanh),
]


@pytest.mark.parametrize("flips", list(itertools.product((False, True), repeat=2)))
def test_a_product_too_deep_for_one_pass(flips):
    a, b = (np.random.default_rng(2).normal(size=shape) for shape in ((2, 3, 270_001), (2, 270_001, 4)))
    got = cpu.matmul(cpu.copy(a.mT if flips[0] else a), cpu.copy(b.mT if flips[1] else b), *flips)
    np.testing.assert_allclose(got, a @ b, atol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 5, 1),
        (7, 33, 1),
        (2, 40, 70),
        (13, 600, 130),
        (50, 17, 49),
        (5, 3, 33),
        (200, 9, 130),
        (8, 5, 64),
        (401, 530, 1030),
        (3, 0, 2),
        (203, 701, 131),
    ],
)
def test_matmul(sizes, dtype):
    rng, (rows, depth, columns) = np.random.default_rng(2), sizes
    a, b = rng.normal(size=(2, rows, depth)).astype(dtype), rng.normal(size=(2, depth, columns)).astype(dtype)
    for flip_a, flip_b in itertools.product((False, True), repeat=2):
        got = cpu.matmul(cpu.copy(a.mT if flip_a else a), cpu.copy(b.mT if flip_b else b), flip_a, flip_b)
        np.testing.assert_allclose(got, a.astype("f8") @ b, atol=1e-3 if dtype == "float32" else 1e-11)


def skips_zeros(a, *sizes):
    product = Product(1, *sizes, False, False)
    return zero_skipping.is_worth_sampling(product, a.dtype) and zero_skipping.has_enough_zeros(a)


def half_zeros(rng, shape):
    return (rng.normal(size=shape) * (rng.random(shape) < 0.5)).astype("f")


@pytest.mark.parametrize("sizes", [(1024, 64, 128), (131, 77, 850), (300, 513, 197), (129, 1100, 285), (520, 130, 400)])
@pytest.mark.parametrize("count", [1, 3])
def test_skipping_zeros_gives_the_numbers_of_the_tiled_product(sizes, count, threads, monkeypatch):
    rng, (rows, depth, columns) = np.random.default_rng(2), sizes
    a, b = half_zeros(rng, (rows, depth)), rng.normal(size=(depth, columns)).astype("f")
    a[5] = 0
    threads(count)
    assert skips_zeros(a, *sizes)
    flips = list(itertools.product((False, True), repeat=2))
    operands = [
        (cpu.copy(a.T if flip_a else a), cpu.copy(b.T if flip_b else b), flip_a, flip_b) for flip_a, flip_b in flips
    ]
    skipped = [cpu.matmul(*arguments) for arguments in operands]
    monkeypatch.setattr(zero_skipping, "_MAX_DENSITY", 0)
    for got, arguments in zip(skipped, operands, strict=True):
        np.testing.assert_allclose(got, a.astype("f8") @ b, atol=1e-3)
        np.testing.assert_array_equal(got, cpu.matmul(*arguments))


@pytest.mark.parametrize("flip_b", [False, True])
def test_a_skipped_zero_times_infinity_is_still_nan(flip_b):
    rng = np.random.default_rng(2)
    a, b = half_zeros(rng, (130, 150)), rng.normal(size=(150, 450)).astype("f")
    a[7, 70], b[3, 5], b[149, 449], b[64, 100] = np.nan, np.inf, np.nan, -np.inf
    assert skips_zeros(a, 130, 150, 450)
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None].astype("f8") * b).sum(1)
    np.testing.assert_allclose(cpu.matmul(a, cpu.copy(b.T if flip_b else b), False, flip_b), expected, atol=1e-3)


def factors(rng, product, dtype):
    """The two as they are stored, and their product in float64."""
    stack, rows, depth, columns, flip_a, flip_b = product
    a, b = (rng.normal(size=(stack, *shape)).astype(dtype) for shape in ((rows, depth), (depth, columns)))
    return cpu.copy(a.mT if flip_a else a), cpu.copy(b.mT if flip_b else b), a.astype("f8") @ b


def random_products(rng, count):
    sizes = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 27, 48, 64, 65, 141, 400, 1030, 2500]
    while count:
        stack, rows, depth, columns = int(rng.choice([1, 1, 3])), *rng.choice(sizes, 3).tolist()
        if stack * max(rows * depth, depth * columns, rows * columns) < 100_000:
            count -= 1
            yield Product(stack, rows, depth, columns, *FLIPS[rng.integers(4)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_of_random_shapes(dtype):
    rng = np.random.default_rng(5)
    for product in random_products(rng, 400):
        a, b, expected = factors(rng, product, dtype)
        error = abs(cpu.matmul(a, b, *product[4:]) - expected).max()
        assert error < (1e-3 if dtype == "float32" else 1e-11), product


def step_by_step(out, epilogue, bias, residual):
    for is_added, term in ((epilogue.has_bias, bias), (epilogue.has_residual, residual)):
        out = out + term if is_added else out
    out = np.clip(out, epilogue.low, epilogue.high)
    return cpu.unary(epilogue.activation, out) if epilogue.activation else out


@pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")])
def test_an_epilogue_and_a_packed_factor_change_no_bit(dtype):
    rng, packings = np.random.default_rng(6), 0
    special = [Product(1, 3, 0, 5, False, True), *[Product(1, 140, 800, 150, False, True)] * 5]
    for product, epilogue in zip([*special, *random_products(rng, 200)], itertools.cycle(EPILOGUES), strict=False):
        a, b, expected = factors(rng, product, dtype)
        a[rng.random(a.shape) < 0.5] = 0
        bias, residual = rng.normal(size=product.columns).astype(dtype), rng.normal(size=expected.shape).astype(dtype)
        residual.flat[0] = np.nan
        terms = list(itertools.compress((bias, residual), epilogue))
        wanted = step_by_step(cpu.matmul(a, b, *product[4:]), epilogue, bias, residual)
        np.testing.assert_array_equal(cpu.prepare_matmul(product, dtype, wanted.shape, epilogue)(a, b, *terms), wanted)
        if size := cpu.packed_size(product, dtype):
            packed, packings = cpu.pack_factor(b, product.depth, product.columns, product.transpose_b), packings + 1
            assert packed.shape == (size,)
            got = cpu.prepare_matmul(product, dtype, wanted.shape, epilogue, True)(a, packed, *terms)
            np.testing.assert_array_equal(got, wanted)
    assert packings > 20


@pytest.mark.parametrize("sizes", [(1, 200, 800, 330), (1, 20, 9000, 30), (7, 50, 60, 70), (1, 2, 600, 1100)])
def test_products_do_not_depend_on_how_many_threads_share_them(sizes, threads, monkeypatch):
    monkeypatch.setattr(blocks, "_CORES", 1)
    for flips in FLIPS:
        product, results = Product(*sizes, *flips), set()
        a, b, expected = factors(np.random.default_rng(7), product, "f")
        for count in (1, 2, 7):
            threads(count)
            results.add(cpu.prepare_matmul(product, a.dtype, expected.shape)(a, b).tobytes())
        assert len(results) == 1


def test_a_huge_weight_is_not_kept_packed():
    assert cpu.packed_size(Product(1, 30, 64, 1000, False, True), np.dtype("f"))
    assert not cpu.packed_size(Product(1, 30, 64, 100_000, False, True), np.dtype("f"))
