"""How to record dense operators that compute: means, softmaxes, normalisations and ranked products.

Dense products and the other reductions need no rule, since their plans run routines.
"""

import functools
from typing import Any

from nbtensor.core.arguments import FLOAT32, FLOAT64, INT64
from nbtensor.core.plan import Plan
from nbtensor.engine.fusion.rankings import RankedProduct
from nbtensor.engine.lowering.rules import Lowering, as_producer, dense_rule
from nbtensor.operators.nn.row_norms import StandardiseRows, StandardiseSlopes
from nbtensor.operators.nn.softmaxes import Normalise, NormaliseSlopes
from nbtensor.operators.reductions.reduce import Mean
from nbtensor_ops import formulas
from nbtensor_ops.cpu import reductions, row_norms, softmaxes
from nbtensor_ops.cpu.finite import fail_unless_finite
from nbtensor_ops.cpu.movement.conversion import can_convert, convert_into
from nbtensor_ops.recording import Place, Recording
from nbtensor_ops.routines import parts_of


@dense_rule(Mean)
def _lower_mean(op: Mean, plan: Plan) -> Lowering | None:
    """If a float32 sum may have overflowed, the replay fails, and the plan's kernel takes it again in float64."""
    (x,) = plan.inputs
    if x.dtype != FLOAT32 or op.count(x.shape) == 1:
        return as_producer(op, plan)
    run = reductions.prepare_reduce(formulas.add, x.shape, x.dtype, op.axes(x.ndim), plan.shape, op.count(x.shape))

    def lower(recording: Recording, outputs: list[Place], x: Place) -> None:
        parts_of(run)[0](recording, outputs[0], x)
        fail_unless_finite(recording, outputs[0])

    return lower


@dense_rule(Normalise, NormaliseSlopes)
def _lower_softmax(op: Normalise | NormaliseSlopes, plan: Plan) -> Lowering | None:
    steps: Any = softmaxes.softmax_into if isinstance(op, Normalise) else softmaxes.softmax_gradient_into
    if plan.dtype not in (FLOAT32, FLOAT64):
        return None
    return lambda recording, outputs, *inputs: steps(recording, *outputs, *inputs, op.axis, op.logarithm, op.scale)


@dense_rule(StandardiseRows)
def _lower_standardise(op: StandardiseRows, plan: Plan) -> Lowering:
    """If float32 is too narrow, the replay fails, and the plan's kernel goes through float64."""

    def lower(recording: Recording, outputs: list[Any], x: Any, gamma: Any, beta: Any) -> None:
        launch = functools.partial(recording.launch, may_fail=plan.dtype == FLOAT32)
        results = outputs[0].view(op.matrix), *outputs[1:]
        row_norms.standardise_rows_into(launch, results, x.view(op.matrix), gamma, beta, op.eps, op.by_row)

    return lower


@dense_rule(StandardiseSlopes)
def _lower_standardise_slopes(op: StandardiseSlopes, plan: Plan) -> Lowering:
    def lower(recording: Recording, outputs: list[Any], grad: Any, x: Any, gamma: Any, mean: Any, spread: Any) -> None:
        results, grad, x = (outputs[0].view(op.matrix), *outputs[1:]), grad.view(op.matrix), x.view(op.matrix)
        row_norms.standardise_rows_gradient_into(recording, results, grad, x, gamma, mean, spread, op.by_row)

    return lower


@dense_rule(RankedProduct)
def _lower_ranked_product(op: RankedProduct, plan: Plan) -> Lowering | None:
    def lower(recording: Recording, outputs: list[Place], *inputs: Place) -> None:
        values, places = op.rank(recording, inputs)
        for kind, out in zip(op.results, outputs, strict=True):
            convert_into(recording, out, values if kind == "value" else places)
        recording.release(values, places)

    return lower if all(can_convert(INT64, dtype) for dtype in op.dtypes) else None
