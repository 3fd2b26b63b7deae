"""Half and quantized tables on the GPU, against the CPU. Both round with the same noise."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn

pytestmark = pytest.mark.usefixtures("gpu")

START, IDS = np.random.default_rng(0).normal(size=(6, 4)), [[5, 0, 5], [2, 1, 0]]


def on_both(kind, dtype, use, **options):
    for ctx in (mx.gpu(), mx.cpu()):
        mx.random.seed(0)
        table = kind(6, 4, dtype=dtype, **options)
        table.initialize(ctx=ctx)
        table.weight.set_data(START)
        yield use(table, nd.array(IDS, ctx, "int64")).asnumpy().astype("f")


@pytest.mark.parametrize(
    ("kind", "dtype", "name", "sparse_grad"),
    [
        (nn.Embedding, "bfloat16", "adamw", True),
        (nn.Embedding, "bfloat16", "lamb", False),
        (nn.Embedding, "float16", "sgd", True),
        (nn.EmbeddingBag, "bfloat16", "groupadagrad", True),
        (nn.EmbeddingBag, "bfloat16", "sgld", True),
    ],
)
def test_half_tables_train_as_on_the_cpu(kind, dtype, name, sparse_grad):
    def train(table, ids):
        trainer = gluon.Trainer(table.collect_params(), name, {"learning_rate": 0.0123})
        with autograd.record():
            loss = table(ids).square()
        loss.backward()
        trainer.step(1)
        return table.weight.data().astype("float64")

    got, want = on_both(kind, dtype, train, sparse_grad=sparse_grad)
    np.testing.assert_array_equal(got, want)
    assert abs(want - START).max() > 0.005


def test_the_weights_of_bfloat16_bags_get_their_gradient():
    def gradient(table, ids):
        weights = ids.astype("float32")
        weights.attach_grad()
        with autograd.record():
            out = table(ids, None, weights)
        out.backward()
        return weights.grad

    np.testing.assert_allclose(*on_both(nn.EmbeddingBag, "bfloat16", gradient), rtol=1e-6)


@pytest.mark.parametrize(("kind", "options"), [(nn.Embedding, {}), (nn.EmbeddingBag, {"padding_idx": 2})])
def test_quantized_tables_serve_as_on_the_cpu(kind, options):
    got, want = on_both(kind, "bfloat16", lambda table, ids: table.quantize("int8")(ids), **options)
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)
