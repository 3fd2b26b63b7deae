"""The CSR and row-sparse arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor.core.arguments import FLOAT16
from nbtensor.core.array import ARRAY_CLASSES, Hollow, adopt
from nbtensor.core.context import Context, backend_of
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.modes import READS_VALUES, local, refuse_in_step, refuse_tracing
from nbtensor.core.spec import CSR, ROW_SPARSE
from nbtensor.core.storage import Csr, Sparse
from nbtensor.engine.tape import record_with
from nbtensor.ndarray.canonical import from_compressed, from_rows
from nbtensor.ndarray.dense_array import NDArray
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.rows import retain
from nbtensor_ops.backend import Buffer, HostArray


def _on_pattern(values: NDArray, pattern: Sparse, ctx: Context) -> NDArray:
    """The sparse array that has `values` in place of those of `pattern`. It undoes `data`."""
    backend = backend_of(ctx)
    result = adopt(pattern.with_values(backend.copy(densely(values)._data)), ctx)
    if local.mode.recording:
        places = [pattern.entry_rows(backend), pattern.indices] if isinstance(pattern, Csr) else [pattern.indices]
        record_with(lambda grad: [grad[tuple([adopt(ids, ctx) for ids in places])]], [values], result)
    return result


class BaseSparseNDArray(NDArray):
    """What sparse arrays share. Their indices are always sorted, unique and in range."""

    __slots__ = ()

    def _stored(self) -> Any:
        """The buffers as they are now. No trace knows their sizes, so a block that asks for them runs without one."""
        refuse_in_step(READS_VALUES)
        if isinstance(self, Hollow):
            refuse_tracing("reading the parts of a sparse array")
        return self._data.snapshot()

    def _copy_of(self, buffer: Buffer) -> NDArray:
        return adopt(backend_of(self.ctx).copy(buffer), self.ctx)

    def _on_host(self, *buffers: Buffer) -> list[HostArray]:
        return [backend_of(self.ctx).to_host(buffer) for buffer in buffers]

    @property
    def data(self) -> NDArray:
        """A copy of the stored values, which passes gradients back to this array."""
        stored, ctx = self._stored(), self.ctx
        values = self._copy_of(stored.values)
        if local.mode.recording:
            record_with(lambda grad: [_on_pattern(grad, stored, ctx)], [self], values)
        return values

    @property
    def indices(self) -> NDArray:
        """An int64 copy of the column of each entry (CSR), or of the stored rows (row-sparse)."""
        return self._copy_of(self._stored().indices)

    def check_format(self, full_check: bool = True) -> None:
        """Raise if the indices are not canonical, as only a write to memory shared with SciPy could make them."""
        rebuild, arguments = self.__reduce__()
        if full_check and not np.array_equal(rebuild(*arguments).indices.asnumpy(), arguments[1]):
            raise InvalidArgument("the indices are not sorted and unique")

    def __repr__(self) -> str:
        if isinstance(self, Hollow):
            return super().__repr__()
        return f"\n<{self._label()}, {len(self._data.indices)} stored {'entries' if self.stype == CSR else 'rows'}>"


class CSRNDArray(BaseSparseNDArray):
    """A matrix in compressed sparse row form. Make one with `nd.sparse.csr_matrix` or `tostype("csr")`."""

    __slots__ = ()

    @property
    def indptr(self) -> NDArray:
        """An int64 copy of where each row's entries start, followed by their number."""
        return self._copy_of(self._stored().indptr)

    def asscipy(self, copy: bool = True) -> Any:
        """This matrix as a `scipy.sparse.csr_matrix`. SciPy has no float16, so that becomes float32.

        Without `copy` they share their buffers. The indices are then read-only, and autograd
        cannot tell if the values are written through SciPy.
        """
        refuse_in_step(READS_VALUES)
        if not copy and (self.dtype == FLOAT16 or not isinstance(self._data.values, np.ndarray)):
            raise InvalidArgument(f"SciPy cannot share the memory of a {self._spec.dtype} matrix on {self.ctx}")
        matrix = self._data.snapshot().as_scipy(backend_of(self.ctx), "csr_matrix")
        return matrix.copy() if copy else matrix

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._on_host(self._data.values, self._data.indices, self._data.indptr)
        return from_compressed, (*parts, self.shape, self.ctx, self._spec.dtype)


class RowSparseNDArray(BaseSparseNDArray):
    """An array that stores only some of its rows. Make one with `nd.sparse.row_sparse_array` or `tostype`."""

    __slots__ = ()

    retain = retain

    def asscipy(self) -> Any:
        """This matrix as a new `scipy.sparse.csr_matrix`."""
        return self.tostype(CSR).asscipy()

    def __reduce__(self) -> tuple[Any, ...]:
        return from_rows, (
            *self._on_host(self._data.values, self._data.indices),
            self.shape,
            self.ctx,
            self._spec.dtype,
        )


ARRAY_CLASSES.update({CSR: CSRNDArray, ROW_SPARSE: RowSparseNDArray})
