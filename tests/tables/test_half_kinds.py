"""Padded, hashed, collected and file-backed tables in float16 and bfloat16."""

import numpy as np
import pytest

import nbtensor as mx
from nbtensor import autograd, gluon, nd
from nbtensor.gluon import nn

KINDS = {
    "padded": lambda dtype, path: nn.Embedding(64, 32, dtype, sparse_grad=True, padding_idx=-1),
    "hashed": lambda dtype, path: nn.HashEmbedding(32, dtype=dtype),
    "evicting": lambda dtype, path: nn.HashEmbedding(32, max_rows=100, dtype=dtype),
    "collection": lambda dtype, path: nn.EmbeddingCollection([64], 32, dtype),
    "file": lambda dtype, path: nn.Embedding(64, 32, dtype, path=path),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "is_compiled"),
    [("float16", False), ("bfloat16", False), pytest.param("bfloat16", True, marks=pytest.mark.slow)],
)
def test_small_updates_add_up_and_are_saved(kind, dtype, is_compiled, tmp_path):
    table, ids = KINDS[kind](dtype, tmp_path / "first"), nd.arange(64, dtype="int64").reshape(64, 1)
    table.initialize(mx.init.One())
    trainer = gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 1e-4})
    step = trainer.compile(table)
    for _ in range(100):
        if is_compiled:
            step(ids, batch_size=1)
            continue
        with autograd.record():
            out = table(ids)
        out.backward()
        trainer.step(1)
    assert not is_compiled or "update_rows" in step.explain()
    table.save_parameters(tmp_path / "table.params")
    loaded = KINDS[kind](dtype, tmp_path / "second")
    loaded.load_parameters(tmp_path / "table.params")
    rows = table(ids).asnumpy()
    assert rows.dtype == (np.float16 if dtype == "float16" else np.float32) and loaded.weight.dtype.name == dtype
    assert rows.mean(dtype="f8") == pytest.approx(0.99, abs=0.001) and (loaded(ids).asnumpy() == rows).all()


@pytest.mark.parametrize("padding", [-1, 1])
def test_a_quantized_table_keeps_its_padding(padding):
    table = nn.Embedding(3, 1, "bfloat16", padding_idx=padding)
    table.initialize(mx.init.One())
    assert table.quantize("int8")(nd.array([0, padding, 2])).tolist() == [[1], [0], [1]]
