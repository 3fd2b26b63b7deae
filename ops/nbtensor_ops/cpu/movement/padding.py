"""An array with borders around it, written in one pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor_ops.backend import DType, HostArray
from nbtensor_ops.cpu.movement.runs import GRAIN, WORDS, as_word, copy_runs, fill_run, word_producer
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


@kernel(WORDS)
def _pad(lo: int, hi: int, x: Flat, axes: IdRows, mode: int, constant: Flat, out: FlatOut) -> None:
    """Each of `axes`, innermost first, has its padded size, the border before it and its size in `x`."""
    width, left, length, height, top, depth = axes[0, 0], axes[0, 1], axes[0, 2], axes[1, 0], axes[1, 1], axes[1, 2]
    value = constant[0]
    while lo < hi:
        # Whole rows of one plane, or else the columns from `first` to `last` of one row.
        first, rest = lo % width, lo // width
        last, first_row, rest = min(width, first + hi - lo), rest % height, rest // height
        rows = max(1, min(height - first_row, (hi - lo) // width)) if first == 0 else 1
        plane, stride, is_inside = 0, length * depth, True
        for axis in range(2, len(axes)):
            at = _origin(rest % axes[axis, 0] - axes[axis, 1], axes[axis, 2], mode)
            plane, is_inside = plane + at * stride, is_inside and at >= 0
            rest, stride = rest // axes[axis, 0], stride * axes[axis, 2]
        start, stop = min(max(left, first), last), min(max(left + length, first), last)
        for row in range(first_row, first_row + rows):
            at = _origin(row - top, depth, mode)
            source, target = plane + at * length, lo - first
            if at < 0 or not is_inside:
                fill_run(out, lo, last - first, value)
            else:
                _border(x, source, length, mode, value, out, target + left, first - left, start - left)
                copy_runs(x, source + start - left, 0, out, target + start, 0, 1, stop - start)
                _border(x, source, length, mode, value, out, target + left, stop - left, last - left)
            lo += last - first


@inline
def _border(x: Any, source: int, length: int, mode: int, value: Any, out: Any, target: int, lo: int, hi: int) -> None:
    """Write the positions from `lo` to `hi` of one border, counted from where the row of `x` lands."""
    if hi - lo == 1:
        out[target + lo] = value if mode == _CONSTANT else x[source + _origin(lo, length, mode)]
    elif mode == _REFLECT:
        while lo < hi:
            out[target + lo] = x[source + _origin(lo, length, _REFLECT)]
            lo += 1
    elif lo < hi:
        fill_run(out, target + lo, hi - lo, value if mode == _CONSTANT else x[source + _origin(lo, length, _EDGE)])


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
