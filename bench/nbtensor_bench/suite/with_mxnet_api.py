"""The benchmarks for nbtensor and for MXNet, which share an API."""

import functools
from collections.abc import Callable
from typing import Any

from scipy import sparse

from nbtensor_bench.suite.problems import ADAGRAD_EPSILON, LEARNING_RATE, Problem, Step, fingerprint


class Steps:
    """Each public method sets up the benchmark of its name."""

    def __init__(self, mx: Any, problem: Problem, device: str) -> None:
        self._mx, self._nd, self._ctx = mx, mx.nd, mx.Context(device)
        self._weights = problem.weights
        # MXNet works on threads and streams of its own, which neither the clock nor an event sees.
        self._is_lazy = mx.__name__ == "mxnet"
        self._batches = [[self._array(part) for part in batch] for batch in problem.batches]

    def _array(self, values: Any) -> Any:
        make = self._nd.sparse.csr_matrix if sparse.issparse(values) else self._nd.array
        return make(values, ctx=self._ctx, dtype=values.dtype)

    def _each_batch(self, work: Callable[..., Any]) -> Step:
        def step(number: int) -> Callable[[], float]:
            result = work(*self._batches[number % len(self._batches)])
            if self._is_lazy:
                self._nd.waitall()
            return lambda: fingerprint((result if result.stype == "default" else result.data).asnumpy())

        return step

    def _training(
        self,
        loss: Callable[..., Any],
        optimizer: str,
        grad_stype: str = "row_sparse",
        hybridize: bool = False,
        **options: Any,
    ) -> Step:
        """`loss(F, *weights, *batch)`. Hybridizing is left off where it slows MXNet's sparse operators."""
        gluon, names = self._mx.gluon, [f"weight{i}" for i in range(len(self._weights))]

        def hybrid_forward(block: Any, F: Any, *batch: Any, **weights: Any) -> Any:
            return loss(F, *[weights[name] for name in names], *batch)

        model = type("Model", (gluon.HybridBlock,), {"hybrid_forward": hybrid_forward})()
        for name, values in zip(names, self._weights, strict=True):
            weight = model.params.get(name, shape=values.shape, dtype=values.dtype, grad_stype=grad_stype)
            weight.initialize(self._mx.init.Zero(), self._ctx)
            weight.set_data(self._array(values))
            setattr(model, name, weight)
        model.hybridize(hybridize, static_alloc=True)
        trainer = gluon.Trainer(
            model.collect_params(), optimizer, {"learning_rate": LEARNING_RATE, **options}, kvstore=None
        )

        def work(*batch: Any) -> Any:
            with self._mx.autograd.record():
                result = model(*batch)
            result.backward()
            trainer.step(1)
            return result

        return self._each_batch(work)

    def gather(self) -> Step:
        table = self._array(self._weights[0])
        return self._each_batch(lambda ids, head: self._nd.Embedding(ids, table, *table.shape))

    def embedding_gradient(self) -> Step:
        table = self._array(self._weights[0])
        table.attach_grad(stype="row_sparse")

        def work(ids: Any, head: Any) -> Any:
            with self._mx.autograd.record():
                rows = self._nd.Embedding(ids, table, *table.shape, sparse_grad=True)
            rows.backward(head)
            return table.grad

        return self._each_batch(work)

    def lazy_adam(self) -> Step:
        table, adam = self._array(self._weights[0]), self._mx.optimizer.Adam(LEARNING_RATE, lazy_update=True)
        state, make = adam.create_state(0, table), self._nd.sparse.row_sparse_array
        self._batches = [[make((rows, ids), shape=table.shape, ctx=self._ctx)] for ids, rows in self._batches]
        return self._each_batch(lambda grad: adam.update(0, table, grad, state) or table)

    def csr_dot(self, transposed: bool = False) -> Step:
        features = self._array(self._weights[0])
        return self._each_batch(lambda graph: self._nd.dot(graph, features, transpose_a=transposed))

    csr_t_dot = functools.partialmethod(csr_dot, True)

    def logistic_regression(self) -> Step:
        return self._training(lambda F, weight, x, y: _log_loss(F, F.dot(x, weight), y), "sgd")

    def factorization_machine(self) -> Step:
        def loss(F: Any, weight: Any, factors: Any, x: Any, y: Any) -> Any:
            return _log_loss(F, F.dot(x, weight) + F.dot(x, factors).square().sum(axis=1, keepdims=True) / 2, y)

        return self._training(loss, "adam")

    def matrix_factorization(self) -> Step:
        def loss(F: Any, users: Any, items: Any, user: Any, item: Any, rating: Any) -> Any:
            lookups = zip((user, item), (users, items), self._weights, strict=True)
            left, right = (F.Embedding(ids, table, *values.shape, sparse_grad=True) for ids, table, values in lookups)
            return ((left * right).sum(axis=1) - rating).square().mean()

        return self._training(loss, "adam", hybridize=True)

    def embedding_bags(self) -> Step:
        def loss(F: Any, *inputs: Any) -> Any:
            return (F.add_n(*map(F.dot, inputs[4:8], inputs[:4])) - inputs[8]).square().sum()

        return self._training(loss, "adagrad", eps=ADAGRAD_EPSILON**2)  # this API adds it under the root

    def mlp(self) -> Step:
        def loss(F: Any, *inputs: Any) -> Any:
            *weights, x, y = inputs
            for depth, (weight, values) in enumerate(zip(weights, self._weights, strict=True)):
                x = F.FullyConnected(x.relu() if depth else x, weight, no_bias=True, num_hidden=len(values))
            return -F.pick(x.log_softmax(), y).mean()

        return self._training(loss, "sgd", "default", hybridize=True)


def _log_loss(F: Any, score: Any, label: Any) -> Any:
    return (F.Activation(score, act_type="softrelu") - label * score).mean()
