"""What each benchmark computes, and its inputs as NumPy and SciPy data that every library is given."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbtensor_bench.suite import convnets
from nbtensor_bench.suite.data import Data, Problem, bytes_in

# Steps take batches in turn, so that none finds its rows still in the cache. A long step flushes the cache by itself.
BATCHES, BATCHES_OF_LONG_STEPS = 12, 4
WIDTH = 64
LEARNING_RATE = 0.01
ADAGRAD_EPSILON = 1e-6
# At the usual rate, deep models turn a difference in rounding into a different loss within a few steps.
DLRM_RATE, TRANSFORMER_RATE = 1e-3, 1e-4
# Where dlrm's sums of squared gradients start. MXNet's API has the same effect from an epsilon under the root.
DLRM_ACCUMULATOR = 0.1
TOKENS, HEADS, HEAD_WIDTH = 96, 6, 32
BEST, RETRIEVED = 20, 10


def _touched(table: Any, source: Any) -> int:
    """The bytes in the distinct rows of `table` that ids or a CSR matrix name."""
    return int(len(np.unique(source.indices if hasattr(source, "indices") else source)) * table[0].nbytes)


def _lookups(data: Data) -> Problem:
    table, count = data.dense(data.count(1_000_000), WIDTH), data.count(65_536)
    head = data.dense(count, WIDTH)
    batches = [[data.ids(count, len(table)), head] for _ in range(BATCHES)]
    return Problem([table], batches, _touched(table, batches[0][0]) + head.nbytes)


def _lookups_and_back(data: Data) -> Problem:
    forward = _lookups(data)
    return forward._replace(traffic=2 * forward.traffic)


def _row_gradients(data: Data) -> Problem:
    table = data.dense(data.count(1_000_000), WIDTH)
    rows = [np.unique(data.ids(data.count(65_536), len(table))) for _ in range(BATCHES)]
    return Problem([table], [[ids, data.dense(len(ids), WIDTH)] for ids in rows], 7 * _touched(table, rows[0]))


def _graph(data: Data) -> Problem:
    nodes = data.count(45_000)
    matrix, features = data.matrix(nodes, nodes, 32), data.dense(nodes, WIDTH)
    return Problem([features], [[matrix]], matrix.data.nbytes + matrix.indices.nbytes + 2 * features.nbytes)


def _clicks(data: Data, widths: tuple[int, ...], passes: int) -> Problem:
    features, batch = data.count(1_000_000), data.count(2048)
    tables = [data.dense(features, width) for width in widths]
    batches = [[data.matrix(batch, features, 40), data.labels(batch)] for _ in range(BATCHES)]
    matrix = batches[0][0]
    return Problem(
        tables, batches, matrix.data.nbytes + matrix.indices.nbytes + passes * sum(_touched(t, matrix) for t in tables)
    )


def _ratings(data: Data) -> Problem:
    tables, batch = [data.dense(data.count(rows), WIDTH) for rows in (1_000_000, 200_000)], data.count(4096)
    batches = [[*(data.ids(batch, len(table)) for table in tables), data.labels(batch)[:, 0]] for _ in range(BATCHES)]
    return Problem(tables, batches, 6 * sum(map(_touched, tables, batches[0])))


def _bags(data: Data) -> Problem:
    tables, batch = [data.dense(data.count(500_000), WIDTH) for _ in range(4)], data.count(2048)
    batches = [
        [*(data.matrix(batch, len(table), 20) for table in tables), data.dense(batch, WIDTH)] for _ in range(BATCHES)
    ]
    return Problem(tables, batches, 4 * sum(map(_touched, tables, batches[0])))


def _bags_judged_by_tables(data: Data) -> Problem:
    problem = _bags(data)

    def shrinkage(tables: list[Any]) -> float:
        """How far the tables have moved towards zero, which takes the right step in each row."""
        pairs = zip(problem.weights, tables, strict=True)
        return sum(float((start * (start - now)).sum(dtype=np.float64)) for start, now in pairs)

    return problem._replace(judge=shrinkage)


def _vectors(data: Data) -> Problem:
    batch, weights = data.count(256), [data.dense(*shape, 0.03) for shape in ((512, 784), (256, 512), (10, 256))]
    batches = [[data.dense(batch, 784, 1), data.classes(batch, 10)] for _ in range(BATCHES)]
    return Problem(weights, batches, 2 * sum(weight.nbytes for weight in weights) + batches[0][0].nbytes)


def _field_tables(data: Data) -> list[Any]:
    return [data.dense(data.count(round(20 * 1.54**field)), 16) for field in range(26)]


def _fields(data: Data) -> Problem:
    """A batch is an id for each example and field, and the gradient for their rows. A step's result is those rows."""
    tables, batch = _field_tables(data), data.count(2048)
    head = data.normal(batch, len(tables), 16)
    batches = [[np.stack([data.ids(batch, len(table)) for table in tables], 1), head] for _ in range(BATCHES)]

    def descent(rows: Any) -> float:
        """How far the rows have moved against their gradient, which is mostly the work of the updates."""
        return -float((rows.reshape(head.shape) * head).sum(dtype=np.float64))

    return Problem(tables, batches, 4 * sum(map(_touched, tables, batches[0][0].T)) + 2 * head.nbytes, descent)


def _impressions(data: Data) -> Problem:
    """Tables and two stacks of layers. `pairs` picks each pair of different vectors from all their products."""
    tables = _field_tables(data)
    batch, pairs = data.count(1024), np.ravel_multi_index(np.triu_indices(27, 1), (27, 27))
    layers = [data.layers(13, 512, 256, 64, 16), data.layers(16 + len(pairs), 512, 256, 1)]
    batches = [  # the clicks can be learnt, so that a wrong update shows in the loss
        [[data.ids(batch, len(table)) for table in tables], numbers, pairs, (numbers[:, :1] > 0.5).astype(data.dtype)]
        for numbers in data.normal(BATCHES_OF_LONG_STEPS, batch, 13)
    ]
    return Problem([tables, *layers], batches, 4 * (sum(map(_touched, tables, batches[0][0])) + bytes_in(layers)))


def _word_pairs(data: Data) -> Problem:
    """Each word comes with six others. The first is its neighbour, and has the label 1."""
    words, batch = data.count(300_000), data.count(2048)
    tables, labels = [data.dense(words, 100) for _ in range(2)], np.eye(1, 6, dtype=data.dtype).repeat(batch, axis=0)
    batches = [[data.ids(batch, words), data.ids(6 * batch, words).reshape(batch, 6), labels] for _ in range(BATCHES)]
    return Problem(tables, batches, 2 * sum(map(_touched, tables, batches[0])))


def _labelled_graph(data: Data) -> Problem:
    """Each layer comes before its product with the graph, and the first has none, so no product can be made ahead."""
    nodes = data.count(30_000)
    graph, layers = data.matrix(nodes, nodes, 24), data.layers(48, WIDTH, WIDTH, 12)
    graph.data /= 16  # so that a row adds up to about 1
    features = data.normal(nodes, 48)
    batch = [graph, features, (graph @ features[:, :12]).argmax(1)]
    return Problem(layers, [batch], bytes_in(graph.data, graph.indices, batch) + 6 * bytes_in(layers))


def _sentences(data: Data) -> Problem:
    """Tables of words and of positions, two encoders that normalise before each half, and a dense layer."""
    batch, width = data.count(16), HEADS * HEAD_WIDTH

    def half(*layers: Any) -> list[Any]:
        return [[1 + data.normal(width, scale=0.1), data.normal(width, scale=0.1)], *layers]

    encoders = [
        [half(*data.layers(width, 3 * width), *data.layers(width, width)), half(*data.layers(width, 4 * width, width))]
        for _ in range(2)
    ]
    weights = [data.dense(data.count(5000), width), data.dense(TOKENS, width), encoders, *data.layers(width, 10)]
    batches = [
        [data.ids(batch * TOKENS, len(weights[0])).reshape(batch, TOKENS), data.classes(batch, 10)]
        for _ in range(BATCHES_OF_LONG_STEPS)
    ]
    return Problem(weights, batches, 6 * bytes_in(weights))


def _images(data: Data, network: Callable[[Data], list[Any]]) -> Problem:
    side = 32 * max(1, round(7 * min(1, 2 * data.size) ** 0.5))  # once the batch can shrink no further, its images do
    weights, images = network(data), data.normal(data.count(4), 3, side, side)
    return Problem(weights, [[images]], bytes_in(weights, images))


def _total_score(items: Any, users: Any, chosen: Any) -> float:
    """Rounding may swap two items that nearly tie, which changes the ids but not this."""
    return float((items[chosen] * users[:, None]).sum(dtype=np.float64))


def _catalogue(data: Data) -> Problem:
    items = data.rng.normal(size=(max(BEST, data.count(60_000)), 48)).astype(data.dtype)
    users = data.normal(data.count(384), 48)
    return Problem([items], [[users]], bytes_in(items, users), functools.partial(_total_score, items, users))


def _large_catalogue(data: Data) -> Problem:
    """Each query has seen some items, and is near one of them, so that a search which kept those would differ."""
    items = data.rng.normal(size=(max(100, data.count(1_000_000)), WIDTH)).astype(data.dtype)
    seen = data.matrix(data.count(512), len(items), 50)
    queries = items[seen.indices[seen.indptr[1:] - 1]] + data.normal(seen.shape[0], WIDTH)
    return Problem(
        [items], [[queries, seen]], bytes_in(items, queries), functools.partial(_total_score, items, queries)
    )


def _requests(data: Data) -> Problem:
    """The one batch is all the requests. They stay in NumPy until they are served."""
    table, layers = data.dense(data.count(500_000), 16), data.layers(10 + 12 * 16, 128, 32, 1)
    sizes = 1 + data.rng.permutation(data.count(300))
    requests = [[data.normal(size, 10), data.ids(12 * size, len(table)).reshape(size, 12)] for size in sizes]
    rows = _touched(table, np.concatenate([ids for _, ids in requests]))
    return Problem([table, layers], [requests], rows + bytes_in(layers, requests))


class Benchmark(NamedTuple):
    """A line for `list`, and the function that makes the inputs."""

    summary: str
    problem: Callable[[Data], Problem]


BENCHMARKS = {
    "gather": Benchmark("kernel: look up 65,536 rows of 64 in a table of a million", _lookups),
    "embedding_gradient": Benchmark("kernel: that lookup and its summed row-sparse gradient", _lookups_and_back),
    "lazy_adam": Benchmark("kernel: an Adam update of the rows that such a gradient stores", _row_gradients),
    "csr_dot": Benchmark("kernel: a graph of 45,000 nodes and 32 edges each, times 64 features", _graph),
    "csr_t_dot": Benchmark("kernel: the same with the graph transposed", _graph),
    "logistic_regression": Benchmark(
        "step: 2,048 examples with 40 of a million features, SGD", lambda data: _clicks(data, (1,), 2)
    ),
    "factorization_machine": Benchmark(
        "step: the same, plus each pair of different features by 16 factors, lazy Adam",
        lambda data: _clicks(data, (1, 16), 6),
    ),
    "matrix_factorization": Benchmark("step: 4,096 ratings, a million users, 64 factors, lazy Adam", _ratings),
    "embedding_bags": Benchmark("step: four tables of 500,000 rows, 2,048 bags of 20, AdaGrad", _bags),
    "pytorch_model": Benchmark("step: the same as a PyTorch model, with each library's layers", _bags_judged_by_tables),
    "collection": Benchmark("step: 26 tables of width 16, 2,048 ids for each, lookup, backward and AdaGrad", _fields),
    "mlp": Benchmark("step: a dense 784-512-256-10 network on 256 examples, SGD", _vectors),
    "dlrm": Benchmark("step: 1,024 examples, 26 tables of up to a million rows, 7 layers, AdaGrad", _impressions),
    "skipgram": Benchmark("step: 2,048 of 300,000 words, each with 5 negative samples, width 100, SGD", _word_pairs),
    "graph_network": Benchmark("step: two graph convolutions on 30,000 nodes with 24 edges, Adam", _labelled_graph),
    "transformer": Benchmark("step: two encoders of width 192 on 16 sentences of 96 tokens, Adam", _sentences),
    "resnet_inference": Benchmark(
        "prediction: ResNet-18 on 4 images of 224 by 224", lambda data: _images(data, convnets.resnet)
    ),
    "mobilenet_inference": Benchmark(
        "prediction: MobileNetV2 on the same", lambda data: _images(data, convnets.mobilenet)
    ),
    "top_k": Benchmark("prediction: the best 20 of 60,000 items for each of 384 users", _catalogue),
    "retrieval": Benchmark("prediction: the best 10 unseen of a million items for 512 queries", _large_catalogue),
    "serving": Benchmark("prediction: a click model on 300 requests of 1 to 300 rows, NumPy in and out", _requests),
}
