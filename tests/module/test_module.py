import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import nd, sym
from nbtensor.core.errors import FormatError, StorageFallbackWarning

RNG = np.random.RandomState(0)
X, Y = RNG.randn(12, 3).astype("f"), RNG.randn(12, 1).astype("f")
W, B = RNG.randn(1, 3).astype("f"), np.array([0.5], "f")
TWO = [mx.cpu(0), mx.cpu(1)]


def regression():
    out = sym.FullyConnected(sym.var("data"), num_hidden=1, name="fc")
    return sym.LinearRegressionOutput(out, sym.var("softmax_label"), name="out")


def linear(size=4, grad_req="write", inputs_need_grad=False, **options):
    mod = mx.mod.Module(regression(), **options)
    mod.bind([("data", (size, 3))], [("softmax_label", (size, 1))], True, inputs_need_grad, grad_req=grad_req)
    mod.init_params(arg_params={"fc_weight": nd.array(W), "fc_bias": nd.array(B)})
    return mod


def batch(start, stop):
    return mx.io.DataBatch([nd.array(X[start:stop])], [nd.array(Y[start:stop])])


def gradients(start, stop, w=W, b=B):
    error = X[start:stop] @ w.T + b - Y[start:stop]
    return error.T @ X[start:stop], error.sum(0)


def check_params(mod, w, b):
    params = mod.get_params()[0]
    assert_allclose(params["fc_weight"].asnumpy(), w, 1e-4, 1e-5)
    assert_allclose(params["fc_bias"].asnumpy(), b, 1e-4, 1e-5)


@pytest.mark.parametrize("kvstore", [None, "local", mx.kv.create])
@pytest.mark.parametrize("context", [mx.cpu(), TWO])
def test_fit_rescales_by_the_batch_and_decays_only_weights(context, kvstore):
    mod = mx.mod.Module(regression(), context=context)
    mod.fit(
        mx.io.NDArrayIter(X, Y, 4),
        eval_metric="mse",
        kvstore=kvstore() if callable(kvstore) else kvstore,
        optimizer_params={"learning_rate": 0.1, "wd": 0.5},
        arg_params={"fc_weight": W, "fc_bias": B},
        num_epoch=2,
    )
    w, b = W, B
    for start in [0, 4, 8] * 2:
        dw, db = gradients(start, start + 4, w, b)
        w, b = w - 0.1 * (dw / 4 + 0.5 * w), b - 0.1 * db / 4
    check_params(mod, w, b)


def test_an_optimizer_object_is_not_rescaled_and_decays_everything():
    mod = linear()
    mod.init_optimizer(optimizer=mx.optimizer.SGD(learning_rate=0.1, wd=0.5))
    mod.forward_backward(batch(0, 4))
    mod.update()
    dw, db = gradients(0, 4)
    check_params(mod, W - 0.1 * (dw + 0.5 * W), B - 0.1 * (db + 0.5 * B))


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("seed", range(4))
def test_random_batch_sizes_on_unequal_contexts(seed, grad_req):
    rng = np.random.RandomState(seed)
    loads = rng.randint(1, 4, 3).tolist()
    mod = linear(6, grad_req, True, context=[mx.cpu(i) for i in range(3)], work_load_list=loads)
    mod.init_optimizer(optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    sizes = [*rng.permutation(12)[:4] + 1, 1]
    for size in sizes:
        mod.forward_backward(batch(0, size))
        assert_allclose(mod.get_outputs()[0].asnumpy(), X[:size] @ W.T + B, 1e-5, 1e-6)
        assert mod.output_shapes == [("out_output", (size, 1))]
        if grad_req == "write":
            assert_allclose(mod.get_input_grads()[0].asnumpy(), (X[:size] @ W.T + B - Y[:size]) @ W, 1e-4, 1e-5)
    mod.update()
    counted = [gradients(0, size) for size in (sizes if grad_req == "add" else sizes[-1:])]
    check_params(mod, W - sum(dw for dw, _ in counted), B - sum(db for _, db in counted))


def test_zero_grad_and_fixed_parameters():
    mod = linear(grad_req="add", fixed_param_names=["fc_bias"])
    mod.init_optimizer(optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    mod.forward_backward(batch(0, 4))
    mod.zero_grad()
    mod.forward_backward(batch(4, 7))
    mod.update()
    check_params(mod, W - gradients(4, 7)[0], B)


def test_predict_drops_padding_and_takes_arrays():
    mod = linear(5)
    expected = X @ W.T + B
    for source in (mx.io.NDArrayIter(X, Y, 5), mx.io.NDArrayIter(X, None, 7), X, nd.array(X)):
        assert_allclose(mod.predict(source).asnumpy(), expected, 1e-5, 1e-6)
    assert [len(out) for (out,) in mod.predict(mx.io.NDArrayIter(X, Y, 5), merge_batches=False)] == [5, 5, 2]
    [(name, value)] = mod.score(mx.io.NDArrayIter(X, Y, 4), "mse", num_batch=2)
    assert (name, value) == ("mse", pytest.approx(np.mean((expected - Y)[:8] ** 2), 1e-5))


@pytest.mark.parametrize("context", [mx.cpu(), TWO])
def test_states_carry_over(context):
    net = sym.var("data") + sym.var("total")
    mod = mx.mod.Module(net, label_names=None, state_names=["total"], context=context)
    mod.bind([("data", (4, 3))], for_training=False)
    mod.init_params()
    mod.set_states(value=1)
    for start, merge in ((0, True), (4, False), (8, True)):
        mod.forward(batch(start, start + 4))
        mod.set_states(mod.get_outputs(merge))
    with pytest.raises(ValueError, match="total"):
        mod.set_states([nd.ones((4, 2))])
    assert_allclose(mod.get_states()[0].asnumpy(), 1 + X.reshape(3, 4, 3).sum(0), 1e-5, 1e-6)


def test_batchnorm_statistics_are_averaged_over_contexts():
    mod = mx.mod.Module(sym.BatchNorm(sym.var("data"), momentum=0.5, name="bn"), label_names=None, context=TWO)
    mod.bind([("data", (12, 3))])
    mod.init_params()
    mod.forward(batch(0, 12))
    assert_allclose(mod.get_params()[1]["bn_moving_mean"].asnumpy(), X.mean(0) / 2, 1e-4)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"fc_bias": B + 1}, {}, "fc_weight"),
        ({"fc_bias": B + 1, "fc_weight": W.T}, {}, "fc_weight"),
        ({"fc_bias": B + 1, "fc_weight": "text"}, {}, "fc_weight"),
        ({"fc_bias": B + 1, "other": W}, {"allow_missing": True}, "other"),
    ],
)
def test_failed_set_params_changes_nothing(params, options, message):
    mod = linear()
    with pytest.raises(mx.MXNetError, match=message):
        mod.set_params(params, {}, **options)
    check_params(mod, W, B)


def test_parameters_are_copied_both_ways():
    mod, bias = linear(), nd.array([3])
    with pytest.warns(UserWarning, match="unused"):
        mod.set_params({"fc_weight": nd.array(W), "fc_bias": bias, "unused": bias}, {})
    bias[:] = 7
    mod.get_params()[0]["fc_weight"][:] = 7
    check_params(mod, W, [3])


def test_a_failed_rebind_or_batch_leaves_the_module_usable():
    mod = linear()
    with pytest.raises(ValueError, match="fc_weight"):
        mod.bind([("data", (4, 5))], force_rebind=True)
    with pytest.raises(ValueError, match="fc_weight"):
        mod.forward(mx.io.DataBatch([nd.ones((4, 5))]))
    assert mod.data_shapes == [("data", (4, 3))]
    assert_allclose(mod.predict(X).asnumpy(), X @ W.T + B, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.mod.Module(regression()).forward(batch(0, 4)), "bind"),
        (lambda: linear().update(), "init_optimizer"),
        (lambda: linear().get_input_grads(), "inputs_need_grad"),
        (lambda: linear(grad_req="sum"), "grad_req"),
        (lambda: linear(grad_req={"fc_wieght": "add"}), "fc_wieght"),
        (lambda: linear(data_names=["x"]), "data_names"),
        (lambda: linear(fixed_param_names="fc_bias"), "list of names"),
        (lambda: linear(work_load_list=[1, 1]), "work load"),
        (lambda: linear().fit(mx.io.NDArrayIter(X, Y, 4)), "num_epoch"),
        (lambda: linear().forward(nd.array(X)), "DataBatch"),
        (lambda: linear().forward(mx.io.DataBatch([np.full((4, 3), 2**24 + 1)])), "dtype='int64'"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(mx.MXNetError, match=message):
        call()


def test_a_csr_batch_for_a_dense_input_is_reported():
    with pytest.warns(StorageFallbackWarning, match="data"):
        linear().forward(mx.io.DataBatch([nd.array(X[:4]).tostype("csr")]))


@pytest.mark.parametrize("kvstore", [lambda: "local", mx.kv.create])
def test_a_checkpoint_resumes_exactly(tmp_path, kvstore):
    def fit(mod, **options):
        mod.fit(mx.io.NDArrayIter(X, Y, 4), None, "mse", kvstore=kvstore(), optimizer="adam", num_epoch=3, **options)
        return mod.get_params()[0]

    first = linear()
    whole = fit(first, epoch_end_callback=mx.callback.module_checkpoint(first, tmp_path / "m", 2, True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m-0002.params", "m-0002.states", "m-symbol.json"]
    resumed = fit(mx.mod.Module.load(tmp_path / "m", 2, load_optimizer_states=True), begin_epoch=2)
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


def test_checkpoint_files(tmp_path):
    mx.callback.do_checkpoint(tmp_path / "m")(0, regression(), *linear().get_params())
    symbol, args, auxs = mx.model.load_checkpoint(tmp_path / "m", 1)
    mod = mx.mod.Module(symbol, label_names=None)
    mod.bind([("data", (1, 3))], for_training=False)
    mod.set_params(args, auxs)
    assert_allclose(mod.predict(X).asnumpy(), X @ W.T + B, 1e-5, 1e-6)
    with pytest.raises(TypeError):
        mx.model.save_checkpoint(tmp_path / "m", 1, sym.var("other"), {"w": "text"}, {})
    assert mx.model.load_checkpoint(tmp_path / "m", 1)[0].list_arguments() == symbol.list_arguments()
    nd.save(tmp_path / "plain.params", args)
    with pytest.raises(FormatError, match=r"plain\.params.*arg:"):
        mod.load_params(tmp_path / "plain.params")


def test_a_shared_module_sees_updates():
    trained, other = linear(), mx.mod.Module(regression())
    other.bind([("data", (12, 3))], for_training=False, shared_module=trained)
    trained.init_optimizer(optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    trained.forward_backward(batch(0, 4))
    trained.update()
    dw, db = gradients(0, 4)
    assert_allclose(other.predict(X).asnumpy(), X @ (W - dw).T + B - db, 1e-4, 1e-5)


def test_speedometer_leaves_the_total_of_the_epoch(caplog):
    callbacks = [mx.callback.Speedometer(4, 1), mx.callback.ProgressBar(2, 4)]
    with caplog.at_level(logging.INFO):
        data, still = mx.io.NDArrayIter(X, Y, 4), {"learning_rate": 0}
        linear().fit(data, None, "mse", None, callbacks, optimizer_params=still, num_epoch=1)
    errors = (X @ W.T + B - Y) ** 2
    logged = [float(line.rsplit("=", 1)[1]) for line in caplog.messages if "mse=" in line]
    assert_allclose(logged, [errors[:8].mean(), errors[8:].mean(), errors.mean()], 1e-4)
    assert "[==--] 50%\r" in caplog.messages


def test_monitor_reports_layers_without_changing_the_pass():
    net = sym.Dropout(sym.BatchNorm(sym.var("data"), momentum=0.5, name="bn"), name="drop")
    mod, monitor = mx.mod.Module(net, label_names=None), mx.mon.Monitor(2, nd.sum, "drop|bn_moving_mean")
    mod.bind([("data", (12, 3))])
    mod.init_params()
    mod.install_monitor(monitor)
    monitor.tic()
    mod.forward(batch(0, 12))
    found = {name: float(value) for _, name, value in monitor.toc()}
    expected = {"drop_output": mod.get_outputs()[0].asnumpy().sum(), "bn_moving_mean": X.mean(0).sum() / 2}
    assert found == pytest.approx(expected, abs=1e-4)
    monitor.tic()
    assert monitor.toc() == []


def test_sequential_module_trains_like_the_whole_network():
    def first():
        return sym.tanh(sym.FullyConnected(sym.var("data"), num_hidden=3, name="hidden"))

    chain = mx.mod.SequentialModule().add(mx.mod.Module(first(), label_names=None))
    chain.add(mx.mod.Module(regression()), take_labels=True, auto_wiring=True)
    whole = mx.mod.Module(regression()(data=first()))
    start = {"hidden_weight": X[:3], "hidden_bias": X[3], "fc_weight": W, "fc_bias": B}
    for mod in (chain, whole):
        mod.fit(mx.io.NDArrayIter(X, Y, 4), eval_metric="mse", arg_params=start, num_epoch=2)
    with pytest.raises(ValueError, match="fc_bias"):
        chain.set_params(start | {"fc_bias": W}, {})
    for name, value in whole.get_params()[0].items():
        assert not np.allclose(value, start[name])
        assert_allclose(chain.get_params()[0][name], value, 1e-5)


def test_feed_forward(tmp_path):
    options = {"arg_params": {"fc_weight": W, "fc_bias": B}, "learning_rate": 0.1, "eval_metric": "mse"}
    mx.model.FeedForward.create(regression(), X, Y, num_epoch=1, **options).save(tmp_path / "f")
    model = mx.model.FeedForward.load(tmp_path / "f", 1, numpy_batch_size=5)
    dw, db = gradients(0, 12)
    expected = X @ (W - dw / 120).T + B - db / 120
    predicted, data, _ = model.predict(X, return_data=True)
    assert_allclose(predicted, expected, 1e-4, 1e-5)
    assert np.array_equal(data, X)
    assert model.score(mx.io.NDArrayIter(X, Y, 4), "mse") == pytest.approx(np.mean((expected - Y) ** 2), 1e-4)


def test_the_private_shapes_that_tutorials_read():
    module = mx.mod.Module(sym.SoftmaxOutput(sym.var("data"), name="softmax"))
    assert (module._data_shapes, module._label_shapes) == (None, None)
    module.bind([("data", (2, 3))], [("softmax_label", (2,))])
    assert (module._data_shapes, module._label_shapes) == ([("data", (2, 3))], [("softmax_label", (2,))])
