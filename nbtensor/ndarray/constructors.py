"""Making arrays from data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import DTYPES, DType, DTypeLike, Shape, ShapeLike, as_dtype, as_shape
from nbtensor.core.array import wrap
from nbtensor.core.context import Context, as_context, backend_of, synchronize_all
from nbtensor.core.errors import InvalidArgument, WrongType
from nbtensor.core.modes import local
from nbtensor.core.spec import CSR, DENSE, ROW_SPARSE, Spec, spec_of
from nbtensor.engine.tape import record_with
from nbtensor.ndarray.canonical import as_indices, from_compressed, from_coordinates, from_rows, from_scipy, is_scipy
from nbtensor.ndarray.conversion import as_host, default_dtype, from_numpy, is_pandas, like, numbers_for
from nbtensor.ndarray.dense_array import NDArray
from nbtensor.ndarray.sparse_arrays import CSRNDArray, RowSparseNDArray
from nbtensor.operators.shape import creation
from nbtensor.operators.shape.joining import concat
from nbtensor_ops.backend import HostArray

# The types of `dtype` arguments that can be hashed.
_DTYPE_NAMES = {type(None), str, type, *map(type, DTYPES)}


@functools.lru_cache(4096)
def _dense_route(shape: Shape, dtype: DTypeLike, ctx: Context) -> tuple[Spec, Callable[[HostArray, DType], Any]]:
    """The spec of a new array, and what copies numbers into one. Finding them takes longer than a small copy."""
    return spec_of(shape, as_dtype(dtype), DENSE, ctx), backend_of(ctx).from_host


def array(source_array: Any, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    """A copy of nested lists, a NumPy or pandas object, an NDArray or a SciPy matrix, which gives CSR.

    As in MXNet the dtype defaults to float32, except that NDArrays and SciPy matrices keep theirs.
    A warning says so if that default rounds an integer. A copy of an NDArray passes gradients, as `copy` does.
    """
    ctx = as_context(ctx)
    if type(source_array) is np.ndarray and (shape := source_array.shape) and type(dtype) in _DTYPE_NAMES:
        spec, from_host = _dense_route(shape, dtype, ctx)
        if source_array.dtype is spec.dtype:
            return wrap(from_host(source_array, spec.dtype), spec)
    if isinstance(source_array, NDArray):
        return source_array.astype(dtype or source_array.dtype).as_in_context(ctx)
    if is_scipy(source_array):
        return from_scipy(source_array, ctx, None if dtype is None else as_dtype(dtype))
    values = np.atleast_1d(numbers_for(source_array, None if dtype is None else as_dtype(dtype)))
    return from_numpy(values, ctx, default_dtype(values) if dtype is None else as_dtype(dtype))


def empty(shape: ShapeLike, ctx: Context | None = None, dtype: DTypeLike = None, stype: str | None = None) -> NDArray:
    """An array whose values are yet to be written. They start as zeros."""
    return creation.zeros(shape, ctx, dtype, stype)


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> NDArray:
    """Join a list of arrays along `axis`. Without `always_copy`, a list of one gives that array itself."""
    return arrays[0] if len(arrays) == 1 and not always_copy else concat(*arrays, dim=axis)


def waitall() -> None:
    """Return once every operator has finished, which on the CPU they always have."""
    synchronize_all()


def _values(source: Any, dtype: DTypeLike) -> tuple[HostArray, DType]:
    """The numbers in `source` and the dtype to keep them in: its own if it has one, else float32."""
    values = numbers_for(source, None if dtype is None else as_dtype(dtype), "data")
    if dtype is None:
        dtype = values.dtype.newbyteorder("=") if hasattr(source, "dtype") else default_dtype(values)
    return values, as_dtype(dtype)


def _shape_or(shape: ShapeLike | None, *inferred: Any) -> Shape:
    if shape is not None:
        return as_shape(shape)
    if any(isinstance(part, np.ndarray) and not part.size for part in inferred):
        raise InvalidArgument("cannot infer the shape of a sparse array with no indices; pass shape")
    return as_shape([max(int(part.max()) + 1, 0) if isinstance(part, np.ndarray) else part for part in inferred])


def _converted(source: Any, stype: str, shape: ShapeLike | None, ctx: Context, dtype: DTypeLike) -> Any:
    """A sparse array from a shape, or from anything that `array` takes."""
    if isinstance(source, tuple):
        result = creation.zeros(source, ctx, dtype, stype)
    else:
        source = as_host(source) if is_pandas(source) else source  # its own dtype may be none of NumPy's
        result = array(source, ctx, dtype or getattr(source, "dtype", None))
    if shape is not None and as_shape(shape) != result.shape:
        raise InvalidArgument(f"shape is {shape}, but the source has shape {result.shape}")
    return result if result.stype == stype else result.tostype(stype)


def _made_from(data: Any, result: NDArray, places: Callable[[], tuple[HostArray, ...]]) -> Any:
    """`result`, which passes its gradient on to a recorded `data`, whose values went to `result[places()]`."""
    if isinstance(data, NDArray) and local.mode.recording and data._entry:
        key = tuple([from_numpy(ids, result.ctx) for ids in places()])
        record_with(lambda grad: [like(data, grad[key])], [data], result)
    return result


def csr_matrix(
    arg1: Any, shape: ShapeLike | None = None, ctx: Context | None = None, dtype: DTypeLike = None, copy: bool = True
) -> CSRNDArray:
    """A CSR matrix from `(data, indices, indptr)`, `(data, (row, col))`, a SciPy matrix, a dense array or a shape.

    Indices are checked; unsorted ones are sorted and repeats summed. NumPy data keeps its dtype.
    Without `copy`, the values of a canonical SciPy CSR matrix are shared with it, and autograd
    cannot tell if they are written through SciPy.
    """
    ctx = as_context(ctx)
    if not copy:
        return _sharing_values(arg1, csr_matrix(arg1, shape, ctx, dtype))
    if isinstance(arg1, tuple) and len(arg1) == 3:
        (values, dtype), indices, indptr = (
            _values(arg1[0], dtype),
            as_indices(arg1[1], "indices"),
            as_indices(arg1[2], "indptr"),
        )
        matrix = from_compressed(
            values, indices, indptr, _shape_or(shape, max(len(indptr) - 1, 0), indices), ctx, dtype
        )
        return _made_from(arg1[0], matrix, lambda: (np.repeat(np.arange(len(indptr) - 1), np.diff(indptr)), indices))
    if (
        isinstance(arg1, tuple)
        and len(arg1) == 2
        and isinstance(arg1[1], tuple | list | np.ndarray)
        and len(arg1[1]) == 2
    ):
        (values, dtype), rows, columns = (
            _values(arg1[0], dtype),
            as_indices(arg1[1][0], "row"),
            as_indices(arg1[1][1], "col"),
        )
        matrix = from_coordinates(values, rows, columns, _shape_or(shape, rows, columns), ctx, dtype)
        return _made_from(arg1[0], matrix, lambda: (rows, columns))
    return _converted(arg1, CSR, shape, ctx, dtype)


def _sharing_values(source: Any, matrix: CSRNDArray) -> CSRNDArray:
    data = matrix._data
    if not (
        is_scipy(source)
        and source.format == "csr"
        and isinstance(data.values, np.ndarray)
        and source.data.dtype == matrix.dtype
        and source.data.flags.carray
        and np.array_equal(source.indices[: source.nnz], data.indices)
    ):
        raise InvalidArgument(
            "copy=False needs a SciPy CSR matrix with sorted, unique indices, kept in its dtype on the CPU"
        )
    data.values = source.data[: source.nnz]
    return matrix


def row_sparse_array(
    arg1: Any, shape: ShapeLike | None = None, ctx: Context | None = None, dtype: DTypeLike = None
) -> RowSparseNDArray:
    """A row-sparse array from `(data, indices)`, another array or a shape.

    Indices are checked; unsorted ones are sorted and repeats summed. NumPy data keeps its dtype.
    """
    ctx = as_context(ctx)
    if isinstance(arg1, tuple) and len(arg1) == 2 and not isinstance(arg1[0], int | np.integer):
        (values, dtype), rows = _values(arg1[0], dtype), as_indices(arg1[1], "indices")
        table = from_rows(values, rows, _shape_or(shape, rows, *values.shape[1:]), ctx, dtype)
        return _made_from(arg1[0], table, lambda: (rows,))
    return _converted(arg1, ROW_SPARSE, shape, ctx, dtype)


def sparse_array(source_array: Any, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    """A copy of a sparse NDArray, or of a SciPy matrix in any format."""
    if not is_scipy(source_array) and getattr(source_array, "stype", DENSE) == DENSE:
        raise WrongType(f"expected a sparse NDArray or a SciPy matrix, not {type(source_array).__name__}; use tostype")
    return array(source_array, ctx, dtype)


def sparse_zeros(stype: str, shape: ShapeLike, ctx: Context | None = None, dtype: DTypeLike = None) -> NDArray:
    """An array of the storage type `stype` that stores nothing."""
    return creation.zeros(shape, ctx, dtype, stype)
