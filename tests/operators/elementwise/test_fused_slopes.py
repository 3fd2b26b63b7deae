"""Gradients that are one kernel, differentiated once more, and numbers beside float16 arrays."""

import numpy as np
import pytest

from nbtensor import autograd, nd

X = np.array([-2.6, -1.2, -0.3, 0.1, 0.7, 1.9, 3.1])


def gradients(function, inputs, dtype="float64"):
    """The gradients of `sum(y**2)`, and then those of their sum, which reach a slope through both its operands."""
    arrays = [nd.array(values, dtype=dtype) for values in inputs]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        first = autograd.grad(function(*arrays).square(), arrays, create_graph=True)
        total = nd.add_n(*first)
    total.backward()
    return total.asnumpy(), [array.grad.asnumpy() for array in arrays]


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: x.clip(-1, 1), [X]),
        (lambda x: nd.LeakyReLU(x, slope=0.3), [X]),
        (lambda x: nd.LeakyReLU(x, act_type="elu", slope=0.3), [X]),
        (lambda x: nd.LeakyReLU(x, act_type="selu"), [X]),
        (nd.hard_sigmoid, [X]),
        (lambda x: nd.smooth_l1(x, 1.5), [X]),
        (lambda x: nd.hypot(x, 0.5), [X]),
        (nd.broadcast_hypot, [X, X[::-1]]),
        (nd.broadcast_power, [abs(X), [2, 0, 1, -1, 0.3, -0.6, 3]]),
    ],
)
def test_second_derivatives_match_finite_differences(function, inputs):
    for at, got in enumerate(gradients(function, inputs)[1]):
        above, below = (
            gradients(function, [np.add(x, step * (at == i)) for i, x in enumerate(inputs)])[0]
            for step in (1e-6, -1e-6)
        )
        np.testing.assert_allclose(got, (above - below) / 2e-6, 1e-6, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "second"),
    [(nd.exp, lambda x: 4 * np.exp(2 * x)), (nd.sqrt, np.zeros_like), (nd.reciprocal, lambda x: 6 / x**4)],
)
def test_second_derivatives_in_float16(function, second):
    x = np.array([0.5, 1.25, 3])
    np.testing.assert_allclose(gradients(function, [x], "float16")[1][0], second(x), 5e-3, 2e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_clip_passes_the_gradient_at_bounds_that_the_dtype_rounds(dtype):
    x = nd.array([-0.8, -0.7, 0.1, 0.2, np.nan], dtype=dtype)
    x.attach_grad()
    with autograd.record():
        y = x.clip(-0.7, 0.1)
    y.backward(nd.full(5, np.inf, dtype=dtype))
    np.testing.assert_array_equal(y.asnumpy(), np.array([-0.7, -0.7, 0.1, 0.1, np.nan], dtype))
    assert x.grad.asnumpy().tolist() == [0, np.inf, np.inf, 0, 0]


@pytest.mark.parametrize("power", [2, 3, 0.5, -0.5, -1, -2])
def test_plain_powers_agree_with_the_general_one(power):
    x = np.array([-np.inf, -2, -0.0, 0, 1e-30, 0.3, 7, 1e20, np.inf, np.nan], "float32")
    with np.errstate(all="ignore"):
        want = np.power(x.astype("float64"), np.full(len(x), power)).astype("float32")
    np.testing.assert_allclose((nd.array(x) ** power).asnumpy(), want, 3e-7, 1e-44)


def test_a_number_beside_float16_is_rounded_only_for_a_comparison():
    values = np.array([0.1, 0.1001, 3, 1000], "float16")
    x, wide = nd.array(values, dtype="float16"), values.astype("float32")
    np.testing.assert_array_equal((0.1 - x).asnumpy(), (0.1 - wide).astype("float16"), strict=True)
    assert (x == 0.1).asnumpy().tolist() == [1, 0, 0, 0]
