"""Rules for the layers of networks: softmax, normalisation, convolution, pooling and recurrence."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.onnx.graph import Value
from nbtensor.onnx.rules.table import Call, rule

# ONNX's operator, our gates in its order, and its attributes.
_CELLS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", (0,), {"activations": ["Relu"]}),
}


@rule("_softmax")
def _softmax(call: Call, x: Value) -> Value:
    x = x if call.op.scale == 1 else x * call.op.scale
    return x.op("LogSoftmax" if call.op.logarithm else "Softmax", axis=call.op.axis)


@rule("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
def _batch_norm(call: Call, x: Value, gamma: Value, beta: Value, mean: Value, variance: Value) -> list[Value]:
    op, rank = call.op, len(call.shape)
    gamma = call.graph.full(call.shapes[1], 1, x.dtype) if op.fix_gamma else gamma
    inverse, axis = 1 / (variance + op.eps).op("Sqrt"), op.axis % rank
    if axis == 1:
        out = x.op("BatchNormalization", gamma, beta, mean, variance, epsilon=float(op.eps))
    else:
        centre, scale, shift = (each.with_axis(*range(1, rank - axis)) for each in (mean, gamma * inverse, beta))
        out = (x - centre) * scale + shift
    out = out.op("Relu") if op.name == "_contrib_BatchNormWithReLU" else out
    return [out, mean, variance if op.name in ("BatchNorm_v1", "_contrib_SyncBatchNorm") else inverse]


@rule("_take_heads")
def _take_heads(call: Call, x: Value) -> Value:
    (count, length, width), op = call.shape, call.op
    part = x.reshape((length, count, op.parts, width)).part(op.part, op.part + 1, axis=2)
    return part.reshape((length, count, width)).transpose(1, 0, 2)


@rule("BilinearSampler")
def _bilinear_sampler(call: Call, x: Value, grid: Value) -> Value:
    return x.op("GridSample", grid.transpose(0, 2, 3, 1), align_corners=1)


@rule("_standardise_rows")
def _standardise_rows(call: Call, x: Value, gamma: Value, beta: Value) -> list[Value]:
    op, groups = call.op, call.inputs[1].size
    if op.by_row:
        x, gamma, beta = x.reshape((call.shape[0], groups, op.matrix[1])), gamma.with_axis(1), beta.with_axis(1)
    mean = x.reduce("Mean", [-1], True)
    centred = x - mean
    spread = ((centred * centred).reduce("Mean", [-1], True) + op.eps).op("Sqrt")
    out = centred / spread * gamma + beta
    return [out.reshape(call.shape) if op.by_row else out, mean.flat(), spread.flat()]


@rule("_convolve")
def _convolve(call: Call, x: Value, weight: Value, *bias: Value) -> Value:
    window = call.op.window
    geometry = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilate}
    if call.shapes[1][2:] != window.kernel:  # one tap stands for all
        weight = weight.op("Expand", (*call.shapes[1][:2], *window.kernel))
    axes = zip(call.shapes[0][2:], call.op.size, window.spans(), window.stride, window.pad, strict=True)
    after = [max(pad, (count - 1) * step + span - length - pad) for length, count, span, step, pad in axes]
    return x.op("Conv", weight, *bias, group=call.op.groups, pads=(*window.pad, *after), **geometry)


@rule("_convolve_transposed")
def _convolve_transposed(call: Call, x: Value, weight: Value, *bias: Value) -> Value:
    window = call.op.window
    geometry = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilate}
    axes = zip(call.shapes[0][2:], call.op.size, window.spans(), window.stride, window.pad, strict=True)
    cuts = [(length - 1) * step + span - pad - count for length, count, span, step, pad in axes]
    if min(cuts) >= 0:
        return x.op("ConvTranspose", weight, *bias, group=call.op.groups, pads=(*window.pad, *cuts), **geometry)
    out = x.op("ConvTranspose", weight, group=call.op.groups, **geometry)
    out = _padded(out, [-pad for pad in window.pad], [-cut for cut in cuts], 0)
    return sum([each.with_axis(*range(1, len(cuts) + 1)) for each in bias], out)


def _padded(x: Value, before: Sequence[int], after: Sequence[int], number: float) -> Value:
    return x.op("Pad", (0, 0, *before, 0, 0, *after), number)


class _Windows:
    """The windows of a pooling. Further padding at the end gives those of the conventions that round up."""

    def __init__(self, call: Call) -> None:
        op = self._op = call.op
        self._axes, self._lowest = range(2, len(call.shape)), float(np.finfo(call.dtype).min)
        self._before, self._after = op.pad, op.pad
        if op.pooling_convention == "full":
            self._after = tuple([pad + step - 1 for pad, step in zip(op.pad, op.stride, strict=True)])
        elif op.pooling_convention == "same":
            self._after = tuple([span - 1 - pad for pad, span in zip(op.pad, op.kernel, strict=True)])
        pads = zip(self._before, self._after, op.kernel, strict=False)
        self._fits_onnx = all(0 <= min(ends) <= max(ends) < span for *ends, span in pads)

    def _pool(self, kind: str, x: Value, filler: float, **attributes: int) -> Value:
        geometry = {"kernel_shape": self._op.kernel, "strides": self._op.stride}
        if self._fits_onnx:
            return x.op(kind, pads=(*self._before, *self._after), **geometry, **attributes)
        # ONNX Runtime refuses a window that may lie wholly in the padding, even if it has merged the Pad itself.
        padded = _padded(x, self._before, self._after, filler)
        return padded.op("Max", -math.inf).op(kind, **geometry)

    def maxima(self, x: Value) -> Value:
        return x.reduce("Max", self._axes, True) if self._op.global_pool else self._pool("MaxPool", x, self._lowest)

    def shares(self, x: Value) -> Value:
        """Each window's sum over its whole number of taps."""
        if self._op.global_pool:
            return x.reduce("Mean", self._axes, True)
        return self._pool("AveragePool", x, 0, count_include_pad=1)

    def sums(self, x: Value) -> Value:
        return x.reduce("Sum", self._axes, True) if self._op.global_pool else self.shares(x) * self._taps

    @property
    def _taps(self) -> int:
        return math.prod(self._op.kernel)

    def counts(self, x: Value, with_padding: bool) -> Value:
        """The number of each window's taps that lie on the image, or also on the padding that was asked for."""
        op, ones = self._op, x.graph.full(x.part(0, 1).part(0, 1, 1).op("Shape"), 1, x.dtype)
        spare = [after - pad for after, pad in zip(self._after, op.pad, strict=True)]
        plane = _padded(_padded(ones, op.pad, op.pad, int(with_padding)), [0] * len(spare), spare, 0)
        shares = plane.op("Max", 0).op("AveragePool", kernel_shape=op.kernel, strides=op.stride)
        return (shares * self._taps).op("Round")

    def means(self, x: Value) -> Value:
        op, with_padding = self._op, self._op.count_include_pad is not False
        if op.global_pool or op.name == "Pooling_v1" or (with_padding and self._after == op.pad):
            return self.shares(x)
        if self._fits_onnx and not (with_padding and any(op.pad)):
            return self._pool("AveragePool", x, 0, count_include_pad=0)
        return self.sums(x) / self.counts(x, with_padding).op("Max", 1)


@rule("Pooling", "Pooling_v1")
def _pooling(call: Call, x: Value) -> Value:
    op, windows, last = call.op, _Windows(call), len(call.shape) - 1
    x = x.transpose(0, last, *range(1, last)) if op.channels_last else x
    if op.pool_type == "max":
        out = windows.maxima(x)
        if op.name == "Pooling_v1" and any(op.pad) and not op.global_pool:  # its padding holds zeros
            out = (windows.counts(x, True) > windows.counts(x, False)).where(out.op("Relu"), out)
    elif op.pool_type == "avg":
        out = windows.means(x)
    elif op.pool_type == "sum" or (op.p_value or 1) == 1:
        out = windows.sums(x)
    else:
        sums = windows.sums(x.op("Pow", op.p_value))
        out = abs(sums).op("Pow", 1 / op.p_value) * sums.op("Sign")
    return out.transpose(0, *range(2, last + 1), 1) if op.channels_last else out


@rule("_recurrent_sweep")
def _sweep(call: Call, x: Value, *operands: Value) -> list[Value]:
    """Past a sequence's length ONNX gives zeros, which is what the operator RNN makes of those outputs anyway."""
    (*parameters, state, cell, lengths), units = operands, call.shape[2]
    kind, gates, attributes = _CELLS[call.op.mode]
    order = [gate * units + unit for gate in gates for unit in range(units)]
    i2h_weight, h2h_weight, *biases = (each.take(order).with_axis(0) for each in parameters)
    states = [state, cell] if kind == "LSTM" else [state]
    inputs = [x, i2h_weight, h2h_weight, call.graph.concat(biases, 1), lengths.astype(np.dtype("int32"))]
    attributes = attributes | {"hidden_size": units, "direction": "reverse" if call.op.reverse else "forward"}
    inputs += [each.with_axis(0) for each in states]
    steps, *finals = call.graph.node(kind, inputs, [x.dtype] * (1 + len(states)), attributes)
    is_empty = lengths.equals(0).with_axis(1)
    finals = [is_empty.where(first, last.op("Squeeze", [0])) for first, last in zip(states, finals, strict=True)]
    return [steps.op("Squeeze", [1]), finals[0], finals[-1]]
