"""The check of ids with offsets as an operator of its own, which is done once for all that reads those bags."""

from typing import Any

from nbtensor.core.arguments import INT64, DType, Shape
from nbtensor.core.op import kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.engine.lowering.lookups import _ID_DTYPES, _IDS_PER_TASK
from nbtensor.engine.lowering.rules import Lowering, lowering_of
from nbtensor.operators.lookup.bags import _OnBags
from nbtensor.operators.lookup.ids import first_ambiguous
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu.lookup import bags, indexing
from nbtensor_ops.recording import Place, Recording


class CheckedBags(_OnBags):
    """The position of each id, which is -1 for padding, and the `indptr` of the bags."""

    name = "_checked_bags"
    follows_pooling = False

    def output_names(self) -> tuple[str, ...]:
        return "positions", "indptr"

    def infer_shape(self, ids: Spec, offsets: Spec) -> list[Shape]:
        return [ids.shape, (offsets.size + 1,)]

    def infer_dtype(self, *inputs: DType) -> list[DType]:
        return [INT64, INT64]

    @kernel()
    def checked(self, plan: Plan, ids: Buffer, offsets: Buffer) -> list[Buffer]:
        indptr, rows, kept = self._bags(plan, ids, offsets)
        if kept is None:
            return [rows, indptr]
        positions = plan.backend.full(ids.shape, INT64, -1)
        plan.backend.put_rows(positions, kept, rows)
        return [positions, self._indptr(plan, offsets, len(ids))]


def bag_limits(op: CheckedBags, plan: Plan) -> tuple[int, int] | None:
    """The `checked_limit` of the ids, and that of the offsets."""
    if any(spec.dtype not in _ID_DTYPES or not spec.size for spec in plan.inputs) or abs(op.padding or 0) >= 2**63:
        return None
    ids, offsets = plan.inputs
    return min(op.table_shape[0], first_ambiguous(ids.dtype)), min(ids.size + 1, first_ambiguous(offsets.dtype))


@lowering_of.register
def _lower_check(op: CheckedBags, plan: Plan) -> Lowering | None:
    if (limits := bag_limits(op, plan)) is None:
        return None

    def lower(recording: Recording, outputs: list[Place], ids: Place, offsets: Place) -> None:
        limit, count = limits[0], ids.size
        check = bags.resolve_offsets[offsets.dtype]
        recording.launch(check, offsets.size, 0, offsets, limits[1], count, outputs[1], may_fail=True)
        arguments: tuple[Any, Any] = limit, indexing.ID_MODES.index("raise")
        if op.padding is None:
            check = indexing._resolve_ids[ids.dtype, ids.dtype.kind == "f"]
        else:
            check, arguments = bags.resolve_padded_ids[ids.dtype], (op.padding, limit)
        recording.launch(check, count, _IDS_PER_TASK, ids, *arguments, outputs[0], may_fail=True)

    return lower
