"""Loss scaling, and converting graphs to float16."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym
from nbtensor.contrib import amp


def scaled_trainer(params, optimizer="sgd", **options):
    trainer = gluon.Trainer(params, optimizer, {"learning_rate": 1, **options})
    amp.init_trainer(trainer)
    return trainer


def parameter(value=1, dtype="float32", ctx=None):
    param = gluon.Parameter("weight", shape=(2,), dtype=dtype)
    param.initialize(mx.init.Constant(value), ctx)
    return param


def backward(trainer, loss_fn):
    with autograd.record():
        loss = loss_fn()
    with amp.scale_loss(loss, trainer) as scaled:
        autograd.backward(scaled)


@pytest.mark.parametrize("unscales", [0, 1, 2])
def test_scaling_changes_no_digit_in_float32(unscales):
    scaled, plain = parameter(0.3), parameter(0.3)
    trainer, other = scaled_trainer([scaled], "adam"), gluon.Trainer([plain], "adam", {"learning_rate": 1})
    for _ in range(3):
        backward(trainer, lambda: [scaled.data().sin(), scaled.data().square()])
        with autograd.record():
            losses = [plain.data().sin(), plain.data().square()]
        autograd.backward(losses)
        for _ in range(unscales):
            amp.unscale(trainer)
        np.testing.assert_equal(scaled.grad().asnumpy(), plain.grad().asnumpy() * (1 if unscales else 2**16))
        trainer.step(4)
        other.step(4)
    np.testing.assert_equal(scaled.data().asnumpy(), plain.data().asnumpy())


def test_a_gradient_too_small_for_float16_still_moves_its_weight():
    param = parameter(dtype="float16")
    trainer = scaled_trainer([param], learning_rate=2.0**29)
    backward(trainer, lambda: param.data().astype("float32") * 2.0**-30)
    trainer.step(1)
    assert param.data().asnumpy().tolist() == [0.5, 0.5]


def test_overflowing_steps_are_skipped_until_the_scale_fits_and_then_it_grows():
    param, scales = parameter(dtype="float16"), []
    trainer = scaled_trainer([param], learning_rate=1 / 8)
    trainer._amp_loss_scaler._scale_seq_len = 2
    for _ in range(6):
        scales.append(trainer._amp_loss_scaler.loss_scale)
        backward(trainer, lambda: param.data() * 2)
        trainer.step(1)
    assert np.log2(scales).tolist() == [16, 15, 14, 14, 15, 14]
    assert (trainer.optimizer.num_update, param.data().asnumpy().tolist()) == (3, [0.25, 0.25])


def test_an_overflow_is_not_hidden_by_clipping_or_by_several_contexts():
    param = parameter(dtype="float16", ctx=[mx.cpu(0), mx.cpu(1)])
    trainer = scaled_trainer([param])
    backward(trainer, lambda: [x.astype("float32") / 2 for x in param.list_data()])  # only the sum overflows
    trainer.step(1)
    backward(trainer, lambda: [x * 100 for x in param.list_data()])
    amp.unscale(trainer)
    for grad in param.list_grad():
        grad[:] = grad.clip(-1, 1)
    trainer.step(1)
    assert (trainer._amp_loss_scaler.loss_scale, param.data(mx.cpu(1)).asnumpy().tolist()) == (2**14, [1, 1])


def test_an_old_overflow_in_an_unused_parameter_skips_no_step():
    trainer = scaled_trainer([used := parameter(), unused := parameter()])
    unused.grad()[:] = np.inf
    backward(trainer, lambda: used.data() * 1)
    amp.unscale(trainer)
    trainer.step(1, ignore_stale_grad=True)
    assert used.data().asnumpy().tolist() == [0, 0]


def test_a_step_whose_loss_was_not_scaled_is_not_divided():
    trainer = scaled_trainer([param := parameter()])
    backward(trainer, lambda: param.data() * 1)
    trainer.step(1)
    with autograd.record():
        loss = param.data() * 3
    loss.backward()
    trainer.step(1)
    assert param.data().asnumpy().tolist() == [-3, -3]


def test_gradients_that_no_scale_makes_finite_are_reported():
    param, scaler = parameter(), amp.loss_scaler.LossScaler()
    assert not scaler.has_overflow([param])
    param.grad()[0] = np.nan
    assert all(scaler.has_overflow([param]) for _ in range(16))
    with pytest.warns(UserWarning, match="even at a loss scale of 1"):
        scaler.has_overflow([param])
    assert scaler.loss_scale == 1


def test_a_row_sparse_gradient_keeps_to_its_rows():
    table = gluon.nn.Embedding(1000, 2, sparse_grad=True)
    table.initialize(mx.init.One())
    trainer = scaled_trainer(table.collect_params())
    with nd.sparse.strict_mode():
        backward(trainer, lambda: table(nd.array([7])))
        amp.unscale(trainer)
        assert table.weight.grad().data.asnumpy().tolist() == [[1, 1]]
        trainer.step(1)
    assert np.flatnonzero(table.weight.data().asnumpy()[:, 0] != 1).tolist() == [7]


class Regression(gluon.HybridBlock):
    def hybrid_forward(self, F, x):
        return 2 * F.LinearRegressionOutput(x, x)


def test_what_cannot_be_scaled_is_refused():
    param = parameter()
    plain, trainer = gluon.Trainer([param], "sgd"), scaled_trainer([param])
    with pytest.raises(mx.MXNetError, match="init_trainer"):
        backward(plain, param.data)
    with pytest.raises(mx.MXNetError, match="compiled step cannot scale"):
        trainer.compile(param.data)
    plain.compile(param.data)
    with pytest.raises(mx.MXNetError, match="has a compiled step"):
        amp.init_trainer(plain)
    layer = Regression()
    for is_hybridized in (False, True):
        layer.hybridize(is_hybridized)
        with pytest.raises(mx.MXNetError, match="LinearRegressionOutput makes a gradient"):
            backward(trainer, lambda: layer(param.data()))


def test_init_sets_its_flag_and_takes_no_lists(monkeypatch):
    monkeypatch.setattr(amp.amp, "_amp_initialized", False)
    with pytest.raises(mx.MXNetError, match="takes no lists"):
        amp.init(fp32_ops=["exp"])
    assert not amp.amp._amp_initialized
    amp.init()
    assert amp.amp._amp_initialized


def network():
    first = sym.FullyConnected(sym.Embedding(sym.var("data"), input_dim=5000, output_dim=3), num_hidden=4, name="a")
    hidden = sym.Activation(first, "relu", name="relu")
    soft = sym.Activation(sym.FullyConnected(hidden, num_hidden=4, name="b"), "softrelu", name="soft")
    return sym.softmax(sym.broadcast_add(hidden, soft, name="sum"), name="out")


@pytest.mark.parametrize(
    ("options", "halves"),
    [
        ({}, "a relu b"),
        ({"conditional_fp32_ops": []}, "a relu b soft sum"),
        ({"conditional_fp32_ops": [], "fp32_ops": []}, "a relu b soft sum out"),
        ({"fp32_ops": ["Activation"]}, "a b"),
        ({"fp32_ops": ["FullyConnected"]}, ""),
        ({"excluded_sym_names": ["a"]}, "b"),
        ({"target_dtype_ops": ["softmax"]}, "out"),
    ],
)
def test_a_conversion_follows_the_lists(options, halves):
    original = network()
    text = original.tojson()
    internals = sym.load_json(amp.convert_symbol(original, **options).tojson()).get_internals()
    dtypes = dict(zip(internals.list_outputs(), internals.simple_bind(mx.cpu(), data=(2,)).forward(), strict=True))
    found = [name for name in ["a", "relu", "b", "soft", "sum", "out"] if dtypes[f"{name}_output"].dtype == np.float16]
    assert (found, original.tojson()) == (halves.split(), text)


@pytest.mark.parametrize("casts_params", [False, True])
def test_a_converted_model_gives_nearly_the_same_outputs(casts_params):
    graph, rng = network(), np.random.default_rng(0)
    shapes = dict(zip(graph.list_arguments(), graph.infer_shape(data=(2,))[0], strict=True))
    params = {name: nd.array(rng.normal(size=shape)) for name, shape in shapes.items() if name != "data"}
    ids = nd.array([4097, 4099])  # which float16 would round
    converted, arguments, _ = amp.convert_model(graph, params, {}, cast_optional_params=casts_params)
    halves = {name for name, array in arguments.items() if array.dtype == np.float16}
    assert halves == ({"a_weight", "a_bias", "b_weight", "b_bias"} if casts_params else set())
    (got,), (want,) = converted.eval(data=ids, **arguments), graph.eval(data=ids, **params)
    np.testing.assert_allclose(got.asnumpy(), want.asnumpy(), atol=5e-3)
    declared = amp.convert_symbol(graph, cast_optional_params=casts_params).attr_dict()
    assert {name for name in shapes if "__dtype__" in declared.get(name, ())} == halves


@pytest.mark.parametrize("casts_params", [False, True])
def test_a_converted_block_keeps_its_statistics_in_float32(casts_params):
    mx.random.seed(0)
    net, x = gluon.nn.HybridSequential(), nd.random.normal(shape=(3, 5))
    net.add(gluon.nn.Dense(4), gluon.nn.BatchNorm(), gluon.nn.Dense(2))
    net.initialize(mx.init.Normal(1))
    want = net(x).asnumpy()
    converted = amp.convert_hybrid_block(net, cast_optional_params=casts_params)
    assert converted(x).dtype == np.float16
    np.testing.assert_allclose(converted(x).asnumpy(), want, atol=0.02)
    assert sum(param.dtype == np.float32 for param in converted.collect_params().values()) == 8 - 4 * casts_params


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_dtype": "bfloat16"}, "must be float16"),
        ({"fp32_ops": ["nothing"]}, "unknown name 'nothing'"),
        ({"excluded_sym_names": "a"}, "list of names"),
        ({"fp32_ops": ["exp"], "target_dtype_ops": ["exp"]}, "in both"),
    ],
)
def test_bad_lists_are_refused(options, message):
    with pytest.raises(mx.MXNetError, match=message):
        amp.convert_symbol(network(), **options)


@pytest.mark.parametrize(("grad_req", "expected"), [("write", 3), ("add", 6)])
def test_the_gradients_of_another_trainers_parameters_are_not_scaled(grad_req, expected):
    own, other = parameter(3), parameter(5)
    other.grad_req, trainer = grad_req, scaled_trainer([own])
    for _ in range(2):
        backward(trainer, lambda: own.data() * other.data())
    assert other.grad().asnumpy().tolist() == [expected] * 2
    trainer.step(1)
    assert own.data().asnumpy().tolist() == [-2, -2]
