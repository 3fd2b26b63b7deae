"""How a parameter holds its values: in its own storage type, with every row stored, and only once."""

from typing import Any

from nbtensor.core import storage
from nbtensor.core.alignment import add_into
from nbtensor.core.arguments import DType
from nbtensor.core.array import Tensor, adopt
from nbtensor.core.context import Context, backend_of
from nbtensor.core.spec import DENSE, ROW_SPARSE, spec_of
from nbtensor.core.writes import overwrite, refilling
from nbtensor.ndarray.file_rows import file_source_of, source_to_read_now
from nbtensor.ndarray.streamed import fixed_table


def placed_as(value: Tensor, dtype: DType, ctx: Context) -> Tensor:
    """`value` itself if it has `dtype` and is on `ctx`, else a new array that is. One in a file is read into that."""
    source = source_to_read_now(value)
    if source is None:
        return value.astype(dtype, copy=False).as_in_context(ctx)
    return adopt(source.storage(spec_of(value.shape, dtype, DENSE, ctx)), ctx)


def stored_as(value: Tensor, stype: str, is_disposable: bool) -> Tensor:
    """`value` in a parameter's storage type, without history, and unless it is disposable in memory of its own."""
    if stype == ROW_SPARSE and (table := fixed_table(value)) is not None:
        return table
    backend, data = backend_of(value.ctx), value._data
    if stype not in (DENSE, ROW_SPARSE):
        return adopt(storage.convert(backend, data, stype), value.ctx)
    dense = storage.as_dense(backend, data)
    if not is_disposable and dense is storage.values_of(data):
        dense = backend.copy(dense)
    if stype == ROW_SPARSE:
        return adopt(storage.RowSparse(dense, backend.arange(value.shape[0]), value.shape), value.ctx)
    return adopt(dense, value.ctx)


def write_values(target: Tensor, value: Tensor) -> None:
    """`target[:] = value`, from any dtype and context, keeping every row stored and making no second copy."""
    backend, held = backend_of(target.ctx), target._data
    source = file_source_of(value) if target.stype in (DENSE, ROW_SPARSE) else None
    data: Any = placed_as(value, target._spec.dtype, target.ctx)._data if source is None else None
    if target.stype not in (DENSE, ROW_SPARSE):
        overwrite(target, storage.convert(backend, data, target.stype), True)
        return
    if data is held:
        return
    with refilling(target) as values:
        if source is not None:
            source.write_to(values, target.ctx)
        elif value.stype == DENSE or (value.stype == ROW_SPARSE and data.is_full):
            backend.assign(values, storage.values_of(data))
        else:
            backend.fill(values, 0)
            add_into(backend, values, data)
