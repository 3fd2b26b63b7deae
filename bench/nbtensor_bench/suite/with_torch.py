"""The benchmarks for PyTorch, and for FBGEMM, which builds on it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from nbtensor_bench.suite.problems import ADAGRAD_EPSILON, LEARNING_RATE, Problem, Step, fingerprint


class _OnDevice:
    def __init__(self, problem: Problem, device: str) -> None:
        self._problem, self._device = problem, "cuda" if device == "gpu" else "cpu"

    def _tensor(self, values: Any) -> Any:
        """A CSR matrix becomes the ids, offsets and weights of bags, which train faster than a sparse tensor."""
        if sparse.issparse(values):
            return [
                self._tensor(part)
                for part in (values.indices.astype(np.int64), values.indptr.astype(np.int64), values.data)
            ]
        return torch.tensor(values, device=self._device)

    def _each_batch(self, work: Callable[..., Any], batches: list[list[Any]] | None = None) -> Step:
        ready = batches or [[self._tensor(part) for part in batch] for batch in self._problem.batches]

        def step(number: int) -> Callable[[], float]:
            result = work(*ready[number % len(ready)])
            return lambda: fingerprint(result.detach().cpu().numpy())

        return step


class Steps(_OnDevice):
    """Each public method sets up the benchmark of its name."""

    @functools.cached_property
    def _weights(self) -> list[Any]:
        return [self._tensor(values).requires_grad_() for values in self._problem.weights]

    def _training(self, loss: Callable[..., Any], optimizer: Any, **options: Any) -> Step:
        updater = optimizer(self._weights, lr=LEARNING_RATE, **options)

        def work(*batch: Any) -> Any:
            updater.zero_grad(set_to_none=True)
            result = loss(*self._weights, *batch)
            result.backward()
            updater.step()
            return result

        return self._each_batch(work)

    def gather(self) -> Step:
        table = self._weights[0].detach()
        return self._each_batch(lambda ids, head: table.index_select(0, ids))

    def embedding_gradient(self) -> Step:
        def work(ids: Any, head: Any) -> Any:
            rows = functional.embedding(ids, self._weights[0], sparse=True)
            return torch.autograd.grad(rows, self._weights, head)[0].coalesce().values()

        return self._each_batch(work)

    def lazy_adam(self) -> Step:
        (table,) = self._weights
        adam = torch.optim.SparseAdam([table], lr=LEARNING_RATE)

        def work(ids: Any, rows: Any) -> Any:
            table.grad = torch.sparse_coo_tensor(ids[None], rows, table.shape, is_coalesced=True)
            adam.step()
            return table

        return self._each_batch(work)

    def csr_dot(self, transposed: bool = False) -> Step:
        features, ((graph,),) = self._weights[0].detach(), self._problem.batches
        matrix = torch.sparse_csr_tensor(*map(self._tensor, (graph.indptr, graph.indices, graph.data)), graph.shape)
        return self._each_batch(lambda: (matrix.t() if transposed else matrix) @ features, [[]])

    csr_t_dot = functools.partialmethod(csr_dot, True)

    def logistic_regression(self) -> Step:
        return self._training(
            lambda weight, x, y: functional.binary_cross_entropy_with_logits(_pool(weight, x), y), torch.optim.SGD
        )

    def factorization_machine(self) -> Step:
        def loss(weight: Any, factors: Any, x: Any, y: Any) -> Any:
            score = _pool(weight, x) + _pool(factors, x).square().sum(1, keepdim=True) / 2
            return functional.binary_cross_entropy_with_logits(score, y)

        return self._training(loss, torch.optim.SparseAdam)

    def matrix_factorization(self) -> Step:
        def loss(users: Any, items: Any, user: Any, item: Any, rating: Any) -> Any:
            left, right = functional.embedding(user, users, sparse=True), functional.embedding(item, items, sparse=True)
            return functional.mse_loss(torch.linalg.vecdot(left, right), rating)

        return self._training(loss, torch.optim.SparseAdam)

    def embedding_bags(self) -> Step:
        def loss(*inputs: Any) -> Any:
            return functional.mse_loss(sum(map(_pool, inputs[:4], inputs[4:8])), inputs[8], reduction="sum")

        return self._training(loss, torch.optim.Adagrad, eps=ADAGRAD_EPSILON)

    def mlp(self) -> Step:
        def loss(*inputs: Any) -> Any:
            *weights, x, y = inputs
            for depth, weight in enumerate(weights):
                x = functional.linear(x.relu_() if depth else x, weight)
            return functional.cross_entropy(x, y)

        return self._training(loss, torch.optim.SGD, fused=True)


def _pool(table: Any, bags: list[Any]) -> Any:
    ids, offsets, weights = bags
    return functional.embedding_bag(
        ids, table, offsets, mode="sum", sparse=True, per_sample_weights=weights, include_last_offset=True
    )


class FbgemmSteps(_OnDevice):
    """FBGEMM's batched tables, whose backward pass also updates them."""

    def embedding_bags(self) -> Step:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables

        where = (tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)
        if self._device == "cuda":
            where = (tables.EmbeddingLocation.DEVICE, tables.ComputeDevice.CUDA)
        model = tables.SplitTableBatchedEmbeddingBagsCodegen(
            [(*values.shape, *where) for values in self._problem.weights],
            optimizer=tables.OptimType.EXACT_ADAGRAD,
            learning_rate=LEARNING_RATE,
            eps=ADAGRAD_EPSILON,
        )
        for table, values in zip(model.split_embedding_weights(), self._problem.weights, strict=True):
            table[:] = self._tensor(values)

        def work(bags: list[Any], target: Any) -> Any:
            result = (model(*bags).unflatten(1, (4, -1)).sum(1) - target).square().sum()
            result.backward()
            return result

        joined = [[sparse.vstack(batch[:4], "csr"), batch[4]] for batch in self._problem.batches]
        return self._each_batch(work, [list(map(self._tensor, batch)) for batch in joined])
