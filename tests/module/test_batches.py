"""Each example counts once, and each array reaches the input of its name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as mx
from nbtensor import nd, sym

RNG = np.random.RandomState(0)
X, Y = RNG.randn(7, 3).astype("f"), RNG.randn(7, 3).astype("f")
DATA, LABEL = sym.var("data"), sym.var("softmax_label")
CONTEXTS = [[mx.cpu()], [mx.cpu(0), mx.cpu(1)]]


class Collected(mx.metric.EvalMetric):
    """Keeps all the values that it is shown."""

    def reset(self):
        super().reset()
        self.labels, self.preds = [], []

    def update(self, labels, preds):
        self.labels += labels[0].asnumpy().ravel().tolist()
        self.preds += preds[0].asnumpy().ravel().tolist()


def scaled(x):
    """`x` times a parameter that starts as 1."""
    return sym.broadcast_mul(x, sym.var("scale_weight", shape=(1,)))


def fitted(module, data, metric):
    module.fit(data, None, metric, initializer=mx.init.One(), optimizer_params={"learning_rate": 0}, num_epoch=1)
    return module


def with_label(output):
    return sym.Group([output, sym.BlockGrad(LABEL)])


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("size", [4, 6])
@pytest.mark.parametrize("layout", ["NT", "TN"])
@pytest.mark.parametrize(
    "shaped", [lambda x: x, sym.transpose, lambda x: x.reshape((-1, 1)), lambda x: sym.transpose(x).reshape((-1,))]
)
def test_padding_reaches_no_metric(shaped, layout, size, context):
    x, y = (X, Y) if layout == "NT" else (X.T, Y.T)
    data, metric = mx.io.NDArrayIter(x, y, size, layout=layout), Collected("all")
    module = fitted(mx.mod.Module(with_label(shaped(scaled(DATA))), context=context), data, metric)
    for _ in ("as fit left it", "after score"):
        assert sorted(metric.preds) == sorted(X.ravel()) and sorted(metric.labels) == sorted(Y.ravel())
        module.score(data, metric)


@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_padding_is_cut_from_a_graph_that_fixes_the_batch_size(layout):
    x, y = (X, Y) if layout == "NT" else (X.T, Y.T)
    data = mx.io.NDArrayIter(x, y, 4, layout=layout)
    module = mx.mod.Module(sym.LinearRegressionOutput(scaled(DATA).reshape((12,)), LABEL.reshape((12,))))
    metric = Collected("all")
    fitted(module, data, metric)
    assert sorted(zip(metric.preds, metric.labels, strict=True)) == sorted(zip(X.ravel(), Y.ravel(), strict=True))
    assert sorted(module.predict(data).asnumpy()) == sorted(X.ravel())


def test_a_total_over_the_batch_leaves_out_the_padding():
    data, metric = mx.io.NDArrayIter(X, None, 3), mx.metric.Loss()
    module = fitted(mx.mod.Module(sym.MakeLoss(sym.sum(scaled(DATA), axis=0)), label_names=None), data, metric)
    assert metric.sum_metric == pytest.approx(X.sum(), 1e-5)
    assert_allclose(module.predict(data).asnumpy()[-3:], X[6], 1e-6)


def test_padding_is_left_out_in_a_loop_of_ones_own_and_in_every_kind_of_module():
    def regression():
        return mx.mod.Module(sym.LinearRegressionOutput(DATA, LABEL))

    chain = mx.mod.SequentialModule().add(mx.mod.Module(scaled(DATA), label_names=None))
    chain.add(regression(), take_labels=True, auto_wiring=True)
    buckets = mx.mod.BucketingModule(lambda _: (regression().symbol, ["data"], ["softmax_label"]), 3)
    for module in (regression(), chain, buckets):
        data, metric = mx.io.NDArrayIter(X, Y, 4), Collected("all")
        module.bind(data.provide_data, data.provide_label)
        module.init_params(mx.init.One())
        for batch in data:
            batch.bucket_key = 3
            module.forward(batch)
            module.update_metric(metric, batch.label)
        assert metric.preds == X.ravel().tolist() and metric.labels == Y.ravel().tolist()


@pytest.mark.parametrize("is_bound_first", [False, True])
def test_an_iterators_names_decide_for_data_and_labels(is_bound_first):
    z, a = scaled(sym.var("z")), sym.var("a")
    heads = [sym.LinearRegressionOutput(x, sym.var(name)) for x, name in ((z, "z_label"), (a, "a_label"))]
    module, metric = mx.mod.Module(sym.Group(heads), ["z", "a"], ["z_label", "a_label"]), mx.metric.MAE()
    if is_bound_first:
        module.bind([("z", (7, 3)), ("a", (7, 3))], [("z_label", (7, 3)), ("a_label", (7, 3))])
    data = mx.io.NDArrayIter({"z": X, "a": Y}, {"z_label": X + 1, "a_label": Y + 1}, 7)
    fitted(module, data, metric)
    assert metric.get()[1] == pytest.approx(1) == module.score(data, "mae")[0][1]
    assert_allclose(module.predict(data), [X, Y])
    data.reset()
    batch = data.next()
    module.forward(batch)
    module.update_metric(metric, batch.label)
    assert metric.get()[1] == pytest.approx(1)
    assert_allclose(module.get_outputs(), [X, Y])
    with pytest.raises(ValueError, match="names its data"):
        module.forward(mx.io.DataBatch([X, Y], provide_data=[("other", X.shape), module.data_shapes[0]]))


def test_backward_needs_labels_from_the_batch_or_written_by_hand():
    module = mx.mod.Module(sym.LinearRegressionOutput(DATA, LABEL))
    module.bind([("data", (7, 3))], [("softmax_label", (7, 3))], inputs_need_grad=True)
    module.init_params()
    module.forward_backward(mx.io.DataBatch([X], [Y]))
    module.forward(mx.io.DataBatch([X]))
    with pytest.raises(ValueError, match="softmax_label"):
        module.backward()
    module._exec_group.execs[0].arg_dict["softmax_label"][:] = nd.array(X - 3)
    module.backward()
    assert_allclose(module.get_input_grads()[0], np.ones((7, 3)), 1e-5)
