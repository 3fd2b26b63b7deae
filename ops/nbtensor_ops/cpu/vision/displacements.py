"""Comparing each pixel of an image with the displaced pixels of another, summed over the channels.

`b` is larger than `a` by `(side - 1) * step` along both axes, and the `side * side` displacements are `step` apart.
Kernels see each plane as flat, and are told the widths.
"""

from nbtensor_ops.cpu.memory import Buffer, empty, zeros
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Cube, CubeOut, inline
from nbtensor_ops.maths import fabs, fma, where
from nbtensor_ops.simd import LANES, load, splat, store


@inline
def _displaced(shift: int, row: int, width: int, side: int, step: int) -> int:
    """Where in a plane of `b` a row of `a` begins."""
    return (row + shift // side * step) * (width + (side - 1) * step) + shift % side * step


@kernel(())
def _compare(
    lo: int, hi: int, a: Cube, b: Cube, width: int, side: int, step: int, multiplies: int, out: CubeOut
) -> None:
    height = a.shape[2] // width
    for task in range(lo, hi):
        image, row = task // height, task % height
        for column in range(0, width, LANES):
            at, count = row * width + column, width - column
            for shift in range(side * side):
                total, other = splat(a, 0), _displaced(shift, row, width, side, step) + column
                for channel in range(a.shape[1]):
                    first, second = load(a, (image, channel, at), count), load(b, (image, channel, other), count)
                    total = fma(first, second, total) if multiplies else total + fabs(first - second)
                store(out, (image, shift, at), count, total)


@kernel(())
def _gradients(
    lo: int, hi: int, grad: Cube, a: Cube, b: Cube, width: int, side: int, step: int, multiplies: int, of_a: CubeOut,
    of_b: CubeOut,
) -> None:  # fmt: skip
    for plane in range(lo, hi):
        image, channel = plane // a.shape[1], plane % a.shape[1]
        for shift in range(side * side):
            other = _displaced(shift, 0, width, side, step)
            for start in range(0, a.shape[2], width):
                for column in range(0, width, LANES):
                    here, there, count = (
                        (image, channel, start + column),
                        (image, channel, other + column),
                        width - column,
                    )
                    head = load(grad, (image, shift, start + column), count)
                    first, second = load(a, here, count), load(b, there, count)
                    to_a = head * second if multiplies else where(first >= second, head, -head)
                    store(of_a, here, count, load(of_a, here, count) + to_a)
                    store(of_b, there, count, load(of_b, there, count) + (head * first if multiplies else -to_a))
                other += width + (side - 1) * step


def compare(a: Buffer, b: Buffer, side: int, step: int, multiplies: bool) -> Buffer:
    """The sums of products, or else of absolute differences, with a plane for each displacement."""
    batch, channels, height, width = a.shape
    out = empty((batch, side * side, height, width), a.dtype)
    _compare[a.dtype](
        batch * height, grain_for(channels * width * side * side), a, b, width, side, step, multiplies, out
    )
    return out


def compare_gradients(grad: Buffer, a: Buffer, b: Buffer, side: int, step: int, multiplies: bool) -> list[Buffer]:
    """The gradients of `compare` for `a` and `b`."""
    batch, channels, height, width = a.shape
    grads, grain = [zeros(a.shape, a.dtype), zeros(b.shape, b.dtype)], grain_for(height * width * side * side)
    _gradients[a.dtype](batch * channels, grain, grad, a, b, width, side, step, multiplies, *grads)
    return grads
