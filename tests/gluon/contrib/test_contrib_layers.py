"""The variants of BatchNorm, the deformable layers and IntervalSampler."""

import importlib

import numpy as np
import pytest

import grid_reference
import nbtensor as mx
import network_reference
from nbtensor import MXNetError, autograd, gluon, nd, sym
from nbtensor.gluon.contrib import cnn, data, nn

X = np.random.default_rng(0).normal(size=(2, 4, 5, 5)).astype("f4")
TWO = [mx.cpu(0), mx.cpu(1)]


def trained_once(layer, ctx=None):
    with autograd.record():
        return layer(nd.array(X, ctx=ctx)).asnumpy()


@pytest.mark.parametrize(("kind", "least"), [(nn.SyncBatchNorm, -np.inf), (gluon.nn.BatchNormReLU, 0)])
def test_batch_norms_train_and_export(kind, least, tmp_path):
    layer = kind(prefix="norm_")
    layer.initialize()
    layer.hybridize()
    expected = (X - X.mean((0, 2, 3), keepdims=True)) / np.sqrt(X.var((0, 2, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(trained_once(layer), np.maximum(expected, least), atol=1e-5)
    np.testing.assert_allclose(layer.running_mean.data().asnumpy(), 0.1 * X.mean((0, 2, 3)), atol=1e-6)
    graph, values = layer.export(tmp_path / "net")
    assert set(nd.load(values)) == {"arg:norm_gamma", "arg:norm_beta", "aux:norm_running_mean", "aux:norm_running_var"}
    loaded = gluon.SymbolBlock.imports(graph, ["data"], values)
    np.testing.assert_allclose(loaded(nd.array(X)).asnumpy(), layer(nd.array(X)).asnumpy(), atol=1e-6)
    assert isinstance(layer, gluon.nn.BatchNorm) == (kind is nn.SyncBatchNorm)


@pytest.mark.parametrize("hybridizes", [False, True])
@pytest.mark.parametrize(("num_devices", "contexts"), [(None, TWO), (2, TWO), (2, TWO[:1])])
def test_sync_batch_norm_predicts_on_several_devices_but_refuses_to_train(num_devices, contexts, hybridizes):
    layer = nn.SyncBatchNorm(num_devices=num_devices)
    layer.initialize(ctx=contexts)
    layer.hybridize(hybridizes)
    np.testing.assert_allclose(layer(nd.array(X)).asnumpy(), X, atol=1e-4)
    with pytest.raises(MXNetError, match="among 2 devices"):
        trained_once(layer)
    assert not layer.running_mean.data(mx.cpu()).asnumpy().any()


@pytest.mark.parametrize("hybridizes", [False, True])
def test_sync_batch_norm_notices_a_device_that_comes_later(hybridizes):
    layer = nn.SyncBatchNorm()
    layer.initialize()
    layer.hybridize(hybridizes)
    trained_once(layer)
    layer.collect_params().reset_ctx(TWO)
    with pytest.raises(MXNetError, match="among 2 devices"):
        trained_once(layer, TWO[1])


def test_sync_batch_norm_counts_ranks(monkeypatch):
    layer = nn.SyncBatchNorm()
    layer.initialize()
    monkeypatch.setenv("PMI_SIZE", "3")
    with pytest.raises(MXNetError, match="among 3 devices"):
        trained_once(layer)


@pytest.mark.parametrize(("settings", "is_centred"), [({"num_devices": 1}, True), ({"use_global_stats": True}, False)])
def test_sync_batch_norm_trains_where_nothing_is_to_be_shared(settings, is_centred):
    layer = nn.SyncBatchNorm(**settings)
    layer.initialize(ctx=TWO)
    means = trained_once(layer, TWO[1]).mean((0, 2, 3))
    np.testing.assert_allclose(means, 0 if is_centred else X.mean((0, 2, 3)), atol=1e-5)


def test_sync_batch_norm_makes_a_symbol_before_it_has_devices():
    assert nn.SyncBatchNorm(prefix="n_")(sym.var("x")).attr_dict()["n_fwd"]["ndev"] == str(max(mx.num_gpus(), 1))


def test_a_graph_for_several_devices_keeps_its_key_and_predicts():
    graph = sym.load_json(sym.contrib.SyncBatchNorm(sym.var("x"), ndev=4, key="stage1_", name="n").tojson())
    assert graph.attr_dict()["n"]["key"] == "stage1_"
    module = mx.mod.Module(graph, ["x"], [])
    module.bind([("x", X.shape)], for_training=False)
    module.init_params()
    np.testing.assert_allclose(module.predict(nd.array(X)).asnumpy(), X / np.sqrt(1.001), atol=1e-6)


def test_the_sparseness_penalty_keeps_its_average_in_training_alone():
    x, average = nd.array([[0.25, 0.5], [0.75, 1.0]]), nd.zeros(2)
    for mode, expected in ((autograd.predict_mode, [0, 0]), (autograd.train_mode, [0.25, 0.375])):
        with mode():
            nd.IdentityAttachKLSparseReg(x, momentum=0.5, moving_avg=average)
        assert average.asnumpy().tolist() == expected
    graph = sym.IdentityAttachKLSparseReg(sym.var("x"), name="kl")
    assert graph.list_auxiliary_states() == ["kl_moving_avg"] and graph.infer_shape(x=(5, 3))[2] == [(3,)]


@pytest.mark.parametrize("kind", [cnn.DeformableConvolution, cnn.ModulatedDeformableConvolution])
def test_a_deformable_layer_starts_as_a_convolution_and_then_follows_its_offsets(kind, tmp_path):
    layer = kind(6, 3, padding=1, groups=2, num_deformable_group=2, activation="relu", prefix="d_")
    layer.initialize()
    out, names = layer(nd.array(X)), ["offset_weight", "offset_bias", "deformable_conv_weight", "deformable_conv_bias"]
    offset_weight, offset_bias, *own = (getattr(layer, name).data().asnumpy() for name in names)
    plain = network_reference.convolution(X, *own, pad=(1, 1), num_group=2)
    np.testing.assert_allclose(out.asnumpy(), plain.clip(0), atol=1e-5)
    offset_weight = np.random.default_rng(1).normal(0, 0.2, offset_weight.shape)
    layer.offset_weight.set_data(nd.array(offset_weight))
    moves = network_reference.convolution(X, offset_weight, offset_bias, pad=(1, 1), num_group=2)
    mask = None if kind is cnn.DeformableConvolution else 2 / (1 + np.exp(-moves[:, 36:]))
    expected = grid_reference.deformable_convolution(X, moves[:, :36], mask, *own, pad=(1, 1)).clip(0)
    layer.hybridize()
    np.testing.assert_allclose(layer(nd.array(X)).asnumpy(), expected, atol=1e-5)
    layer.save_parameters(tmp_path / "own.params")
    assert set(nd.load(tmp_path / "own.params")) == set(names)
    assert set(nd.load(layer.export(tmp_path / "net")[1])) == {f"arg:d_{name}" for name in names}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"layout": "NHWC"}, "layout"), ({"adj": 1}, "adj"), ({"op_name": "Pad"}, "op_name"), ({"groups": 2}, "offsets")],
)
def test_a_deformable_layer_refuses_what_it_cannot_honour(settings, message):
    with pytest.raises(MXNetError, match=message):
        cnn.ModulatedDeformableConvolution(4, 3, **settings)


@pytest.mark.parametrize(("rollover", "expected"), [(True, [0, 3, 6, 1, 4, 2, 5]), (False, [0, 3, 6])])
def test_interval_sampler(rollover, expected):
    sampler = data.IntervalSampler(7, 3, rollover)
    assert list(sampler) == expected and len(sampler) == len(expected)
    with pytest.raises(MXNetError, match="one interval"):
        data.IntervalSampler(2, 3, rollover)


@pytest.mark.parametrize(
    "path", ["cnn.conv_layers", "data.sampler", "nn.basic_layers", "rnn.conv_rnn_cell", "rnn.rnn_cell"]
)
def test_mxnets_module_paths(path):
    package = getattr(gluon.contrib, path.partition(".")[0])
    assert importlib.import_module(f"nbtensor.gluon.contrib.{path}") is package
