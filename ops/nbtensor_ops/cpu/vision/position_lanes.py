"""Convolutions with few filters in a group, depthwise ones above all, on the layout of `sliding`.

A vector holds 16 neighbouring outputs. Where a task is one plane, it makes its own grids, which stay in the cache.
"""

from typing import Any

from nbtensor_ops.cpu.linalg.tiles import add_products
from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.cpu.vision.grids import clear_grids, copy_plane, shares_of, tasks_in
from nbtensor_ops.cpu.vision.sliding import Sweep
from nbtensor_ops.direct_windows import clamped
from nbtensor_ops.formulas import add
from nbtensor_ops.kernel import FLOAT32, grain_for, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, IdRows, Ids, Number, Real, Rows, RowsOut, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.maths import fma
from nbtensor_ops.simd import LANES, lane, load, register_count, splat, store
from nbtensor_ops.summation import TERMS_PER_BLOCK, settle
from nbtensor_ops.windows import Bounds

TILE_FILTERS = 4
# With more filters in a group than this, tiles of filters are quicker than one filter at a time.
MOST_SINGLE_FILTERS = 2
# The weight gradient is summed in blocks of this many vectors, which stay in the cache and do not drift.
_VECTORS_PER_BLOCK = 256

Four = tuple[Number, Number, Number, Number]


@inline
def _start(bias: Flat, row: int) -> Number:
    return splat(bias, bias[row]) if len(bias) else splat(bias, 0)


@inline
def _add(a: Four, b: Four) -> Four:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@inline
def _settle(totals: Four, sums: Four) -> tuple[Four, Four]:
    a, b = settle(totals[0], sums[0]), settle(totals[1], sums[1])
    c, d = settle(totals[2], sums[2]), settle(totals[3], sums[3])
    return (a[0], b[0], c[0], d[0]), (a[1], b[1], c[1], d[1])


@inline
def _store_filters(target: Any, vectors: IdRows, vector: int, end: int, sums: Four) -> None:
    """Whole vectors where those before `end`, which follow in this call, overwrite the surplus."""
    out, plane, others, low, high = target
    size, position = out.shape[2], vectors[3 * vector + 1]
    at, count = plane * size + position, vectors[3 * end - 2] + vectors[3 * end - 1] - position
    store(out, at, count, clamped(sums[0], low, high))
    if others > 0:
        store(out, at + size, count, clamped(sums[1], low, high))
    if others > 1:
        store(out, at + 2 * size, count, clamped(sums[2], low, high))
    if others > 2:
        store(out, at + 3 * size, count, clamped(sums[3], low, high))


@kernel([FLOAT32])
def _convolve_tiles(
    lo: int, hi: int, x: Flat, group_step: int, weight: Rows, bias: Flat, offsets: Ids, vectors: IdRows, groups: int,
    low: Real, high: Real, out: CubeOut,
) -> None:  # fmt: skip
    """Four filters at one vector of outputs, or with enough registers at two. An overhang repeats the last."""
    filters, count, width = len(weight) // groups, len(vectors), 2 if register_count(x) >= 32 else 1
    zero = splat(x, 0)
    for rest in range(lo // count, (hi - 1) // count + 1):
        image, group, end = rest // groups, rest % groups, min(hi - rest * count, count)
        last = (group + 1) * filters - 1
        for f0 in range(group * filters, last + 1, TILE_FILTERS):
            f1, f2, f3 = min(f0 + 1, last), min(f0 + 2, last), min(f0 + 3, last)
            starts = _start(bias, f0), _start(bias, f1), _start(bias, f2), _start(bias, f3)
            for vector in range(max(lo - rest * count, 0), end, width):
                right = min(vector + 1, end - 1)
                at_a, at_b = rest * group_step + vectors[3 * vector], rest * group_step + vectors[3 * right]
                a = b = starts
                total_a = total_b = (zero, zero, zero, zero)
                tap = 0
                while True:
                    stop = min(tap + TERMS_PER_BLOCK, len(offsets))
                    while tap < stop:
                        factors = weight[f0, tap], weight[f1, tap], weight[f2, tap], weight[f3, tap]
                        a = add_products(load(x, at_a + offsets[tap], LANES), factors, a)
                        b = add_products(load(x, at_b + offsets[tap], LANES), factors, b)
                        tap += 1
                    if tap == len(offsets):
                        break
                    (total_a, a), (total_b, b) = _settle(total_a, a), _settle(total_b, b)
                if tap > TERMS_PER_BLOCK:
                    a, b = _add(total_a, a), _add(total_b, b)
                target = out, image * out.shape[1] + f0, f3 - f0, low, high
                _store_filters(target, vectors, vector, end, a)
                if width == 2:
                    _store_filters(target, vectors, right, end, b)


@inline
def _store_in_order(target: Any, position: int, value: Number) -> None:
    """A whole vector if the plane has room, since the next one overwrites the surplus."""
    out, plane, low, high = target
    store(out, plane * out.shape[2] + position, out.shape[2] - position, clamped(value, low, high))


@kernel([FLOAT32])
def _convolve_planes(
    lo: int, hi: int, x: Flat, size: int, boxes: IdRows, pitch: int, channels: int, weight: Rows, bias: Flat,
    offsets: Ids, vectors: IdRows, groups: int, low: Real, high: Real, grids: RowsOut, out: CubeOut,
) -> None:  # fmt: skip
    """One filter at a time, at four vectors of outputs. A task is one group of one image."""
    filters, origin, last, zero = len(weight) // groups, lo * grids.shape[1], len(vectors) - 1, splat(x, 0)
    stop, group = origin + grids.shape[1], lo * (len(out) * groups) // len(grids) % groups
    clear_grids(grids, origin, stop, zero)
    for task in tasks_in(lo, hi, len(grids), len(out) * groups):
        for channel in range(channels):
            copy_plane(x, (task * channels + channel) * size, boxes, grids, origin + channel * pitch, zero)
        for number in range(filters):
            row, target = group * filters + number, (out, task * filters + number, low, high)
            start, v0 = _start(bias, row), 0
            while v0 <= last:
                v1, v2, v3 = min(v0 + 1, last), min(v0 + 2, last), min(v0 + 3, last)
                at0, at1 = origin + vectors[3 * v0], origin + vectors[3 * v1]
                at2, at3 = origin + vectors[3 * v2], origin + vectors[3 * v3]
                sums, totals, tap = (start, start, start, start), (zero, zero, zero, zero), 0
                while True:
                    end = min(tap + TERMS_PER_BLOCK, len(offsets))
                    while tap < end:
                        at = offsets[tap]
                        near = load(grids, at0 + at, LANES), load(grids, at1 + at, LANES)
                        far = load(grids, at2 + at, LANES), load(grids, at3 + at, LANES)
                        sums, tap = add_products(weight[row, tap], near + far, sums), tap + 1
                    if tap == len(offsets):
                        break
                    totals, sums = _settle(totals, sums)
                if tap > TERMS_PER_BLOCK:
                    sums = _add(totals, sums)
                _store_in_order(target, vectors[3 * v0 + 1], sums[0])
                _store_in_order(target, vectors[3 * v1 + 1], sums[1])
                _store_in_order(target, vectors[3 * v2 + 1], sums[2])
                _store_in_order(target, vectors[3 * v3 + 1], sums[3])
                v0 += 4
        group = group + 1 if group + 1 < groups else 0


def sum_taps(sweep: Sweep, x: Buffer, weight: Buffer, bias: Buffer, groups: int, bounds: Bounds, out: Buffer) -> None:
    """Write a convolution to `out`."""
    grids, channels, filters = sweep.grids, weight.shape[1], len(weight) // groups
    tables, taps, vectors = (sweep.offsets, sweep.vectors, groups, *bounds), len(sweep.offsets), len(sweep.vectors)
    if filters > MOST_SINGLE_FILTERS and x.dtype == FLOAT32:  # a tile of float64 would not fit AVX2's registers
        work = len(x) * groups * vectors, grain_for((taps + 4) * filters // 2)
        _convolve_tiles[x.dtype](*work, grids.of(x), channels * grids.pitch, weight, bias, *tables, out)
    else:
        shares = shares_of(len(x) * groups, 2 * (taps + LANES) * vectors * filters)
        planes, scratch = (
            (grids.plane_size, grids.boxes, grids.pitch, channels),
            sweep.scratch(shares, channels, x.dtype),
        )
        _convolve_planes[x.dtype](shares, 1, x, *planes, weight, bias, *tables, scratch, out)


@inline
def _correlate_taps(inputs: Any, block: Any, tap: int, out: CubeOut, at: int, width: int) -> None:
    """One block's sums for `width` taps from `tap`, which go to the flat index `at + tap`."""
    (grids, origin, offsets, vectors, y), (plane, vector, stop) = inputs, block
    last = len(offsets) - 1
    at0, at1 = origin + offsets[tap], origin + offsets[min(tap + 1, last)]
    at2, at3 = origin + offsets[min(tap + 2, last)], origin + offsets[min(tap + 3, last)]
    at4 = origin + offsets[min(tap + 4, last)]
    s0 = s1 = s2 = s3 = s4 = splat(y, 0)
    while vector < stop:
        source, head = vectors[3 * vector], load(y, plane + vectors[3 * vector + 1], vectors[3 * vector + 2])
        s0 = fma(head, load(grids, at0 + source, LANES), s0)
        if width > 1:
            s1, s2 = fma(head, load(grids, at1 + source, LANES), s1), fma(head, load(grids, at2 + source, LANES), s2)
            s3 = fma(head, load(grids, at3 + source, LANES), s3)
        if width > 4:
            s4 = fma(head, load(grids, at4 + source, LANES), s4)
        vector += 1
    stop = min(tap + width, last + 1)
    while tap < stop:
        out[at + tap] = lane(fold(add, s0), 0)
        s0, s1, s2, s3, tap = s1, s2, s3, s4, tap + 1


@kernel([FLOAT32])
def _correlate_planes(
    lo: int, hi: int, x: Cube, boxes: IdRows, y: Cube, offsets: Ids, vectors: IdRows, groups: int, grids: RowsOut,
    out: CubeOut,
) -> None:  # fmt: skip
    """Each row of `out` is the weight gradient from one block of one image. A task is one plane of `x`."""
    channels, filters, blocks, taps = x.shape[1] // groups, y.shape[1] // groups, len(out) // len(x), len(offsets)
    origin, zero = lo * grids.shape[1], splat(x, 0)
    inputs = grids, origin, offsets, vectors, y
    clear_grids(grids, origin, origin + grids.shape[1], zero)
    for plane in tasks_in(lo, hi, len(grids), len(x) * x.shape[1]):
        copy_plane(x, plane * x.shape[2], boxes, grids, origin, zero)
        image, channel = plane // x.shape[1], plane % x.shape[1]
        first, channel = channel // channels * filters, channel % channels
        for number in range(blocks):
            vector = number * _VECTORS_PER_BLOCK
            for row in range(first, first + filters):
                block = (image * y.shape[1] + row) * y.shape[2], vector, min(vector + _VECTORS_PER_BLOCK, len(vectors))
                at, tap = (((image * blocks + number) * y.shape[1] + row) * channels + channel) * taps, 0
                while tap < taps:
                    if tap + 1 == taps:
                        _correlate_taps(inputs, block, tap, out, at, 1)
                        tap += 1
                    elif tap + 4 >= taps or register_count(x) < 8:
                        _correlate_taps(inputs, block, tap, out, at, 4)
                        tap += 4
                    else:
                        _correlate_taps(inputs, block, tap, out, at, 5)
                        tap += 5


def correlate(sweep: Sweep, x: Buffer, y: Buffer, groups: int) -> Buffer:
    """Parts of a weight gradient, to be summed over the first axis. `sweep` is for a single channel.

    Lanes past the end of a row multiply other elements of `x` by zero, so an infinity there gives a false NaN.
    """
    taps, vectors = len(sweep.offsets), len(sweep.vectors)
    out = empty((len(x) * -(-vectors // _VECTORS_PER_BLOCK), y.shape[1], x.shape[1] // groups * taps), x.dtype)
    shares = shares_of(len(x) * x.shape[1], 2 * (taps + LANES) * vectors * y.shape[1] // groups)
    tables, scratch = (sweep.offsets, sweep.vectors, groups), sweep.scratch(shares, 1, x.dtype)
    _correlate_planes[x.dtype](shares, 1, x, sweep.grids.boxes, y, *tables, scratch, out)
    return out
