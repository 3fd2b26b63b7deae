"""Convolutional networks in prediction: Programs that fold BatchNorm and keep the channels last, against eager runs."""

import random

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym
from nbtensor.engine.fusion.channels_last import choice
from nbtensor.engine.program import Program
from nbtensor.gluon import nn


class Lambda(gluon.HybridBlock):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, nn.HybridSequential()
        self.parts.add(*children)

    def forward(self, x):
        return self.function(x, *self.parts)


def chain(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def normal(*shape, seed=0, dtype="float32"):
    return nd.array(np.random.default_rng(seed).standard_normal(shape), dtype=dtype)


def randomize(net, x, seed=0):
    net.initialize()
    net(x)
    rng = np.random.default_rng(seed)
    for name, parameter in net.collect_params().items():
        values = rng.standard_normal(parameter.shape) / np.sqrt(np.prod(parameter.shape[1:]))
        parameter.set_data(nd.array(np.abs(values) + 0.5 if name.endswith("var") else values, dtype=parameter.dtype))
    return net


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(*[[x] if isinstance(x, nd.NDArray) else x for x in (found, expected)], strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        b = b.asnumpy()
        np.testing.assert_allclose(a.asnumpy(), b, tolerance, tolerance * np.abs(b[np.isfinite(b)]).max(initial=0))


def check(net, x, tolerance=2e-5):
    expected = randomize(net, x)(x)
    net.hybridize()
    assert_close(net(x), expected, tolerance)


@pytest.fixture(autouse=True)
def small_layers_change_layout(request, monkeypatch):
    """Layers of the sizes that tests use would often not repay their transposes."""
    saving = choice._convolution_saving
    if "as_chosen" not in request.node.name:
        monkeypatch.setattr(choice, "_convolution_saving", lambda run: None if saving(run) is None else 1e30)


@pytest.fixture
def operators(monkeypatch):
    """The names of the operators in the Program that ran last."""
    names, call = [], Program.call

    def noting(self, inputs):
        names[:] = [node.op.name for node in self.nodes]
        return call(self, inputs)

    monkeypatch.setattr(Program, "call", noting)
    return names


def random_layer(rng, channels):
    """A layer that takes any size of image, and the channels that it gives."""
    out, kernel, gap = rng.choice([3, 8, 16, 24, 40]), rng.choice([1, 3, 3, 5]), rng.choice([1, 1, 2])
    window = {"strides": rng.choice([1, 1, 2]), "padding": kernel // 2 * gap + rng.choice([0, 0, 1]), "dilation": gap}
    groups = rng.choice([g for g in (1, 1, 2, 4) if channels % g == out % g == 0])
    kind = rng.randrange(10)
    if kind < 3:
        return nn.Conv2D(out, kernel, groups=groups, use_bias=rng.random() < 0.5, **window), out
    if kind == 3:
        return nn.Conv2D(channels, kernel, groups=channels, **window), channels
    if kind == 4:
        return nn.BatchNorm(scale=rng.random() < 0.7, axis=rng.choice([1, 1, 1, 2])), channels
    if kind == 5:
        pool = rng.choice([nn.MaxPool2D, nn.AvgPool2D, lambda *a, **k: nn.AvgPool2D(*a, **k, count_include_pad=False)])
        return pool(3, window["strides"], 1, ceil_mode=rng.random() < 0.5), channels
    if kind == 6:
        function = rng.choice([nd.relu, nd.tanh, lambda x: x.clip(-1, 2), lambda x: 1 - 2 * x, lambda x: x + x])
        return rng.choice(
            [Lambda(function), nn.LeakyReLU(0.2), nn.PReLU(in_channels=channels), nn.Dropout(0.5)]
        ), channels
    if kind == 7:
        return Lambda(
            lambda x, a, b: nd.concat(a(x), x, b(x).relu()), nn.Conv2D(out, 1), nn.Conv2D(9, 3, 1, 1)
        ), channels + out + 9
    branch = chain(nn.Conv2D(channels, 3, 1, 1), nn.BatchNorm())
    function = rng.choice(
        [
            lambda x, f: (f(x) + x).relu(),
            lambda x, f: x + f(x).relu(),
            lambda x, f: (y := f(x)).relu() + y,
            lambda x, f: x * f(x).mean((2, 3), keepdims=True).sigmoid(),
            lambda x, f: f(x) + x.max(1, keepdims=True),
            lambda x, f: nd.add_n(f(x), x, x.softmax(axis=1)),
            lambda x, f: f(x).transpose((0, 1, 3, 2)),
            lambda x, f: f(x) + nd.Pooling(f(x), global_pool=True),
        ]
    )
    return Lambda(function, branch), channels


def every_output(x, *layers):
    outputs = [x := layer(x) for layer in layers]
    return outputs[len(outputs) // 2], outputs[-1]


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)])
def test_random_networks_match_eager_runs(seeds, operators):
    for seed in seeds:
        rng = random.Random(seed)
        layers, channels = [nn.Conv2D(16, 3, 1, 1)], 16
        for _ in range(rng.randint(2, 8)):
            layer, channels = random_layer(rng, channels)
            layers.append(layer)
        check(Lambda(every_output, *layers), normal(rng.randint(1, 3), 3, rng.randint(1, 17), rng.randint(1, 17)))
        assert "_convolve_channels_last" in operators


def residual_block():
    main = chain(nn.Conv2D(16, 3, 1, 1), nn.BatchNorm(), nn.PReLU(in_channels=16), nn.Conv2D(16, 1), nn.BatchNorm())
    return Lambda(lambda x, main, shortcut: (shortcut(x) + main(x)).clip(0, 6), main, nn.Conv2D(16, 1))


def test_a_block_is_its_convolutions_between_two_transposes(operators):
    check(chain(residual_block(), nn.MaxPool2D()), normal(2, 5, 8, 8))
    kernels = ["transpose", *["_convolve_channels_last"] * 3, "_max_pool_channels_last", "transpose"]
    assert [name for name in operators if name != "_view_as"] == kernels


@pytest.mark.parametrize("expands", [False, True])
def test_a_separable_block_is_one_kernel(expands, operators):
    layers = [nn.Conv2D(48, 1), nn.BatchNorm(), nn.Activation("relu")] * expands
    layers += [nn.Conv2D(48, 3, 1, 1, groups=48), nn.LeakyReLU(0.1), nn.Conv2D(48, 1), nn.BatchNorm()]
    check(Lambda(lambda x, f: x + f(x), chain(*layers)), normal(2, 48, 33, 31))
    assert [name for name in operators if name != "_full"] == ["transpose", "_separable_channels_last", "transpose"]


def test_data_that_has_its_channels_last_is_never_transposed(operators):
    layers = nn.Conv2D(16, 3, layout="NHWC"), nn.BatchNorm(axis=3), nn.Activation("relu"), nn.MaxPool2D(layout="NHWC")
    check(chain(*layers, nn.Conv2D(20, 2, layout="NHWC")), normal(2, 12, 11, 5))
    assert "transpose" not in operators


def test_layouts_as_chosen_leave_a_lone_cheap_layer_alone(operators):
    x = normal(2, 32, 20, 20)
    check(nn.Conv2D(32, 3, groups=32), x)
    assert operators == ["_convolve"]
    check(chain(*[residual_block() for _ in range(3)]), x)
    assert "_convolve" not in operators and operators.count("transpose") == 2


def test_one_spatial_axis(operators):
    check(chain(nn.Conv1D(16, 5, 2, 3), nn.BatchNorm(), nn.MaxPool1D(), nn.Conv1D(16, 3, groups=16)), normal(3, 4, 50))
    assert operators.count("_convolve_channels_last") == 2


@pytest.mark.parametrize(("dtype", "rank", "filters"), [("float64", 2, 16), ("float32", 3, 16), ("float32", 2, 2)])
@pytest.mark.parametrize("scale", [False, True])
def test_other_convolutions_as_chosen_have_batch_norm_folded_in(dtype, rank, filters, scale, operators):
    net = chain((nn.Conv2D if rank == 2 else nn.Conv3D)(filters, 3, use_bias=scale), nn.BatchNorm(scale=scale))
    net.cast(dtype)
    check(net, normal(2, 3, *[9] * rank, dtype=dtype), 1e-12 if dtype == "float64" else 2e-5)
    assert "_convolve" in operators and not {"_rescale", "_folded_weight"} & {*operators}


@pytest.mark.slow
@pytest.mark.parametrize("filters", [2, 16])
def test_float16(filters, operators):
    net = chain(nn.Conv2D(filters, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Conv2D(filters, 1))
    net.cast("float16")
    check(net, normal(2, 3, 7, 7, dtype="float16"), 4e-3)
    assert "_rescale" not in operators


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gamma_or_a_variance_of_zero_gives_no_nan(dtype):
    net, x = chain(nn.Conv2D(16, 3), nn.BatchNorm()), normal(2, 3, 6, 6, dtype=dtype)
    net.cast(dtype)
    randomize(net, x)
    net[1].gamma.data()[:8], net[1].running_var.data()[4:12] = 0, 0
    expected = net(x)
    net.hybridize()
    assert np.isfinite(net(x).asnumpy()).all()
    assert_close(net(x), expected)


def set_each(net, x, folder):
    for parameter in net.collect_params().values():
        parameter.set_data(parameter.data() * 1.5)
        yield


def write_each(net, x, folder):
    for parameter in net.collect_params().values():
        parameter.data()[1:] += 0.25
        yield


def load(net, x, folder):
    other = randomize(residual_block(), x, seed=1)
    other.save_parameters(str(folder / "other.params"))
    net.load_parameters(str(folder / "other.params"), cast_dtype=True)
    yield


def train(net, x, folder):
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    with autograd.record():
        loss = net(x).sum()
    yield  # the moving statistics have changed
    loss.backward()
    trainer.step(len(x))
    yield


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("change", [set_each, write_each, load, train])
def test_predictions_follow_the_parameters(change, dtype, tmp_path):
    x = normal(2, 5, 6, 6)
    net, eager = randomize(residual_block(), x), residual_block()
    net.cast(dtype)
    eager.share_parameters(net.collect_params())
    net.hybridize()
    data = x.astype(dtype)
    before = net(data)
    for _ in change(net, x if change is load else data, tmp_path):
        after = net(data)
        assert_close(after, eager(data))
        assert (after != before).asnumpy().any()
        before = after


def test_gradients_pass_through_frozen_layers():
    x = normal(2, 5, 6, 6)
    net, grads = randomize(residual_block(), x), []
    net.setattr("grad_req", "null")
    x.attach_grad()
    for _ in range(2):
        with autograd.record(train_mode=False):
            y = net(x)
        y.backward(normal(*y.shape))
        grads.append(x.grad.copy())
        net.hybridize()
    assert_close(grads[1], grads[0])


def test_an_executor_explains_monitors_and_follows_its_arguments():
    data = sym.var("data")
    convolved = sym.Convolution(data, kernel=(3, 3), num_filter=16, name="conv")
    executor = sym.relu(sym.BatchNorm(convolved, name="norm")).simple_bind(mx.cpu(), "null", data=(2, 3, 6, 6))
    assert "_convolve_channels_last" in executor.debug_str()
    arrays, monitor = executor.arg_dict | executor.aux_dict, mx.monitor.Monitor(1, nd.max, "conv_output")
    monitor.install(executor)
    for seed in range(3):
        for array in arrays.values():
            array[:] = normal(*array.shape, seed=seed).abs()
        if seed == 2:
            monitor.tic()
        inner = nd.Convolution(*[arrays[name] for name in convolved.list_arguments()], kernel=(3, 3), num_filter=16)
        norm = [arrays[f"norm_{name}"].copy() for name in ("gamma", "beta", "moving_mean", "moving_var")]
        assert_close(executor.forward(), nd.BatchNorm(inner, *norm).relu())
    assert float(monitor.toc()[0][2]) == pytest.approx(inner.max().asscalar())


def test_an_image_that_an_operator_writes_in_place_is_read_afresh():
    weight, outputs = sym.var("weight"), []

    def convolve(x):
        return sym.Convolution(x, weight, kernel=(1, 1), num_filter=16, no_bias=True)

    image, state = convolve(sym.var("data")), sym.var("state")
    step = sym.sgd_mom_update(image, image, state, lr=0.5, momentum=0.9)
    net = sym.Group([convolve(state), step, convolve(state)])
    for dtype in ("float32", "float64"):
        shapes = {"data": (1, 16, 4, 4), "state": (1, 16, 4, 4), "weight": (16, 16, 1, 1)}
        arrays = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
        arguments, states = [
            {name: arrays[name] for name in names} for names in (net.list_arguments(), net.list_auxiliary_states())
        ]
        outputs.append([x.astype("float32") for x in net.bind(mx.cpu(), arguments, aux_states=states).forward()])
    assert (outputs[1][0] != outputs[1][2]).asnumpy().any()
    assert_close(*outputs)


@pytest.mark.parametrize(("dtype", "calls"), [("float32", 3), ("float64", 1)])
def test_an_executor_spends_no_kernel_on_batch_norm(dtype, calls):
    net = sym.BatchNorm(sym.Convolution(sym.var("data"), kernel=(3, 3), num_filter=16), fix_gamma=False)
    executor = net.simple_bind(mx.cpu(), "null", {"data": dtype}, data=(2, 3, 6, 6))
    assert f"kernel calls: {calls};" in executor.explain()
