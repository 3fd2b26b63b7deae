"""The image operators with infinite values, vast windows, long sums and many sizes."""

import itertools
import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

import nbtensor as mx
import network_reference as reference
from nbtensor import autograd, nd
from nbtensor_ops import launcher
from nbtensor_ops.cpu.vision import tables

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")

INF, FAR = np.inf, 2**58
TOLERANCE = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-10}


def differentiate(function, *values, head=None, **attributes):
    """The output, then the gradient of each input. `head` makes the head gradient from the output's shape."""
    arrays = [nd.array(value, dtype=value.dtype) for value in values]
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        out = function(*arrays, **attributes)
    out.backward(head and nd.array(head(out.shape), dtype=out.dtype))
    return [out.asnumpy(), *[array.grad.asnumpy() for array in arrays]]


def meetings(size, out_size, kernel, stride, dilate, pad):
    """Each output and tap that lie on the input, with the position there."""
    for output, tap in itertools.product(np.ndindex(out_size), np.ndindex(kernel)):
        at = tuple(o * s + k * d - p for o, k, s, d, p in zip(output, tap, stride, dilate, pad, strict=True))
        if all(0 <= i < n for i, n in zip(at, size, strict=True)):
            yield output, tap, at


def derivatives(x, weight, y, groups, **window):
    """Those of `sum(x * weight * y)`, a term at a time: a convolution, its transpose and its weight gradient."""
    for_y, for_x, for_weight = np.zeros(y.shape), np.zeros(x.shape), np.zeros(weight.shape)
    width = weight.shape[1]
    for output, tap, at in meetings(x.shape[2:], y.shape[2:], **window):
        for row in range(len(weight)):
            channels = slice(first := row // (len(weight) // groups) * width, first + width)
            pixels, weights, heads = x[:, channels, *at], weight[row, :, *tap], y[:, row, *output][:, None]
            for_y[:, row, *output] += (pixels * weights).sum(1)
            for_x[:, channels, *at] += heads * weights
            for_weight[row, :, *tap] += (pixels * heads).sum(0)
    return for_y, for_x, for_weight


def check_convolutions(rng, size, spoiled, dtype="float32", channels=2, filters=3, **window):
    axes = list(zip(size, window["kernel"], window["stride"], window["dilate"], window["pad"], strict=True))
    out_size, adj = zip(*[divmod(n + 2 * p - (k - 1) * d - 1, s) for n, k, s, d, p in axes], strict=True)
    shapes = (
        (2, 2 * channels, *size),
        (2 * filters, channels, *window["kernel"]),
        (2, 2 * filters, *np.add(out_size, 1)),
    )
    x, weight, y = values = [rng.choice([-1, 1, 2], shape).astype(dtype) for shape in shapes]
    for position in spoiled:
        values[position].flat[rng.integers(values[position].size, size=2)] = INF, rng.choice([INF, -INF, np.nan])
    for_y, for_x, for_weight = derivatives(x, weight, y, 2, **window)
    for function, data, head, expected, extra in (
        (nd.Convolution, x, y, (for_y, for_x), {}),
        (nd.Deconvolution, y, x, (for_x, for_y), {"adj": adj}),
    ):
        bias = np.arange(head.shape[1], dtype=dtype)
        settings = {"num_filter": len(bias), "num_group": 2, "no_bias": False, **window, **extra}
        found = differentiate(function, data, weight, bias, head=lambda _, head=head: head, **settings)
        np.testing.assert_array_equal(found[0], expected[0] + reference.along(bias, 1, x.ndim))
        np.testing.assert_array_equal(found[1], expected[1])
        np.testing.assert_array_equal(found[2], for_weight)


@pytest.mark.parametrize("seed", range(36))
def test_an_infinity_reaches_only_the_sums_that_it_is_a_term_of(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    limits = {"kernel": (1, 4 - rank // 3), "stride": (1, 3), "dilate": (1, 3), "pad": (0, 3 - rank // 3)}
    window = {name: tuple(rng.integers(*limit, rank).tolist()) for name, limit in limits.items()}
    size, spoiled = ((23,), (6, 7), (3, 4, 3))[rank - 1], ([0], [1], [2], [0, 1, 2])[seed % 4]
    dtype, channels, filters = rng.choice(list(TOLERANCE)), rng.choice([1, 8]), rng.choice([1, 3])
    check_convolutions(rng, size, spoiled, dtype, channels, filters, **window)


@pytest.mark.parametrize(
    "size,kernel,stride,dilate,pad",
    [
        ((4, 5), (2, 2), (FAR, FAR), (1, 1), (FAR, FAR)),
        ((4, 5), (2, 3), (FAR, 2), (1, 1), (0, 1)),
        ((4, 5), (3, 3), (1, 2), (FAR, 10**6), (FAR, 10**6)),
        ((7,), (3,), (FAR - 1,), (FAR,), (2 * FAR - 3,)),
        ((2, 3, 4), (3, 3, 2), (1, 1, 1), (3000, 3000, 2), (3000, 3001, 1)),
        ((70, 70), (70, 70), (70, 70), (1, 1), (0, 0)),
    ],
)
@pytest.mark.parametrize("spoiled", [[], [0, 1, 2]])
def test_convolutions_with_vast_steps(size, kernel, stride, dilate, pad, spoiled):
    check_convolutions(np.random.default_rng(0), size, spoiled, kernel=kernel, stride=stride, dilate=dilate, pad=pad)


def test_a_result_too_large_for_any_memory_fails_at_once():
    x, weight, sizes = (
        nd.ones((1, 1, 3, 3)),
        nd.ones((1, 1, 2, 2)),
        {"kernel": (2, 2), "num_filter": 1, "no_bias": True},
    )
    for call in (
        lambda: nd.Convolution(x, weight, pad=(2**26, 2**26), **sizes),
        lambda: nd.Deconvolution(x, weight, stride=(2**50, 1), **sizes),
        lambda: nd.Deconvolution(x, weight, dilate=(1, 2**50), **sizes),
        *[lambda kind=kind: nd.Pooling(x, (2, 2), kind, pad=(2**26, 2**26)) for kind in ("max", "avg", "sum")],
        lambda: nd.contrib.BilinearResize2D(x, height=2**50, width=2),
        lambda: nd.contrib.AdaptiveAvgPooling2D(x, (2**50, 2)),
        lambda: nd.UpSampling(x, scale=2**50, sample_type="nearest"),
    ):
        with pytest.raises(MemoryError):
            call()
    for settings in ({"scale_height": 1e300}, {"scale_width": 1e19}, {"height": 10**400}):
        with pytest.raises(mx.MXNetError, match="too large"):
            nd.contrib.BilinearResize2D(x, **settings)


@pytest.mark.parametrize(
    "size,settings",
    [
        ((4, 5), {"kernel": (2**31, 2), "pooling_convention": "same"}),
        ((4, 5), {"kernel": (FAR, FAR), "stride": (2, 1), "pooling_convention": "same"}),
        ((4, 5), {"kernel": (3, 2), "stride": (2**40, 1), "pad": (2**40, 1)}),
        ((6,), {"kernel": (2**41,), "stride": (2**40,), "pad": (2**41 - 2,)}),
        ((45, 50), {"kernel": (40, 33), "stride": (3, 4), "pad": (2, 5), "pooling_convention": "full"}),
        ((12, 13, 14), {"kernel": (11, 10, 12), "pad": (0, 1, 0), "count_include_pad": False}),
        ((1500,), {"kernel": (1100,), "stride": (3,), "pad": (7,)}),
        ((5000,), {"kernel": (2000,), "stride": (2000,), "pooling_convention": "full"}),
    ],
)
@pytest.mark.parametrize("kind", ["max", "avg", "sum", "lp"])
def test_pooling_with_vast_windows(size, settings, kind):
    rng, settings = np.random.default_rng(0), {**settings, "pool_type": kind, "p_value": 2}
    x, step = rng.normal(size=(2, 2, *size)), 1e-7 * rng.normal(size=(2, 2, *size))
    want = reference.pooling(x, **settings)
    head = rng.normal(size=want.shape)
    out, grad = differentiate(nd.Pooling, x, head=lambda _: head, **settings)
    np.testing.assert_allclose(out, want, 1e-9)
    change = reference.pooling(x + step, **settings) - reference.pooling(x - step, **settings)
    assert np.sum(grad * step) == pytest.approx(np.sum(change * head) / 2, rel=1e-4, abs=0)


def test_the_first_of_equal_maxima_in_a_large_window_gets_the_gradient():
    x = np.zeros((1, 1, 40, 40))
    x[0, 0, 3, 30] = x[0, 0, 3, 35] = x[0, 0, 9, 2] = 1
    assert np.argwhere(differentiate(nd.Pooling, x, kernel=(40, 40))[1]).tolist() == [[0, 0, 3, 30]]


def test_old_max_pooling_sees_vast_padding_as_zeros():
    x = np.array([[[-3, -1, 4, -2]]], "float32")
    out, grad = differentiate(nd.Pooling_v1, x, kernel=(FAR + 2,), stride=(FAR + 2,), pad=(FAR,))
    assert (out.ravel().tolist(), grad.ravel().tolist()) == ([0, 4], [0, 0, 1, 0])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_maximum_may_be_the_lowest_number_or_minus_infinity(dtype):
    lowest = np.finfo(dtype).min
    x = np.array([[[[-INF, -INF, -INF, -INF, lowest]]]], dtype)
    out, grad = differentiate(nd.Pooling, x, kernel=(3, 2), stride=(1, 2), pad=(1, 1))
    assert (out.ravel().tolist(), grad.ravel().tolist()) == ([-INF, -INF, lowest], [1, 1, 0, 0, 1])
    out, grad = differentiate(nd.Pooling, x[..., :2], kernel=(1, 1), pad=(0, 1))
    assert (out.ravel().tolist(), grad.ravel().tolist()) == ([lowest, -INF, -INF, lowest], [1, 1])


@pytest.mark.parametrize("settings", [{"global_pool": True}, {"kernel": (2**24 + 2,)}])
def test_a_maximum_past_the_whole_numbers_of_float32_gets_its_gradient(settings):
    x = np.zeros((1, 1, 2**24 + 2), "float32")
    x[0, 0, -1] = 5
    out, grad = differentiate(nd.Pooling, x, **settings)
    assert out.item() == 5 and np.flatnonzero(grad).tolist() == [2**24 + 1]


def interpolation(length, count, align_corners):
    if align_corners:
        centres = [Fraction(i * (length - 1), count - 1) for i in range(count)]
    else:
        centres = [min(max(Fraction((2 * i + 1) * length - count, 2 * count), 0), length - 1) for i in range(count)]
    return np.array([[float(max(1 - abs(centre - pixel), 0)) for pixel in range(length)] for centre in centres])


def cells(length, count):
    touches = np.array([[p * count < (i + 1) * length and (p + 1) * count > i * length for p in range(length)]
                        for i in range(count)])  # fmt: skip
    return touches / touches.sum(1, keepdims=True)


def spans(length, kernel, stride, pad):
    starts = np.arange(-pad, length + pad - kernel + 1, stride)[:, None]
    return ((starts <= np.arange(length)) & (np.arange(length) < starts + kernel)) / kernel


LINEAR = [
    ("BilinearResize2D", {"height": 9, "width": 4}, interpolation(5, 9, True), interpolation(7, 4, True)),
    ("BilinearResize2D", {"height": 3, "width": 49, "align_corners": False}, interpolation(5, 3, False),
     interpolation(7, 49, False)),
    ("AdaptiveAvgPooling2D", {"output_size": (3, 4)}, cells(5, 3), cells(7, 4)),
    ("AdaptiveAvgPooling2D", {"output_size": (2, 10)}, cells(5, 2), cells(7, 10)),
    ("Pooling", {"pool_type": "avg", "kernel": (3, 2), "stride": (2, 1), "pad": (1, 1)}, spans(5, 3, 2, 1),
     spans(7, 2, 1, 1)),
]  # fmt: skip


@pytest.mark.parametrize("name,settings,down,across", LINEAR)
def test_resizing_spreads_an_infinity_only_where_it_has_a_share(name, settings, down, across):
    def times(matrix, vector):
        return np.where(matrix != 0, matrix * vector, 0).sum(1)

    shares, function = np.kron(down, across), getattr(nd.contrib if name.endswith("2D") else nd, name)
    for at in range(35):
        x, head = np.arange(35, dtype="float32"), np.arange(len(shares), dtype="float32")
        x[at] = head[5 * at % len(head)] = INF
        out, grad = differentiate(function, x.reshape(1, 1, 5, 7), head=head.reshape, **settings)
        np.testing.assert_allclose(out.ravel(), times(shares, x), 1e-5)
        np.testing.assert_allclose(grad.ravel(), times(shares.T, head), 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "size,function",
    [
        ((10**7,), lambda x: nd.Pooling(x, (10**7,), "avg")),
        ((10**6,), lambda x: nd.Pooling(x, (10**6 - 40,), "avg")),
        ((3000, 3300), lambda x: nd.Pooling(x, (3000, 3300), "avg", pad=(1, 1), count_include_pad=False)),
        ((3000, 3300), lambda x: nd.Pooling(x, pool_type="avg", global_pool=True)),
        ((1, 4_000_001), lambda x: nd.contrib.AdaptiveAvgPooling2D(x, (1, 2))),
    ],
)
def test_long_averages_neither_drift_nor_overflow(size, function, dtype):
    x = nd.full((1, 1, *size), 77.7, dtype=dtype)
    np.testing.assert_allclose(function(x).asnumpy(), np.array(77.7, dtype), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_long_sums_in_the_gradients_of_a_convolution(dtype):
    x, head = np.full((10, 1, 1000, 1000), 0.3, dtype), np.array(0.003, dtype)
    weight, bias, settings = np.ones((2, 1, 1, 2), dtype), np.ones(2, dtype), {"kernel": (1, 2), "num_filter": 2}
    *_, for_weight, for_bias = differentiate(
        nd.Convolution, x, weight, bias, head=lambda s: np.full(s, head), **settings
    )
    np.testing.assert_allclose(for_bias, 9_990_000 * float(head), TOLERANCE[dtype])
    np.testing.assert_allclose(for_weight, 9_990_000 * float(head) * x.item(0), TOLERANCE[dtype])


@pytest.mark.parametrize("filters", [1, 3])
def test_a_convolution_with_millions_of_terms(filters):
    x, weight = nd.full((1, 3, 1000, 1001), 0.1), nd.ones((filters, 3, 1000, 1000))
    out = nd.Convolution(x, weight, nd.full(filters, 5000), kernel=(1000, 1000), num_filter=filters)
    np.testing.assert_allclose(out.asnumpy(), np.full((1, filters, 1, 2), 305_000), TOLERANCE["float32"])


@pytest.mark.parametrize("dtype,value,power", [("float32", 1e30, 2), ("float32", 1e-30, 3), ("float16", 3e4, 12)])
def test_a_norm_whose_powers_leave_the_range(dtype, value, power):
    x = np.full((1, 1, 4), value, dtype)
    out, grad = differentiate(nd.Pooling, x, kernel=(4,), pool_type="lp", p_value=power)
    np.testing.assert_allclose(out, x.item(0) * 4 ** (1 / power), TOLERANCE[dtype])
    np.testing.assert_allclose(grad, 4 ** (1 / power - 1), TOLERANCE[dtype])


def test_an_average_whose_sum_leaves_the_range():
    out = nd.Pooling(nd.full((1, 1, 3, 3), 3e38), (3, 3), "avg", pad=(1, 1), count_include_pad=False)
    np.testing.assert_allclose(out.asnumpy(), 3e38, 1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_averages_of_integers_are_refused(dtype):
    x = nd.ones((1, 1, 3, 3), dtype=dtype)
    for call in (
        lambda: nd.Pooling(x, (2, 2), "avg"),
        lambda: nd.Pooling(x, pool_type="avg", global_pool=True),
        lambda: nd.Pooling_v1(x, (2, 2), "avg"),
        lambda: nd.contrib.AdaptiveAvgPooling2D(x, 2),
        lambda: nd.contrib.BilinearResize2D(x, height=2, width=2),
    ):
        with pytest.raises(mx.MXNetError, match="floating-point"):
            call()


@pytest.mark.parametrize(
    "settings,want",
    [({"pad": (0, 0, 0)}, [8, 8, 6]), ({"pad": (1, 0), "stride": (2, 1)}, [2, 8, 6]), ({"stride": (2, 2)}, [8, 6])],
)
def test_pooling_takes_settings_for_more_axes_than_it_has(settings, want):
    assert nd.Pooling(nd.array([[[2, 8, 1, 6]]]), kernel=(2,), **settings).asnumpy().ravel().tolist() == want


def traced_bytes(action):
    """What Python and NumPy still hold after `action`, and the most that they held. Arrays are in the pool instead."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not launcher.IS_NATIVE, reason="without the pool, arrays are traced too")
@pytest.mark.parametrize("kind", ["max", "avg", "sum", "lp"])
@pytest.mark.parametrize("settings", [{"global_pool": True}, {"kernel": (900, 900), "stride": (900, 900)}])
def test_a_large_window_has_no_table_entry_for_each_pixel(kind, settings):
    x = nd.random.uniform(shape=(1, 1, 900, 900))
    x.attach_grad()

    def step():
        with autograd.record():
            out = nd.Pooling(x, pool_type=kind, p_value=2, **settings)
        out.backward()

    step()
    tables._tables.clear()
    assert traced_bytes(step)[1] < 2 * x.size


def test_tables_stay_within_their_bound_and_give_the_same_results(monkeypatch):
    rng = np.random.default_rng(0)
    image, weight = rng.normal(size=(1, 1, 200, 200)), rng.normal(size=(1, 1, 3, 3))

    def network(x, weight):
        blurred = nd.Convolution(x, weight, kernel=(3, 3), stride=(1, 2), pad=(1, 1), num_filter=1, no_bias=True)
        return nd.Pooling(blurred, (2, 2))

    def totals():
        return [math.fsum(map(np.sum, differentiate(network, image[:, :, :n], weight))) for n in range(170, 200)]

    want, found = totals(), []
    for bound in (200_000, 0):
        monkeypatch.setattr(tables, "MAX_BYTES", bound)
        tables._tables.clear()
        assert traced_bytes(lambda: found.append(totals()))[0] < bound + 300_000
    assert found == [want, want]
