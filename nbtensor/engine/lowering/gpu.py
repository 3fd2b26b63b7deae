"""How to record calls on a GPU. Each check refuses exactly the ids that its operator does, which then says why."""

import functools
from typing import Any

from nbtensor.core.context import Context, device_of
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.engine.lowering.bags import CheckedBags, bag_limits
from nbtensor.engine.lowering.lookups import _ID_DTYPES, Positions, Rows, checked_limit
from nbtensor.engine.lowering.rules import Lowered, Lowering
from nbtensor.operators.lookup.fields import FieldRows, starts_of
from nbtensor.operators.lookup.ids import first_ambiguous
from nbtensor.operators.lookup.padded import RowsAtSlots, _Slots
from nbtensor.operators.lookup.rows import _CountEntries
from nbtensor_ops.cuda.generated import ids, pooling, regions, updates
from nbtensor_ops.cuda.generated.recording import DeviceRecording
from nbtensor_ops.recording import Place


@functools.singledispatch
def _lowering_of(op: Op, plan: Plan) -> Lowering | None:
    return op.lowering if isinstance(op, Lowered) else None


@_lowering_of.register
def _lower_positions(op: Positions, plan: Plan) -> Lowering | None:
    if not (limit := checked_limit(op, plan)):  # an empty table has no harmless position for a bad id
        return None
    return lambda recording, outputs, x: ids.check_ids(recording, x, limit, op.mode, *outputs)


@_lowering_of.register
def _lower_slots(op: _Slots, plan: Plan) -> Lowering | None:
    """A float that is not whole may name the padding's row, so only the operator can tell those."""
    dtype = plan.inputs[0].dtype
    if dtype not in _ID_DTYPES or dtype.kind == "f" or not op.limit:
        return None
    return lambda recording, outputs, x: ids.check_padded_ids(recording, x, op.limit, op.padding, *outputs)


@_lowering_of.register
def _lower_fields(op: FieldRows, plan: Plan) -> Lowering | None:
    if (dtype := plan.inputs[0].dtype) not in _ID_DTYPES or not all(op.sizes):
        return None
    limits = [min(size, first_ambiguous(dtype)) for size in op.sizes]
    return lambda recording, outputs, x: ids.check_fields(recording, x, limits, starts_of(op.sizes)[:-1], *outputs)


@_lowering_of.register
def _lower_bags(op: CheckedBags, plan: Plan) -> Lowering | None:
    if (limits := bag_limits(op, plan)) is None or not limits[0]:
        return None

    def lower(recording: DeviceRecording, outputs: list[Place], x: Place, offsets: Place) -> None:
        ids.check_offsets(recording, offsets, limits[1], x.size, outputs[1])
        if op.padding is None:
            ids.check_ids(recording, x, limits[0], "raise", outputs[0])
        else:
            ids.check_padded_ids(recording, x, limits[0], op.padding, outputs[0])

    return lower


@_lowering_of.register
def _lower_rows(op: Rows | RowsAtSlots, plan: Plan) -> Lowering:
    return lambda recording, outputs, table, positions: ids.gather_rows(recording, table, positions, *outputs)


@_lowering_of.register
def _lower_row_sizes(op: _CountEntries, plan: Plan) -> Lowering | None:
    if op.axis not in (1, -1):
        return None
    return lambda recording, outputs, x: ids.record_sizes(recording, x.indptr, None, *outputs)


def machine_parts(ctx: Context) -> tuple[Any, ...]:
    """The fields of the `Machine` of a GPU."""
    return (
        functools.partial(DeviceRecording, device_of(ctx)),
        _lowering_of,
        regions.record_region,
        pooling.record_poolings,
        ids.record_sizes,
        updates.record_row_updates,
        updates.record_stored,
    )
