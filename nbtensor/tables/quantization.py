"""Turning a table of floats into int8 codes, a block of rows at a time."""

import numpy as np

from nbtensor.core.arguments import FLOAT32, FLOAT64, is_float
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import backend_of
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.storage import as_dense
from nbtensor.ndarray.streamed import row_spans, source_of
from nbtensor.operators.lookup.quantized import INT8
from nbtensor_ops.backend import HostArray
from nbtensor_ops.cpu.lookup.quantized import LARGEST_CODE


def _encoded(rows: HostArray, first: int) -> tuple[HostArray, HostArray]:
    with np.errstate(over="ignore"):
        shares = rows.astype(FLOAT32)
    peaks = np.maximum(shares.max(1), -shares.min(1))
    if (bad := np.flatnonzero(~np.isfinite(peaks))).size:
        beyond = ", or a number beyond the range of float32" if rows.dtype == FLOAT64 else ""
        raise InvalidArgument(f"cannot quantize the table: row {first + bad[0]} holds NaN or an infinity{beyond}")
    shares /= np.where(peaks > 0, peaks, 1)[:, None]
    shares *= LARGEST_CODE
    return np.rint(shares, out=shares).astype(INT8), np.abs(peaks)


def quantized(table: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes of a matrix and the float32 peak of each row, on its context."""
    if not is_float(table._spec.dtype):
        raise InvalidArgument(f"only a table of floats can be quantized, not one of {table._spec.dtype}")
    backend, source = backend_of(table.ctx), source_of(table)
    values = as_dense(backend, table._data) if source is None else None
    codes, peaks = backend.empty(table.shape, INT8), backend.empty(table.shape[:1], FLOAT32)
    for start, stop in row_spans(table.shape):
        rows = backend.to_host(values[start:stop]) if values is not None else source.block(start, stop)  # type: ignore[union-attr]
        for whole, part in zip((codes, peaks), _encoded(rows, start), strict=True):
            backend.assign(whole[start:stop], backend.from_host(part, part.dtype))
    return adopt(codes, table.ctx), adopt(peaks, table.ctx)
