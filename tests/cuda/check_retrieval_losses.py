"""The retrieval losses in a compiled step on the GPU, and the metrics on its arrays, against the CPU."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd

pytestmark = pytest.mark.usefixtures("gpu")


def trained(ctx):
    table, softmax, bpr = (
        gluon.nn.Embedding(6, 3, sparse_grad=True),
        gluon.loss.SampledSoftmaxLoss(),
        gluon.loss.BPRLoss(),
    )
    table.initialize(mx.init.Constant(np.random.default_rng(0).normal(size=(6, 3))), ctx=ctx)

    def loss(user, item, counts, weight):
        users, items = table(user), table(item)
        return softmax(users, items, item, counts, weight) + bpr((users * items).sum(axis=1), items, weight)

    step = gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 0.5}).compile(loss)
    batch = [nd.array(x, ctx, "int64") for x in ([0, 1, 2, 0], [3, 4, 3, 5], [2, 1, 2, 0], [1, 2, 1, 0])]
    losses = [step(*batch, batch_size=4).asnumpy() for _ in range(3)]
    assert "plain loop" not in step.explain() and losses[-1].sum() < losses[0].sum()
    with pytest.raises(mx.MXNetError, match="popularity at position 1"):
        step(*batch[:2], batch[2] - 1, batch[3], batch_size=4)
    return table.weight.data().asnumpy()


def test_the_losses_train_to_the_cpus_weights():
    np.testing.assert_allclose(trained(mx.gpu()), trained(mx.cpu()), rtol=2e-4, atol=2e-5)


def test_the_metrics_read_its_arrays():
    recall, auc, ctx = mx.metric.RecallAtK(1), mx.metric.AUC(), mx.gpu()
    recall.update(nd.array([[1, 0, 1]], ctx).tostype("csr"), nd.array([[2]], ctx, "int64"))
    auc.update(nd.array([0, 1, 1], ctx), nd.array([0.2, 0.2, 0.9], ctx))
    assert (recall.get()[1], auc.get()[1]) == (0.5, 0.75)
