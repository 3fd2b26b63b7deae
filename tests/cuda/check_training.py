"""Whole programs on the GPU: models against the CPU, errors, fallbacks, waits and shared memory."""

import pickle
import types

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.core.errors import StorageFallbackError, StorageFallbackWarning
from nbtensor.operators.lookup.bags import embedding_bag
from nbtensor_ops.cuda.runtime.backend import is_simulated

pytestmark = pytest.mark.usefixtures("gpu")

RNG = np.random.default_rng(0)
IDS, LABELS = RNG.zipf(1.5, (3, 6, 3)) % 20, RNG.integers(0, 2, (3, 6))
FEATURES = RNG.normal(size=(18, 20)) * (RNG.random((18, 20)) < 0.2)


def assert_same_training(train):
    """`train(ctx)` gives the weights before and after."""
    results = []
    for ctx in (mx.gpu(), mx.cpu()):
        mx.random.seed(1)
        with nd.sparse.strict_mode():
            results.append(train(ctx))
    for start, got, want in zip(results[1][0], results[0][1], results[1][1], strict=True):
        assert not np.allclose(start, want)
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-5)


def middle_layers(kind):
    nn = gluon.nn
    if kind == "convolution":
        return [nn.Conv1D(2, 2, use_bias=False), nn.BatchNorm(), nn.MaxPool1D(2)]
    return [gluon.rnn.LSTM(2, layout="NTC")] if kind == "lstm" else [nn.Dense(4, activation="tanh"), nn.Dropout(0.3)]


def test_a_compiled_step_trains_to_the_cpus_weights():
    def train(ctx):
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Embedding(20, 4, sparse_grad=True), gluon.nn.Dense(2, "tanh", in_units=12))
        net.initialize(mx.init.Xavier(), ctx=ctx)
        parameters, loss = list(net.collect_params().values()), gluon.loss.SoftmaxCrossEntropyLoss()
        before = [parameter.data().asnumpy() for parameter in parameters]
        step = gluon.Trainer(parameters, "adam", {"learning_rate": 0.1}).compile(lambda x, y: loss(net(x), y))
        for ids, labels in zip(IDS, LABELS, strict=True):
            step(nd.array(ids, ctx=ctx), nd.array(labels, ctx=ctx), batch_size=len(ids))
        assert "plain loop" not in step.explain()
        return before, [parameter.data().asnumpy() for parameter in parameters]

    assert_same_training(train)


@pytest.mark.parametrize(
    "kind,optimizer,hybridize",
    [("dense", "adam", False), ("dense", "adagrad", True), ("convolution", "sgd", True), ("lstm", "sgd", False)],
)
def test_gluon_models_train_to_the_cpus_weights(kind, optimizer, hybridize):
    def train(ctx):
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Embedding(20, 4, sparse_grad=True), *middle_layers(kind), gluon.nn.Dense(2))
        net.initialize(mx.init.Xavier(), ctx=ctx)
        net.hybridize(hybridize)
        net(nd.array(IDS[0], ctx=ctx))
        parameters = list(net.collect_params().values())
        before = [parameter.data().asnumpy() for parameter in parameters]
        trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 0.1})
        for ids, labels in zip(IDS, LABELS, strict=True):
            with autograd.record():
                loss = gluon.loss.SoftmaxCrossEntropyLoss()(net(nd.array(ids, ctx=ctx)), nd.array(labels, ctx=ctx))
            loss.backward()
            trainer.step(len(ids))
        assert (parameters[0].grad().stype, parameters[0].data().ctx) == ("row_sparse", ctx)
        return before, [parameter.data().asnumpy() for parameter in parameters]

    assert_same_training(train)


@pytest.mark.parametrize("kind", ["embedding", "csr"])
def test_modules_train_to_the_cpus_weights(kind):
    def train(ctx):
        weight = mx.sym.var("table_weight", shape=(20, 4), stype="row_sparse")
        if kind == "csr":
            data = nd.array(FEATURES).tostype("csr")
            hidden = mx.sym.sparse.dot(mx.sym.var("data", stype="csr"), weight)
        else:
            data = nd.array(IDS.reshape(18, 3))
            hidden = mx.sym.Embedding(mx.sym.var("data"), weight, 20, 4, sparse_grad=True)
        net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=2, name="top"), name="softmax")
        batches = mx.io.NDArrayIter(data, nd.array(LABELS.ravel()), 6, last_batch_handle="discard")
        module = mx.mod.Module(net, context=ctx)
        module.bind(batches.provide_data, batches.provide_label)
        module.init_params(mx.init.Normal(0.5))
        before = [array.asnumpy() for array in module.get_params()[0].values()]
        module.fit(batches, num_epoch=1, optimizer_params={"learning_rate": 0.1, "momentum": 0.9})
        assert module.get_outputs()[0].ctx == ctx
        return before, [array.asnumpy() for array in module.get_params()[0].values()]

    assert_same_training(train)


@pytest.mark.parametrize("bad", [20, -1, np.nan])
def test_a_bad_id_raises_the_cpus_error(bad):
    errors = []
    for ctx in (mx.gpu(), mx.cpu()):
        with pytest.raises(IndexError) as caught:
            nd.Embedding(nd.array([1, 2, bad, 99], ctx=ctx), nd.ones((20, 4), ctx), 20, 4, sparse_grad=True)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_devices_do_not_mix():
    with pytest.raises(ValueError, match=r"gpu\(0\) and cpu\(0\)"):
        nd.ones(2, mx.gpu()) + nd.ones(2)
    with pytest.raises(mx.base.MXNetError, match=rf"cannot use gpu\({mx.context.num_gpus()}\)"):
        nd.ones(2, mx.gpu(mx.context.num_gpus()))


@pytest.mark.parametrize("stype", ["default", "csr", "row_sparse"])
def test_arrays_move_and_are_saved(stype, tmp_path):
    values = FEATURES[:3].astype("float32")
    there = nd.array(values).tostype(stype).as_in_context(mx.gpu())
    nd.save(tmp_path / "saved", [there])
    nd.waitall()
    mx.gpu().empty_cache()
    copies = [there.copyto(mx.cpu()), there.copyto(nd.zeros((3, 20), stype=stype)), pickle.loads(pickle.dumps(there))]
    assert [copy.ctx for copy in copies] == [mx.cpu(), mx.cpu(), mx.gpu()]
    for copy in (*copies, nd.load(tmp_path / "saved")[0]):
        assert copy.stype == stype
        np.testing.assert_array_equal(copy.asnumpy(), values)


def test_an_operator_on_the_host_warns_and_strict_mode_refuses_it():
    matrix = nd.array([[0, 2], [3, 0]], ctx=mx.gpu()).tostype("csr")
    with pytest.warns(StorageFallbackWarning, match="max .* on the host"):
        assert nd.max(matrix, axis=1).asnumpy().tolist() == [2, 3]
    with nd.sparse.strict_mode(), pytest.raises(StorageFallbackError, match="on the host"):
        nd.max(matrix, axis=1)


@pytest.mark.parametrize("kind,forward", [("embedding", 1), ("bag", 3), ("csr", 0)])
def test_a_sparse_gradient_waits_once_and_an_update_never(gpu, monkeypatch, kind, forward):
    table, ids = nd.ones((20, 4), mx.gpu()), nd.array(IDS[0], ctx=mx.gpu())
    batch, moments = nd.array(FEATURES[:6], ctx=mx.gpu()).tostype("csr"), [table.zeros_like() for _ in range(2)]
    table.attach_grad(stype="row_sparse")
    waits = []
    for name in ("download", "synchronize"):
        method = getattr(gpu.device, name)
        monkeypatch.setattr(gpu.device, name, lambda *arguments, method=method: waits.append(1) or method(*arguments))
    with autograd.record():
        if kind == "embedding":
            out = nd.Embedding(ids, table, 20, 4, sparse_grad=True)
        else:
            out = nd.dot(batch, table) if kind == "csr" else embedding_bag(ids, table)
    assert len(waits) == forward
    out.backward()
    assert len(waits) == forward + 1
    nd.adam_update(table, table.grad, *moments, lr=0.1, out=table)
    assert len(waits) == forward + 1


def test_the_cuda_array_interface_shares_memory_where_that_is_safe():
    values = np.arange(12, dtype="float32").reshape(3, 4)
    x = nd.array(values, ctx=mx.gpu())
    own = x.__cuda_array_interface__

    def imported(**changes):
        return nd.from_dlpack(types.SimpleNamespace(owner=x, __cuda_array_interface__={**own, **changes}))

    shared, read_only = imported(strides=(16, 4)), imported(data=(own["data"][0], True))
    turned = imported(shape=(4, 3), strides=(4, -16), data=(own["data"][0] + 32, False))
    x += 1
    assert shared.ctx == mx.gpu()
    for got, want in ((shared, values + 1), (read_only, values), (turned, values[::-1].T)):
        np.testing.assert_array_equal(got.asnumpy(), want)
    assert imported(shape=(0, 4), data=(0, False)).shape == (0, 4)
    assert not hasattr(x.tostype("csr"), "__cuda_array_interface__")
    with pytest.raises(TypeError, match="unsupported dtype"):
        imported(typestr="<c8")


def test_dlpack_shares_the_memory_of_a_real_gpu_only(gpu):
    x = nd.ones(3, mx.gpu())
    assert x.__dlpack_device__() == (2, 0)
    if is_simulated():
        with pytest.raises(BufferError, match="simulator"):
            x.to_dlpack_for_read()
        return
    cupy = gpu.device.library
    views = [
        cupy.from_dlpack(x),
        cupy.asarray(x),
        nd.from_dlpack(x.to_dlpack_for_read()),
        nd.from_dlpack(cupy.asarray(x)),
    ]
    x += 1
    assert [float(view[2]) for view in views] == [2] * 4
