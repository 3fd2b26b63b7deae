"""Pooling. The kinds that add up a window are convolutions with a constant weight."""

import functools
import math
from typing import Any, Unpack

import numpy as np

from nbtensor.core.arguments import FLOAT64, INT64, DType, Shape, ShapeLike, as_bool, as_choice, as_ints
from nbtensor.core.array import T, Tensor
from nbtensor.core.dispatch import apply, apply1, apply2
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import OMITTED, Common, Op, PartialShape, builds, cached_op, kernel, on_cpu
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec
from nbtensor.core.step import Step
from nbtensor.operators.elementwise.pointwise import densely
from nbtensor.operators.lookup.indexing import where
from nbtensor.operators.reductions.reduce import Mean
from nbtensor.operators.reductions.shortcuts import Shortened, apply_shortened
from nbtensor.operators.shape.creation import Source, full
from nbtensor.operators.vision.convolution import Convolve
from nbtensor.operators.vision.sliding import LAYOUTS, Sliding, as_count, as_kernel, as_layout, per_axis, within_reach
from nbtensor_ops.backend import Buffer
from nbtensor_ops.windows import Window, chooses_taps

# A window with more taps is taken an axis at a time, which costs the sum of its sides and not their product.
_MOST_TAPS_AT_ONCE = 1 << 10


class _MaxPool(Op):
    """The second output holds each window's choice."""

    name = "_max_pool"
    float_only = True
    window: Window
    size: Shape
    lowest: float

    def infer_shape(self, x: Spec) -> list[Shape]:
        return [(*x.shape[:2], *self.size)] * 2

    def output_dtypes(self, x: Spec) -> list[DType]:
        return [x.dtype, x.dtype if on_cpu(self, x) and chooses_taps(x.shape[2:], self.window, self.size) else INT64]

    @kernel()
    def dense(self, plan: Plan, x: Buffer) -> Any:
        return plan.backend.max_pool(x, self.window, self.size, self.lowest)

    def gradient(self, step: Step, grads: list[Tensor | None], x: Tensor) -> list[Tensor | None]:
        scatter = ScatterChosen(window=self.window, size=x.shape[2:])
        return [None if grads[0] is None else apply2(scatter, densely(grads[0]), step.result(1))]


class ScatterChosen(Op):
    """The gradient of max pooling, from that of its output and from its choices."""

    name = "_scatter_chosen"
    free_inputs = (1,)
    float_only = True
    window: Window
    size: Shape

    def infer_shape(self, y: Spec, choices: Spec) -> Shape:
        return (*y.shape[:2], *self.size)

    @kernel()
    def dense(self, plan: Plan, y: Buffer, choices: Buffer) -> Buffer:
        return plan.backend.scatter_chosen(y, choices, self.window, self.size)

    def gradient(self, step: Step, grad: Tensor, y: Tensor, choices: Tensor) -> list[Tensor | None]:
        return [apply2(_GatherChosen(window=self.window), densely(grad), choices), None]


class _GatherChosen(Op):
    name = "_gather_chosen"
    free_inputs = (1,)
    float_only = True
    window: Window

    def infer_shape(self, x: Spec, choices: Spec) -> Shape:
        return choices.shape

    @kernel()
    def dense(self, plan: Plan, x: Buffer, choices: Buffer) -> Buffer:
        return plan.backend.gather_chosen(x, choices, self.window)

    def gradient(self, step: Step, grad: Tensor, x: Tensor, choices: Tensor) -> list[Tensor | None]:
        return [apply2(ScatterChosen(window=self.window, size=x.shape[2:]), densely(grad), choices), None]


class _WindowCounts(Source):
    """`scale` times the number of taps of each window on a plane of `size`, or on the plane and its padding."""

    name = "_window_counts"
    window: Window
    size: Shape
    counts_padding: bool
    scale: float

    @kernel()
    def dense(self, plan: Plan) -> Buffer:
        sides = []
        for count, length, taps, step, _, pad in zip(self.shape[2:], self.size, *self.window, strict=True):
            starts, margin = np.arange(count) * step - pad, pad * self.counts_padding
            sides.append(np.maximum(np.minimum(starts + taps, length + margin) - np.maximum(starts, -margin), 0))
        counts = functools.reduce(np.multiply.outer, sides, np.full((1, 1), self.scale))
        return plan.backend.from_host(counts, self.dtype)


def _counts(x: Tensor, window: Window, size: Shape, counts_padding: bool, scale: float = 1.0) -> Tensor:
    op = _WindowCounts(
        shape=(1, 1, *size),
        dtype=x._spec.dtype,
        ctx=x.ctx,
        window=window,
        size=x.shape[2:],
        counts_padding=counts_padding,
        scale=scale,
    )
    return apply(op, ())


def _passes(lengths: Shape, window: Window, size: Shape) -> list[tuple[Window, Shape]]:
    """Windows, each with its output's size, that one after another cover what `window` does."""
    if math.prod(window.kernel) <= _MOST_TAPS_AT_ONCE:
        return [(window, size)]
    passes, axes = [], range(len(size))
    # The last axis goes first, so that the first of equal maxima wins, unless padding would multiply its length.
    for axis in sorted(axes, key=lambda axis: (size[axis] > 2 * lengths[axis], -axis)):
        fields = zip(window, (1, 1, 1, 0), strict=True)
        along = Window(*[tuple([field[at] if at == axis else idle for at in axes]) for field, idle in fields])
        if (window.kernel[axis], window.stride[axis], window.pad[axis]) != (1, 1, 0):
            lengths = (*lengths[:axis], size[axis], *lengths[axis + 1 :])
            passes.append((along, lengths))
    return passes


def window_sums(x: Tensor, window: Window, size: Shape, factor: float = 1.0) -> Tensor:
    """`factor` times the sum of each window of each plane of float32 or float64 data. `size` counts the windows."""
    within_reach(window.kernel, "the window")
    for part, part_size in _passes(x.shape[2:], window, size):
        # One tap can stand for all. Storing each is quicker, which repays a long weight if windows overlap much.
        taps, pixels = math.prod(part.kernel), math.prod(x.shape[2:])
        is_stored = taps <= _MOST_TAPS_AT_ONCE or taps <= pixels <= taps * math.prod(part_size) // 32
        weight = full((x.shape[1], 1, *(part.kernel if is_stored else (1,) * len(size))), factor, x.ctx, x.dtype)
        x, factor = apply2(Convolve(window=part, groups=x.shape[1], size=part_size), x, weight), 1.0
    return x


def _padded(size: Shape, pad: Shape) -> Shape:
    return tuple([length + 2 * extra for length, extra in zip(size, pad, strict=True)])


class Pooling(Sliding, Shortened):
    """See `pooling`."""

    name = "Pooling"
    float_only = True
    kernel: Shape
    pool_type: str
    global_pool: bool
    pooling_convention: str
    stride: Shape
    pad: Shape
    p_value: int | None = None
    count_include_pad: bool | None = None

    def _checked(self, shape: Shape) -> Shape:
        if self.global_pool and self.layout is None:
            if len(shape) - 2 not in LAYOUTS:
                raise InvalidArgument(f"needs data with one to three spatial axes, not of shape {shape}")
        else:
            self.check_rank(shape, len(self.layout) - 2 if self.layout else len(self.kernel))
        return self.standard_shape(shape)

    def _out_size(self, size: Shape) -> Shape:
        if self.global_pool:
            return (1,) * len(size)
        if self.pooling_convention == "same":
            return tuple([-(-length // step) for length, step in zip(size, self.stride, strict=True)])
        slack = [length - span for length, span in zip(_padded(size, self.pad), self.kernel, strict=True)]
        if min(slack) < 0:
            raise InvalidArgument(f"the kernel {self.kernel} is larger than the input's {size} with pad {self.pad}")
        rounds_up = self.pooling_convention == "full"
        return tuple(
            [(room + (step - 1) * rounds_up) // step + 1 for room, step in zip(slack, self.stride, strict=True)]
        )

    def complete(self, inputs: list[PartialShape], outputs: list[PartialShape]) -> None:
        if inputs[0]:
            data = self._checked(inputs[0])
            inputs[0] = self.stored_shape(self.complete_output(data, outputs, data[1], self._out_size))

    def _windows(self, x: Spec) -> tuple[Window, Shape]:
        """The window, and the output's spatial shape."""
        shape = self._checked(x.shape)
        if not all(shape[1:]):
            raise InvalidArgument(f"the data of shape {x.shape} has no channels, or an empty spatial axis")
        ones, size = (1,) * len(shape[2:]), self._out_size(shape[2:])
        if self.global_pool:
            return Window(shape[2:], ones, ones, (0,) * len(ones)), size
        return Window(self.kernel, self.stride, ones, self.pad), size

    def primitive(self, x: Spec) -> Op | None:
        window, size = self._windows(x)
        if self.channels_last:
            return None
        if self.pool_type == "max" and (self.global_pool or math.prod(window.kernel) <= _MOST_TAPS_AT_ONCE):
            return _MaxPool(window=window, size=size, lowest=float(np.finfo(x.dtype).min))
        if self.pool_type == "avg" and window.is_plane(x.shape[2:], size):
            return Mean(axis=(0, 1), keepdims=True, exclude=True)
        return None

    def expand(self, x: Tensor) -> Tensor:
        (window, size), dtype, data = self._windows(x._spec), x._spec.dtype, self.standard(x)
        if self.pool_type == "max":
            out = self._maxima(data, window, size, float(np.finfo(dtype).min))
        elif self.pool_type == "avg":
            out = (
                data.mean((0, 1), True, True)
                if window.is_plane(data.shape[2:], size)
                else self._averages(data, window, size)
            )
        elif self.pool_type == "sum" or self.p_value == 1:
            out = self._sums(data, window, size)
        else:
            out = self._norms(data, window, size, self.p_value or 1)
        return self.stored(out, x)

    def _maxima(self, x: Tensor, window: Window, size: Shape, lowest: float) -> Tensor:
        for part, part_size in [(window, size)] if self.global_pool else _passes(x.shape[2:], window, size):
            x = apply1(_MaxPool(window=part, size=part_size, lowest=lowest), x)
        return x

    def _sums(self, x: Tensor, window: Window, size: Shape) -> Tensor:
        return x.sum((0, 1), True, True) if window.is_plane(x.shape[2:], size) else window_sums(x, window, size)

    def _averages(self, x: Tensor, window: Window, size: Shape) -> Tensor:
        counts_padding, taps = self.count_include_pad is not False, math.prod(window.kernel)
        axes = zip(x.shape[2:], size, window.kernel, window.stride, window.pad, strict=True)
        if taps <= _MOST_TAPS_AT_ONCE and all(
            (counts_padding or not pad) and (count - 1) * step + span <= length + 2 * pad
            for length, count, span, step, pad in axes
        ):
            return window_sums(x, window, size, 1 / taps)
        # Scaling by a power of two rounds nothing, and keeps a sum finite if its average is.
        scale = 0.5 ** (math.prod(map(min, window.kernel, x.shape[2:])) - 1).bit_length()
        counts = _counts(x, window, size, counts_padding, scale).clip(scale, math.inf)
        return window_sums(x, window, size, scale) / counts

    def _norms(self, x: Tensor, window: Window, size: Shape, power: int) -> Tensor:
        x = x.astype(FLOAT64, copy=False)  # powers leave the range of float32 long before their root does
        sums = self._sums(x.square() if power == 2 else x**power, window, size)
        # The root has no slope at 0, so it is taken of 1 there. Odd roots keep the sign.
        is_zero = sums == 0
        return (sums + is_zero).abs() ** (1 / power) * sums.sign()


class _PoolingV1(Pooling):
    name = "Pooling_v1"
    unsaved = ("layout", "p_value", "count_include_pad")

    def _maxima(self, x: Tensor, window: Window, size: Shape, lowest: float) -> Tensor:
        out = super()._maxima(x, window, size, lowest)
        if not any(window.pad):
            return out
        meets_padding = _counts(x, window, size, True) > _counts(x, window, size, False)
        return where(meets_padding * (out < 0), out.zeros_like(), out)

    def _averages(self, x: Tensor, window: Window, size: Shape) -> Tensor:
        return window_sums(x, window, size, 1 / math.prod(window.kernel))


def _without_surplus(values: Any, what: str, rank: int, least: int) -> Shape:
    """`per_axis`, with the further numbers that MXNet allows, if they are the default or repeat a single number."""
    numbers = as_ints(values, what)
    if set(numbers[rank:]) == {least} or len(set(numbers)) == 1:
        numbers = numbers[:rank]
    return per_axis(numbers, what, rank, least)


def _geometry(name: str, kernel: Any, global_pool: Any, convention: Any, stride: Any, pad: Any) -> dict[str, Any]:
    """The checked fields that place the windows."""
    convention = as_choice(convention, f"{name}: pooling_convention", ("valid", "full", "same"))
    if as_bool(global_pool, f"{name}: global_pool"):
        return {"global_pool": True, "pooling_convention": "valid", "kernel": (), "stride": (), "pad": ()}
    kernel = as_kernel(kernel, f"{name}: kernel")
    stride = _without_surplus(stride, f"{name}: stride", len(kernel), 1)
    pad = _without_surplus(pad, f"{name}: pad", len(kernel), 0)
    if convention == "same" and any(pad):
        raise InvalidArgument(f"{name}: the 'same' convention does its own padding, so pad must be 0, not {pad}")
    return {"global_pool": False, "pooling_convention": convention, "kernel": kernel, "stride": stride, "pad": pad}


@builds("Pooling")
def pooling(
    data: T = OMITTED,
    kernel: ShapeLike = (),
    pool_type: str = "max",
    global_pool: bool = False,
    cudnn_off: bool = False,
    pooling_convention: str = "valid",
    stride: ShapeLike = (),
    pad: ShapeLike = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
    **common: Unpack[Common],
) -> T:
    """The `max`, `avg`, `sum` or `lp` (the `p_value`-th root of the sum of powers) of each window.

    The convention `valid` drops a last window that overhangs the padding, `full` keeps it, and `same`
    starts a window at every stride. An average counts the padding unless `count_include_pad` is False,
    and never the overhang. `global_pool` makes each plane one window. `cudnn_off` is a tuning hint, and unused.
    """
    geometry = _geometry("Pooling", kernel, global_pool, pooling_convention, stride, pad)
    if as_choice(pool_type, "Pooling: pool_type", ("max", "avg", "sum", "lp")) == "lp" and p_value is None:
        raise InvalidArgument("Pooling: pool_type 'lp' needs a p_value")
    # Global pooling has no kernel to give the number of axes.
    rank = len(geometry["kernel"]) or next((axes for axes, names in LAYOUTS.items() if layout in names), 2)
    op = cached_op(
        Pooling,
        pool_type=pool_type,
        p_value=None if p_value is None else as_count(p_value, "Pooling: p_value"),
        count_include_pad=None if count_include_pad is None else as_bool(count_include_pad, "count_include_pad"),
        layout=as_layout(layout, "Pooling: layout", rank),
        **geometry,
    )
    return apply_shortened(op, (data,), common)


@builds("Pooling_v1")
def pooling_v1(
    data: T = OMITTED,
    kernel: ShapeLike = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    stride: ShapeLike = (),
    pad: ShapeLike = (),
    **common: Unpack[Common],
) -> T:
    """The `Pooling` of old graphs: a maximum sees the padding as zeros, and an average counts the whole window."""
    as_choice(pooling_convention, "Pooling_v1: pooling_convention", ("valid", "full"))
    geometry = _geometry("Pooling_v1", kernel, global_pool, pooling_convention, stride, pad)
    op = _PoolingV1(pool_type=as_choice(pool_type, "Pooling_v1: pool_type", ("max", "avg", "sum")), **geometry)
    return apply1(op, data, common)
