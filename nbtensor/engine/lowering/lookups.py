"""Splitting each lookup into a check of its ids, which may fail and is done once, and a read of rows, which cannot."""

import collections
import math
from collections.abc import Collection, Sequence

import numpy as np

from nbtensor.core.arguments import FLOAT16, FLOAT32, FLOAT64, INT64, DType, Shape
from nbtensor.core.graph import Entry
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan, traced_plan
from nbtensor.core.spec import CSR, DENSE, Spec
from nbtensor.core.storage import to_dense
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.lowering.calls import Call, new_entry
from nbtensor.engine.lowering.rules import Lowering, lowering_of
from nbtensor.operators.elementwise.casting import _Cast
from nbtensor.operators.linalg.dot import Dot
from nbtensor.operators.lookup.ids import first_ambiguous, positions_of
from nbtensor.operators.lookup.padded import FindsRows, RowsAtSlots
from nbtensor.operators.lookup.rows import Embedding, GatherRows
from nbtensor.operators.lookup.take import Take
from nbtensor_ops.backend import Buffer
from nbtensor_ops.cpu.lookup import indexing
from nbtensor_ops.cpu.movement.runs import as_words
from nbtensor_ops.dtypes import working_dtype
from nbtensor_ops.kernel import grain_for
from nbtensor_ops.recording import Place, Recording

_ID_DTYPES = (INT64, np.dtype("int32"), FLOAT32, FLOAT64)
_IDS_PER_TASK = 32768


class Positions(Op):
    """`positions_of` as an operator. A jit Program merges those with equal ids, limits and modes."""

    name = "_positions"
    limit: int
    mode: str
    caller: str

    def infer_shape(self, ids: Spec) -> Shape:
        return ids.shape

    def infer_dtype(self, ids: DType) -> DType:
        return INT64

    @kernel()
    def checked(self, plan: Plan, ids: Buffer) -> Buffer:
        return positions_of(plan.backend, ids, self.limit, self.mode, self.caller)


def checked_limit(op: Positions, plan: Plan) -> int | None:
    """The limit with which a kernel also refuses floats that may have been rounded, or None if no kernel can check."""
    dtype, limit = plan.inputs[0].dtype, op.limit
    exact = first_ambiguous(dtype)
    may_be_rounded = dtype.kind == "f" and (op.mode == "wrap" or limit > exact)
    if dtype not in _ID_DTYPES or (may_be_rounded and op.mode not in ("raise", "padded")):
        return None
    return int(min(limit, exact))


@lowering_of.register
def _lower_positions(op: Positions, plan: Plan) -> Lowering | None:
    if (limit := checked_limit(op, plan)) is None:
        return None
    dtype, arguments = plan.inputs[0].dtype, (limit, indexing.ID_MODES.index(op.mode))

    def lower(recording: Recording, outputs: list[Place], ids: Place) -> None:
        resolve = indexing._resolve_ids[dtype, dtype.kind == "f"]
        recording.launch(resolve, ids.size, _IDS_PER_TASK, ids, *arguments, outputs[0], may_fail=True)

    return lower


class Rows(Op):
    """The rows of a dense table at `Positions`."""

    name = "_rows"
    bfloat16_inputs = (0,)

    def infer_shape(self, table: Spec, positions: Spec) -> Shape:
        return positions.shape + table.shape[1:]

    def infer_dtype(self, table: DType, positions: DType) -> DType:
        return working_dtype(table)

    def gives_mask(self, table: Spec, positions: Spec) -> bool:
        return table.is_mask

    @kernel()
    def gather(self, plan: Plan, table: Buffer, positions: Buffer) -> Buffer:
        gather = plan.backend.gather_rows if table.dtype == plan.dtype else plan.backend.gather_wide_rows
        return gather(table, positions)


class _WideRows(Rows):
    """The rows of a float16 table, in float32."""

    def infer_dtype(self, table: DType, positions: DType) -> DType:
        return FLOAT32


@lowering_of.register
def _lower_rows(op: Rows | RowsAtSlots, plan: Plan) -> Lowering:
    def lower(recording: Recording, outputs: list[Place], table: Place, positions: Place) -> None:
        width = math.prod(table.shape[1:])
        out = outputs[0].view((positions.size, width))
        if out.dtype.itemsize == 2:
            table, out = as_words(table), as_words(out)
        recording.launch(
            indexing._gather_rows[table.dtype], positions.size, grain_for(width + 4), table, positions, out
        )

    return lower


class AllRows(Op):
    """A row-sparse table as a dense one, with no copy if it stores every row. See `all_rows`."""

    name = "_all_rows"


def all_rows(table: Entry, label: str) -> Call:
    """The call of `AllRows`. An ordinary kernel would first take a snapshot, which costs more than all the rest."""
    op, spec = AllRows(), spec_at(table)
    plan = Plan([spec], [spec.stored_as(DENSE)], False)
    backend, height = plan.backend, spec.shape[0]
    plan.run = lambda rows: values if len(values := rows.values) == height else to_dense(backend, rows)
    return Call(op, plan, [table], [new_entry(op, plan, [table])], label)


def _as_lookup(call: Call) -> tuple[Entry, Entry, str, str] | None:
    """The table, the ids, the mode and the caller's name of a call that takes whole rows."""
    op = call.op
    if isinstance(op, Embedding):
        return call.inputs[1], call.inputs[0], op._mode(call.plan.inputs[1]), op.name
    if isinstance(op, Take) and op.axis % call.plan.inputs[0].ndim == 0:
        return call.inputs[0], call.inputs[1], op.mode or "padded", op.name
    if isinstance(op, GatherRows) and op.mode not in ("absent", "optional"):
        return call.inputs[0], call.inputs[1], op.mode, op.caller
    return None


def split_lookups(calls: Sequence[Call], full_tables: Collection[Entry]) -> tuple[list[Call], dict[Entry, Entry]]:
    """The new calls, and for each entry that nothing computes any more, the one that equals it.

    `full_tables` are the row-sparse variables that store every row.
    """
    first: list[Call] = []
    rest: list[Call] = []
    same: dict[Entry, Entry] = {}
    known: dict[tuple[object, ...], Entry] = {}

    def planned(op: Op, inputs: Sequence[Entry], like: Call, is_new: bool = False) -> Call:
        plan = traced_plan(op, [*map(spec_at, inputs)])
        return Call(op, plan, inputs, [new_entry(op, plan, inputs)] if is_new else like.outputs, like.label)

    def once(key: tuple[object, ...], call: Call, into: list[Call]) -> Entry:
        if key not in known:
            known[key] = call.outputs[0]
            into.append(call)
        return known[key]

    def dense(table: Entry, like: Call) -> Entry:
        return once((table,), all_rows(table, like.label), first) if table in full_tables else table

    for call in calls:
        call = call._replace(inputs=[same.get(entry, entry) for entry in call.inputs])
        op, lookup = call.op, None if call.plan.is_fallback else _as_lookup(call)
        if isinstance(op, Positions):
            if (kept := once((call.inputs[0], op.limit, op.mode), call, rest)) != call.outputs[0]:
                same[call.outputs[0]] = kept
        elif call.plan.aliases and call.plan.spec is call.plan.inputs[0] and not op.writes:
            same[call.outputs[0]] = call.inputs[0]
        elif lookup and spec_at(table := dense(lookup[0], call)).stype == spec_at(lookup[1]).stype == DENSE:
            _, ids, mode, caller = lookup
            check = Positions(limit=(limit := spec_at(table).shape[0]), mode=mode, caller=caller)
            rest.append(
                planned(Rows(), [table, once((ids, limit, mode), planned(check, [ids], call, True), rest)], call)
            )
        elif isinstance(op, FindsRows) and (finder := op.without_reading()):
            found = planned(finder, call.inputs, call, True)
            rest.append(found._replace(outputs=[*found.outputs, call.outputs[1]]))
            rest.append(planned(Rows(), rest[-1].outputs, call._replace(outputs=call.outputs[:1])))
        elif type(op) is Dot and call.plan.inputs[0].stype == CSR and call.inputs[1] in full_tables:
            rest.append(planned(op, [call.inputs[0], dense(call.inputs[1], call)], call))
        else:
            rest.append(call)
    return first + rest, same


def with_wide_lookups(calls: Sequence[Call], needed: Collection[Entry]) -> list[Call]:
    """`calls`, in which float16 rows that are only cast to float32 are read as that, so that a region can take them."""
    readers = collections.Counter([*needed, *[entry for call in calls for entry in call.inputs]])
    halves = {
        x.outputs[0] for x in calls if type(x.op) is Rows and x.plan.dtype == FLOAT16 and readers[x.outputs[0]] == 1
    }
    casts = {x.inputs[0]: x for x in calls if type(x.op) is _Cast and x.plan.dtype == FLOAT32 and x.inputs[0] in halves}
    kept = []
    for call in calls:
        if type(call.op) is Rows and (cast := casts.get(call.outputs[0])):
            op = _WideRows()
            kept.append(Call(op, traced_plan(op, call.plan.inputs), call.inputs, cast.outputs, call.label))
        elif not (type(call.op) is _Cast and call.inputs[0] in casts):
            kept.append(call)
    return kept
