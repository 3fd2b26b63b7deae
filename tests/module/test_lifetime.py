"""A module that is set up twice, pickled or deleted."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import nd, sym

RNG = np.random.RandomState(0)
X, Y = RNG.randn(4, 3).astype("f"), RNG.randn(4, 1).astype("f")


def network(_=None):
    out = sym.FullyConnected(sym.var("data"), num_hidden=1, no_bias=True, name="fc")
    return sym.LinearRegressionOutput(out, name="softmax"), ["data"], ["softmax_label"]


def plain(**options):
    return mx.mod.Module(*network(), **options)


def buckets():
    return mx.mod.BucketingModule(network, 3)


def chain():
    first = mx.mod.Module(sym.identity(sym.var("data")), label_names=None)
    return mx.mod.SequentialModule().add(first).add(plain(), take_labels=True, auto_wiring=True)


class Batches(mx.io.NDArrayIter):
    def next(self):
        batch = super().next()
        batch.bucket_key = 3
        return batch


def fit(module, **options):
    module.fit(Batches(X, Y, 4), eval_metric="mse", num_epoch=1, **options)
    return module


def weight(module):
    return module.get_params()[0]["fc_weight"].asnumpy()


KINDS = [plain, buckets, chain]


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_fit_keeps_the_momentum_and_takes_the_new_rate(kind):
    module, start = kind(), {"fc_weight": nd.ones((1, 3))}
    w, momentum = np.ones((1, 3)), 0
    for rate in (0.1, 0.1, 0.02, 0.1):
        settings = {"learning_rate": rate, "momentum": 0.5}
        fit(module, optimizer_params=settings, arg_params=start, initializer=mx.init.Xavier())
        momentum = 0.5 * momentum - rate * (X @ w.T - Y).T @ X / 4
        w = w + momentum
    assert_allclose(weight(module), w, 1e-5)


def test_an_equal_schedule_goes_on():
    module = plain()
    for _ in range(3):
        fit(module, optimizer_params={"learning_rate": 1, "lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.5)})
    assert module._optimizer.learning_rate == 0.25


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": "sgd"},
        {"optimizer": mx.optimizer.Adam()},
        {"optimizer_params": {"wd": 0.1}},
        {"optimizer_params": {"lr_scheduler": mx.lr_scheduler.FactorScheduler(1)}},
        {"initializer": mx.init.Constant(2)},
        {"arg_params": {"fc_weight": nd.zeros((1, 3))}},
    ],
)
def test_a_later_fit_refuses_what_it_cannot_honour(kind, change):
    module = fit(kind(), optimizer="adam", initializer=mx.init.Constant(1))
    before = weight(module)
    with pytest.raises(ValueError, match="force_init"):
        fit(module, **change)
    assert_array_equal(weight(module), before)


@pytest.mark.parametrize("kind", KINDS)
def test_force_init_starts_another_optimizer(kind):
    module = fit(kind(), optimizer="adam")
    fit(module, optimizer="sgd", optimizer_params={"learning_rate": 1}, initializer=mx.init.Zero(), force_init=True)
    assert_allclose(weight(module), Y.T @ X / 4, 1e-5)


def test_settings_beside_an_optimizer_object_must_be_its_own():
    fit(plain(), optimizer=mx.optimizer.SGD(learning_rate=0.5), optimizer_params={"learning_rate": 0.5})
    with pytest.raises(ValueError, match="learning_rate"):
        fit(plain(), optimizer=mx.optimizer.SGD(), optimizer_params={"learning_rate": 0.5})


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_bind_is_honoured_or_refused(kind):
    module = fit(kind())
    before = weight(module)
    module.bind([("data", (2, 3))], [("softmax_label", (2, 1))])
    assert module.data_shapes == [("data", (2, 3))]
    with pytest.raises(ValueError, match=r"inputs_need_grad.*force_rebind"):
        module.bind([("data", (2, 3))], inputs_need_grad=True)
    module.bind([("data", (2, 3))], for_training=False)
    assert not module.for_training
    assert_allclose(weight(fit(module)), before - 0.01 * (X @ before.T - Y).T @ X / 4, 1e-5)


def two_contexts():
    return plain(context=[mx.cpu(0), mx.cpu(1)])


@pytest.mark.parametrize("duplicate", [lambda module: pickle.loads(pickle.dumps(module)), copy.deepcopy])
@pytest.mark.parametrize(
    ("kind", "store"), [*[(kind, str) for kind in (*KINDS, two_contexts)], (two_contexts, mx.kv.create)]
)
def test_a_copy_trains_on_like_the_original(kind, store, duplicate):
    original = fit(kind(), optimizer="adam", kvstore=store("local"))
    twin, before = duplicate(original), weight(original)
    assert_array_equal(twin.get_outputs()[0], original.get_outputs()[0])
    fit(fit(twin))
    assert_array_equal(weight(original), before)
    assert_array_equal(weight(twin), weight(fit(fit(original))))
    assert_array_equal(twin.predict(Batches(X, Y, 4)), original.predict(Batches(X, Y, 4)))


def test_a_pickle_keeps_summed_gradients_and_a_sparse_table_in_its_store():
    table = sym.Embedding(sym.var("data"), sym.var("table_weight", stype="row_sparse"), 5, 1, sparse_grad=True)
    module, batch = mx.mod.Module(sym.MakeLoss(table), label_names=None), mx.io.DataBatch([nd.array([3])])
    module.bind([("data", (1,))], grad_req="add")
    module.init_params(mx.init.One())
    module.init_optimizer(mx.kv.create(), optimizer_params={"learning_rate": 1})
    module.prepare(batch, lambda batch: {"table_weight": batch.data[0]})
    module.forward_backward(batch)
    twin = pickle.loads(pickle.dumps(module))
    twin.forward_backward(batch)
    twin.update()
    assert twin.predict(np.arange(5)).asnumpy().ravel().tolist() == [1, 1, 1, -1, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_deleted_module_frees_its_weights_at_once(kind, tmp_path):
    gc.disable()
    try:
        callbacks = {"batch_end_callback": mx.callback.Speedometer(4), "eval_data": Batches(X, Y, 3)}
        module = fit(kind(), epoch_end_callback=mx.callback.do_checkpoint(tmp_path / "m"), **callbacks)
        array = weakref.ref(getattr(module, "_modules", [module])[-1]._parameters.arrays["fc_weight"][0])
        del module
        assert array() is None
    finally:
        gc.enable()


def test_only_the_latest_bucket_holds_a_batch():
    module = mx.mod.BucketingModule(lambda _: (sym.MakeLoss(sym.tanh(sym.var("data"))), ["data"], None), 3)
    module.bind([("data", (4, 3))], inputs_need_grad=True)
    module.init_params()
    outputs, grads = [], []
    for length in (3, 1, 2):
        module.forward_backward(mx.io.DataBatch([X[:, :length]], bucket_key=length))
        assert_allclose(module.get_input_grads()[0], 1 - np.tanh(X[:, :length]) ** 2, 1e-5)
        outputs.append(weakref.ref(module.get_outputs()[0]))
        grads.append(module.get_input_grads()[0]._data)
    assert [output() is None for output in outputs] == [True, True, False] and np.shares_memory(grads[0], grads[2])
    module.switch_bucket(1, None)
    with pytest.raises(mx.MXNetError, match="call forward again"):
        module.get_outputs()


def test_a_second_fit_averages_over_its_own_batches():
    out = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True)
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(out, name="softmax"))
    for size in (2, 8):  # a step at the rate 0.5 takes the weight half of the way to 1
        data = mx.io.NDArrayIter(np.ones((size, 1)), np.ones(size), batch_size=size)
        options = {"optimizer_params": {"learning_rate": 0.5}, "initializer": mx.init.Zero(), "eval_metric": "mse"}
        module.fit(data, num_epoch=1, **options)
    assert [weight.item() for weight in module.get_params()[0].values()] == [0.75]
