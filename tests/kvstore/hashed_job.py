"""Run on several ranks by test_distributed.py: hashed tables must come out as in one process."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import gluon, nd

KEYS = (np.arange(400) << 40) - 5
store = mx.kv.create("dist_sync")


def ids(values):
    return nd.array(values, dtype="int64")


def start(kvstore, seed, **options):
    mx.random.seed(seed)
    table = gluon.nn.HashEmbedding(3, **options)
    table.initialize(mx.init.Normal(1))
    trainer = gluon.Trainer(table.collect_params(), "adam", {"learning_rate": 0.1}, kvstore=kvstore)
    return table, trainer, trainer.compile(lambda x: (table(x) - 1).square())


for options in ({}, {"min_count": 2, "max_rows": 100}):
    results, batches = [], np.random.default_rng(0).choice(KEYS, (9, 60))
    for kvstore, share in ((store, slice(store.rank, None, store.num_workers)), (None, slice(None))):
        table, trainer, step = start(kvstore, store.rank if kvstore else 0, **options)
        for batch in batches[:3]:
            step(ids(batch[share]), batch_size=60)
        for batch in batches[3:] if kvstore is None or store.rank == 1 else ():  # the others serve meanwhile
            step(ids(batch), batch_size=60)
        store.barrier()
        if kvstore:
            trainer.save_checkpoint("run")
            store.barrier()
            table, trainer, _ = start(None, 9, **options)
            trainer.load_checkpoint("run")
            store.barrier()
        results.append(table(ids(KEYS)).asnumpy())
    assert results[0].any()
    np.testing.assert_allclose(*results, atol=1e-5)

table = gluon.nn.HashEmbedding(3)
table.initialize()
with mx.autograd.train_mode():
    table(ids([store.rank]))
with pytest.raises(mx.MXNetError, match="different ids"):
    gluon.Trainer(table.collect_params(), "sgd", kvstore=store)
