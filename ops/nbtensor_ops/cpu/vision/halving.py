"""Max pooling and its gradient for the commonest window, two columns wide with no overlap, straight on the planes.

They serve float32, for which speed matters most. Choices are tap numbers, as in `pooling`.
Since no window has padding, none needs to be -1.
"""

import math

from nbtensor_ops.cpu.vision.grids import evens, fill_run, odds, zipped
from nbtensor_ops.kernel import FLOAT32, kernel
from nbtensor_ops.language import Cube, CubeOut, Number, inline
from nbtensor_ops.layout import Shape
from nbtensor_ops.maths import where
from nbtensor_ops.simd import LANES, load, splat, store
from nbtensor_ops.windows import Window, three_axes


def halves_rows(size: Shape, window: Window, out_size: Shape) -> bool:
    """Whether the windows are flat, two columns wide, side by side, and all within the plane."""
    depth, _, width = three_axes(window.kernel)
    is_planar = len(size) < 3 or size[0] == out_size[0]
    return (
        is_planar
        and (depth, width) == (1, 2)
        and window.kernel == window.stride
        and not window.meets_padding(size, out_size)
    )


@inline
def contest(value: Number, number: Number, best: Number, choice: Number) -> tuple[Number, Number]:
    """The maximum and its tap, after the tap `number` has brought `value`."""
    wins = (value > best) | (value != value)
    return where(wins, value, best), where(wins, number, choice)


@kernel([FLOAT32])
def max_of_pairs(lo: int, hi: int, x: Cube, height: int, out: CubeOut, choices: CubeOut) -> None:
    """Windows are `height` rows high."""
    (_, rows, columns), width, zero = out.shape, x.shape[2], splat(x, 0)
    for plane in range(lo, hi):
        stop = (plane + 1) * rows * columns
        for row in range(rows):
            source, target, column = (plane * x.shape[1] + row * height) * width, (plane * rows + row) * columns, 0
            while column < columns:
                best, choice, number, at = splat(x, -math.inf), zero, zero, source + 2 * column
                for _ in range(height):
                    left, right = load(x, at, x.size - at), load(x, at + LANES, x.size - at - LANES)
                    best, choice = contest(evens(left, right), number, best, choice)
                    best, choice = contest(odds(left, right), number + 1, best, choice)
                    number, at = number + 2, at + width
                # The next vector overwrites the surplus of this one.
                store(out, target + column, stop - target - column, best)
                store(choices, target + column, stop - target - column, choice)
                column += LANES


@inline
def _store_gated(gate: Cube, out: CubeOut, at: int, count: int, value: Number) -> None:
    store(out, at, count, where(load(gate, at, count) > 0, value, splat(out, 0)) if len(gate) else value)


@kernel([FLOAT32])
def scatter_to_pairs(lo: int, hi: int, y: Cube, choices: Cube, gate: Cube, height: int, out: CubeOut) -> None:
    """The gradient of `max_of_pairs`. An empty `gate` lets everything through."""
    (_, rows, columns), width, size, zero = y.shape, out.shape[2], out.shape[1] * out.shape[2], splat(y, 0)
    # In each pair of lanes, the column within the window.
    sides = zipped(zero, zero + 1)
    for plane in range(lo, hi):
        if size > rows * height * columns * 2:
            fill_run(out, plane * size, (plane + 1) * size, zero)
        for row in range(rows):
            source, target, column = (plane * rows + row) * columns, plane * size + row * height * width, 0
            while column < columns:
                at, count = source + column, 2 * (columns - column)
                grad, choice = load(y, at, y.size - at), load(choices, at, y.size - at)
                grad, choice, number, at = zipped(grad, grad), zipped(choice, choice), sides, target + 2 * column
                for _ in range(height):
                    _store_gated(gate, out, at, count, where(choice == number, grad, zero))
                    number, at = number + 2, at + width
                column += LANES // 2
