"""The passes that normalisations are made of.

Data is float32 or float64 of shape (outer, channels, inner), and every other buffer has one number
for each channel. Lanes run along `inner`, or across the channels if that has size 1.
"""

from nbtensor_ops.cpu.lines import VECTORS_PER_SUM
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, FlatOut, Number, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.maths import fma, where
from nbtensor_ops.simd import LANES, first_lanes, load, prefetch, splat, store
from nbtensor_ops.summation import settle

_ROWS_AHEAD = 16


@inline
def _strip(x: Cube, task: int) -> tuple[int, int]:
    """The first channel of a task, and how many it has."""
    return (task * LANES, min(x.shape[1] - task * LANES, LANES)) if x.shape[2] == 1 else (task, 1)


@inline
def _of_channel(numbers: Flat, channel: int, count: int) -> Number:
    return splat(numbers, numbers[channel]) if count == 1 else load(numbers, channel, count)


@inline
def _sums(a: Cube, a_center: Number, b: Cube, b_center: Number, channel: int, channels: int) -> tuple[Number, Number]:
    """The sums of `a - a_center` and of its product with `b - b_center`."""
    inner, pending = a.shape[2], 0
    total = products = recent_total = recent_products = zero = splat(a, 0)
    for outer in range(len(a)):
        if inner == 1:  # each row is in another place, which the processor does not foresee
            for end in (channel, channel + LANES - 1):
                prefetch(a, (outer + _ROWS_AHEAD, end, 0))
                prefetch(b, (outer + _ROWS_AHEAD, end, 0))
        for i in range(0, inner, LANES):
            count = channels if inner == 1 else inner - i
            left = where(first_lanes(count), load(a, (outer, channel, i), count) - a_center, zero)
            recent_total += left
            recent_products = fma(left, load(b, (outer, channel, i), count) - b_center, recent_products)
            pending += 1
            if pending == VECTORS_PER_SUM:
                total, recent_total = settle(total, recent_total)
                products, recent_products = settle(products, recent_products)
                pending = 0
    total, products = total + recent_total, products + recent_products
    return (total, products) if inner == 1 else (fold(add, total), fold(add, products))


def _tasks(x: Buffer) -> tuple[int, int]:
    """The size and grain of a launch over `_strip`s."""
    outer, channels, inner = x.shape
    return (
        (-(-channels // LANES), grain_for(outer * LANES)) if inner == 1 else (channels, grain_for(outer * inner + 32))
    )


@kernel()
def _moments(lo: int, hi: int, x: Cube, means: FlatOut, variances: FlatOut) -> None:
    size, zero = len(x) * x.shape[2], splat(x, 0)
    for task in range(lo, hi):
        channel, count = _strip(x, task)
        mean = _sums(x, zero, x, zero, channel, count)[0] / size
        store(means, channel, count, mean)
        store(variances, channel, count, _sums(x, mean, x, mean, channel, count)[1] / size)


def channel_moments(x: Buffer) -> tuple[Buffer, Buffer]:
    """The mean of each channel, and the mean of the squared distances from it."""
    means, variances = empty(x.shape[1:2], x.dtype), empty(x.shape[1:2], x.dtype)
    _moments[x.dtype](*_tasks(x), x, means, variances)
    return means, variances


@kernel()
def _channel_sums(lo: int, hi: int, a: Cube, b: Cube, center: Flat, totals: FlatOut, products: FlatOut) -> None:
    for task in range(lo, hi):
        channel, count = _strip(a, task)
        total, product = _sums(a, splat(a, 0), b, _of_channel(center, channel, count), channel, count)
        store(totals, channel, count, total)
        store(products, channel, count, product)


def channel_sums(a: Buffer, b: Buffer, center: Buffer) -> tuple[Buffer, Buffer]:
    """For each channel, the sum of `a` and the sum of `a * (b - center)`."""
    totals, products = empty(center.shape, a.dtype), empty(center.shape, a.dtype)
    _channel_sums[a.dtype](*_tasks(a), a, b, center, totals, products)
    return totals, products


@kernel()
def _affine(
    lo: int, hi: int, x: Cube, center: Flat, scale: Flat, shift: Flat, extra: Cube, extra_scale: Flat, out: CubeOut
) -> None:
    """A task is one row of channels if `inner` is 1, and otherwise one row of `inner`."""
    channels, across = x.shape[1], x.shape[2] == 1
    width = channels if across else x.shape[2]
    own = 0 if across else lo % max(channels, 1)
    for row in range(lo, hi):
        centers = scales = shifts = extra_scales = splat(x, 0)
        if not across:
            centers, scales, shifts = splat(x, center[own]), splat(x, scale[own]), splat(x, shift[own])
            extra_scales = splat(x, extra_scale[own]) if len(extra_scale) else extra_scales
            own = own + 1 if own + 1 < channels else 0
        for i in range(0, width, LANES):
            at = row * width + i
            count = width - i if across else hi * width - at  # the next row overwrites what spills into it
            if across:
                centers, scales, shifts = load(center, i, count), load(scale, i, count), load(shift, i, count)
            result = fma(load(x, at, count) - centers, scales, shifts)
            if len(extra_scale):
                result = fma(load(extra, at, count), load(extra_scale, i, count) if across else extra_scales, result)
            store(out, at, count, result)


def channel_affine(
    x: Buffer,
    center: Buffer,
    scale: Buffer,
    shift: Buffer,
    extra: Buffer | None = None,
    extra_scale: Buffer | None = None,
) -> Buffer:
    """`(x - center) * scale + shift`, plus `extra * extra_scale` if those are given. `extra` is shaped like `x`."""
    outer, channels, inner = x.shape
    rows, width = (outer, channels) if inner == 1 else (outer * channels, inner)
    out = empty(x.shape, x.dtype)
    second = (x, scale[:0]) if extra is None else (extra, extra_scale)
    _affine[x.dtype](rows, grain_for(width + LANES), x, center, scale, shift, *second, out)
    return out
