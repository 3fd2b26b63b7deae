"""What each benchmark computes, and its inputs as NumPy and SciPy data that every library is given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# Steps take batches in turn, so that none finds its rows still in the cache.
BATCHES = 12
WIDTH = 64
LEARNING_RATE = 0.01
ADAGRAD_EPSILON = 1e-6


class Problem(NamedTuple):
    """Dense `weights`, and `batches` of inputs. `traffic` is the least number of bytes that a step must move."""

    weights: list[Any]
    batches: list[list[Any]]
    traffic: int


class Data:
    """Draws the same inputs in every process. `size` scales every count but the widths."""

    def __init__(self, size: float, dtype: str) -> None:
        self.size, self.dtype, self.rng = size, np.dtype(dtype), np.random.RandomState(0)

    def count(self, at_size_one: int) -> int:
        """A count, scaled."""
        return max(2, round(at_size_one * self.size))

    def dense(self, rows: int, width: int, scale: float = 0.1) -> Any:
        """Normal numbers. Large tables repeat a block, which is quicker to make."""
        block = self.rng.normal(0, scale, (min(rows, 5003), width)).astype(self.dtype)
        return np.resize(block, (rows, width))

    def ids(self, count: int, rows: int) -> Any:
        """Ids whose frequency falls as 1 / rank, with the popular ones anywhere in the table."""
        ranks = (rows ** self.rng.random_sample(count)).astype(np.int64)
        return ranks * 1_000_003 % rows

    def matrix(self, rows: int, columns: int, per_row: int) -> Any:
        """A CSR matrix whose columns are skewed like `ids`."""
        from scipy import sparse  # slow to import, and the command line needs only the names

        where = np.arange(rows * per_row) // per_row, self.ids(rows * per_row, columns)
        return sparse.csr_matrix((self.rng.uniform(0.2, 1, rows * per_row).astype(self.dtype), where), (rows, columns))

    def labels(self, count: int) -> Any:
        """A column of zeros and ones."""
        return self.rng.randint(0, 2, (count, 1)).astype(self.dtype)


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


def _vectors(data: Data) -> Problem:
    batch, weights = data.count(256), [data.dense(*shape, 0.03) for shape in ((512, 784), (256, 512), (10, 256))]
    batches = [[data.dense(batch, 784, 1), data.rng.randint(0, 10, batch).astype(np.int64)] for _ in range(BATCHES)]
    return Problem(weights, batches, 2 * sum(weight.nbytes for weight in weights) + batches[0][0].nbytes)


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
        "step: the same with 16 factors, lazy Adam", lambda data: _clicks(data, (1, 16), 6)
    ),
    "matrix_factorization": Benchmark("step: 4,096 ratings, a million users, 64 factors, lazy Adam", _ratings),
    "embedding_bags": Benchmark("step: four tables of 500,000 rows, 2,048 bags of 20, AdaGrad", _bags),
    "mlp": Benchmark("step: a dense 784-512-256-10 network on 256 examples, SGD", _vectors),
}

# Does one unit of work on the batch with this number. Its result gives a number that all libraries must agree on.
Step = Callable[[int], Callable[[], float]]


def fingerprint(values: Any) -> float:
    """One number for a NumPy array, which rounding barely moves."""
    return float(np.abs(values).sum(dtype=np.float64))
