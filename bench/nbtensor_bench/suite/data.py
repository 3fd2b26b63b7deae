"""What the benchmarks are made of: inputs as NumPy and SciPy data, and steps that take them in turn."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Does one unit of work on the batch with this number. Calling what it returns gives the work's result in NumPy.
Step = Callable[[int], Callable[[], Any]]


def in_turn(work: Callable[..., Any], batches: Sequence[Any], to_numpy: Callable[[Any], Any]) -> Step:
    """The step that calls `work` with the parts of each batch. `to_numpy` converts its result, outside the timing."""

    def step(number: int) -> Callable[[], Any]:
        result = work(*batches[number % len(batches)])
        return lambda: to_numpy(result)

    return step


def fingerprint(values: Any) -> float:
    """One number for a NumPy array, which rounding barely moves."""
    return float(np.abs(values).sum(dtype=np.float64))


class Problem(NamedTuple):
    """Dense `weights`, and `batches` of inputs, in nested lists.

    `traffic` is the least number of bytes that a step must move. `judge` turns a step's result into the number on which
    all libraries must agree.
    """

    weights: list[Any]
    batches: list[list[Any]]
    traffic: int
    judge: Callable[[Any], float] = fingerprint


def converted(convert: Callable[[Any], Any], nest: Any) -> Any:
    """Nested lists like `nest`, with each array converted."""
    return [converted(convert, part) for part in nest] if isinstance(nest, list) else convert(nest)


def leaves(nest: Any) -> list[Any]:
    """Everything in nested lists and tuples, in order."""
    return [leaf for part in nest for leaf in leaves(part)] if isinstance(nest, list | tuple) else [nest]


def bytes_in(*nests: Any) -> int:
    """The bytes in all the NumPy arrays of nested lists."""
    return sum(leaf.nbytes for leaf in leaves(nests) if isinstance(leaf, np.ndarray))


def padded(matrix: Any) -> list[Any]:
    """The ids and values of a CSR matrix as two rectangles. A short row repeats its first id, with the value 0."""
    lengths = np.diff(matrix.indptr)
    is_stored = np.arange(lengths.max()) < lengths[:, None]
    ids = np.repeat(matrix.indices[matrix.indptr[:-1], None].astype(np.int64), lengths.max(), axis=1)
    values = np.zeros(ids.shape, matrix.dtype)
    ids[is_stored], values[is_stored] = matrix.indices, matrix.data
    return [ids, values]


def joined(tables: list[Any]) -> tuple[Any, Any]:
    """Tables as one, which needs one lookup and one update, and the row at which each starts."""
    return np.concatenate(tables), np.cumsum([0, *map(len, tables)])[:-1]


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

    def normal(self, *shape: int, scale: float = 1) -> Any:
        """Normal numbers in any shape, which repeat with a prime period."""
        return np.resize(self.rng.normal(0, scale, min(math.prod(shape), 50_021)).astype(self.dtype), shape)

    def layers(self, *widths: int) -> list[list[Any]]:
        """The weight and bias of a dense layer between each width and the next."""
        shapes = zip(widths[1:], widths, strict=False)
        return [[self.normal(out, fan_in, scale=fan_in**-0.5), self.normal(out, scale=0.1)] for out, fan_in in shapes]

    def ids(self, count: int, rows: int) -> Any:
        """Ids whose frequency falls as 1 / rank, with the popular ones anywhere in the table."""
        ranks = (rows ** self.rng.random_sample(count)).astype(np.int64)
        return ranks * 1_000_003 % rows

    def classes(self, count: int, classes: int) -> Any:
        """Ids that are all equally likely."""
        return self.rng.randint(0, classes, count).astype(np.int64)

    def matrix(self, rows: int, columns: int, per_row: int) -> Any:
        """A CSR matrix whose columns are skewed like `ids`."""
        from scipy import sparse  # slow to import, and the command line needs only the names

        where = np.arange(rows * per_row) // per_row, self.ids(rows * per_row, columns)
        return sparse.csr_matrix((self.rng.uniform(0.2, 1, rows * per_row).astype(self.dtype), where), (rows, columns))

    def labels(self, count: int) -> Any:
        """A column of zeros and ones."""
        return self.rng.randint(0, 2, (count, 1)).astype(self.dtype)
