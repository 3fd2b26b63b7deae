"""The benchmarks for FBGEMM's batched tables, whose backward pass also updates them. PyTorch does the rest."""

from typing import Any

import numpy as np
from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched
from scipy import sparse

from nbtensor_bench.suite import problems, with_torch
from nbtensor_bench.suite.data import Step
from nbtensor_bench.suite.with_torch_layers import giving_tables


class Steps(with_torch.Steps):
    """Replaces the benchmarks that have several tables and AdaGrad."""

    def _tables(self, tables: list[Any], rate: float, accumulator: float = 0) -> Any:
        where = (batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU)
        if self._device == "cuda":
            where = (batched.EmbeddingLocation.DEVICE, batched.ComputeDevice.CUDA)
        model = batched.SplitTableBatchedEmbeddingBagsCodegen(
            [(*values.shape, *where) for values in tables],
            optimizer=batched.OptimType.EXACT_ADAGRAD,
            learning_rate=rate,
            eps=problems.ADAGRAD_EPSILON,
        )
        parts = zip(model.split_embedding_weights(), model.split_optimizer_states(), tables, strict=True)
        for table, (squares,), values in parts:
            table[:], squares[:] = self._tensor(values), accumulator
        return model

    def _pooling(self, tables: Any) -> Step:
        return self._training(
            lambda bags, target: (tables(*bags).unflatten(1, (4, -1)).sum(1) - target).square().sum(),
            batches=[[sparse.vstack(batch[:4], "csr"), batch[4]] for batch in self._problem.batches],
        )

    def embedding_bags(self) -> Step:
        return self._pooling(self._tables(self._problem.weights, problems.LEARNING_RATE))

    def pytorch_model(self) -> Step:
        tables = self._tables(self._problem.weights, problems.LEARNING_RATE)
        return giving_tables(self._pooling(tables), tables.split_embedding_weights())

    def collection(self) -> Step:
        tables = self._tables(self._problem.weights, problems.LEARNING_RATE)
        offsets = self._tensor(np.arange(self._problem.batches[0][0].size + 1))  # each bag has one id

        def work(ids: Any, head: Any) -> Any:
            rows = tables(ids, offsets)
            rows.backward(head)
            return rows

        return self._each_batch(
            work, [[ids.T.ravel(), head.reshape(len(ids), -1)] for ids, head in self._problem.batches]
        )

    def dlrm(self) -> Step:
        tables = self._tables(self._problem.weights[0], problems.DLRM_RATE, problems.DLRM_ACCUMULATOR)
        (loss, optimizer), fields = self._dlrm_layers(), self._problem.batches[0][0]
        offsets = self._tensor(np.arange(np.size(fields) + 1))  # each bag has one id
        return self._training(
            lambda ids, *rest: loss(tables(ids, offsets).unflatten(1, (len(fields), -1)), *rest),
            optimizer,
            batches=[[np.concatenate(ids), *rest] for ids, *rest in self._problem.batches],
        )
