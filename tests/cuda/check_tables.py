"""Hashed tables, collections and padding on the GPU, against the CPU."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd
from nbtensor.gluon import nn

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.HashEmbedding(2),
        lambda: nn.HashEmbedding(2, min_count=2, max_rows=9),
        lambda: nn.EmbeddingCollection([90, 91], 2),
        lambda: nn.Embedding(90, 2, sparse_grad=True, padding_idx=0),
    ],
    ids=["growing", "evicting", "collection", "padding"],
)
def test_a_table_trains_as_on_the_cpu(make):
    batches, results = np.random.default_rng(0).integers(0, 90, (3, 24, 2)) * (np.arange(24) > 0)[:, None], []
    for ctx in (mx.cpu(), mx.gpu()):
        table = make()
        table.initialize(mx.init.One(), ctx)
        step = gluon.Trainer(table.collect_params(), "adagrad").compile(table)
        for batch in batches:
            step(nd.array(batch, ctx=ctx, dtype="int64"), batch_size=1)
        results.append(table(nd.array(batches, ctx=ctx, dtype="int64")).asnumpy())
    assert len(np.unique(results[0])) > 2
    np.testing.assert_allclose(*results, rtol=1e-5)
