"""Giving a generated kernel to the product of a CSR matrix and an elementwise function of tables."""

from collections.abc import Collection, Sequence

from nbtensor.core.dispatch import _Densify
from nbtensor.core.graph import Entry
from nbtensor.core.plan import traced_plan
from nbtensor.core.spec import DENSE
from nbtensor.engine.fusion.graph import spec_at
from nbtensor.engine.fusion.past_lookups.functions import Function
from nbtensor.engine.fusion.past_lookups.operators import MappedDot
from nbtensor.engine.lowering.calls import Call, joined
from nbtensor.engine.lowering.expressions import express
from nbtensor.engine.lowering.lookups import all_rows
from nbtensor.engine.lowering.rules import CsrPlace, Lowered
from nbtensor.operators.elementwise.casting import Identity
from nbtensor_ops.codegen.mapped_products import can_apply, record_mapped_product
from nbtensor_ops.codegen.statements import Statement, Store, View
from nbtensor_ops.recording import Place, Recording


def _lowered(function: Function) -> Lowered | None:
    """The product for dense operands, unless no kernel can be written for the function."""
    stores = [Store(spec.size) for spec in function.operands]
    views = [View.whole(store, spec.shape) for store, spec in zip(stores, function.operands, strict=True)]
    statements: list[Statement] = []
    for op, plan, reads, _ in function.calls:
        inputs = [views[number] for number in reads]
        if isinstance(op, Identity | _Densify):
            views.append(inputs[0])
        elif expressed := express(op, traced_plan(op, [spec.stored_as(DENSE) for spec in plan.inputs]), inputs):
            statements += expressed[0]
            views.append(expressed[1])
        else:
            return None
    if not can_apply(statements, views[function.result]):
        return None

    def lower(recording: Recording, outputs: list[Place], matrix: CsrPlace, *operands: Place) -> None:
        record_mapped_product(recording, statements, dict(zip(stores, operands, strict=True)), matrix, outputs[0])

    return Lowered(name=MappedDot.name, lowering=lower, parts=(*[call.op.name for call in function.calls], "dot"))


def generate_mapped_products(calls: Sequence[Call], full_tables: Collection[Entry]) -> list[Call]:
    """`calls`, with a kernel for each `MappedDot` that can have one. `full_tables` store every row."""
    first: list[Call] = []
    rest: list[Call] = []

    def dense(entry: Entry, label: str) -> Entry:
        if entry not in full_tables:
            return entry
        first.append(all_rows(entry, label))
        return first[-1].outputs[0]

    for call in calls:
        if isinstance(call.op, MappedDot):
            matrix, *operands = call.inputs
            are_dense = all(spec_at(entry).stype == DENSE or entry in full_tables for entry in operands)
            if op := are_dense and _lowered(call.op.function):
                call = joined(op, [matrix, *[dense(x, call.label) for x in operands]], call.outputs, call.label)
        rest.append(call)
    return first + rest
