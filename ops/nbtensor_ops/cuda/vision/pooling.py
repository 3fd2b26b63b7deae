"""Max pooling. Layouts and choices are those of `cpu.vision.pooling`."""

from nbtensor_ops.cuda.kernel import kernel
from nbtensor_ops.cuda.language import Flat, FlatOut, Real, Sizes, element, own_tasks, split
from nbtensor_ops.cuda.memory import empty
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.vision.sliding import geometry, input_under, output_over
from nbtensor_ops.kernel import FLOATS
from nbtensor_ops.layout import Shape
from nbtensor_ops.windows import Window


@kernel(FLOATS)
def _max_pool(
    tasks: int, x: Flat, lowest: Real, out: FlatOut, choices: FlatOut,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        plane, output = split(i, out_size[3])
        best, choice = lowest, -1
        for tap in range(taps[3]):
            at = input_under(tap, output, (size, out_size, taps, stride, dilate, pad))
            value = x[plane * size[3] + at] if at >= 0 else lowest
            if value > best or value != value:
                best, choice = value, tap
        out[i], choices[i] = best, choice


def max_pool(x: Buffer, window: Window, out_size: Shape, lowest: float) -> tuple[Buffer, Buffer]:
    """The largest element of each window, and its choice; both are (batch, channels, *out_size)."""
    out, choices = (empty((*x.shape[:2], *out_size), x.dtype) for _ in range(2))
    _max_pool[x.dtype](out.size, x, lowest, out, choices, *geometry(x.shape[2:], out_size, window))
    return out, choices


@kernel(FLOATS)
def _scatter_chosen(
    tasks: int, y: Flat, choices: Flat, out: FlatOut,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        plane, position = split(i, size[3])
        total = element(y, 0)
        for tap in range(taps[3] - 1, -1, -1):  # in the order of the outputs, as on the CPU
            output = output_over(tap, position, (size, out_size, taps, stride, dilate, pad))
            if output >= 0 and int(choices[plane * out_size[3] + output]) == tap:
                total += y[plane * out_size[3] + output]
        out[i] = total


def scatter_chosen(y: Buffer, choices: Buffer, window: Window, size: Shape) -> Buffer:
    """Zeros of shape (batch, channels, *size), with each element of `y` added where its window chose."""
    out = empty((*y.shape[:2], *size), y.dtype)
    _scatter_chosen[y.dtype](out.size, y, choices, out, *geometry(size, y.shape[2:], window))
    return out


@kernel(FLOATS)
def _gather_chosen(
    tasks: int, x: Flat, choices: Flat, out: FlatOut,
    size: Sizes, out_size: Sizes, taps: Sizes, stride: Sizes, dilate: Sizes, pad: Sizes,
) -> None:  # fmt: skip
    for i in own_tasks(tasks):
        (plane, output), tap = split(i, out_size[3]), int(choices[i])
        at = input_under(tap, output, (size, out_size, taps, stride, dilate, pad)) if tap >= 0 else -1
        out[i] = x[plane * size[3] + at] if at >= 0 else element(x, 0)


def gather_chosen(x: Buffer, choices: Buffer, window: Window) -> Buffer:
    """The element of `x` that each window chose, or zero for no choice, in the shape of `choices`."""
    out = empty(choices.shape, x.dtype)
    _gather_chosen[x.dtype](out.size, x, choices, out, *geometry(x.shape[2:], choices.shape[2:], window))
    return out
