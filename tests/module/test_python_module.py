import numpy as np
import pytest

import nbtensor as mx

X = np.random.RandomState(0).randn(10, 3).astype(np.float32)
Y = X @ np.array([[1], [-2], [0.5]], np.float32)


def chain(loss):
    linear = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="linear")
    modules = mx.mod.SequentialModule().add(mx.mod.Module(linear, label_names=None))
    return modules.add(loss, take_labels=True, auto_wiring=True)


class Squared(mx.mod.PythonLossModule):
    def _backward_impl(self):
        self._scores_grad = self._scores - self._labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make", [Squared, lambda: mx.mod.PythonLossModule(grad_func=lambda scores, y: np.float64(scores) - y.asnumpy())]
)
def test_a_loss_in_python_trains_like_numpy(make):
    model, weight = chain(make()), np.zeros((1, 3))
    start = {"linear_weight": mx.nd.array(weight)}
    options = {"optimizer_params": {"learning_rate": 0.1}, "arg_params": start, "eval_metric": "mse", "num_epoch": 2}
    model.fit(mx.io.NDArrayIter(X, Y, 5), **options)
    for rows in [slice(5), slice(5, 10)] * 2:
        weight -= 0.1 * (X[rows] @ weight.T - Y[rows]).T @ X[rows] / 5
    np.testing.assert_allclose(model.get_params()[0]["linear_weight"], weight, rtol=1e-5)
    np.testing.assert_allclose(model.predict(mx.io.NDArrayIter(X, Y, 4)), X @ weight.T, atol=1e-5)
    seen = []
    model.score(mx.io.NDArrayIter(X, Y, 4), lambda labels, scores: seen.append((len(labels), len(scores))) or 0)
    assert seen == [(4, 4), (4, 4), (2, 2)]


def test_a_module_of_ones_own_predicts():
    class Doubling(mx.mod.PythonModule):
        def _compute_output_shapes(self):
            return [("twice", self.data_shapes[0][1])]

        def forward(self, data_batch, is_train=None):
            self.outputs = [2 * data_batch.data[0]]

        def get_outputs(self, merge_multi_context=True):
            return self.outputs

    module = Doubling(["data"], None, ["twice"])
    module.bind([("data", (4, 3))])
    with pytest.warns(UserWarning, match="no parameters"):
        module.set_params({"weight": mx.nd.ones(1)}, {})
    assert module.output_shapes == [("twice", (4, 3))] and module.get_params() == ({}, {})
    np.testing.assert_array_equal(module.predict(mx.io.NDArrayIter(X, batch_size=4)), 2 * X)


def test_bad_use():
    loss, batch = mx.mod.PythonLossModule(grad_func=lambda *_: [0]), mx.io.DataBatch([mx.nd.array(Y)], [mx.nd.array(Y)])
    with pytest.raises(ValueError, match="must describe"):
        loss.bind([("other", Y.shape)])
    loss.bind([("data", Y.shape)], [("softmax_label", Y.shape)])
    loss.forward(batch)
    with pytest.raises(ValueError, match="grad_func gave the shape"):
        loss.backward()
    loss.forward(batch, is_train=False)
    with pytest.raises(mx.MXNetError, match="training mode"):
        loss.backward()
