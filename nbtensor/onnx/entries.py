"""Sparse matrices in a graph. ONNX computes only with dense tensors, so a matrix is three vectors."""

from __future__ import annotations

import dataclasses
import functools
import math

from nbtensor.core.arguments import INT64, DType, Shape
from nbtensor.core.errors import MXNetError
from nbtensor.onnx.graph import Value


def _added(totals: Value, positions: Value, terms: Value) -> Value:
    """Not ScatterND, whose threads in ONNX Runtime may race on a repeated position."""
    return totals.op("ScatterElements", positions, terms, reduction="add")


def sums_at(terms: Value, positions: Value, shape: Shape) -> Value:
    """Zeros of `shape`, with each row of `terms` added at its position."""
    if len(shape) > 1:
        positions = positions.with_axis(*range(1, len(shape))).op("Expand", terms.op("Shape"))
    return _added(terms.graph.full(shape, 0, terms.dtype), positions, terms)


def counts_at(positions: Value, size: int) -> Value:
    """How often each number below `size` is among the positions."""
    return sums_at(positions.graph.full(positions.length(), 1, INT64), positions, (size,))


def running_sums(x: Value, exclusive: bool = False) -> Value:
    """The sum of a vector up to each element."""
    return x.op("CumSum", x.graph.constant(0, INT64), exclusive=int(exclusive))


def rows_of(indptr: Value, count: Value, fault: str = "") -> Value:
    """The row of each of `count` entries. With a `fault` to report, `indptr` is checked."""
    graph, ends = indptr.graph, indptr.part(1)
    if fault:
        is_whole = indptr.part(0, 1).equals(0) & indptr.part(-1).equals(count)
        ends = ends.checked(ends >= indptr.part(0, -1), fault)
        count = count.checked(is_whole, fault)
    marks = _added(graph.full(count + 1, 0, INT64), ends, graph.full(ends.length(), 1, INT64))
    return running_sums(marks).part(0, -1)


@dataclasses.dataclass(eq=False)
class Entries:
    """A matrix that is the sum of its entries. Canonical ones are in order, with no position twice."""

    rows: Value
    columns: Value
    values: Value
    shape: Shape
    is_canonical: bool = False

    def with_values(self, values: Value) -> Entries:
        """The same positions with other values."""
        return dataclasses.replace(self, values=values)

    def astype(self, dtype: DType) -> Entries:
        """The values in `dtype`."""
        return self if dtype == self.values.dtype else self.with_values(self.values.astype(dtype))

    def transposed(self, flips: bool = True) -> Entries:
        """The transpose, if `flips`."""
        return Entries(self.columns, self.rows, self.values, self.shape[::-1]) if flips else self

    def keeping(self, is_kept: Value) -> Entries:
        """Some of the entries."""
        rows, columns, values = (x.op("Compress", is_kept, axis=0) for x in (self.rows, self.columns, self.values))
        return Entries(rows, columns, values, self.shape, self.is_canonical)

    @property
    def positions(self) -> Value:
        """Where each entry is in the flattened matrix."""
        return self.rows * self.shape[1] + self.columns

    @functools.cached_property
    def dense(self) -> Value:
        """The matrix with its zeros."""
        flat = sums_at(self.values.widened(), self.positions, (math.prod(self.shape),))
        return flat.reshape(self.shape).astype(self.values.dtype)

    @functools.cached_property
    def canonical(self) -> Entries:
        """This takes a sort, which sums and products do without."""
        if self.is_canonical:
            return self
        graph, terms = self.values.graph, self.values.widened()
        distinct, first, slots = graph.node("Unique", [self.positions], [INT64] * 3, {})
        values = _added(graph.full(distinct.length(), 0, terms.dtype), slots, terms).astype(self.values.dtype)
        return Entries(self.rows.take(first), self.columns.take(first), values, self.shape, True)

    def taken(self, positions: Value, count: int) -> Entries:
        """The matrix of the rows at `count` checked positions."""
        whole, graph = self.canonical, positions.graph
        sizes = counts_at(whole.rows, self.shape[0])
        indptr = running_sums(graph.concat([graph.constant([0], INT64), sizes.take(positions)]))
        rows = rows_of(indptr, indptr.part(-1))
        shifts = running_sums(sizes, exclusive=True).take(positions) - indptr.part(0, -1)
        chosen = graph.arange(rows.length()) + shifts.take(rows)
        return Entries(rows, whole.columns.take(chosen), whole.values.take(chosen), (count, self.shape[1]), True)

    def times(self, rows: Value, width: int) -> Value:
        """The product with a matrix, given that matrix's row for each entry."""
        rows = rows.widened()
        return sums_at(rows * self.values.astype(rows.dtype).with_axis(1), self.rows, (self.shape[0], width))


def stored_entries(x: Value | Entries, caller: str) -> Entries:
    """The canonical entries of a CSR matrix, for an operator to which even its stored zeros count."""
    if isinstance(x, Value):
        raise MXNetError(f"cannot write {caller} as ONNX here: an operator before it has made its CSR matrix dense")
    return x.canonical
