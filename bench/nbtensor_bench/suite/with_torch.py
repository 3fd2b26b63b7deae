"""The benchmarks for PyTorch, eager or through `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from nbtensor_bench.suite import problems
from nbtensor_bench.suite.convnets import NORM_EPSILON, Convolution, assemble
from nbtensor_bench.suite.data import Problem, Step, converted, in_turn, joined, leaves, padded
from nbtensor_bench.suite.problems import HEADS, LEARNING_RATE, RETRIEVED

DLRM_ADAGRAD = {"lr": problems.DLRM_RATE, "initial_accumulator_value": problems.DLRM_ACCUMULATOR}


class _Builder:
    def __init__(self, problem: Problem, device: str) -> None:
        self._problem, self._device = problem, "cuda" if device == "gpu" else "cpu"

    def _compiled(self, function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
        """Marks the part of a step that `torch.compile` can take, which is all that needs no sparse tensor."""
        return function

    def _tensor(self, values: Any) -> Any:
        """A CSR matrix becomes the ids, offsets and weights of bags, which train faster than a sparse tensor."""
        if sparse.issparse(values):
            return converted(
                self._tensor, [values.indices.astype(np.int64), values.indptr.astype(np.int64), values.data]
            )
        return torch.tensor(values, device=self._device)

    def _matrix(self, matrix: Any) -> Any:
        return torch.sparse_csr_tensor(*map(self._tensor, (matrix.indptr, matrix.indices, matrix.data)), matrix.shape)

    def _parameters(self, nest: Any) -> Any:
        return converted(lambda values: torch.nn.Parameter(self._tensor(values)), nest)

    @functools.cached_property
    def _weights(self) -> list[Any]:
        return self._parameters(self._problem.weights)

    def _each_batch(self, work: Callable[..., Any], batches: list[list[Any]] | None = None) -> Step:
        ready = converted(self._tensor, batches or self._problem.batches)
        return in_turn(work, ready, lambda result: result.detach().cpu().numpy())

    def _training(self, loss: Callable[..., Any], *optimizers: Any, batches: list[list[Any]] | None = None) -> Step:
        def work(*batch: Any) -> Any:
            result = loss(*batch)
            result.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=True)
            return result

        return self._each_batch(work, batches)

    def _sgd_on_rows(self, loss: Callable[..., Any], tables: list[Any], batches: list[list[Any]]) -> Step:
        """Plain SGD adds each row's gradient straight to its table. A batch starts with the ids for each table."""
        loss, tables = self._compiled(loss), converted(self._tensor, tables)
        rate = torch.tensor(-LEARNING_RATE, dtype=tables[0].dtype, device=self._device)

        def work(lookups: list[Any], *rest: Any) -> Any:
            rows = [table.index_select(0, ids).requires_grad_() for table, ids in zip(tables, lookups, strict=True)]
            result = loss(*rows, *rest)
            for table, ids, change in zip(tables, lookups, torch.autograd.grad(result, rows, rate), strict=True):
                table.index_add_(0, ids, change)
            return result

        return self._each_batch(work, batches)


class Steps(_Builder):
    """Each public method sets up the benchmark of its name."""

    def gather(self) -> Step:
        table = self._weights[0].detach()
        return self._each_batch(lambda ids, head: table.index_select(0, ids))

    def embedding_gradient(self) -> Step:
        def work(ids: Any, head: Any) -> Any:
            return torch.autograd.grad(_look_up(self._weights[0], ids), self._weights, head)[0].coalesce().values()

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
        features, matrix = self._weights[0].detach(), self._matrix(self._problem.batches[0][0])
        return self._each_batch(lambda: (matrix.t() if transposed else matrix) @ features, [[]])

    csr_t_dot = functools.partialmethod(csr_dot, True)

    def logistic_regression(self) -> Step:
        def loss(weights: Any, values: Any, y: Any) -> Any:
            return functional.binary_cross_entropy_with_logits((weights.view_as(values) * values).sum(1), y)

        batches = [[[ids.ravel()], values, y[:, 0]] for x, y in self._problem.batches for ids, values in [padded(x)]]
        return self._sgd_on_rows(loss, [self._problem.weights[0][:, 0]], batches)

    def factorization_machine(self) -> Step:
        table = self._parameters(np.hstack(self._problem.weights))

        def loss(ids: Any, values: Any, y: Any) -> Any:
            terms = _look_up(table, ids) * values[..., None]
            sums = terms.sum(1)
            pairs = (sums.square() - terms.square().sum(1))[:, 1:].sum(1, keepdim=True)
            return functional.binary_cross_entropy_with_logits(sums[:, :1] + pairs / 2, y)

        batches = [[*padded(x), y] for x, y in self._problem.batches]
        return self._training(loss, torch.optim.SparseAdam([table], LEARNING_RATE), batches=batches)

    def matrix_factorization(self) -> Step:
        users, items = self._weights

        def loss(user: Any, item: Any, rating: Any) -> Any:
            return functional.mse_loss(torch.linalg.vecdot(_look_up(users, user), _look_up(items, item)), rating)

        return self._training(loss, torch.optim.SparseAdam(self._weights, LEARNING_RATE))

    def embedding_bags(self) -> Step:
        def loss(*batch: Any) -> Any:
            return functional.mse_loss(sum(map(_pool, self._weights, batch[:4])), batch[4], reduction="sum")

        return self._training(loss, torch.optim.Adagrad(self._weights, LEARNING_RATE, eps=problems.ADAGRAD_EPSILON))

    def collection(self) -> Step:
        values, starts = joined(self._problem.weights)
        table = self._parameters(values)
        adagrad = torch.optim.Adagrad([table], LEARNING_RATE, eps=problems.ADAGRAD_EPSILON)

        def work(ids: Any, head: Any) -> Any:
            rows = _look_up(table, ids)
            rows.backward(head)
            adagrad.step()
            adagrad.zero_grad(set_to_none=True)
            return rows

        return self._each_batch(work, [[ids + starts, head] for ids, head in self._problem.batches])

    def mlp(self) -> Step:
        layers = [[weight] for weight in self._weights]
        loss = self._compiled(lambda x, y: functional.cross_entropy(_perceptron(layers, x), y))
        return self._training(loss, torch.optim.SGD(self._weights, LEARNING_RATE, fused=True))

    def _dlrm_layers(self) -> tuple[Callable[..., Any], Any]:
        """The loss as a function of the rows that were looked up, and the optimizer of all but the tables."""
        bottom, top = layers = self._parameters(self._problem.weights[1:])

        def loss(rows: Any, numbers: Any, pairs: Any, clicked: Any) -> Any:
            summary = _perceptron(bottom, numbers).relu_()
            vectors = torch.cat([summary.unsqueeze(1), rows], 1)
            products = vectors.bmm(vectors.mT).flatten(1).gather(1, pairs.expand(len(rows), -1))
            score = _perceptron(top, torch.cat([summary, products], 1))
            return functional.binary_cross_entropy_with_logits(score, clicked, reduction="sum")

        return self._compiled(loss), torch.optim.Adagrad(leaves(layers), fused=self._device == "cpu", **DLRM_ADAGRAD)

    def dlrm(self) -> Step:
        values, starts = joined(self._problem.weights[0])
        table, (loss, optimizer) = self._parameters(values), self._dlrm_layers()
        return self._training(
            lambda ids, *rest: loss(_look_up(table, ids), *rest),
            optimizer,
            torch.optim.Adagrad([table], **DLRM_ADAGRAD),
            batches=[[np.stack(fields, 1) + starts, *rest] for fields, *rest in self._problem.batches],
        )

    def skipgram(self) -> Step:
        def loss(words: Any, others: Any, labels: Any) -> Any:
            scores = (others.unflatten(0, labels.shape) * words.unsqueeze(1)).sum(2)
            return functional.binary_cross_entropy_with_logits(scores, labels, reduction="sum")

        batches = [[[word, others.ravel()], labels] for word, others, labels in self._problem.batches]
        return self._sgd_on_rows(loss, self._problem.weights, batches)

    def graph_network(self) -> Step:
        ((graph, *batch),), (first, second, third) = self._problem.batches, self._weights
        matrices = self._matrix(graph), self._matrix(graph.T.tocsr())

        def loss(features: Any, labels: Any) -> Any:
            hidden = _FixedProduct.apply(*matrices, _perceptron([first, second], features)).relu_()
            return functional.cross_entropy(_FixedProduct.apply(*matrices, functional.linear(hidden, *third)), labels)

        return self._training(loss, torch.optim.Adam(leaves(self._weights), LEARNING_RATE, fused=True), batches=[batch])

    def transformer(self) -> Step:
        words, positions, encoders, classify = self._weights

        def loss(tokens: Any, labels: Any) -> Any:
            x = functional.embedding(tokens, words) + positions
            for (first_norm, spread, merge), (second_norm, expand, contract) in encoders:
                parts = functional.linear(_normalise(x, first_norm), *spread).unflatten(2, (3, HEADS, -1)).unbind(2)
                heads = functional.scaled_dot_product_attention(*[part.transpose(1, 2) for part in parts])
                x = x + functional.linear(heads.transpose(1, 2).flatten(2), *merge)
                hidden = functional.gelu(functional.linear(_normalise(x, second_norm), *expand))
                x = x + functional.linear(hidden, *contract)
            return functional.cross_entropy(functional.linear(x.mean(1), *classify), labels)

        adam = torch.optim.Adam(leaves(self._weights), problems.TRANSFORMER_RATE, fused=True)
        return self._training(self._compiled(loss), adam)

    def _convolution(self, layer: Convolution) -> Callable[[Any], Any]:
        weight, bias = self._parameters(layer.folded())
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        options = layer.stride, layer.padding, 1, layer.groups
        return lambda x: functional.conv2d(x, weight, bias, *options)

    def resnet_inference(self) -> Step:
        (layers, last), ((images,),) = self._problem.weights, self._problem.batches
        named = {
            "relu": lambda x: x.relu_(),
            "relu6": lambda x: functional.relu6(x, inplace=True),
            "pool": lambda x: functional.max_pool2d(x, 3, 2, 1),
        }
        features, classify = assemble(layers, self._convolution, named, lambda x, y: x.add_(y)), self._parameters(last)
        model = self._compiled(lambda x: functional.linear(features(x).mean((2, 3)), *classify))
        images = self._tensor(images).contiguous(memory_format=torch.channels_last)
        return self._each_batch(torch.inference_mode()(lambda: model(images)), [[]])

    mobilenet_inference = resnet_inference

    def top_k(self) -> Step:
        (items,) = self._weights
        model = self._compiled(lambda users: functional.linear(users, items).topk(problems.BEST).indices)
        return self._each_batch(torch.inference_mode()(model))

    def retrieval(self) -> Step:
        """Keeps only the best score of each group of items, and scores the best groups again.

        That is exact, and much faster than `topk` on all the scores, or on each block of them.
        """
        (values,), ((queries, seen),) = self._problem.weights, self._problem.batches
        group = min(32, len(values) // RETRIEVED)
        block = 64 * group
        items = self._tensor(np.pad(values, [(0, -len(values) % group), (0, 0)]))
        hidden = sparse.hstack([seen, np.ones((len(queries), len(items) - len(values)))], "csc").T
        starts = range(0, len(items), block)
        places = [tuple(self._tensor(np.int64(hidden[start : start + block].nonzero()))) for start in starts]
        skipped, members = self._tensor(padded(hidden.T.tocsr())[0]), torch.arange(group, device=self._device)

        def search(queries: Any) -> Any:
            peaks, lowest = [], queries.new_tensor(-torch.inf)
            for part, where in zip(items.split(block), places, strict=True):
                peaks.append(_products(part, queries).index_put_(where, lowest).unflatten(0, (-1, group)).amax(1))
            best_groups = torch.cat(peaks).T.topk(RETRIEVED).indices
            ids = (group * best_groups[..., None] + members).flatten(1)
            scores = functional.embedding(ids, items).bmm(queries[..., None])[..., 0]
            scores.masked_fill_((ids[..., None] == skipped[:, None]).any(2), -torch.inf)
            return ids.gather(1, scores.topk(RETRIEVED).indices)

        return self._each_batch(torch.inference_mode()(search), [[queries]])

    def serving(self) -> Step:
        table, layers = self._weights

        def predict(numbers: Any, ids: Any) -> Any:
            return _perceptron(layers, torch.cat([numbers, functional.embedding(ids, table).flatten(1)], 1)).sigmoid_()

        model, device = self._compiled(predict, dynamic=True), self._device

        def serve_on_cpu(*requests: Any) -> list[Any]:
            return [model(torch.from_numpy(x), torch.from_numpy(ids)).numpy() for x, ids in requests]

        def serve_on_gpu(*requests: Any) -> list[Any]:
            return [model(*map(self._tensor, request)).cpu().numpy() for request in requests]

        serve = serve_on_cpu if device == "cpu" else serve_on_gpu
        return in_turn(torch.inference_mode()(serve), self._problem.batches, np.concatenate)


class CompiledSteps(Steps):
    """The same through `torch.compile`, which may treat the weights as constants where there is no gradient."""

    def _compiled(self, function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
        from torch._inductor import config

        config.freezing = True
        torch.compiler.reset()  # lets go of the last benchmark's weights
        return torch.compile(function, fullgraph=True, dynamic=dynamic)


class _FixedProduct(torch.autograd.Function):
    """The product with a sparse matrix whose transpose was made ahead."""

    @staticmethod
    def forward(context: Any, matrix: Any, transpose: Any, x: Any) -> Any:
        context.transpose = transpose
        return matrix @ x

    @staticmethod
    def backward(context: Any, head: Any) -> tuple[Any, ...]:
        return None, None, context.transpose @ head


def _look_up(table: Any, ids: Any) -> Any:
    return functional.embedding(ids, table, sparse=True)


def _products(left: Any, right: Any) -> Any:
    """`left @ right.T`, if possible by oneDNN, as `torch.compile` calls it. MKL takes twice as long on some CPUs."""
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return functional.linear(left, right)


def _pool(table: Any, bags: list[Any]) -> Any:
    ids, offsets, weights = bags
    return functional.embedding_bag(
        ids, table, offsets, mode="sum", sparse=True, per_sample_weights=weights, include_last_offset=True
    )


def _perceptron(layers: list[Any], x: Any) -> Any:
    for depth, layer in enumerate(layers):
        x = functional.linear(x.relu_() if depth else x, *layer)
    return x


def _normalise(x: Any, norm: list[Any]) -> Any:
    return functional.layer_norm(x, x.shape[-1:], *norm, NORM_EPSILON)
