"""sort, argsort and topk against NumPy's stable sort, at sizes that reach each route of the kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbtensor as mx
from nbtensor import nd
from routes import ROUTES, value_and_gradient

DTYPES = ["float32", "float64", "int64", "int32"]
DTYPES += [
    pytest.param(name, marks=pytest.mark.slow) for name in ("float16", "int8", "uint8", "uint32", "uint64", "bool")
]


def stable_order(x, axis, ascending):
    """Ranks make NaN the largest, and both zeros equal."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(ranks if ascending else -ranks, axis, kind="stable")


def numbers(rng, shape, dtype):
    dtype, size = np.dtype(dtype), np.prod(shape)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        info = np.finfo(dtype)
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, info.max, info.min, info.smallest_subnormal]
        x = rng.standard_normal(size).astype(dtype)
    else:
        info = np.iinfo(dtype)
        special, x = [info.min, info.max, 0, 1], rng.integers(info.min, info.max, size, dtype)
    special = np.array(special, dtype)
    match rng.integers(7):
        case 0:
            x = np.where(rng.random(size) < 0.1, rng.choice(special, size), x)
        case 1:
            x = rng.choice(rng.choice(special, rng.integers(1, 4)), size)
        case 2:
            x = rng.integers(0, 100, size).astype(dtype)
        case 3:
            x = np.sort(x)
        case 4:
            x = np.sort(x)[::-1]
    return x.reshape(shape)


def check(x, axis, k, ascending):
    want = stable_order(x, axis, ascending).take(range(k), axis)
    values, order = nd.topk(nd.array(x, dtype=x.dtype), axis, k, "both", ascending, "int64")
    assert_array_equal(order.asnumpy(), want)
    assert values.asnumpy().tobytes() == np.take_along_axis(x, want, axis).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_count_along_any_axis(dtype):
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = list(rng.integers(1, 7, rng.integers(1, 4)))
        axis = rng.integers(len(shape))
        shape[axis] = length = int(2 ** rng.uniform(0, 12.5))
        k = length if rng.random() < 0.3 else int(length ** rng.random())
        check(numbers(rng, shape, dtype), axis, k, bool(rng.integers(2)))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_threads_share_a_long_line(dtype, threads):
    rng, before = np.random.default_rng(threads), mx.get_num_threads()
    mx.set_num_threads(threads)
    try:
        for shape, k in [
            ((40_001,), 40_001),
            ((2, 30_011), 9_000),
            ((300_007,), 50),
            ((50_000,), 5_000),
            ((3001, 9), 4),
        ]:
            check(numbers(rng, shape, dtype), len(shape) - 1, k, bool(rng.integers(2)))
    finally:
        mx.set_num_threads(before)


@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_every_form_of_the_result(axis):
    x = np.random.default_rng(1).integers(0, 9, (5, 60, 4)).astype("float32")
    lines, at = (x.ravel(), 0) if axis is None else (x, axis)
    order, mask = stable_order(lines, at, False), np.zeros(lines.shape, "float32")
    np.put_along_axis(mask, order.take(range(3), at), 1, at)
    assert_array_equal(nd.argsort(nd.array(x), axis, False).asnumpy(), order.astype("float32"), strict=True)
    assert_array_equal(nd.sort(nd.array(x), axis).asnumpy(), np.sort(x, axis), strict=True)
    found = nd.topk(nd.array(x), axis, 3, "mask")
    assert_array_equal(found.asnumpy(), mask.reshape(x.shape), strict=True)
    assert_array_equal(nd.array(x)[found].asnumpy(), x[mask.reshape(x.shape) == 1])


@pytest.mark.parametrize("route", ROUTES)
def test_the_gradient_goes_to_the_first_of_equal_elements(route):
    x = nd.array([[1, 7, 7, 7], [3, 2, 9, 3]])
    _, grad = value_and_gradient(route, lambda F, x: F.topk(x, k=2, ret_typ="both")[0], x)
    assert grad.tolist() == [[0, 1, 1, 0], [1, 0, 1, 0]]
    _, grad = value_and_gradient(route, lambda F, x: F.topk(x, k=2, ret_typ="both")[1], x)
    assert not grad.any()


def test_empty_arrays_and_too_large_a_count():
    assert nd.sort(nd.zeros((3, 0))).shape == (3, 0)
    assert nd.topk(nd.zeros((0, 5)), k=2).shape == (0, 2)
    with pytest.raises(ValueError, match="topk: cannot take 6 elements from axis 1"):
        nd.topk(nd.zeros((2, 5)), k=6)
