"""Rules for sums, extremes and orderings."""

import math

from nbtensor.core.arguments import FLOAT64, INT64
from nbtensor.onnx.graph import Value
from nbtensor.onnx.rules.table import Call, rule


def _reduced(call: Call, x: Value, kind: str) -> Value:
    axes, rank = call.op.axes(call.inputs[0].ndim), call.inputs[0].ndim
    if kind == "Sum" and not x.is_float:  # ONNX Runtime's ReduceSum rounds integers to float64
        for axis in axes:
            x = x.op("Pad", [1, 0], 0, [axis]).op("CumSum", x.graph.constant(axis, INT64)).part(-1, axis=axis)
        return x.reshape(call.shape)
    result = x.reduce(kind, axes, call.op.keepdims)
    return result.reshape(call.shape) if len(axes) == rank else result


@rule("sum")
def _sum(call: Call, x: Value) -> Value:
    return _reduced(call, x, "Sum")


@rule("_square_sum")
def _square_sum(call: Call, x: Value) -> Value:
    return _reduced(call, x * x, "Sum")


@rule("mean")
def _mean(call: Call, x: Value) -> Value:
    """Not ReduceMean, which gives 0 rather than NaN for no elements."""
    return _reduced(call, x if x.is_float else x.astype(FLOAT64), "Sum") / call.op.count(call.shapes[0])


@rule("prod")
def _product(call: Call, x: Value) -> Value:
    return _reduced(call, x.astype(FLOAT64) if x.is_float else x, "Prod")


@rule("_lengths")
def _lengths(call: Call, x: Value) -> Value:
    x = x.astype(FLOAT64)
    return (_reduced(call, x * x, "Sum") + call.op.eps).op("Sqrt")


@rule("max", "min")
def _extreme(call: Call, x: Value) -> Value:
    kind = call.op.name.capitalize()
    if x.is_float:  # runtimes skip a NaN, or not, depending on where it is
        return (_reduced(call, x.op("IsNaN").astype(x.dtype), "Max") > 0).where(math.nan, _reduced(call, x, kind))
    for axis in call.op.axes(call.inputs[0].ndim):  # ONNX Runtime's ReduceMax misjudges some large int64
        x = x.op("GatherElements", x.op(f"Arg{kind}", axis=axis), axis=axis)
    return x.reshape(call.shape)


@rule("_running_totals")
def _running_totals(call: Call, x: Value) -> Value:
    x = x if x.is_float and call.dtype == call.inputs[0].dtype else x.astype(call.dtype).widened()
    return x.op("CumSum", call.graph.constant(call.op.axis, INT64), reverse=int(call.op.backwards))


def _lines(call: Call, x: Value) -> tuple[Value, int]:
    return (x.flat(), 0) if call.op.axis is None else (x, call.op.axis % call.inputs[0].ndim)


@rule("argmax", "argmin")
def _position_of_extreme(call: Call, x: Value) -> Value:
    x, axis = _lines(call, x)
    positions = x.op("ArgMax" if call.op.finds_largest else "ArgMin", axis=axis)
    if x.is_float:  # the first NaN wins
        is_nan = x.op("IsNaN").astype(x.dtype)
        positions = (is_nan.reduce("Max", [axis], True) > 0).where(is_nan.op("ArgMax", axis=axis), positions)
    return positions.reshape(call.shape)


def order_of(x: Value, count: int | Value, axis: int, ascends: bool) -> Value:
    """The positions of the first elements in order. Ties go to the lower one, and NaN counts as largest."""
    if x.is_float:
        x = x.astype(FLOAT64)
        x = x.op("IsNaN").where(math.inf, x.clip(-math.inf, math.nextafter(math.inf, 0)))
    count = count if isinstance(count, Value) else x.graph.constant([count], INT64)
    return x.graph.node("TopK", [x, count], [x.dtype, INT64], {"axis": axis, "largest": int(not ascends)})[1]


@rule("topk", "sort", "argsort")
def _ordering(call: Call, x: Value) -> list[Value]:
    (x, axis), graph = _lines(call, x), call.graph
    size = call.inputs[0].size if call.op.axis is None else call.shapes[0][axis]
    order = order_of(x, call.op.count(size), axis, call.op.is_ascend)
    ones = graph.full(order.op("Shape"), 1, x.dtype)
    mask = graph.full(x.op("Shape"), 0, x.dtype).op("ScatterElements", order, ones, axis=axis).reshape(call.shapes[0])
    results = {"value": x.op("GatherElements", order, axis=axis), "mask": mask}
    return [results.get(kind, order) for kind in call.op.results()]
