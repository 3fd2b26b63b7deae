"""LARS, and users' optimizers that step several weights at once."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd


@pytest.mark.parametrize("correction", [True, False])
def test_lars_follows_its_rule_as_the_rate_changes(correction):
    options = {"momentum": 0.9, "eta": 0.1, "eps": 0.01, "wd": 0.2, "rescale_grad": 0.5}
    names = {0: "a_weight", 1: "a_bias"}
    lars = mx.optimizer.create("lars", param_idx2name=names, momentum_correction=correction, **options)
    update, rng = mx.optimizer.get_updater(lars), np.random.default_rng(0)
    expected, velocities, last_rate = rng.normal(size=(2, 5)), np.zeros((2, 5)), 1
    weights = [nd.array(row, dtype="f8") for row in expected]
    for rate in (1, 1, 0.25, 0.25, 0.5):
        grads = rng.normal(size=(2, 5))
        lars.set_learning_rate(rate)
        update([0, 1], [nd.array(row, dtype="f8") for row in grads], weights)
        size, length = np.linalg.norm(expected[0]), np.linalg.norm(0.5 * grads[0])
        rates = rate * np.array([[0.1 * size / (length + 0.2 * size + 0.01)], [1]])
        kept = 0.9 * (rate / last_rate if correction else 1)
        velocities = kept * velocities - rates * (0.5 * grads + [[0.2], [0]] * expected)
        expected, last_rate = expected + velocities, rate
    np.testing.assert_allclose([weight.asnumpy() for weight in weights], expected)


def test_lars_moves_a_weight_of_zeros_at_the_plain_rate():
    weight = nd.zeros(2)
    mx.optimizer.get_updater(mx.optimizer.LARS(learning_rate=0.5))(0, nd.array([1, -2]), weight)
    assert weight.asnumpy().tolist() == [-0.5, 1]


class InLists(mx.optimizer.Optimizer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.aggregate_num, self.calls = 2, []

    def update(self, indices, weights, grads, states):
        self.calls.append(indices)
        self._update_count(indices)
        arrays = [array for pair in zip(weights, grads, strict=True) for array in pair]
        nd.multi_sgd_update(*arrays, lrs=self._get_lrs(indices), wds=self._get_wds(indices), out=weights)


class MasterLast(InLists):
    """Keeps its float32 copies in another place than the base class does."""

    def create_state_multi_precision(self, index, weight):
        return None, weight.astype("float32")

    def update_multi_precision(self, indices, weights, grads, states):
        self.calls.append(indices)
        arrays = [x for w, g, (_, master) in zip(weights, grads, states, strict=True) for x in (w, g, master)]
        nd.multi_mp_sgd_update(*arrays, lrs=self._get_lrs(indices), wds=self._get_wds(indices), out=weights)


@pytest.mark.parametrize(
    ("kind", "calls"), [(InLists, [[0, 2], [3], [1], [4]]), (MasterLast, [[0, 2], [3], [1, 4]])], ids=["base", "own"]
)
def test_an_optimizer_with_aggregate_num_gets_lists_of_one_dtype(kind, calls):
    params = [gluon.Parameter(f"p{at}", shape=(2,), dtype=f"f{size}") for at, size in enumerate("42442")]
    for param in params:
        param.initialize(mx.init.One())
    optimizer = kind(learning_rate=2.0**-13, multi_precision=True)  # float16 alone would lose each such step
    trainer = gluon.Trainer(params, optimizer)
    for _ in range(8):
        with autograd.record():
            losses = [param.data() * 1 for param in params]
        autograd.backward(losses)
        trainer.step(1)
    assert optimizer.calls == calls * 8
    assert [param.data().asnumpy().tolist() for param in params] == [[1 - 2.0**-10] * 2] * 5


def test_a_trainer_has_the_private_attributes_that_scripts_read():
    net = gluon.nn.Dense(1, in_units=2)
    trainer = gluon.Trainer([net.weight, net.bias, net.weight], "sgd", {"rescale_grad": 0.5})
    assert trainer._params == [net.weight, net.bias]
    assert trainer._updaters[0].optimizer is trainer._optimizer
    assert (trainer._kvstore, trainer._update_on_kvstore, trainer._scale) == (None, False, 0.5)
