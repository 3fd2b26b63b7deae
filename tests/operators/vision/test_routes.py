"""Each route of the CPU's convolutions and of max pooling, against NumPy on whole numbers, which sum exactly."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, nd
from nbtensor.engine.differentiable import Differentiable
from nbtensor.engine.tracing import Trace
from nbtensor_ops import cpu, launcher
from nbtensor_ops.windows import Window

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")

FAR = 2**58


def meetings(size, out_size, window):
    """For each tap that meets the input, the outputs at which it does and the positions there."""
    for tap in np.ndindex(window.kernel):
        axes = zip(out_size, tap, *window[1:], strict=True)
        places = [np.arange(count) * step + k * gap - pad for count, k, step, gap, pad in axes]
        kept = [np.flatnonzero((at >= 0) & (at < length)) for at, length in zip(places, size, strict=True)]
        if all(map(len, kept)):
            yield tap, np.ix_(*kept), np.ix_(*[at[chosen] for at, chosen in zip(places, kept, strict=True)])


def derivatives(x, weight, y, window, groups):
    """Those of `sum(x * weight * y)`: a convolution, its transpose and its weight gradient."""
    x, y = (array.reshape(len(array), groups, -1, *array.shape[2:]).astype("float64") for array in (x, y))
    weight = weight.reshape(groups, -1, *weight.shape[1:])
    for_y, for_x, for_weight = np.zeros(y.shape), np.zeros(x.shape), np.zeros(weight.shape)
    for tap, outputs, inputs in meetings(x.shape[3:], y.shape[3:], window):
        pixels, heads = x[..., *inputs], y[..., *outputs]
        for_y[..., *outputs] += np.einsum("ngc...,gfc->ngf...", pixels, weight[..., *tap])
        for_x[..., *inputs] += np.einsum("ngf...,gfc->ngc...", heads, weight[..., *tap])
        flat = [array.reshape(*array.shape[:3], -1) for array in (heads, pixels)]
        for_weight[..., *tap] = np.einsum("ngfp,ngcp->gfc", *flat)
    return for_y, for_x, for_weight


def out_size_of(size, window):
    axes = zip(size, window.spans(), window.stride, window.pad, strict=True)
    return tuple((length + 2 * pad - span) // step + 1 for length, span, step, pad in axes)


def check(rng, batch, groups, channels, filters, size, window, dtype="float32", spoiled=()):
    out_size = out_size_of(size, window)
    shapes = (batch, groups * channels, *size), (groups * filters, channels, *window.kernel)
    x, weight, y = values = [
        rng.choice([-2, -1, 1, 2], shape).astype(dtype) for shape in (*shapes, (batch, groups * filters, *out_size))
    ]
    for position in spoiled:
        values[position].flat[rng.integers(values[position].size, size=2)] = np.inf, rng.choice([-np.inf, np.nan])
    for_y, for_x, for_weight = derivatives(x, weight, y, window, groups)
    y_bias, x_bias = (rng.integers(-3, 4, array.shape[1]).astype(dtype) for array in (y, x))
    for_y = for_y.reshape(y.shape) + y_bias.reshape(-1, *[1] * len(size))
    for_x = for_x.reshape(x.shape) + x_bias.reshape(-1, *[1] * len(size))
    same = np.testing.assert_array_equal
    same(cpu.convolve(x, weight, y_bias, window, groups, out_size), for_y)
    same(cpu.convolve(x, weight, y_bias, window, groups, out_size, (-2.5, 6)), for_y.clip(-2.5, 6))
    same(cpu.convolve_transposed(y, weight, x_bias, window, groups, size), for_x)
    same(cpu.convolve_weight_gradient(x, y, window, groups), for_weight.reshape(weight.shape))


def random_window(rng, rank, dilates=True):
    limits = (1, 6 - rank), (1, 4), (1, 2 + dilates), (0, 3)
    return Window(*[tuple(rng.integers(*limit, rank).tolist()) for limit in limits])


def random_size(rng, window):
    longest = (300, 36, 7)[len(window.kernel) - 1]
    return tuple(
        max(span - 2 * pad, 1) + int(rng.integers(longest))
        for span, pad in zip(window.spans(), window.pad, strict=True)
    )


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 48)) for seed in range(600)])
def test_convolutions_of_any_shape(seed):
    rng = np.random.default_rng(seed)
    window = random_window(rng, seed % 3 + 1)
    channels, filters = rng.choice([1, 2, 3, 7, 16, 19, 33], 2).tolist()
    batch, groups = rng.integers(1, 4, 2).tolist()
    spoiled = ((), (), [0], [1], [2])[seed % 5]
    dtype = "float64" if seed % 4 == 3 else "float32"
    check(rng, batch, groups, channels, filters, random_size(rng, window), window, dtype, spoiled)


@pytest.mark.parametrize(
    "batch,channels,filters,size,kernel,stride,pad",
    [
        (2, 40, 17, (16, 16), (1, 1), (1, 1), (0, 0)),  # planes that are moved apart
        (1, 90, 16, (7, 7), (3, 3), (1, 1), (1, 1)),  # several blocks of terms
        (1, 70, 1, (5, 20), (3, 3), (1, 1), (1, 1)),
        (1, 70, 3, (5, 32), (3, 3), (1, 1), (1, 1)),
        (1, 34000, 16, (3,), (1,), (1,), (0,)),  # a sum in parts
        (1, 16, 34000, (3,), (1,), (1,), (0,)),
        (3, 1, 16, (12000,), (2,), (1,), (1,)),
        (2, 1, 1, (70, 70), (3, 3), (1, 1), (1, 1)),
        (2, 3, 20, (33, 32), (8, 8), (8, 8), (0, 0)),  # patches
        (1, 16, 16, (21, 9), (1, 1), (5, 2), (0, 0)),  # outputs of the transpose that no tap reaches
    ],
)
def test_convolutions_at_the_limits_of_their_blocks(batch, channels, filters, size, kernel, stride, pad):
    check(np.random.default_rng(0), batch, 1, channels, filters, size, Window(kernel, stride, (1,) * len(size), pad))


@pytest.mark.parametrize(
    "window",
    [
        Window((2, 2), (FAR, FAR), (1, 1), (FAR, FAR)),
        Window((2, 3), (FAR, 2), (1, 1), (0, 1)),
        Window((1, 2), (2 * FAR + 9, 1), (FAR, 1), (FAR, 0)),
        Window((3, 3), (1, 2), (FAR, 10**6), (FAR, 10**6)),
        Window((3, 1), (FAR - 1, 1), (FAR, 1), (2 * FAR - 3, 0)),
    ],
)
def test_many_filters_with_vast_steps(window):
    check(np.random.default_rng(0), 2, 1, 16, 16, (4, 5), window)


@pytest.mark.parametrize("channels,filters,groups", [(20, 24, 1), (1, 1, 40), (4, 4, 6)])
def test_the_number_of_threads_changes_no_bit(channels, filters, groups):
    rng, window = np.random.default_rng(0), Window((3, 3), (2, 1), (1, 1), (1, 1))
    shapes = (5, groups * channels, 30, 29), (groups * filters, channels, 3, 3), (5, groups * filters, 15, 29)
    x, weight, y = (rng.normal(size=shape).astype("float32") for shape in shapes)
    before, found = launcher.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            launcher.set_num_threads(threads)
            results = (
                cpu.convolve(x, weight, None, window, groups, (15, 29)),
                cpu.convolve_transposed(y, weight, None, window, groups, (30, 29)),
                cpu.convolve_weight_gradient(x, y, window, groups),
            )
            found.add(b"".join(result.tobytes() for result in results))
    finally:
        launcher.set_num_threads(before)
    assert len(found) == 1


@pytest.mark.parametrize("seed", range(60))
def test_max_pooling_of_any_shape(seed):
    rng = np.random.default_rng(seed)
    window = random_window(rng, seed % 3 + 1, dilates=False)
    window = window._replace(pad=tuple(min(pad, taps - 1) for pad, taps in zip(window.pad, window.kernel, strict=True)))
    size = random_size(rng, window)
    if seed % 4 == 0:
        window = Window(size, window.dilate, window.dilate, (0,) * len(size))
    elif seed % 4 == 1:
        kernel = (1, int(rng.integers(1, 4)), 2)[-len(size) :]
        window, size = Window(kernel, kernel, window.dilate, (0,) * len(size)), tuple(length + 2 for length in size)
    out_size, dtype = out_size_of(size, window), rng.choice(["float32", "float64"])
    x, y = rng.integers(-9, 9, (2, 3, *size)).astype(dtype), rng.integers(1, 9, (2, 3, *out_size)).astype(dtype)
    x[0, 0], x[0, 1].flat[rng.integers(x[0, 1].size, size=3)] = -np.inf, np.nan
    best, winners, numbers = np.full(y.shape, -np.inf), np.full(y.shape, -1), np.arange(x.size).reshape(x.shape)
    for _, outputs, inputs in meetings(size, out_size, window):
        value, old, winner = x[..., *inputs], best[..., *outputs], winners[..., *outputs]
        wins = (value > old) | np.isnan(value) | (winner < 0)
        best[..., *outputs], winners[..., *outputs] = (
            np.where(wins, value, old),
            np.where(wins, numbers[..., *inputs], winner),
        )
    out, choices = cpu.max_pool(x, window, out_size, -1.0)
    grad = np.bincount(winners.ravel(), y.ravel(), x.size).reshape(x.shape)
    np.testing.assert_array_equal(out, best)
    np.testing.assert_array_equal(cpu.gather_chosen(numbers.astype(dtype), choices, window), winners)
    np.testing.assert_array_equal(cpu.scatter_chosen(y, choices, window, size), grad)
    np.testing.assert_array_equal(cpu.scatter_chosen(y, choices, window, size, x), np.where(x > 0, grad, 0))


def layer(activation, x, weight, bias):
    settings = {"kernel": (3, 3), "pad": (1, 1), "num_filter": len(weight), "num_group": 4 // weight.shape[1]}
    return nd.Pooling(activation(nd.Convolution(x, weight, bias, **settings)), (3, 2), stride=(2, 2))


@pytest.mark.parametrize("filters,channels", [(16, 4), (3, 4), (4, 1)])
@pytest.mark.parametrize(
    "activation,needs_gradient,fused",
    [
        (nd.relu, True, {"_convolve_relu", "_scatter_chosen_relu"}),
        (lambda x: x.clip(-0.3, 6), False, {"_convolve_clip"}),
        (lambda x: x.clip(-0.3, 6), True, set()),  # its gradient reads the convolution's result
        (lambda x: x.relu() + x, True, set()),
    ],
)
def test_a_program_fuses_activations_and_keeps_every_bit(filters, channels, activation, needs_gradient, fused):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape) for shape in ((2, 4, 9, 16), (filters, channels, 3, 3), filters)]
    values[0][0, 0, 4, 4], values[1][1, 0, 0, 0] = np.nan, np.inf
    arrays, trace, wanted = [nd.array(value) for value in values], Trace(), ("default" if needs_gradient else None,) * 3
    with autograd.record(), trace.active():
        out = layer(activation, *[trace.variable(array._spec) for array in arrays])
    program = Differentiable(trace, [out], wanted)
    nodes = program.forward.nodes + (program.backward(("default",), wanted).program.nodes if needs_gradient else [])
    assert {node.op.name for node in nodes if node.op.name.startswith(("_conv", "_scatter"))} - set(
        mx.core.op.OPERATORS
    ) == fused

    def results(function):
        for array in arrays * needs_gradient:
            array.attach_grad()
        with autograd.record():
            out = function(arrays)
        if needs_gradient:
            out.backward(nd.array(np.random.default_rng(1).normal(size=out.shape)))
        return [array.asnumpy() for array in (out, *[array.grad for array in arrays * needs_gradient])]

    for got, want in zip(
        results(lambda inputs: program(inputs)[0]), results(lambda inputs: layer(activation, *inputs)), strict=True
    ):
        np.testing.assert_array_equal(got, want)
