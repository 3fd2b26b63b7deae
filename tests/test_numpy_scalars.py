"""NumPy scalars work wherever numbers do, and never change a dtype."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as mx
from nbtensor import autograd, gluon, nd, sym

TABLE = np.arange(1.0, 13.0).reshape(4, 3)
integers = pytest.mark.parametrize("whole", [np.int64, np.int32, np.uint8])
floats = pytest.mark.parametrize("real", [np.float64, np.float32, np.float16])


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.float64, np.float16, np.bool_])
@pytest.mark.parametrize("call", [lambda x, k: x * k, lambda x, k: k - x, lambda x, k: k / x, lambda x, k: k < x])
def test_arithmetic(kind, call):
    x, k = nd.array(TABLE), kind(2)
    for result in (call(x, k), call(sym.var("x"), k).eval(x=x)[0]):
        assert result.dtype is np.float32
        assert_allclose(result.asnumpy(), call(TABLE, float(k)), rtol=1e-6)


@integers
def test_indices_and_sizes(whole):
    x = nd.array(TABLE)
    assert_array_equal(x[whole(1)].asnumpy(), TABLE[1])
    assert_array_equal(x.tostype("csr")[whole(1) : whole(3)].asnumpy(), TABLE[1:3])
    x[whole(0), whole(2)] = whole(9)
    assert x[0, 2].asscalar() == 9
    assert nd.zeros((whole(200), whole(200))).size == 40_000
    assert next(mx.io.NDArrayIter(TABLE, batch_size=whole(2))).data[0].shape == (2, 3)
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(TABLE), batch_size=whole(3))
    assert [len(batch) for batch in loader] == [3, 1]
    assert mx.cpu(whole(0)) == mx.cpu(0)


@integers
@floats
def test_attributes_are_saved_as_plain_numbers(whole, real):
    def graph(whole, real, flag):
        x = sym.var("x", shape=(whole(4), whole(3)), lr_mult=real(0.5), init=mx.init.Normal(real(0.5)))
        x = sym.FullyConnected(x, num_hidden=whole(2), no_bias=flag(True), name="a")
        x = sym.clip(x, real(-0.5), real(0.5), name="b")
        return json.loads(sym.Reshape(sym.sum(x, axis=whole(1), name="c"), shape=(whole(2), -1), name="d").tojson())

    assert graph(whole, real, np.bool_) == graph(int, float, bool)


@floats
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad", "nadam"])
def test_training_is_the_same_as_with_python_numbers(real, optimizer, tmp_path):
    def trained(whole, real):
        mx.random.seed(whole(1))
        net = gluon.nn.Dense(whole(2), in_units=whole(3))
        net.initialize(mx.init.Xavier(magnitude=real(2)))
        trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": real(0.125), "wd": real(0.25)})
        for rate in (0.0625, 0.03125):
            with autograd.record():
                loss = gluon.loss.L2Loss(weight=real(0.5))(net(nd.array(TABLE)), nd.ones((4, 2)))
            loss.backward()
            trainer.step(whole(3))
            trainer.set_learning_rate(real(rate))
            trainer.save_states(str(tmp_path / "states"))
        return net.weight.data().asnumpy()

    assert_array_equal(trained(np.int64, real), trained(int, float))


@integers
@floats
def test_schedules_and_metrics(whole, real):
    schedule = mx.lr_scheduler.FactorScheduler(whole(200), real(0.5), base_lr=real(1))
    assert [schedule(update) for update in (200, 201, 401)] == [1, 0.5, 0.25]
    metric = mx.metric.TopKAccuracy(top_k=whole(2))
    metric.update([nd.array([0, 1, 2, 2])], [nd.array(TABLE)])
    assert metric.get() == ("top_k_accuracy_2", 0.75)
