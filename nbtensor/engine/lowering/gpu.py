"""How to record calls on a GPU. Each check refuses exactly the ids that its operator does, which then says why."""

import functools
from collections.abc import Sequence
from typing import Any

from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64
from nbtensor.core.context import Context, device_of
from nbtensor.core.op import Op
from nbtensor.core.plan import Plan
from nbtensor.core.spec import CSR, DENSE
from nbtensor.core.storage import Csr
from nbtensor.engine.lowering.bags import CheckedBags, bag_limits
from nbtensor.engine.lowering.calls import Call, Replay, joined
from nbtensor.engine.lowering.lookups import _ID_DTYPES, Positions, Rows, checked_limit
from nbtensor.engine.lowering.rules import Lowered, Lowering, csr_input
from nbtensor.operators.elementwise.casting import _Cast
from nbtensor.operators.lookup.fields import FieldRows, _FieldBags, starts_of
from nbtensor.operators.lookup.ids import first_ambiguous
from nbtensor.operators.lookup.padded import RowsAtSlots, _Slots
from nbtensor.operators.lookup.rows import _CountEntries
from nbtensor_ops.cuda.generated import fields, ids, movement, pooling, regions, updates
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
    return lambda recording, outputs, table, positions: movement.gather_rows(recording, table, positions, *outputs)


@_lowering_of.register
def _lower_row_sizes(op: _CountEntries, plan: Plan) -> Lowering | None:
    if op.axis not in (1, -1):
        return None
    return lambda recording, outputs, x: ids.record_sizes(recording, x.indptr, None, *outputs)


@_lowering_of.register
def _lower_cast(op: _Cast, plan: Plan) -> Lowering | None:
    if plan.inputs[0].stype != DENSE or plan.dtype not in (FLOAT16, FLOAT32, FLOAT64):
        return None
    return lambda recording, outputs, x: movement.convert(recording, x, *outputs)


def _joining_fields(call: Call) -> Call:
    """The matrices of a collection's fields are joined by a replay of their own, since no other gives a CSR matrix."""
    op, plan = call.op, call.plan
    if type(op) is not _FieldBags or plan.spec.stype != CSR or plan.is_fallback or len(op.sizes) > fields.MOST_FIELDS:
        return call
    recording = DeviceRecording(device_of(plan.spec.ctx))
    matrices = [csr_input(recording, at, spec) for at, spec in enumerate(plan.inputs)]
    fields.record_joined(recording, matrices, starts_of(op.sizes)[:-1])
    launches, replay = tuple((name, (op.name,)) for name in recording.kernel_names), recording.finish()

    def run(*bags: Csr) -> tuple[Csr]:
        values, indices, indptr = replay(*bags)
        return (Csr(values, indices, indptr, plan.shape),)

    vars(run)["latest_launches"] = replay.latest_launches
    call = joined(Replay(launches=launches), call.inputs, call.outputs, call.label)
    call.plan.run, call.plan.kernel_name = run, "native"
    return call


def _with_own_kernels(calls: Sequence[Call], full_tables: object) -> list[Call]:
    return [*map(_joining_fields, calls)]


def machine_parts(ctx: Context) -> tuple[Any, ...]:
    """The fields of the `Machine` of a GPU."""
    return (
        functools.partial(DeviceRecording, device_of(ctx)),
        _lowering_of,
        _with_own_kernels,
        regions.record_region,
        pooling.record_poolings,
        ids.record_sizes,
        updates.record_row_updates,
        updates.record_stored,
    )
