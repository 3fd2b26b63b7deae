"""Rules for the operators that make arrays, or move their elements."""

import math
from collections.abc import Sequence

from nbtensor.core.arguments import FLOAT64, INT64, Shape
from nbtensor.onnx.entries import sums_at
from nbtensor.onnx.graph import Value
from nbtensor.onnx.rules.table import Call, rule
from nbtensor_ops.dtypes import is_bfloat16

RESHAPES = ("_view_as", "Reshape", "reshape_like", "Flatten", "expand_dims", "squeeze")
SLICES = ("_take_region", "slice", "slice_axis", "slice_like", "reverse")
SPLITS = ("SliceChannel", "_split_v2")


@rule(*RESHAPES, widens=False)
def _reshape(call: Call, x: Value, *others: Value) -> Value:
    return x.reshape(call.shape)


@rule("transpose", "SwapAxis", widens=False)
def _transpose(call: Call, x: Value) -> Value:
    return x.transpose(*call.op.order(len(call.shape))) if call.shape else x


@rule("_stretch", "broadcast_to", "broadcast_axis", "broadcast_like", widens=False)
def _broadcast(call: Call, x: Value, *others: Value) -> Value:
    return (x.widened() if is_bfloat16(x.dtype) else x).op("Expand", call.shape)


def _region(x: Value, shape: Shape, region: Sequence[range]) -> Value:
    """An axis that runs backwards is flipped first, since ONNX would take a bound of -1 for its last element."""
    bounds = []
    for axis, (span, size) in enumerate(zip(region, shape, strict=True)):
        if span.step < 0:
            x = x.op("Slice", [-1], [-(2**62)], [axis], [-1])
            span = range(size - 1 - span.start, size - 1 - span.stop, -span.step)
        bounds.append((span.start, span.stop, axis, span.step))
    return x.op("Slice", *zip(*bounds, strict=True)) if shape else x


@rule(*SLICES, widens=False)
def _slice(call: Call, x: Value, *others: Value) -> Value:
    return _region(x, call.shapes[0], call.op.region(*call.shapes))


@rule(*SPLITS, widens=False)
def _split(call: Call, x: Value) -> list[Value]:
    axis = call.op.axis % call.inputs[0].ndim
    parts = [x.part(span.start, span.stop, axis) for span in call.op.spans(call.shapes[0][axis])]
    return [part.reshape(call.shape) for part in parts] if call.op.squeeze_axis else parts


@rule("Concat", "_rnn_param_concat", widens=False)
def _concat(call: Call, *parts: Value) -> Value:
    return call.graph.concat(parts, call.op.dim)


@rule("stack", widens=False)
def _stack(call: Call, *parts: Value) -> Value:
    return call.graph.concat([part.with_axis(call.op.axis) for part in parts], call.op.axis)


@rule("_replace_region")
def _replace_region(call: Call, x: Value, value: Value) -> Value:
    positions = _region(call.graph.arange(math.prod(call.shape)).reshape(call.shape), call.shape, call.op.spans)
    values = value.op("Expand", positions.op("Shape"))
    return x.flat().op("ScatterElements", positions.flat(), values.flat()).reshape(call.shape)


@rule("_place")
def _place(call: Call, x: Value) -> Value:
    return _replace_region(call, call.graph.full(call.shape, 0, x.dtype), x.reshape([*map(len, call.op.spans)]))


@rule("diag", "_linalg_extractdiag")
def _diagonal(call: Call, x: Value) -> Value:
    op, graph, shape = call.op, call.graph, call.shapes[0]
    k = op.k if op.name == "diag" else op.offset
    if len(shape) == 1:
        positions = graph.arange(shape[0]) * (call.shape[1] + 1) + max(k, -k * call.shape[1])
        return sums_at(x, positions, (math.prod(call.shape),)).reshape(call.shape)
    pair = [axis % len(shape) for axis in ((op.axis1, op.axis2) if op.name == "diag" else (-2, -1))]
    others, (height, width) = [axis for axis in range(len(shape)) if axis not in pair], [shape[axis] for axis in pair]
    lines = x.transpose(*others, *pair).reshape((*call.shape[:-1], height * width))
    count = graph.constant(height + min(k, 0), INT64).op("Min", width - max(k, 0))  # no formula of one size gives it
    return lines.take(graph.arange(count) * (width + 1) + max(k, -k * width), -1)


@rule("Pad")
def _pad(call: Call, x: Value) -> Value:
    widths = call.op.pad_width
    return x.op("Pad", widths[::2] + widths[1::2], call.op.constant_value, mode=call.op.mode)


@rule("_zeros", "zeros_like", "ones_like", "_full", widens=False)
def _filled(call: Call, *like: Value) -> Value:
    number = call.op.varying[0] if call.op.name == "_full" else int(call.op.name == "ones_like")
    return call.graph.full(call.shape, number, call.dtype)


@rule("_arange", "_contrib_arange_like", widens=False)
def _arange(call: Call, *like: Value) -> Value:
    steps = call.graph.arange(math.prod(call.shape)) / call.op.repeat
    is_exact = isinstance(call.op.start, int) and isinstance(call.op.step, int)
    return (steps.astype(INT64 if is_exact else FLOAT64) * call.op.step + call.op.start).reshape(call.shape)


@rule("_linspace")
def _linspace(call: Call) -> Value:
    op, graph = call.op, call.graph
    gaps = graph.constant(op.num - op.endpoint, FLOAT64).op("Max", 1)
    steps, start, stop = (
        graph.arange(op.num).astype(FLOAT64),
        *[graph.constant(x, FLOAT64) for x in (op.start, op.stop)],
    )
    return steps.equals(gaps).where(stop, steps * ((stop - start) / gaps) + start)


@rule("_eye")
def _eye(call: Call) -> Value:
    rows, columns = map(call.graph.arange, call.shape)
    return (rows.with_axis(1) + call.op.k).equals(columns)


@rule("shape_array", "size_array", widens=False)
def _sizes(call: Call, x: Value) -> Value:
    return call.graph.constant(call.op.numbers(call.inputs[0]), INT64)
