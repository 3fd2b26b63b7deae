"""Random shapes and arrays. They draw from `numpy.random`, so seed that."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor import ndarray as nd
from nbtensor.core.arguments import DTypeLike, ShapeLike, as_choice, as_shape
from nbtensor.core.context import Context
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, STYPES
from nbtensor_ops.backend import HostArray

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def rand_shape_nd(num_dim: int, dim: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A random shape with `num_dim` sizes of at most `dim`."""
    return tuple(np.random.randint(not allow_zero_size, dim + 1, num_dim).tolist())


def rand_shape_2d(dim0: int = 10, dim1: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A random shape of at most `(dim0, dim1)`."""
    return rand_shape_nd(1, dim0, allow_zero_size) + rand_shape_nd(1, dim1, allow_zero_size)


def rand_shape_3d(dim0: int = 10, dim1: int = 10, dim2: int = 10, allow_zero_size: bool = False) -> tuple[int, ...]:
    """A random shape of at most `(dim0, dim1, dim2)`."""
    return rand_shape_2d(dim0, dim1, allow_zero_size) + rand_shape_nd(1, dim2, allow_zero_size)


def rand_ndarray(
    shape: ShapeLike,
    stype: str = DENSE,
    density: float | None = None,
    dtype: DTypeLike = None,
    *,
    ctx: Context | None = None,
) -> nd.NDArray:
    """Uniform numbers in [0, 1). A sparse array stores a share `density`, by default random, of entries or rows."""
    if as_choice(stype, "stype", STYPES) == DENSE:
        return nd.array(np.random.rand(*as_shape(shape)), ctx, dtype or np.float32)
    array: nd.NDArray = rand_sparse_ndarray(shape, stype, density, dtype, ctx=ctx)[0]
    return array


def _doubling_rows(rows: int, columns: int, count: int) -> tuple[HostArray, HostArray]:
    """The places of `count` entries. Every row has one, and from the top they have 2, 4, 8, ... while entries last."""
    if count < 2 * rows:
        raise InvalidArgument(f"a power law on {rows} rows needs {2 * rows} entries, but the density gives {count}")
    lengths, spare = np.ones(rows, np.int64), count - rows
    for row in range(rows):
        lengths[row] += (more := min(spare, min(2 << min(row, 62), columns) - 1))
        spare -= more
    if spare:
        raise InvalidArgument(f"a power law on the shape {rows, columns} has room for {count - spare} entries at most")
    return np.repeat(np.arange(rows), lengths), np.arange(count) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def rand_sparse_ndarray(
    shape: ShapeLike,
    stype: str,
    density: float | None = None,
    dtype: DTypeLike = None,
    distribution: str | None = None,
    data_init: float | None = None,
    rsp_indices: ArrayLike | None = None,
    modifier_func: Callable[[Any], Any] | None = None,
    shuffle_csr_indices: bool = False,
    ctx: Context | None = None,
) -> tuple[Any, tuple[Any, ...]]:
    """A sparse array and its parts: `(indptr, indices, data)` for CSR, and `(data, indices)` in NumPy for row_sparse.

    It stores a share `density`, by default random, of its entries or rows, or else the rows `rsp_indices`. For CSR
    the `distribution` may be "powerlaw". Each value is `data_init` or uniform in [0, 1), put through `modifier_func`.
    """
    shape, dtype, is_csr = as_shape(shape), dtype or np.float32, as_choice(stype, "stype", (CSR, ROW_SPARSE)) == CSR
    as_choice(distribution or "uniform", "distribution", ("uniform", "powerlaw") if is_csr else ("uniform",))
    if shuffle_csr_indices:
        raise InvalidArgument("shuffle_csr_indices cannot be honoured, since a CSR array always has sorted indices")
    if len(shape) != 2 if is_csr else not shape:
        raise InvalidArgument(f"a {stype} array cannot have the shape {shape}")
    if is_csr and rsp_indices is not None:
        raise InvalidArgument("rsp_indices is only for row_sparse arrays")
    density = np.random.rand() if density is None else density
    if not 0 <= density <= 1:
        raise InvalidArgument(f"density must be from 0 to 1, not {density}")
    slots = shape[0] * shape[1] if is_csr else shape[0]
    if distribution == "powerlaw":
        rows, columns = _doubling_rows(shape[0], shape[1], int(density * slots))
    elif rsp_indices is not None:
        rows = np.asarray(rsp_indices)
    else:
        rows = np.random.default_rng(np.random.randint(2**31)).choice(slots, round(density * slots), replace=False)
        if is_csr:
            rows, columns = np.divmod(rows, shape[1] or 1)
    size = (len(rows), *shape[1:]) if not is_csr else (len(rows),)
    values = np.random.rand(*size) if data_init is None else np.full(size, data_init)
    if modifier_func is not None:
        values = np.vectorize(modifier_func, otypes=[np.float64])(values)
    if is_csr:
        matrix = nd.sparse.csr_matrix((values, (rows, columns)), shape, ctx, dtype)
        return matrix, (matrix.indptr, matrix.indices, matrix.data)
    array = nd.sparse.row_sparse_array((values, rows), shape, ctx, dtype)
    return array, (array.data.asnumpy(), array.indices.asnumpy())
