"""An array with borders around it, written in one pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cpu.movement.runs import (
    GRAIN,
    TILE,
    WORDS,
    as_word,
    copy_column,
    copy_runs,
    divided,
    fill_run,
    word_producer,
)
from nbtensor_ops.kernel import INT64, kernel
from nbtensor_ops.language import Flat, FlatOut, IdRows, inline
from nbtensor_ops.layout import Shape

_CONSTANT, _EDGE, _REFLECT = range(3)
_MODES = {"constant": _CONSTANT, "edge": _EDGE, "reflect": _REFLECT}


@inline
def _origin(at: int, length: int, mode: int) -> int:
    """The position in the source that stands at `at`, which may lie in a border; -1 for the constant."""
    if 0 <= at < length:
        return at
    if mode == _CONSTANT:
        return -1
    if mode == _EDGE:
        return 0 if at < 0 else length - 1
    return -at if at < 0 else 2 * (length - 1) - at


@inline
def _plane(number: int, axes: Any, mode: int) -> int:
    """Where in the source the plane with this number starts; -1 if it is all the constant."""
    start, stride = 0, axes[0, 2] * axes[1, 2]
    for axis in range(2, len(axes)):
        number, position = divided(number, axes[axis, 0])
        at = _origin(position - axes[axis, 1], axes[axis, 2], mode)
        if at < 0:
            return -1
        start, stride = start + at * stride, stride * axes[axis, 2]
    return start


@kernel([word for word in WORDS if word.itemsize >= 4])
def _pad(lo: int, hi: int, x: Flat, axes: IdRows, mode: int, constant: Flat, out: FlatOut) -> None:
    """Each of `axes`, innermost first, has its padded size, the border before it and its size in `x`."""
    width, left, length, height, top, depth = axes[0, 0], axes[0, 1], axes[0, 2], axes[1, 0], axes[1, 1], axes[1, 2]
    rest, first = divided(lo, width)
    number, row = divided(rest, height)
    most_rows = max(1, TILE // width)
    while lo < hi:
        # A block is a few whole rows of one plane, or else the columns from `first` to `last` of one row.
        last, rows, plane = min(width, first + min(hi - lo, TILE)), 1, _plane(number, axes, mode)
        if last - first == width:
            rows = min(height - row, most_rows)
            rows = rows if rows * width <= hi - lo else (hi - lo) // width
        start, stop = min(max(left, first), last), min(max(left + length, first), last)
        if mode == _CONSTANT:  # the block stays in the first cache, where that is quicker than a fill of each gap
            fill_run(out, lo, rows * (last - first), constant[0])
        at, end = row, row + rows
        while at < end and plane >= 0:
            is_inside = top <= at < top + depth
            count = min(end, top if at < top else top + depth if is_inside else end) - at
            if is_inside or mode != _CONSTANT:
                source, target = plane + _origin(at - top, depth, mode) * length, lo - first + (at - row) * width
                down = length if is_inside else -length if mode == _REFLECT else 0
                copy_runs(x, source + start - left, down, out, target + start, width, count, stop - start)
                column = first if first < start else stop
                while column < last and mode != _CONSTANT:
                    repeated = source + _origin(column - left, length, mode)
                    copy_column(x, repeated, down, out, target + column, width, count)
                    column = stop if column + 1 == start else column + 1
            at += count
        lo, first = lo + rows * (last - first), last
        if last == width:
            first, row = 0, end
            if row == height:
                number, row = number + 1, 0


def prepare_pad(
    shape: Shape, widths: Sequence[tuple[int, int]], mode: str, value: float, dtype: DType
) -> Callable[[HostArray], HostArray]:
    """A function that extends each axis by its `widths`, before and after.

    The `mode` is "constant", for borders of `value`; "edge", which needs an element on each axis that grows;
    or "reflect", which needs more of them than either border is wide.
    """
    padded = tuple([before + size + after for size, (before, after) in zip(shape, widths, strict=True)])
    axes: list[tuple[int, int, int]] = []
    for total, (before, _), size in zip(padded[::-1], widths[::-1], shape[::-1], strict=True):
        if axes and axes[-1][0] == axes[-1][2] and (mode == "constant" or total == size):
            inner = axes.pop()[0]
            total, before, size = total * inner, before * inner, size * inner
        axes.append((total, before, size))
    fixed = np.array(axes + [(1, 0, 1)] * (2 - len(axes)), INT64), _MODES[mode], as_word(value, dtype)
    return word_producer(_pad, math.prod(padded), GRAIN, fixed, padded, dtype)
