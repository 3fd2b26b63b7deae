"""What lowering needs from a kind of device. The passes are the same for all, and only the kernels differ."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor.core.arguments import FLOAT16, FLOAT32, INT64, DType
from nbtensor.core.context import Context
from nbtensor.core.graph import Entry
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.engine.lowering.calls import Call
from nbtensor.engine.lowering.mapped_products import generate_mapped_products
from nbtensor.engine.lowering.rules import Lowering, lowering_of
from nbtensor_ops.codegen.entries import Entries
from nbtensor_ops.codegen.pooling import Pooling, record_poolings
from nbtensor_ops.codegen.regions import record_region
from nbtensor_ops.codegen.row_steps import RowUpdate
from nbtensor_ops.codegen.row_updates import record_row_updates, record_stored
from nbtensor_ops.codegen.statements import Statement, Store
from nbtensor_ops.cpu.lookup.bags import count_ids
from nbtensor_ops.cpu.lookup.grouping import NO_IDS
from nbtensor_ops.cpu.movement.conversion import convert_into
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.recording import Place, Recording


class Machine(NamedTuple):
    """`recording` makes a new one, which the functions that record take first.

    `with_own_kernels` is the pass for the calls that only this kind of device generates a kernel for.
    """

    recording: Callable[[], Recording]
    lowering_of: Callable[[Op, Plan], Lowering | None]
    with_own_kernels: Callable[[Sequence[Call], Collection[Entry]], list[Call]]
    record_region: Callable[[Any, Sequence[Statement], Collection[int], Mapping[Store, Place], DType], None]
    record_poolings: Callable[[Any, Entries, Sequence[Pooling]], None]
    record_sizes: Callable[[Any, Place, Place | None, Place], None]
    record_row_updates: Callable[[Any, Sequence[RowUpdate]], None]
    record_stored: Callable[[Any, RowUpdate, Place, Place | None], None]


def _pool_in_float32(recording: Recording, entries: Entries, poolings: Sequence[Pooling]) -> None:
    outputs = [pooling.out for pooling in poolings]
    sums = [recording.temporary(out.shape, FLOAT32) if out.dtype == FLOAT16 else out for out in outputs]
    record_poolings(recording, entries, [x._replace(out=wide) for x, wide in zip(poolings, sums, strict=True)])
    for out, wide in zip(outputs, sums, strict=True):
        if wide is not out:
            convert_into(recording, out, wide)
            recording.release(wide)


def _record_sizes(recording: Recording, indptr: Place, padded: Place | None, out: Place) -> None:
    recording.launch(count_ids[INT64], out.size, grain_for(16), indptr, padded or NO_IDS, out)


_CPU = Machine(
    Recording,
    lowering_of,
    generate_mapped_products,
    lambda recording, statements, counts, *rest: record_region(recording, statements, max(counts), *rest),
    _pool_in_float32,
    _record_sizes,
    record_row_updates,
    record_stored,
)


@functools.cache
def machine_of(ctx: Context) -> Machine:
    """That of the device behind `ctx`."""
    if ctx.device_type != "gpu":
        return _CPU
    from nbtensor.engine.lowering import gpu  # a CPU program never loads the CUDA kernels

    return Machine(*gpu.machine_parts(ctx))
