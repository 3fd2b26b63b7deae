"""How to record dense operators that move elements: joins, slices, transposes, casts, picks, and their gradients."""

import itertools
from collections.abc import Callable
from typing import Any

from nbtensor.core.arguments import FLOAT32, FLOAT64, INT64
from nbtensor.core.plan import Plan, traced_plan
from nbtensor.core.spec import Spec
from nbtensor.engine.lowering.lookups import Positions
from nbtensor.engine.lowering.rules import Lowering, dense_rule, lowering_of
from nbtensor.operators.elementwise.casting import _Cast
from nbtensor.operators.lookup.indexing import Choosing, PlaceAlong
from nbtensor.operators.lookup.take import ScatterSlices, Take
from nbtensor.operators.patches import AddPatches, Placing
from nbtensor.operators.shape.joining import Concat, Splitting, _Stack
from nbtensor.operators.shape.reshaping import Permuting
from nbtensor.operators.shape.slicing import PlaceRegion, Slicing
from nbtensor_ops import walks
from nbtensor_ops.cpu.lookup import along
from nbtensor_ops.cpu.movement.conversion import can_convert, convert_into
from nbtensor_ops.cpu.movement.parts import prepare_move
from nbtensor_ops.cpu.movement.runs import fill_all
from nbtensor_ops.cpu.movement.strided import prepare_put
from nbtensor_ops.recording import Place, Recording
from nbtensor_ops.summation import TERMS_PER_BLOCK

# Takes a Recording, the Place to write or add to, and those of the inputs.
_Steps = Callable[..., None]


@dense_rule(Concat, _Stack)
def _lower_join(op: Concat | _Stack, plan: Plan) -> Lowering:
    axis = (op.dim if isinstance(op, Concat) else op.axis) % len(plan.shape)
    layout = plan.shape, axis, [part.shape for part in plan.inputs], plan.dtype
    return lambda recording, outputs, *parts: prepare_move(True, *layout, recording)(outputs[0], parts)


@dense_rule(Splitting)
def _lower_split(op: Splitting, plan: Plan) -> Lowering:
    shape = plan.inputs[0].shape
    layout = shape, op.axis % len(shape), [part.shape for part in plan.outputs], plan.dtype
    return lambda recording, outputs, x: prepare_move(False, *layout, recording)(x, outputs)


@dense_rule(Permuting, Slicing)
def _lower_gather(op: Permuting | Slicing, plan: Plan) -> Lowering:
    own, *others = [spec.shape for spec in plan.inputs]
    if isinstance(op, Permuting):
        shape, reading = walks.permuting(own, op.order(len(own)))
    else:
        shape, reading = walks.within(own, op.region(own, *others))
    layout = shape, reading, (0, walks.strides_of(shape)), plan.dtype
    return lambda recording, outputs, x, *others: prepare_put(*layout, False, recording)(x, outputs[0])


@dense_rule(_Cast)
def _lower_cast(op: _Cast, plan: Plan) -> Lowering | None:
    if not can_convert(plan.inputs[0].dtype, plan.dtype):
        return None
    return lambda recording, outputs, x: convert_into(recording, outputs[0], x)


def _at_positions(steps: _Steps, ids: Spec, limit: int, mode: str, caller: str) -> _Steps | None:
    """`steps` of a buffer and of checked positions, as steps of that buffer and of `ids`."""
    check = Positions(limit=limit, mode=mode, caller=caller)
    resolve = lowering_of(check, traced_plan(check, [ids]))
    if resolve is None:
        return None

    def checked(recording: Recording, out: Place, x: Place, ids: Place) -> None:
        positions = recording.temporary(ids.shape, INT64)
        resolve(recording, [positions], ids)
        steps(recording, out, x, positions)
        recording.release(positions)

    return checked


def _writing(steps: _Steps | None) -> Lowering | None:
    return steps and (lambda recording, outputs, *inputs: steps(recording, outputs[0], *inputs))


def _on_zeros(steps: _Steps | None) -> Lowering | None:
    if steps is None:
        return None

    def lower(recording: Recording, outputs: list[Place], *inputs: Place) -> None:
        fill_all(outputs[0], 0, recording)
        steps(recording, outputs[0], *inputs)

    return lower


@dense_rule(Choosing)
def _lower_choice(op: Choosing, plan: Plan) -> Lowering | None:
    axis, shape, mode, caller = op.lookup(*plan.inputs)

    def gather(recording: Recording, out: Any, x: Any, positions: Any) -> None:
        along.gather_along_into(recording, out, x, positions.view(shape), axis)

    return _writing(_at_positions(gather, plan.inputs[1], plan.inputs[0].shape[axis], mode, caller))


@dense_rule(Take)
def _lower_take(op: Take, plan: Plan) -> Lowering | None:
    (x, ids), axis = plan.inputs, op.axis % plan.inputs[0].ndim

    def gather(recording: Recording, out: Any, x: Any, positions: Any) -> None:
        along.gather_slices_into(recording, out, x, positions, axis)

    return _writing(_at_positions(gather, ids, x.shape[axis], op.mode or "padded", op.name))


@dense_rule(ScatterSlices)
def _lower_scatter(op: ScatterSlices, plan: Plan) -> Lowering | None:
    """With more ids, their values decide whether the sums need a wider dtype."""
    ids, shape, axis = plan.inputs[1], op.shape, op.axis
    if ids.size > TERMS_PER_BLOCK or plan.dtype not in (FLOAT32, FLOAT64):
        return None

    def add(recording: Recording, out: Any, values: Any, positions: Any) -> None:
        along.add_slices(recording, out, values.view((*shape[:axis], ids.size, *shape[axis + 1 :])), positions, axis)

    return _on_zeros(_at_positions(add, ids, shape[axis], op.mode or "padded", op.name))


def _placing(op: Placing, specs: list[Spec], adds: bool) -> _Steps | None:
    """The steps of `op.add_to`. Unless it `adds`, a region is overwritten, which keeps the signs of zeros."""
    if specs[0].dtype.kind != "f":
        return None
    if isinstance(op, PlaceRegion):
        shape, writing = walks.within(op.shape, op.spans)
        layout = shape, (0, walks.strides_of(shape)), writing, specs[0].dtype
        return lambda recording, out, x: prepare_put(*layout, adds, recording)(x, out)
    if not isinstance(op, PlaceAlong):
        return None

    def add(recording: Recording, out: Any, values: Any, positions: Any) -> None:
        along.add_along_into(recording, out, values.view(op.lines()), positions, op.axis)

    return _at_positions(add, specs[1], op.shape[op.axis], op.mode, op.name)


@dense_rule(PlaceRegion, PlaceAlong)
def _lower_patch(op: Placing, plan: Plan) -> Lowering | None:
    return _on_zeros(_placing(op, [*plan.inputs], False))


@dense_rule(AddPatches)
def _lower_patches(op: AddPatches, plan: Plan) -> Lowering | None:
    spans = [*itertools.starmap(slice, itertools.pairwise(itertools.accumulate(op.counts, initial=1)))]
    adders: list[Any] = [_placing(each, [*plan.inputs[span]], True) for each, span in zip(op.ops, spans, strict=True)]

    def lower(recording: Recording, outputs: list[Place], *inputs: Place) -> None:
        convert_into(recording, outputs[0], inputs[0])
        for add, span in zip(adders, spans, strict=True):
            add(recording, outputs[0], *inputs[span])

    return lower if all(adders) else None
