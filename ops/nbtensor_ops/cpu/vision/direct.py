"""The kernels for `direct_windows`: the way round the grids of `sliding`, where those would be wasteful or wrong."""

from typing import Any

import numpy as np

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.direct_windows import clamped, data_element, largest, output_element, weight_element
from nbtensor_ops.kernel import FLOAT32, INT64, grain_for, kernel
from nbtensor_ops.language import Flat, FlatOut, Formula, IdRows, IdsOut, Real, inline
from nbtensor_ops.launcher import empty
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES, lane_bits, load, scalar, splat
from nbtensor_ops.windows import UNBOUNDED, Bounds, Geometry, Window, geometry

_SCAN_GRAIN = 1 << 16


@kernel([FLOAT32])
def _find_non_finite(lo: int, hi: int, x: Flat) -> int:
    zeros = splat(x, 0)
    for at in range(lo, hi, LANES):
        zeros += load(x, at, hi - at) * splat(x, 0)
    return 1 if lane_bits(zeros != zeros) else 0


def is_finite(x: Buffer) -> bool:
    """Whether `x` has no infinity and no NaN."""
    return not _find_non_finite[x.dtype](x.size, _SCAN_GRAIN, x)


@inline
def _row(table: IdRows, row: int) -> Any:
    return table[row, 0], table[row, 1], table[row, 2], table[row, 3]


@inline
def _six_rows(table: IdRows) -> Geometry:
    return _row(table, 0), _row(table, 1), _row(table, 2), _row(table, 3), _row(table, 4), _row(table, 5)


@kernel([(FLOAT32, element) for element in (output_element, data_element, weight_element)])
def _sum_directly(
    lo: int, hi: int, a: Flat, b: Flat, bias: Flat, table: IdRows, plane: int, only_nan: int, low: Real,
    high: Real, out: FlatOut, element: Formula,
) -> None:  # fmt: skip
    shape = _six_rows(table) + (_row(table, 6),)  # noqa: RUF005
    for i in range(lo, hi):
        if not only_nan or out[i] != out[i]:
            start = bias[i // plane % len(bias)] if len(bias) else scalar(out, 0)
            out[i] = clamped(element(a, b, start, i, shape), low, high)


def sum_directly(
    element: Formula, a: Buffer, b: Buffer, bias: Buffer, shape: list[Shape], out: Buffer, only_nan: bool,
    bounds: Bounds = UNBOUNDED,
) -> None:  # fmt: skip
    """Write `out`, or only its elements that are NaN. `shape` is a `convolution_geometry`, and `bias` may be empty."""
    if out.size:
        grain, table = grain_for(64 + 8 * max(a.size, b.size) // out.size), np.array(shape, INT64)
        _sum_directly[out.dtype, element](out.size, grain, a, b, bias, table, out[0, 0].size, only_nan, *bounds, out)


@kernel([FLOAT32])
def _max_pool(lo: int, hi: int, x: Flat, table: IdRows, lowest: Real, out: FlatOut, positions: IdsOut) -> None:
    shape = _six_rows(table)
    layers, rows, columns, count = shape[1]
    for plane in range(lo, hi):
        i = plane * count
        for layer in range(layers):
            for row in range(rows):
                for column in range(columns):
                    out[i], positions[i] = largest(x, plane, (layer, row, column), lowest, shape)
                    i += 1


def max_pool_directly(x: Buffer, window: Window, out_size: Shape, lowest: float) -> tuple[Buffer, Buffer]:
    """`max_pool`, with positions for choices."""
    out, positions = (empty((*x.shape[:2], *out_size), dtype) for dtype in (x.dtype, INT64))
    table, planes = np.array(geometry(x.shape[2:], out_size, window), INT64), len(x) * x.shape[1]
    _max_pool[x.dtype](planes, grain_for(4 * int(table[0, 3])), x, table, lowest, out, positions)
    return out, positions
