"""Gluon's convolution, pooling and normalisation layers, eager and hybridized."""

import numpy as np
import pytest

import nbtensor as mx
import network_reference as reference
from nbtensor import autograd, nd
from nbtensor.gluon import nn

both_modes = pytest.mark.parametrize("hybrid", [False, True])
every_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def close(got, want):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got.asnumpy(), want, rtol=1e-4, atol=1e-4)


def data(rank):
    return np.random.default_rng(rank).normal(size=(2, 4, 6, 5, 7)[: rank + 2])


def output(layer, x, hybrid):
    mx.random.seed(0)
    layer.initialize(mx.init.Normal(1))
    layer.hybridize(hybrid)
    return layer(nd.array(x))


def parameters(layer):
    return [parameter.data().asnumpy() for parameter in layer.collect_params().values()]


@both_modes
@every_rank
def test_convolutions(rank, hybrid):
    x, settings = data(rank), {"stride": (2,) * rank, "dilate": (2,) * rank, "pad": (1,) * rank, "num_group": 2}
    options = {"strides": 2, "dilation": 2, "padding": 1, "groups": 2, "bias_initializer": "normal"}
    plain = getattr(nn, f"Conv{rank}D")(6, 3, activation="tanh", **options)
    close(output(plain, x, hybrid), np.tanh(reference.convolution(x, *parameters(plain), **settings)))
    transposed = getattr(nn, f"Conv{rank}DTranspose")(6, 3, output_padding=1, **options)
    out = output(transposed, x, hybrid)
    close(out, reference.deconvolution(x, *parameters(transposed), adj=(1,) * rank, **settings))


def test_channels_last():
    layer, x = nn.Conv2D(3, (2, 3), layout="NHWC", use_bias=False), data(2)
    out = output(layer, np.moveaxis(x, 1, -1), False)
    close(out, np.moveaxis(reference.convolution(x, np.moveaxis(*parameters(layer), -1, 1)), 1, -1))
    assert repr(layer) == "Conv2D(4 -> 3, kernel_size=(2, 3), stride=(1, 1), bias=False)"


@both_modes
@every_rank
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_pools(kind, rank, hybrid):
    x, twos = data(rank), (2,) * rank
    close(output(getattr(nn, f"{kind}Pool{rank}D")(), x, hybrid), reference.pooling(x, twos, kind.lower(), twos))
    inside = {"count_include_pad": False} if kind == "Avg" else {}
    layer = getattr(nn, f"{kind}Pool{rank}D")(3, 2, 1, ceil_mode=True, **inside)
    close(
        output(layer, x, hybrid), reference.pooling(x, (3,) * rank, kind.lower(), twos, (1,) * rank, "full", **inside)
    )
    close(output(getattr(nn, f"Global{kind}Pool{rank}D")(), x, hybrid), reference.pooling(x, x.shape[2:], kind.lower()))


def test_reflection_pad():
    close(output(nn.ReflectionPad2D(2), data(2), True), np.pad(data(2), [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect"))


@both_modes
def test_normalisations(hybrid):
    x, drawn = data(2), {"gamma_initializer": "normal", "beta_initializer": "normal"}
    layer = nn.LayerNorm(**drawn)
    close(output(layer, x, hybrid), reference.layer_norm(x, *parameters(layer))[0])
    layer = nn.GroupNorm(2, **drawn)
    close(output(layer, x, hybrid), reference.group_norm(x, *parameters(layer))[0])
    layer = nn.InstanceNorm(axis=-1, **drawn)
    close(output(layer, x, hybrid), reference.group_norm(x.swapaxes(1, 3), *parameters(layer))[0].swapaxes(1, 3))
    assert (layer.gamma.grad_req, layer.beta.grad_req) == ("null", "write")


@both_modes
def test_batch_norm_trains_then_predicts(hybrid):
    layer, x = nn.BatchNorm(momentum=0.5), data(2)
    close(output(layer, x, hybrid), x / np.sqrt(1 + 1e-5))
    for _ in range(2):
        with autograd.record():
            out = layer(nd.array(x))
        out.backward(nd.array(x))
    standard = reference.batch_norm(x, 1, 0, eps=1e-5)
    close(out, standard)
    close(layer.gamma.grad(), (standard * x).sum((0, 2, 3)))
    mean, variance = 0.75 * x.mean((0, 2, 3)), 0.25 + 0.75 * x.var((0, 2, 3))
    close(layer(nd.array(x)), reference.batch_norm(x, 1, 0, mean, variance, eps=1e-5))


def test_batch_norm_keeps_float32_parameters_in_a_float16_network():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(2, 1, in_channels=4), nn.BatchNorm(in_channels=2))
    net.initialize()
    net.cast("float16")
    assert net(nd.array(data(2), dtype="float16")).dtype == np.float16
    assert net[1].running_var.data().dtype == np.float32


@pytest.mark.parametrize(
    "make,cause",
    [
        (lambda: nn.Conv2D(0, 3), "channels"),
        (lambda: nn.Conv2D(4, (3, 3, 3)), "kernel_size"),
        (lambda: nn.Conv2D(4, 3, groups=3), "must divide"),
        (lambda: nn.Conv1D(4, 3, layout="NCHW"), "layout"),
        (lambda: nn.MaxPool2D(strides=0), "strides"),
        (lambda: nn.ReflectionPad2D((1, 1)), "one or eight"),
        (lambda: output(nn.Conv2D(4, 3), data(1), False), "axes NCHW"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        make()


def test_a_transposed_convolution_prints_as_in_mxnet():
    assert repr(mx.gluon.nn.Conv2DTranspose(4, 1, in_channels=3)).startswith("Conv2DTranspose(4 -> 3, ")
