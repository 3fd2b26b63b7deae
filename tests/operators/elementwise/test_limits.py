"""Functions and their slopes far from 0, against closed forms that stay accurate there."""

import numpy as np
import pytest
from scipy import special, stats

from nbtensor import autograd, nd

INF = np.inf


def activation(act_type):
    return lambda x: nd.LeakyReLU(x, act_type=act_type, slope=1)


def slopes(function, *inputs, dtype="float32", head=1):
    arrays = [nd.array(values, dtype=dtype) for values in inputs]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        y = function(*arrays)
    y.backward(nd.full(y.shape, head, dtype=dtype))
    return [array.grad.asnumpy() for array in arrays]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (nd.sigmoid, [-70, 18, 70], stats.logistic.pdf),
        (nd.tanh, [-35, 10, 35], lambda x: np.cosh(x) ** -2),
        (nd.expm1, [-18, -70], np.exp),
        (nd.arcsinh, [-1e30, 1e20], lambda x: 1 / abs(x)),
        (nd.arccosh, [1e30], lambda x: 1 / x),
        (nd.arcsin, [1 - 2**-13 - 2**-24], lambda x: 1 / np.cos(np.arcsin(x))),
        (nd.arctanh, [2**-13 + 2**-24 - 1], lambda x: np.cosh(np.arctanh(x)) ** 2),
        (activation("gelu"), [-6, -11], lambda x: special.ndtr(x) + x * stats.norm.pdf(x)),
    ],
)
def test_small_slopes_keep_their_digits(function, x, slope, dtype):
    np.testing.assert_allclose(slopes(function, x, dtype=dtype)[0], slope(np.array(x, "f8")), 2e-5)


def test_the_left_tail_of_gelu():
    x = np.array([-5, -8, -12.0])
    np.testing.assert_allclose(activation("gelu")(nd.array(x)).asnumpy(), x * special.ndtr(x), 2e-5)


@pytest.mark.parametrize(
    ("function", "x", "dtype", "head", "want"),
    [
        (nd.exp, -18, "float16", 2**14, 2**14 * np.exp(-18)),
        (nd.exp, 12, "float16", 2**-10, np.exp(12) / 2**10),
        (nd.arctan, 4000, "float16", 2**14, 2**14 / 4000**2),
        (nd.softsign, 1e25, "float32", 1e30, 1e-20),
        (nd.arctan, 1e25, "float32", 1e30, 1e-20),
        (nd.log10, 3e38, "float32", 1e30, 1e30 / 3e38 / np.log(10)),
    ],
)
def test_a_loss_scale_brings_a_slope_into_range(function, x, dtype, head, want):
    np.testing.assert_allclose(slopes(function, [x], dtype=dtype, head=head)[0], [want], 2e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("function", "values", "limits"),
    [
        (nd.softsign, [-1, 1], [0, 0]),
        (nd.sigmoid, [0, 1], [0, 0]),
        (nd.tanh, [-1, 1], [0, 0]),
        (nd.erf, [-1, 1], [0, 0]),
        (nd.arcsinh, [-INF, INF], [0, 0]),
        (nd.expm1, [-1, INF], [0, INF]),
        (nd.reciprocal, [0, 0], [0, 0]),
        (nd.cbrt, [-INF, INF], [0, 0]),
        (nd.smooth_l1, [INF, INF], [-1, 1]),
        (lambda x: nd.Activation(x, "softrelu"), [0, INF], [0, 1]),
        (activation("elu"), [-1, INF], [0, 1]),
        (activation("gelu"), [0, INF], [0, 1]),
    ],
)
def test_limits_at_infinity(function, values, limits, dtype):
    assert function(nd.array([-INF, INF], dtype=dtype)).asnumpy().tolist() == values
    assert slopes(function, [-INF, INF], dtype=dtype)[0].tolist() == limits


def test_rounding_just_short_of_a_half():
    assert nd.rint(nd.array([-0.49999997, -0.5, 0.50000006, 2**23 + 1])).asnumpy().tolist() == [0, -1, 1, 2**23 + 1]


def test_slopes_of_two_operands_at_their_edges():
    for_a, for_b = slopes(nd.broadcast_hypot, [0, -INF, 3e38, 3e-30], [0, 5, 3e38, 4e-30])
    np.testing.assert_allclose([for_a, for_b], [[0, -1, 0.5**0.5, 0.6], [0, 0, 0.5**0.5, 0.8]], 1e-6)
    assert slopes(nd.broadcast_power, [INF], [-2])[1].tolist() == [0]
    assert slopes(nd.broadcast_div, [10_000], [100], dtype="float16", head=1024)[1].tolist() == [-1024]
