"""The benchmarks for nbtensor and for MXNet, which share an API."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from nbtensor_bench.suite import problems
from nbtensor_bench.suite.convnets import NORM_EPSILON, Convolution, assemble
from nbtensor_bench.suite.data import Problem, Step, converted, in_turn, joined, leaves
from nbtensor_bench.suite.problems import HEAD_WIDTH, HEADS, LEARNING_RATE, RETRIEVED, TOKENS

_COLLECTION_ADAGRAD = {"learning_rate": LEARNING_RATE, "eps": problems.ADAGRAD_EPSILON**2}


class _Builder:
    """Makes one model. Each layer and parameter joins it as it is made."""

    def __init__(self, mx: Any, problem: Problem, device: str) -> None:
        self._mx, self._nd, self._nn, self._ctx = mx, mx.nd, mx.gluon.nn, mx.Context(device)
        self._problem, self._weights = problem, problem.weights
        self._is_mxnet = mx.__name__ == "mxnet"

        class Model(mx.gluon.HybridBlock):
            def hybrid_forward(self, F: Any, *batch: Any, **weights: Any) -> Any:
                return self.function(F, *[weights[name] for name in sorted(weights)], *batch)

        self._model = Model()

    def _array(self, values: Any) -> Any:
        make = self._nd.sparse.csr_matrix if sparse.issparse(values) else self._nd.array
        return make(values, ctx=self._ctx, dtype=values.dtype)

    @functools.cached_property
    def _batches(self) -> list[list[Any]]:
        return [converted(self._array, leaves(batch)) for batch in self._problem.batches]

    def _each_batch(self, work: Callable[..., Any]) -> Step:
        def work_and_wait(*batch: Any) -> Any:
            result = work(*batch)
            self._nd.waitall()  # MXNet works on threads and streams of its own, which no clock or event sees
            return result

        return in_turn(
            work_and_wait if self._is_mxnet else work,
            self._batches,
            lambda result: (result if result.stype == "default" else result.data).asnumpy(),
        )

    def _layer(self, layer: Any, *values: Any) -> Any:
        """`layer`, with these values in its parameters."""
        for parameter, value in zip(layer.collect_params().values(), values, strict=True):
            parameter.cast(value.dtype)
            self._fill(parameter, value)
        self._model.register_child(layer)
        return layer

    def _fill(self, parameter: Any, values: Any) -> None:
        parameter.initialize(self._mx.init.Zero(), self._ctx)
        parameter.set_data(self._array(values))

    def _take_weights(self, grad_stype: str = "row_sparse") -> None:
        """Give the model's function all the weights as its first arguments, for a model without layers."""
        for number, values in enumerate(self._weights):
            name = f"weight{number}"
            weight = self._model.params.get(name, shape=values.shape, dtype=values.dtype, grad_stype=grad_stype)
            self._fill(weight, values)
            setattr(self._model, name, weight)

    def _embedding(self, table: Any, sparse_grad: bool = False) -> Any:
        return self._layer(self._nn.Embedding(*table.shape, dtype=table.dtype, sparse_grad=sparse_grad), table)

    def _dense(self, layer: list[Any], activation: str | None = None) -> Any:
        units, in_units = layer[0].shape
        return self._layer(self._nn.Dense(units, activation, len(layer) > 1, False, in_units=in_units), *layer)

    def _perceptron(self, layers: list[Any], last: str | None = None) -> Callable[[Any], Any]:
        blocks = [*(self._dense(layer, "relu") for layer in layers[:-1]), self._dense(layers[-1], last)]
        return lambda x: functools.reduce(lambda x, block: block(x), blocks, x)

    def _finished(self, function: Callable[..., Any], hybridize: bool = True) -> Any:
        """The model, computing `function(F, *batch)`."""
        self._model.function = function
        self._model.hybridize(hybridize, static_alloc=True)
        return self._model

    def _training(self, loss: Callable[..., Any], optimizer: str, hybridize: bool = True, **options: Any) -> Step:
        """Hybridizing is left off for CSR inputs, where it slows MXNet."""
        model, options = self._finished(loss, hybridize), {"learning_rate": LEARNING_RATE, **options}
        trainer = self._mx.gluon.Trainer(model.collect_params(), optimizer, options, kvstore=None)
        return self._each_batch(self._step(model, trainer))

    def _step(self, model: Any, trainer: Any) -> Callable[..., Any]:
        def work(*batch: Any) -> Any:
            with self._mx.autograd.record():
                result = model(*batch)
            result.backward()
            trainer.step(1)
            return result

        return work


class Steps(_Builder):
    """Each public method sets up the benchmark of its name."""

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
        self._take_weights()
        return self._training(lambda F, weight, x, y: _log_losses(F, F.dot(x, weight), y).mean(), "sgd", False)

    def factorization_machine(self) -> Step:
        def loss(F: Any, weight: Any, factors: Any, x: Any, y: Any) -> Any:
            # Squaring the table would cost all its rows, so the factors are looked up for each entry of the batch.
            own = F.Embedding(x.indices, factors, *factors.shape, sparse_grad=True).square().sum(axis=1, keepdims=True)
            entries = F.arange(len(own), ctx=x.context, dtype="int64")
            squares = F.sparse.csr_matrix((x.data.square(), entries, x.indptr), (x.shape[0], len(own)), x.context)
            pairs = F.dot(x, factors).square().sum(axis=1, keepdims=True) - F.dot(squares, own)
            return _log_losses(F, F.dot(x, weight) + pairs / 2, y).mean()

        self._take_weights()
        return self._training(loss, "adam", False)

    def matrix_factorization(self) -> Step:
        users, items = (self._embedding(table, True) for table in self._weights)
        return self._training(
            lambda F, user, item, rating: ((users(user) * items(item)).sum(axis=1) - rating).square().mean(), "adam"
        )

    def embedding_bags(self) -> Step:
        def loss(F: Any, *inputs: Any) -> Any:
            return (F.add_n(*map(F.dot, inputs[4:8], inputs[:4])) - inputs[8]).square().sum()

        self._take_weights()
        return self._training(loss, "adagrad", False, eps=problems.ADAGRAD_EPSILON**2)  # it is added under the root

    def _collection(self) -> Any:
        tables = self._nn.EmbeddingCollection([len(table) for table in self._weights], self._weights[0].shape[1])
        return self._layer(tables, joined(self._weights)[0])

    def collection(self) -> Step:
        tables = self._collection()
        trainer = self._mx.gluon.Trainer(tables.collect_params(), "adagrad", _COLLECTION_ADAGRAD)

        def work(ids: Any, head: Any) -> Any:
            with self._mx.autograd.record():
                rows = tables(ids)
            rows.backward(head)
            trainer.step(1)
            return rows

        return self._each_batch(work)

    def mlp(self) -> Step:
        layers = self._perceptron([[weight] for weight in self._weights])
        return self._training(lambda F, x, y: _cross_entropy(F, layers(x), y), "sgd")

    def dlrm(self) -> Step:
        tables = [self._embedding(table, True) for table in self._weights[0]]
        bottom, top = self._perceptron(self._weights[1], "relu"), self._perceptron(self._weights[2])

        def loss(F: Any, *batch: Any) -> Any:
            *fields, numbers, pairs, clicked = batch
            summary = bottom(numbers)
            vectors = F.stack(summary, *[table(ids) for table, ids in zip(tables, fields, strict=True)], axis=1)
            products = F.batch_dot(vectors, vectors, transpose_b=True).flatten().take(pairs, axis=1)
            return _log_losses(F, top(F.concat(summary, products, dim=1)), clicked).sum()

        return self._training(loss, "adagrad", learning_rate=problems.DLRM_RATE, eps=problems.DLRM_ACCUMULATOR)

    def skipgram(self) -> Step:
        words, neighbours = (self._embedding(table, True) for table in self._weights)

        def loss(F: Any, word: Any, others: Any, labels: Any) -> Any:
            return _log_losses(F, F.batch_dot(neighbours(others), words(word).expand_dims(2)).flatten(), labels).sum()

        return self._training(loss, "sgd")

    def graph_network(self) -> Step:
        first, second, third = map(self._dense, self._weights)

        def loss(F: Any, graph: Any, features: Any, labels: Any) -> Any:
            hidden = F.dot(graph, second(first(features).relu())).relu()
            return _cross_entropy(F, F.dot(graph, third(hidden)), labels)

        return self._training(loss, "adam", False)

    def _encoder(self, attention: list[Any], feed_forward: list[Any]) -> Callable[[Any, Any], Any]:
        first_norm, second_norm = (
            self._layer(self._nn.LayerNorm(epsilon=NORM_EPSILON, in_channels=HEADS * HEAD_WIDTH), *half[0])
            for half in (attention, feed_forward)
        )
        spread, merge, expand, contract = map(self._dense, attention[1:] + feed_forward[1:])

        def encode(F: Any, x: Any) -> Any:
            query, key, value = (
                part.reshape((0, 0, HEADS, -1)).swapaxes(1, 2).reshape((-1, TOKENS, HEAD_WIDTH))
                for part in spread(first_norm(x)).split(3, axis=2)
            )
            shares = F.softmax(F.batch_dot(query, key, transpose_b=True), temperature=HEAD_WIDTH**0.5)
            heads = F.batch_dot(shares, value).reshape((-1, HEADS, TOKENS, HEAD_WIDTH))
            x = x + merge(heads.swapaxes(1, 2).reshape((0, 0, -1)))
            return x + contract(F.LeakyReLU(expand(second_norm(x)), act_type="gelu"))

        return encode

    def transformer(self) -> Step:
        words, positions = map(self._embedding, self._weights[:2])
        encoders, classify = [self._encoder(*halves) for halves in self._weights[2]], self._dense(self._weights[3])

        def loss(F: Any, tokens: Any, labels: Any, places: Any) -> Any:
            x = F.broadcast_add(words(tokens), positions(places))
            for encode in encoders:
                x = encode(F, x)
            return _cross_entropy(F, classify(x.mean(axis=1)), labels)

        self._batches = [[*batch, self._array(np.arange(TOKENS)[None])] for batch in self._batches]
        return self._training(loss, "adam", learning_rate=problems.TRANSFORMER_RATE)

    def _convolution(self, layer: Convolution) -> Callable[[Any], Any]:
        out, channels, side, _ = layer.weight.shape
        options = {"groups": layer.groups, "use_bias": False, "in_channels": channels * layer.groups}
        convolve = self._layer(self._nn.Conv2D(out, side, layer.stride, layer.padding, **options), layer.weight)
        normalise = self._layer(self._nn.BatchNorm(epsilon=NORM_EPSILON, in_channels=out), *layer.norm)
        return lambda x: normalise(convolve(x))

    def resnet_inference(self) -> Step:
        relu, pool, average = map(
            self._layer, (self._nn.Activation("relu"), self._nn.MaxPool2D(3, 2, 1), self._nn.GlobalAvgPool2D())
        )
        named = {"relu": relu, "relu6": lambda x: x.clip(0, 6), "pool": pool}
        features, classify = assemble(self._weights[0], self._convolution, named), self._dense(self._weights[1])
        model, (images,) = self._finished(lambda F, x: classify(average(features(x)).flatten())), self._batches[0]
        if self._is_mxnet and self._ctx.device_type == "cpu" and images.dtype == np.float32:
            model.optimize_for(images, backend="MKLDNN", static_alloc=True, static_shape=True)  # folds and fuses
        return self._each_batch(model)

    mobilenet_inference = resnet_inference

    def top_k(self) -> Step:
        score = self._dense(self._weights)
        return self._each_batch(self._finished(lambda F, users: score(users).topk(k=problems.BEST, dtype="int32")))

    def retrieval(self) -> Step:
        items = self._array(self._weights[0])
        return self._each_batch(lambda queries, seen: self._nd.topk_dot(queries, items, RETRIEVED, exclude=seen)[1])

    def serving(self) -> Step:
        table, layers = self._embedding(self._weights[0]), self._perceptron(self._weights[1], "sigmoid")
        model = self._finished(lambda F, numbers, ids: layers(F.concat(numbers, table(ids).flatten(), dim=1)))
        array, ctx = self._nd.array, self._ctx

        def serve(*requests: Any) -> list[Any]:
            return [model(array(x, ctx, x.dtype), array(ids, ctx, ids.dtype)).asnumpy() for x, ids in requests]

        return in_turn(serve, self._problem.batches, np.concatenate)


class CompiledSteps(Steps):
    """The models with nbtensor's `trainer.compile` and `hybridize(jit=True)`."""

    def _finished(self, function: Callable[..., Any], hybridize: bool = True) -> Any:
        self._model.function = function
        self._model.hybridize(jit=True)
        return self._model

    def _step(self, model: Any, trainer: Any) -> Callable[..., Any]:
        return functools.partial(trainer.compile(model), batch_size=1)

    def factorization_machine(self) -> Step:
        def loss(F: Any, weight: Any, factors: Any, x: Any, y: Any) -> Any:
            # A compiled step squares only the rows that the batch uses, so the textbook's formula will do.
            pairs = (F.dot(x, factors).square() - F.dot(x.square(), factors.square())).sum(axis=1, keepdims=True)
            return _log_losses(F, F.dot(x, weight) + pairs / 2, y).mean()

        self._take_weights()
        return self._training(loss, "adam")

    def collection(self) -> Step:
        tables = self._collection()

        def loss_and_rows(ids: Any, head: Any) -> tuple[Any, Any]:
            # A compiled step starts from a loss. This one gives the rows the gradient `head`.
            rows = tables(ids)
            return (rows * head).sum(), rows

        step = self._mx.gluon.Trainer(tables.collect_params(), "adagrad", _COLLECTION_ADAGRAD).compile(loss_and_rows)
        return self._each_batch(lambda ids, head: step(ids, head, batch_size=1)[1])


def _log_losses(F: Any, score: Any, label: Any) -> Any:
    return F.Activation(score, act_type="softrelu") - label * score


def _cross_entropy(F: Any, scores: Any, label: Any) -> Any:
    return -F.pick(scores.log_softmax(), label).mean()
