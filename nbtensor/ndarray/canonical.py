"""Building canonical sparse storage from what users give: SciPy matrices or bare index arrays."""

import sys
from typing import Any

import numpy as np

from nbtensor.core.arguments import INT64, DType, Shape, as_dtype, as_shape
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import Context, backend_of
from nbtensor.core.errors import InvalidArgument, OutOfRange
from nbtensor.core.storage import Csr, RowSparse
from nbtensor.ndarray.conversion import as_host, check_integers_fit
from nbtensor.operators.lookup.ids import refuse_rounded_on_host
from nbtensor_ops.backend import HostArray


def is_scipy(source: Any) -> bool:
    """Whether `source` is a SciPy sparse array or matrix. Does not import SciPy, which is slow."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(source))


def as_indices(source: Any, what: str) -> HostArray:
    """A one-dimensional int64 array. Floats must be whole."""
    values = as_host(source, what)
    if values.ndim != 1:
        raise InvalidArgument(f"{what} must have one axis, but has shape {values.shape}")
    if values.dtype.kind == "f" and (values != np.trunc(values)).any():
        raise InvalidArgument(f"{what} must hold whole numbers, but holds {values[values != np.trunc(values)][0]}")
    refuse_rounded_on_host(values, 2**63, what)
    check_integers_fit(values, INT64)
    return values.astype(INT64, copy=False)


def check_range(indices: HostArray, size: int, what: str) -> None:
    """Refuse an index that is not below `size`."""
    if indices.size and (indices.min() < 0 or indices.max() >= size):
        position = np.flatnonzero((indices < 0) | (indices >= size))[0]
        raise OutOfRange(f"{what} index {indices[position]} at position {position} is out of range for {size} {what}s")


def _sum_runs(values: HostArray, starts: HostArray, dtype: DType) -> HostArray:
    """The sum of each run of values for an array of `dtype`, in a dtype in which it neither drifts nor wraps around."""
    if len(starts) == len(values):
        return values
    if values.dtype.kind == "f" or dtype.kind not in "iu":
        return np.add.reduceat(values, starts, axis=0, dtype=np.float64)
    if values.dtype.itemsize == 8:
        rough = np.add.reduceat(values, starts, axis=0, dtype=np.float64)
        check_integers_fit(rough * (1 - 2**-40), dtype)  # less its own rounding
    return np.add.reduceat(values, starts, axis=0, dtype=values.dtype if values.dtype.itemsize == 8 else INT64)


def _adopt_csr(
    values: HostArray, indices: HostArray, indptr: HostArray, shape: Shape, ctx: Context, dtype: DType
) -> Tensor:
    check_integers_fit(values, dtype)
    backend = backend_of(ctx)
    buffers = backend.from_host(values, dtype), backend.from_host(indices, INT64), backend.from_host(indptr, INT64)
    return adopt(Csr(*buffers, shape), ctx)


def _check_lengths(values: HostArray, shape: Shape, *indices: HostArray) -> None:
    if len(shape) != 2:
        raise InvalidArgument(f"a csr array has two axes, so its shape cannot be {shape}")
    if any(values.shape != own.shape for own in indices):
        raise InvalidArgument(
            f"data and indices must have one length, but have shapes {[a.shape for a in (values, *indices)]}"
        )


def from_coordinates(
    values: HostArray, rows: HostArray, columns: HostArray, shape: Shape, ctx: Context, dtype: DType
) -> Tensor:
    """A CSR array with `values` at (`rows`, `columns`), in any order. Repeats are summed."""
    _check_lengths(values, shape, rows, columns)
    check_range(rows, shape[0], "row")
    check_range(columns, shape[1], "column")
    fits = shape[0] * shape[1] < 2**63
    order = np.argsort(rows * shape[1] + columns, kind="stable") if fits else np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    starts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(columns, prepend=-1))
    indptr = np.searchsorted(rows[starts], np.arange(shape[0] + 1))
    return _adopt_csr(_sum_runs(values[order], starts, dtype), columns[starts], indptr, shape, ctx, dtype)


def from_compressed(
    values: HostArray,
    indices: HostArray,
    indptr: HostArray,
    shape: Shape,
    ctx: Context,
    dtype: DType,
    is_disposable: bool = False,
) -> Tensor:
    """A CSR array from its three buffers, checked. Unsorted columns are sorted and repeats summed.

    Disposable buffers, which must already suit `ctx` and `dtype`, may be kept rather than copied.
    """
    _check_lengths(values, shape, indices)
    if len(indptr) != shape[0] + 1:
        raise InvalidArgument(f"indptr must have {shape[0] + 1} elements for {shape[0]} rows, but has {len(indptr)}")
    counts = np.diff(indptr)
    if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise InvalidArgument(f"indptr must rise from 0 to the number of entries, {len(indices)}, but is {indptr}")
    check_range(indices, shape[1], "column")
    in_order = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=in_order[1:-1])
    in_order[indptr] = True
    if in_order.all():
        if is_disposable:
            return adopt(Csr(values, indices, indptr, shape), ctx)
        return _adopt_csr(values, indices, indptr, shape, ctx, dtype)
    return from_coordinates(values, np.repeat(np.arange(shape[0]), counts), indices, shape, ctx, dtype)


def from_rows(
    values: HostArray, rows: HostArray, shape: Shape, ctx: Context, dtype: DType, is_disposable: bool = False
) -> Tensor:
    """A row-sparse array, checked. Unsorted rows are sorted and repeats summed. See `from_compressed` for the flag."""
    if not shape or (values.shape != (len(rows), *shape[1:]) and (values.size or len(rows))):
        raise InvalidArgument(f"data of shape {values.shape} does not fit {len(rows)} indices and the shape {shape}")
    check_range(rows, shape[0], "row")
    values = values.reshape((len(rows), *shape[1:]))
    if (rows[1:] <= rows[:-1]).any():
        order = np.argsort(rows, kind="stable")
        starts = np.flatnonzero(np.diff(rows[order], prepend=-1))
        values, rows = _sum_runs(values[order], starts, dtype), rows[order][starts]
    elif is_disposable:
        return adopt(RowSparse(values, rows, shape), ctx)
    check_integers_fit(values, dtype)
    backend = backend_of(ctx)
    return adopt(RowSparse(backend.from_host(values, dtype), backend.from_host(rows, INT64), shape), ctx)


def from_scipy(matrix: Any, ctx: Context, dtype: DType | None = None) -> Tensor:
    """A CSR copy of a SciPy array or matrix in any format, which is left as it is."""
    dtype, shape = dtype or as_dtype(matrix.dtype), as_shape(matrix.shape)
    if len(shape) != 2:
        raise InvalidArgument(f"a csr array has two axes, but the SciPy array has shape {shape}")
    matrix = matrix if matrix.format in ("csr", "coo") else matrix.tocsr()
    if matrix.format == "coo":
        return from_coordinates(
            matrix.data, as_indices(matrix.row, "row"), as_indices(matrix.col, "col"), shape, ctx, dtype
        )
    count = matrix.indptr[-1]  # SciPy's buffers may have room to spare
    indices, indptr = as_indices(matrix.indices[:count], "indices"), as_indices(matrix.indptr, "indptr")
    return from_compressed(matrix.data[:count], indices, indptr, shape, ctx, dtype)
