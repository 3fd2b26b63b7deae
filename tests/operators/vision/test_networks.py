"""The network operators at sizes that cross vector, tile and block edges, and their state and errors."""

import numpy as np
import pytest

import nbtensor as mx
import network_reference as reference
from nbtensor import autograd, nd


def close(got, want, tolerance=1e-9):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got.asnumpy(), want, rtol=tolerance, atol=tolerance)


def doubles(*values):
    return [nd.array(value, dtype="float64") for value in values]


def run(function, values, rng, **attributes):
    """The output, a random head gradient and the gradients of the inputs."""
    arrays = doubles(*values)
    for array in arrays:
        array.attach_grad()
    with autograd.record():
        out = function(*arrays, **attributes)
    head = rng.normal(size=out.shape)
    out.backward(*doubles(head))
    return out, head, [array.grad.asnumpy() for array in arrays]


def check_against(expected, function, values, rng, **attributes):
    """Compare the output, and each gradient along a random direction."""
    out, head, grads = run(function, values, rng, **attributes)
    close(out, expected(*values))
    for position, grad in enumerate(grads):
        step = 1e-7 * rng.normal(size=grad.shape)
        ends = [expected(*values[:position], values[position] + s, *values[position + 1 :]) for s in (step, -step)]
        assert np.sum(grad * step) == pytest.approx(np.sum((ends[0] - ends[1]) * head) / 2, rel=1e-4, abs=1e-12)


def draw(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
def test_random_convolutions(name, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    kernel, size = draw(rng, 1, 3, rank), draw(rng, 7, (90, 36, 9)[rank - 1], rank)
    batch, groups = draw(rng, 1, 3, 2)
    channels, filters = rng.choice([1, 2, 3, 9], 2).tolist()
    stride, dilate, pad = draw(rng, 1, 3, rank), draw(rng, 1, 3, rank), draw(rng, 0, 3, rank)
    settings = {"stride": stride, "dilate": dilate, "pad": pad, "num_group": groups}
    weight = (groups * filters, channels, *kernel)
    if name == "Deconvolution":
        settings["adj"], weight = tuple(rng.integers(stride).tolist()), (groups * channels, filters, *kernel)
    values = [rng.normal(size=shape) for shape in ((batch, groups * channels, *size), weight, groups * filters)]
    sizes = {"kernel": kernel, "num_filter": groups * filters, "no_bias": False}
    expected = getattr(reference, name.lower())
    check_against(lambda *x: expected(*x, **settings), getattr(nd, name), values, rng, **sizes, **settings)


@pytest.mark.parametrize("data", [(5, 3, 40, 32), (70, 3, 7, 7)])
def test_weight_gradient_summed_in_several_blocks(data):
    rng = np.random.default_rng(0)
    values, settings = [rng.normal(size=data), rng.normal(size=(5, 3, 3, 3))], {"pad": (1, 1)}
    sizes = {"kernel": (3, 3), "num_filter": 5, "no_bias": True}
    check_against(lambda *x: reference.convolution(*x, **settings), nd.Convolution, values, rng, **sizes, **settings)


@pytest.mark.parametrize("seed", range(48))
def test_random_pooling(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    convention = rng.choice(["valid", "full", "same"]).item()
    settings = {
        "kernel": draw(rng, 1, 3, rank),
        "stride": draw(rng, 1, 3, rank),
        "pad": draw(rng, 0, 0 if convention == "same" else 2, rank),
        "pool_type": ("max", "avg", "sum", "lp")[seed % 4],
        "pooling_convention": convention,
        "p_value": 2,
        "count_include_pad": bool(rng.integers(2)),
    }
    x = rng.normal(size=(2, 3, *draw(rng, 3, (80, 18, 5)[rank - 1], rank)))
    check_against(lambda x: reference.pooling(x, **settings), nd.Pooling, [x], rng, **settings)


def test_the_first_of_equal_maxima_gets_the_gradient():
    _, head, (grad,) = run(nd.Pooling, [np.zeros((1, 1, 2, 3))], np.random.default_rng(0), kernel=(2, 2))
    assert grad.ravel().tolist() == [*head.ravel(), 0, 0, 0, 0]


def test_a_maximum_passes_nan_on():
    close(nd.Pooling(nd.array([[[1, np.nan, 2, 3]]]), kernel=2), [[[np.nan, np.nan, 3]]])


def test_a_norm_of_zeros_has_a_zero_gradient():
    out, _, (grad,) = run(
        nd.Pooling, [np.zeros((1, 1, 3))], np.random.default_rng(0), kernel=2, pool_type="lp", p_value=2
    )
    assert not out.asnumpy().any() and not grad.any()


def test_an_empty_batch():
    values = [np.zeros((0, 2, 4, 4)), np.ones((3, 2, 2, 2)), np.ones(3)]

    def network(*arrays):
        return nd.Pooling(nd.Convolution(*arrays, kernel=(2, 2), num_filter=3), kernel=(2, 2))

    out, _, grads = run(network, values, np.random.default_rng(0))
    assert out.shape == (0, 3, 2, 2) and not grads[1].any() and not grads[2].any()


@pytest.mark.parametrize("shape,axis", [((300, 37), 1), ((9, 3, 17, 19), 1), ((4, 5, 16), -1), ((3, 50), 0)])
def test_normalisations_at_size(shape, axis):
    rng = np.random.default_rng(0)
    values = [rng.normal(3, 2, shape), *rng.normal(size=(2, shape[axis]))]
    moving = doubles(*np.ones((2, shape[axis])))

    def batch_norm(*arrays):
        return nd.BatchNorm(*arrays, *moving, axis=axis, fix_gamma=False)

    check_against(lambda *x: reference.batch_norm(*x, axis=axis), batch_norm, values, rng)
    check_against(lambda *x: reference.layer_norm(*x, axis)[0], nd.LayerNorm, values, rng, axis=axis)


def test_float32_statistics_survive_a_large_mean():
    x = nd.array(np.random.default_rng(0).normal(1000, 1, (64, 2, 40, 40)))
    with autograd.train_mode():
        out = nd.BatchNorm(x, nd.ones(2), nd.zeros(2), nd.zeros(2), nd.ones(2))
    close(out, reference.batch_norm(x.asnumpy().astype("f8"), 1, 0), 2e-3)


@pytest.mark.parametrize("training,use_global_stats", [(True, False), (True, True), (False, False)])
def test_only_training_on_batch_statistics_moves_the_averages(training, use_global_stats):
    x = np.random.default_rng(0).normal(size=(5, 2, 3))
    gamma, beta, mean, variance = doubles([2, 3], [0, 0], [1, 2], [3, 4])
    with autograd.pause(train_mode=training):
        nd.BatchNorm(*doubles(x), gamma, beta, mean, variance, momentum=0.75, use_global_stats=use_global_stats)
    share = 0.25 if training and not use_global_stats else 0
    close(mean, np.array([1, 2]) * (1 - share) + x.mean((0, 2)) * share)
    close(variance, np.array([3, 4]) * (1 - share) + x.var((0, 2)) * share)
    close(gamma, [1, 1])


def test_a_training_pass_does_not_spoil_an_earlier_gradient():
    x, gamma, *others = doubles([[1], [5]], [2], [0], [1], [4])
    gamma.attach_grad()
    with autograd.record(train_mode=False):
        out = nd.BatchNorm(x, gamma, *others, fix_gamma=False, eps=0)
    with autograd.train_mode():
        nd.BatchNorm(x, gamma, *others)
    out.backward()
    close(gamma.grad, [2])


def test_float16_data_with_float32_parameters():
    x = nd.array(np.random.default_rng(0).normal(0, 300, (8, 2)), dtype="float16")
    gamma, variance = nd.array([2, 3]), nd.ones(2)
    gamma.attach_grad()
    with autograd.record():
        out = nd.BatchNorm(x, gamma, nd.zeros(2), nd.zeros(2), variance, fix_gamma=False, momentum=0)
    out.backward(out.detach())
    assert out.dtype == np.float16
    close(variance, x.asnumpy().astype("f8").var(0), 1e-5)
    close(gamma.grad, [16, 24], 1e-2)


def test_a_refused_batch_norm_changes_nothing():
    mean = nd.zeros(2)
    with autograd.train_mode(), pytest.raises(mx.MXNetError, match=r"moving_var must have shape \(2,\)"):
        nd.BatchNorm(nd.ones((3, 2)), nd.ones(2), nd.ones(2), mean, nd.ones(3))
    close(mean, [0, 0])


X, W, V = (1, 2, 4, 4), (4, 2, 3, 3), (2,)
CONV = {"kernel": (3, 3), "num_filter": 4, "no_bias": True}
REFUSED = [
    ("Convolution", [X, W], CONV | {"kernel": None}, "kernel must be"),
    ("Convolution", [X, W], CONV | {"stride": (0, 1)}, "stride must have"),
    ("Convolution", [X, W], CONV | {"pad": (1,)}, "each of 2 axes"),
    ("Convolution", [X, W], CONV | {"dilate": (2, 2)}, "the kernel spans"),
    ("Convolution", [X, W], CONV | {"num_group": 3}, "must divide num_filter"),
    ("Convolution", [X, W], CONV | {"num_group": 4}, "must divide the data's 2 channels"),
    ("Convolution", [X, W], CONV | {"layout": "NCW"}, "layout must be"),
    ("Convolution", [X, W], CONV | {"no_bias": False}, "'bias' is missing"),
    ("Convolution", [X, W, (4,)], CONV, "although no_bias"),
    ("Convolution", [X, W, V], CONV | {"no_bias": False}, "the bias must have shape"),
    ("Convolution", [X, (4, 1, 3, 3)], CONV, "the weight must have shape"),
    ("Convolution", [X[1:], W], CONV, "axes NCHW"),
    ("Deconvolution", [X, (2, 4, 3, 3)], CONV | {"adj": (1, 0)}, "less than stride"),
    ("Deconvolution", [X, (2, 4, 3, 3)], CONV | {"target_shape": (7, 6)}, "exceeds"),
    ("Deconvolution", [X, (2, 4, 3, 3)], CONV | {"pad": (3, 0)}, "leaves nothing"),
    ("Pooling", [X], {"kernel": (5, 2)}, "larger than the input"),
    ("Pooling", [X], {"kernel": (5, 2), "stride": (2, 2), "pooling_convention": "full"}, "larger than the input"),
    ("Pooling", [X], {"kernel": (2, 2), "pool_type": "lp"}, "needs a p_value"),
    ("Pooling", [X], {"kernel": (2, 2), "pad": (1, 1), "pooling_convention": "same"}, "pad must be 0"),
    ("Pooling", [X], {"kernel": (2, 2), "pad": (0, 0, 1)}, "each of 2 axes"),
    ("Pooling", [X], {"kernel": (2**70, 1), "pooling_convention": "same"}, "kernel .* is too large"),
    ("Convolution", [X, W], CONV | {"stride": (2**63, 1)}, "stride .* is too large"),
    ("Convolution", [X, W], CONV | {"pad": (1, 2**62)}, "pad .* is too large"),
    ("Deconvolution", [X, (2, 4, 3, 3)], CONV | {"dilate": (2**60, 1)}, "output .* is too large"),
    ("UpSampling", [X], {"scale": 2**62, "sample_type": "nearest"}, "too large"),
    ("Pooling", [(2, 3)], {"global_pool": True}, "spatial axes"),
    ("BatchNorm", [X, V, V, V, V], {"axis": 4}, "out of range"),
    ("BatchNorm", [X, V, V, V, V], {"momentum": 2}, "momentum"),
    ("BatchNorm", [X, V, V, V, V], {"max_calib_range": 1}, "quantization"),
    ("LayerNorm", [X, V, V], {}, "gamma must have shape"),
    ("InstanceNorm", [(3, 2), V, V], {}, "at least one more"),
    ("GroupNorm", [X, V, V], {"num_groups": 3}, "must divide"),
    ("LRN", [X], {"nsize": 2**64 + 1}, "too large"),
    ("LRN", [X], {"nsize": 2}, "odd"),
    ("L2Normalization", [(3, 2)], {"mode": "spatial"}, "more than 2 axes"),
    ("pad", [X], {"mode": "edge", "pad_width": (1, 1)}, "two numbers for each axis"),
    ("pad", [(3,)], {"mode": "reflect", "pad_width": (3, 0)}, "too small"),
    ("Crop", [X], {"h_w": (2, 2), "offset": (3, 0)}, "does not fit"),
    ("UpSampling", [X, (1, 2, 3, 3)], {"scale": 2, "sample_type": "nearest"}, "no whole scale"),
    ("UpSampling", [X], {"scale": 2, "sample_type": "bilinear"}, "'weight' is missing"),
    ("depth_to_space", [X], {"block_size": 2}, "must divide"),
    ("space_to_depth", [X], {"block_size": 3}, "must divide"),
]


@pytest.mark.parametrize("name,shapes,attributes,cause", REFUSED)
def test_bad_arguments_name_the_operator_and_the_cause(name, shapes, attributes, cause):
    with pytest.raises(mx.MXNetError, match=f"(?i){name}.*{cause}"):
        getattr(nd, name)(*map(nd.ones, shapes), **attributes)


@pytest.mark.parametrize("data,weight,cause", [("int32", "int32", "floating-point"), ("f2", "f4", "one dtype")])
def test_convolution_refuses_dtypes(data, weight, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        nd.Convolution(nd.ones(X, dtype=data), nd.ones(W, dtype=weight), **CONV)
