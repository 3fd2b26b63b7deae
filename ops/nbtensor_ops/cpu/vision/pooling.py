"""Max pooling, on float32 or float64 data of shape (batch, channels, *spatial). Windows have no dilation.

Where `chooses_taps` holds, a window's choice is the row-major number of its tap, kept in the data's dtype, or -1 for
its first element. Otherwise it is an int64 position in the plane, or -1 for none.
"""

import math
from typing import Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.reductions import fold
from nbtensor_ops.cpu.vision.direct import max_pool_directly
from nbtensor_ops.cpu.vision.grids import clear_grids, copy_plane, fill_run, shares_of, tasks_in
from nbtensor_ops.cpu.vision.halving import contest, halves_rows, max_of_pairs, scatter_to_pairs
from nbtensor_ops.cpu.vision.sliding import sweep_of
from nbtensor_ops.cpu.vision.tables import remembered
from nbtensor_ops.formulas import maximum, minimum
from nbtensor_ops.kernel import FLOAT32, INT64, grain_for, kernel
from nbtensor_ops.language import Constant, FlatOut, IdRows, Ids, Rows, RowsOut, inline
from nbtensor_ops.launcher import empty, zeros
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, first_lanes, lane, lane_bits, load, scalar, splat, store
from nbtensor_ops.windows import Window, chooses_taps, geometry, three_axes

_chooses_taps = remembered(lambda _: 0)(chooses_taps)
_halves_rows = remembered(lambda _: 0)(halves_rows)


@kernel([FLOAT32])
def _max_pool(
    lo: int, hi: int, x: Rows, boxes: IdRows, offsets: Ids, vectors: IdRows, grids: RowsOut, out: RowsOut,
    choices: RowsOut,
) -> None:  # fmt: skip
    origin, stop, lowest, size = lo * grids.shape[1], (lo + 1) * grids.shape[1], splat(x, -math.inf), out.shape[1]
    clear_grids(grids, origin, stop, lowest)
    for plane in tasks_in(lo, hi, len(grids), len(x)):
        copy_plane(x, plane * x.shape[1], boxes, grids, origin, lowest)
        for vector in range(len(vectors)):
            source, target = origin + vectors[3 * vector], vectors[3 * vector + 1]
            best, choice, number = lowest, splat(x, -1), splat(x, 0)
            for tap in range(len(offsets)):
                best, choice = contest(load(grids, source + offsets[tap], LANES), number, best, choice)
                number += 1
            # The next vector overwrites the surplus of this one.
            store(out, (plane, target), size - target, best)
            store(choices, (plane, target), size - target, choice)


@kernel([FLOAT32])
def _max_of_planes(lo: int, hi: int, x: Rows, out: FlatOut, choices: FlatOut) -> None:
    """Global pooling, whose taps are the positions in a plane."""
    size, lowest, numbers = x.shape[1], splat(x, -math.inf), splat(x, 0)
    for count in range(1, LANES):
        numbers = where(first_lanes(count), numbers, numbers + 1)
    for plane in range(lo, hi):
        best, choice, number, at = lowest, numbers, numbers, 0
        has_nan = best != best
        while at < size:
            value = where(first_lanes(size - at), load(x, (plane, at), x.size - plane * size - at), lowest)
            wins, has_nan = value > best, has_nan | (value != value)
            best, choice, number, at = where(wins, value, best), where(wins, number, choice), number + LANES, at + LANES
        first = lane(fold(minimum, where(best == fold(maximum, best), choice, splat(x, math.inf))), 0)
        position = int(first)
        if lane_bits(has_nan):
            position = size - 1
            while x[plane, position] == x[plane, position]:
                position -= 1
        out[plane], choices[plane] = x[plane, position], position


def _planes(x: Buffer) -> Buffer:
    return x.reshape(x.shape[0] * x.shape[1], math.prod(x.shape[2:]))


def _layers(x: Buffer) -> Buffer:
    """`x` as a stack of matrices."""
    depth, height, width = three_axes(x.shape[2:])
    return x.reshape(len(x) * x.shape[1] * depth, height, width)


def max_pool(x: Buffer, window: Window, out_size: Shape, lowest: float) -> tuple[Buffer, Buffer]:
    """The largest element of each window, and its choice; both are (batch, channels, *out_size).

    Padding is never chosen. The first of equal elements wins, and a NaN beats everything before it.
    A window that holds no element gives `lowest` and no choice.
    """
    size, shape = x.shape[2:], (*x.shape[:2], *out_size)
    if not _chooses_taps(size, window, out_size):
        return max_pool_directly(x, window, out_size, lowest)
    planes, out, choices = _planes(x), empty(shape, x.dtype), empty(shape, x.dtype)
    if window.is_plane(size, out_size):
        _max_of_planes[x.dtype](len(planes), grain_for(planes.shape[1] + 4 * LANES), planes, out, choices)
    elif x.dtype == FLOAT32 and _halves_rows(size, window, out_size):
        x, grain = _layers(x), grain_for(math.prod(size[-2:]))
        max_of_pairs[x.dtype](len(x), grain, x, three_axes(window.kernel)[1], _layers(out), _layers(choices))
    elif out.size:
        sweep = sweep_of(size, window, out_size, 1)
        assert sweep is not None  # `chooses_taps` asks for grids
        shares = shares_of(len(planes), 8 * len(sweep.offsets) * len(sweep.vectors))
        tables, scratch = (sweep.grids.boxes, sweep.offsets, sweep.vectors), sweep.scratch(shares, 1, x.dtype)
        _max_pool[x.dtype](shares, 1, planes, *tables, scratch, _planes(out), _planes(choices))
    return out, choices


@remembered(lambda tables: tables[1].nbytes)
def _tap_tables(size: Shape, window: Window, out_size: Shape) -> tuple[Buffer, Buffer]:
    """The `geometry`, and the position in a plane of each tap from the first."""
    taps = np.zeros(1, np.int64)
    for length, kernel_size in zip(size, window.kernel, strict=True):
        taps = np.add.outer(taps * length, np.arange(kernel_size)).ravel()
    return np.array(geometry(size, out_size, window), INT64), taps


@inline
def _move(planes: Any, plane: int, output: int, position: int, scatters: int) -> None:
    source, gate, out = planes
    if not scatters:
        out[plane, output] = source[plane, position]
    elif len(gate):
        out[plane, position] += where(gate[plane, position] > 0, source[plane, output], scalar(out, 0))
    else:
        out[plane, position] += source[plane, output]


@kernel([(FLOAT32, scatters) for scatters in (False, True)])
def _follow_taps(
    lo: int,
    hi: int,
    source: Rows,
    choices: Rows,
    gate: Rows,
    shape: IdRows,
    taps: Ids,
    out: RowsOut,
    scatters: Constant,
) -> None:
    height, width, rows, columns = shape[0, 1], shape[0, 2], shape[1, 1], shape[1, 2]
    step_z, step_y, step_x = shape[3, 0], shape[3, 1], shape[3, 2]
    front, top, left = -shape[5, 0], -shape[5, 1], -shape[5, 2]
    for plane in range(lo, hi):
        if scatters:
            fill_run(out, plane * out.shape[1], (plane + 1) * out.shape[1], splat(out, 0))
        for layer in range(shape[1, 0]):
            for row in range(rows):
                z, y, first = front + layer * step_z, top + row * step_y, (layer * rows + row) * columns
                for column in range(columns):
                    x, tap = left + column * step_x, int(choices[plane, first + column])
                    if tap >= 0:
                        position = (z * height + y) * width + x + taps[tap]
                    else:
                        position = (max(z, 0) * height + max(y, 0)) * width + max(x, 0)
                    _move((source, gate, out), plane, first + column, position, scatters)


@kernel([(FLOAT32, scatters) for scatters in (False, True)])
def _follow_positions(
    lo: int, hi: int, source: Rows, positions: IdRows, gate: Rows, out: RowsOut, scatters: Constant
) -> None:
    for plane in range(lo, hi):
        for i in range(positions.shape[1]):
            if positions[plane, i] >= 0:
                _move((source, gate, out), plane, i, positions[plane, i], scatters)


def _follow(
    source: Buffer, choices: Buffer, gate: Buffer | None, window: Window, size: Shape, scatters: bool
) -> Buffer:
    shape, key = (*source.shape[:2], *size) if scatters else choices.shape, (source.dtype, scatters)
    planes = _planes(source)
    work = (
        len(planes),
        grain_for(2 * math.prod(size)),
        planes,
        _planes(choices),
        planes[:0] if gate is None else _planes(gate),
    )
    if choices.dtype == INT64:
        out = zeros(shape, source.dtype)
        _follow_positions[key](*work, _planes(out))
    else:
        out = empty(shape, source.dtype)
        _follow_taps[key](*work, *_tap_tables(size, window, choices.shape[2:]), _planes(out))
    return out


def scatter_chosen(y: Buffer, choices: Buffer, window: Window, size: Shape, gate: Buffer | None = None) -> Buffer:
    """Zeros of shape (batch, channels, *size), with each element of `y` added where its window chose.

    With a `gate` of that shape, the result stays zero wherever the gate is not positive.
    """
    if choices.dtype != FLOAT32 or not _halves_rows(size, window, y.shape[2:]):
        return _follow(y, choices, gate, window, size, True)
    out, layers, height = empty((*y.shape[:2], *size), y.dtype), _layers(y), three_axes(window.kernel)[1]
    gate, grain = layers[:0] if gate is None else _layers(gate), grain_for(math.prod(size[-2:]))
    scatter_to_pairs[y.dtype](len(layers), grain, layers, _layers(choices), gate, height, _layers(out))
    return out


def gather_chosen(x: Buffer, choices: Buffer, window: Window) -> Buffer:
    """The element of `x` that each window chose, or zero for no choice, in the shape of `choices`."""
    return _follow(x, choices, None, window, x.shape[2:], False)
