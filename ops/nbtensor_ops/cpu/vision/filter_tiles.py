"""The kernels of convolutions with many filters: a vector holds 16 filters, and a register tile six windows.

They compute `out[lane, row] = sum(x[rows[row] + terms[k]] * panels[k, lane])` over `k`. The elements of `x` are read
one at a time, so no stride, dilation or size of plane wastes a lane. `filter_lanes` says what the rows and terms are.
"""

from typing import Any

from nbtensor_ops.cpu.vision.grids import tasks_in
from nbtensor_ops.direct_windows import clamped
from nbtensor_ops.kernel import FLOAT32, kernel
from nbtensor_ops.language import Cube, CubeOut, Flat, IdRows, Ids, Number, Real, inline
from nbtensor_ops.maths import fma, where
from nbtensor_ops.simd import LANES, first_lanes, lane_bits, load, load_columns, prefetch, register_count, splat, store

# The hardware finds longer runs of memory by itself.
_PREFETCHED_COLUMNS = 64

Pair = tuple[Number, Number]


@inline
def _place(places: IdRows, segment: int, columns: int, column: int) -> int:
    return places[column, 0] + segment * places[column, 1] if len(places) else segment * columns + column


@kernel([FLOAT32])
def pack_panels(
    lo: int, hi: int, source: Flat, group_step: int, segment_step: int, lanes: int, columns: int, places: IdRows,
    panels: CubeOut,
) -> int:  # fmt: skip
    """Transpose matrices of `lanes` rows and `columns`, and return 1 if they hold an infinity or NaN.

    Each group has several such segments, whose columns become the terms of its panels: in order, or at
    `places[column, 0] + segment * places[column, 1]`. A task is one segment of one panel.
    """
    depth, zero = panels.shape[1], splat(source, 0)
    segments, per_group, poison = depth // columns, (lanes + LANES - 1) // LANES, zero
    for panel in range(lo // segments, (hi - 1) // segments + 1):
        group, first = panel // per_group, panel % per_group * LANES
        count = min(lanes - first, LANES)
        kept = first_lanes(count)
        for segment in range(max(lo - panel * segments, 0), min(hi - panel * segments, segments)):
            at = group * group_step + segment * segment_step + first * columns
            for line in range(columns if columns <= _PREFETCHED_COLUMNS else 0):
                prefetch(source, at + 3 * segment_step + line * LANES)
            if columns >= 4 and at + LANES * columns <= len(source):
                for start in range(0, columns, 4):
                    column = min(start, columns - 4)
                    a, b, c, d = load_columns(source, at + column, columns)
                    a, b, c, d = where(kept, a, zero), where(kept, b, zero), where(kept, c, zero), where(kept, d, zero)
                    poison += fma(a, zero, b * zero) + fma(c, zero, d * zero)
                    store(panels, (panel, _place(places, segment, columns, column), 0), LANES, a)
                    store(panels, (panel, _place(places, segment, columns, column + 1), 0), LANES, b)
                    store(panels, (panel, _place(places, segment, columns, column + 2), 0), LANES, c)
                    store(panels, (panel, _place(places, segment, columns, column + 3), 0), LANES, d)
                continue
            for column in range(columns):
                value = load(source, at, count) if columns == 1 else zero
                left = 0 if columns == 1 else count
                while left:
                    value = where(first_lanes(left), source[at + (left - 1) * columns + column], value)
                    left -= 1
                poison = fma(value, zero, poison)
                store(panels, (panel, _place(places, segment, columns, column), 0), LANES, value)
    return 1 if lane_bits(poison != poison) else 0


@inline
def _takes_pairs(x: Flat) -> bool:
    """Whether the registers have room for a tile of two panels."""
    return register_count(x) >= 32


@inline
def _plus(value: Number, weights: Pair, sums: Pair) -> Pair:
    return fma(value, weights[0], sums[0]), fma(value, weights[1], sums[1])


@inline
def _keep(target: Any, row: int, sums: Pair) -> None:
    totals, at, between, adds, out, corner = target
    # Sixteen rows fetch the lines that they will be written to, one in each plane.
    prefetch(out, corner + (row & (LANES - 1)) * out.shape[2] + (row & -LANES))
    at += row * LANES
    store(totals, at, LANES, load(totals, at, LANES) + sums[0] if adds else sums[0])
    if _takes_pairs(totals):
        store(totals, at + between, LANES, load(totals, at + between, LANES) + sums[1] if adds else sums[1])


@inline
def _tile(left: Any, right: Any, target: Any, row: int, height: int) -> None:
    """One block of terms for `height` rows."""
    (x, origin, rows, terms, rows_ahead), (panels, first_panel, second_panel, k, stop) = left, right
    at0, at1, ahead = origin + rows[2 * row], origin + rows[2 * row + 2], origin + rows[2 * (row + rows_ahead)]
    at2, at3 = origin + rows[2 * row + 4], origin + rows[2 * row + 6]
    at4, at5 = origin + rows[2 * row + 8], origin + rows[2 * row + 10]
    s0 = s1 = s2 = s3 = s4 = s5 = (splat(x, 0), splat(x, 0))
    while k < stop:
        term = terms[k]
        prefetch(x, ahead + term)
        weights = load(panels, first_panel + k * LANES, LANES), load(panels, second_panel + k * LANES, LANES)
        s0, s1 = _plus(x[at0 + term], weights, s0), _plus(x[at1 + term], weights, s1)
        if height > 2:
            s2, s3 = _plus(x[at2 + term], weights, s2), _plus(x[at3 + term], weights, s3)
        if height > 4:
            s4, s5 = _plus(x[at4 + term], weights, s4), _plus(x[at5 + term], weights, s5)
        k += 1
    _keep(target, rows[2 * row + 1], s0)
    _keep(target, rows[2 * row + 3], s1)
    if height > 2:
        _keep(target, rows[2 * row + 5], s2)
        _keep(target, rows[2 * row + 7], s3)
    if height > 4:
        _keep(target, rows[2 * row + 9], s4)
        _keep(target, rows[2 * row + 11], s5)


@inline
def _tiles(left: Any, right: Any, target: Any, row: int, stop: int) -> None:
    """The number of rows is even, and not 2."""
    while row < stop:
        if register_count(left[0]) < 8:
            _tile(left, right, target, row, 2)
            row += 2
        elif stop - row == 4 or stop - row == 8:
            _tile(left, right, target, row, 4)
            row += 4
        else:
            _tile(left, right, target, row, 6)
            row += 6


@inline
def _write_planes(
    totals: Flat, at: int, count: int, ending: Any, image: int, first: int, last: int, start: int
) -> None:
    """Transpose `count` rows of totals into the planes from `first` to `last`, adding the bias on the way."""
    bias, has_bias, low, high, out = ending
    zero, size = splat(out, 0), out.shape[2]
    for plane in range(first, last + 1, 4):
        b0 = b1 = b2 = b3 = zero
        if has_bias:
            b0, b1 = splat(out, bias[plane]), splat(out, bias[min(plane + 1, last)])
            b2, b3 = splat(out, bias[min(plane + 2, last)]), splat(out, bias[min(plane + 3, last)])
        to, i = (image * out.shape[1] + plane) * size + start, 0
        while i < count:
            # The last vector steps back to be whole, if it can.
            i = max(min(i, count - LANES), 0)
            a, b, c, d = load_columns(totals, at + i * LANES + plane - first, LANES)
            store(out, to + i, count, clamped(a + b0, low, high))
            if plane + 1 <= last:
                store(out, to + size + i, count, clamped(b + b1, low, high))
            if plane + 2 <= last:
                store(out, to + 2 * size + i, count, clamped(c + b2, low, high))
            if plane + 3 <= last:
                store(out, to + 3 * size + i, count, clamped(d + b3, low, high))
            i += LANES


@kernel([FLOAT32])
def multiply_panels(
    lo: int, hi: int, x: Flat, group_step: int, rows: Ids, bands: IdRows, terms: Ids, runs: IdRows,
    per_block: int, rows_ahead: int, panels: Cube, groups: int, bias: Flat, low: Real, high: Real, totals: CubeOut,
    out: CubeOut,
) -> None:  # fmt: skip
    """A task is one panel for one band of an image's outputs.

    Each share of the tasks has `totals` for two panels, with a spare row after those of a band.
    `rows` has pairs: a position in `x`, and one in the band. Phase `p` of a band has those from `bands[band, p]` to
    the next, and the terms from `runs[part, p]` to the next. `out` has every image for each part of the sum.
    Terms go in blocks of at most `per_block`, which stay in the first-level cache while the rows pass over them.
    """
    lanes, per_group, depth = out.shape[1] // groups, len(panels) // groups, panels.shape[1]
    between, images = totals.shape[2], len(out) // len(runs)
    at, band_size = lo * 2 * between, between // LANES - 1
    for task in tasks_in(lo, hi, len(totals), len(out) * len(bands) * len(panels)):
        rest, number = task // per_group, task % per_group
        if _takes_pairs(x) and number % 2:
            continue
        rest, band = rest // len(bands), rest % len(bands)
        image, group = rest // groups, rest % groups
        panel, run = group * per_group + number, image // images
        is_pair = _takes_pairs(x) and number + 1 < per_group
        left = x, (image % images * groups + group) * group_step, rows, terms, rows_ahead
        start = band * band_size
        corner = (image * out.shape[1] + group * lanes + number * LANES) * out.shape[2] + start + LANES - 1
        for phase in range(runs.shape[1] - 1):
            first, count = runs[run, phase], runs[run, phase + 1] - runs[run, phase]
            blocks = max((count + per_block - 1) // per_block, 1)
            for block in range(blocks):
                k, stop = first + block * count // blocks, first + (block + 1) * count // blocks
                right = panels, panel * depth * LANES, (panel + is_pair) * depth * LANES, k, stop
                target = totals, at, between, block > 0, out, corner
                _tiles(left, right, target, bands[band, phase], bands[band, phase + 1])
        ending, count = (bias, len(bias) > 0 and run == 0, low, high, out), min(band_size, out.shape[2] - start)
        for half in range(1 + is_pair):
            first = group * lanes + (number + half) * LANES
            last = min(first + LANES, (group + 1) * lanes) - 1
            _write_planes(totals, at + half * between, count, ending, image, first, last, start)
