"""AdamW against its published algorithm in NumPy."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd

IDS = np.array([[0, 2, 0], [1, 2, 2], [0, 0, 3], [3, 1, 0]])
HEADS = np.random.default_rng(0).normal(size=(4, 3, 5))


def reference(is_lazy, learning_rate=0.001, wd=0.01, beta1=0.9, beta2=0.999, epsilon=1e-8):
    w, mean, variance = np.ones((5, 5)), np.zeros((5, 5)), np.zeros((5, 5))
    for t, (ids, head) in enumerate(zip(IDS, HEADS, strict=True), 1):
        grad, at = np.zeros_like(w), np.unique(ids) if is_lazy else slice(None)
        np.add.at(grad, ids, head)
        mean[at] = beta1 * mean[at] + (1 - beta1) * grad[at]
        variance[at] = beta2 * variance[at] + (1 - beta2) * grad[at] ** 2
        w[at] *= 1 - learning_rate * wd
        w[at] -= learning_rate * mean[at] / (1 - beta1**t) / (np.sqrt(variance[at] / (1 - beta2**t)) + epsilon)
    return w


@pytest.mark.parametrize("options", [{}, {"learning_rate": 0.1, "wd": 0.3, "beta1": 0.5, "beta2": 0.9, "epsilon": 0.1}])
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_steps_follow_the_algorithm(options, sparse_grad, is_compiled, monkeypatch):
    monkeypatch.setenv("NBTENSOR_FUSION", "off")  # generated kernels take their rule as any other
    table = gluon.nn.Embedding(5, 5, sparse_grad=sparse_grad)
    table.initialize(mx.init.One())
    trainer = gluon.Trainer(table.collect_params(), "adamw", options)
    compiled = trainer.compile(lambda ids, head: table(ids) * head)
    for ids, head in zip(IDS, HEADS, strict=True):
        batch = nd.array(ids, dtype="int64"), nd.array(head)
        if is_compiled:
            compiled(*batch, batch_size=1)
            continue
        with autograd.record():
            loss = table(batch[0]) * batch[1]
        loss.backward()
        trainer.step(1)
    np.testing.assert_allclose(table.weight.data().asnumpy(), reference(sparse_grad, **options), rtol=1e-6)
    assert not is_compiled or "Python in its update" not in compiled.explain()
