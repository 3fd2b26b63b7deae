"""Gathers and scatters along any axis against NumPy, at sizes that split the work between threads."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nbtensor import autograd, nd
from nbtensor_ops import cpu

FLOATS = ["float32", "float64", pytest.param("float16", marks=pytest.mark.slow)]


def shapes_and_axes(rng, count=60):
    for _ in range(count):
        rank = rng.integers(1, 5)
        shape = [int(size) for size in 2 ** rng.uniform(0, 4, rank)]
        shape[rng.integers(rank)] = int(2 ** rng.uniform(0, 14 - 2 * rank))
        yield tuple(shape), int(rng.integers(rank))


def whole_numbers(rng, shape, dtype):
    """Their sums are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def value_and_gradient(call, x, ids, head):
    x = nd.array(x, dtype=x.dtype)
    x.attach_grad()
    with autograd.record():
        out = call(x, nd.array(ids, dtype="int64"))
    out.backward(nd.array(head, dtype=head.dtype))
    return out.asnumpy(), x.grad.asnumpy()


@pytest.mark.parametrize("dtype", FLOATS)
def test_take(dtype):
    rng = np.random.default_rng(0)
    for shape, axis in shapes_and_axes(rng):
        x = whole_numbers(rng, shape, dtype)
        ids = rng.integers(0, shape[axis], [(), (0,), (7,), (3, 5), (700,)][rng.integers(5)] or (1,))
        head, want = whole_numbers(rng, x.take(ids, axis).shape, dtype), np.zeros(shape, dtype)
        np.add.at(want, (*[slice(None)] * axis, ids), head)
        out, grad = value_and_gradient(lambda x, i, at=axis: nd.take(x, i, at - x.ndim), x, ids, head)
        assert_array_equal(out, x.take(ids, axis), strict=True)
        assert_array_equal(grad, want, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_pick(dtype):
    rng = np.random.default_rng(1)
    for shape, axis in shapes_and_axes(rng):
        x, ids = whole_numbers(rng, shape, dtype), rng.integers(0, shape[axis], (*shape[:axis], 1, *shape[axis + 1 :]))
        head, want = whole_numbers(rng, ids.shape, dtype), np.zeros(shape, dtype)
        np.put_along_axis(want, ids, head, axis)
        out, grad = value_and_gradient(lambda x, i, at=axis: nd.pick(x, i, at, True), x, ids, head)
        assert_array_equal(out, np.take_along_axis(x, ids, axis), strict=True)
        assert_array_equal(grad, want, strict=True)


def test_add_along_keeps_what_is_there_and_skips_padding():
    rng = np.random.default_rng(2)
    for shape, axis in shapes_and_axes(rng):
        target, ids = (
            whole_numbers(rng, shape, "f"),
            rng.integers(-1, shape[axis], (*shape[:axis], 3, *shape[axis + 1 :])),
        )
        values, want, index = whole_numbers(rng, ids.shape, "f"), target.copy(), list(np.indices(ids.shape))
        index[axis] = ids
        np.add.at(want, tuple(index), values * (ids >= 0))
        cpu.add_along(target, values, ids, axis)
        assert_array_equal(target, want)


@pytest.mark.parametrize("shape", [(3,), (400_000,), (2, 3), (2, 3, 2)])
def test_the_gradient_of_a_popular_slice_does_not_drift(shape):
    axis, ids = min(len(shape) - 1, 1), np.ones(300_000, "int64")
    head = np.full(np.zeros(shape).take(ids, axis).shape, 0.1, "float32")
    _, grad = value_and_gradient(lambda x, i: nd.take(x, i, axis), np.zeros(shape, "float32"), ids, head)
    assert_allclose(grad.take(1, axis), 30_000, rtol=1e-6)
    assert not grad.take(0, axis).any()


@pytest.mark.parametrize("shape,depth", [((0,), 3), ((5, 3), 1), ((4000,), 37), ((3,), 70_000)])
@pytest.mark.parametrize("on,off", [(1, 0), (0.9, 0.1), (np.nan, -0.0), (np.nan, 0.0)])
def test_one_hot(shape, depth, on, off):
    ids = np.random.default_rng(3).integers(-1, depth, shape)
    want = np.where(ids[..., None] == np.arange(depth), on, off).astype("float32")
    found = nd.one_hot(nd.array(ids, dtype="int64"), depth, on, off).asnumpy()
    assert (found.shape, found.tobytes()) == (want.shape, want.tobytes())
