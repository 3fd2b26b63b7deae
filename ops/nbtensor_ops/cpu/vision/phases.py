"""A transposed convolution as several plain ones, whose outputs are interleaved."""

import itertools
import math
from typing import Annotated, Any, NamedTuple

from nbtensor_ops.cpu.memory import Buffer
from nbtensor_ops.cpu.vision.tables import remembered
from nbtensor_ops.kernel import grain_for, kernel
from nbtensor_ops.language import Argument, Flat
from nbtensor_ops.layout import Shape
from nbtensor_ops.simd import LANES, load, permute, store
from nbtensor_ops.windows import MOST_PHASES, Window, three_axes

VolumesOut = Annotated[Any, Argument(None, 4, writes=True)]

_BYTES_PER_PHASE = 1024
_ZIPPED = tuple(i // 2 + i % 2 * LANES for i in range(LANES))


class Phase(NamedTuple):
    """Every stride-th output from `start` on, which is a plain convolution with some taps reversed."""

    start: Shape
    taps: tuple[slice, ...]
    window: Window


@remembered(lambda phases: len(phases) * _BYTES_PER_PHASE)
def phases_of(window: Window, out_size: Shape) -> list[Phase] | None:
    """The phases that any tap reaches, unless there are too many."""
    if window.phase_count() > MOST_PHASES:
        return None
    axes = []
    for size, period, kernel_size, stride, dilate, pad in zip(out_size, window.periods(), *window, strict=True):
        choices = []
        for first in range(min(kernel_size, period)):
            start, taps = (first * dilate - pad) % stride, range(first, kernel_size, period)
            if start < size:
                plain = len(taps), 1, dilate * period // stride, (taps[-1] * dilate - start - pad) // stride
                choices.append((start, slice(taps[-1], None, -period), *plain))
        axes.append(choices)
    fields = [list(zip(*choice, strict=True)) for choice in itertools.product(*axes)]
    return [Phase(start, taps, Window(*plain)) for start, taps, *plain in fields]


@kernel()
def _interleave(lo: int, hi: int, x: Flat, step_z: int, step_y: int, step_x: int, out: VolumesOut) -> None:
    planes, depth, height, width = out.shape
    layers, rows, columns = (depth - 1) // step_z + 1, (height - 1) // step_y + 1, (width - 1) // step_x + 1
    between = planes * layers * rows * columns
    for plane in range(lo, hi):
        stop = (plane + 1) * depth * height * width
        for z in range(depth):
            first = z % step_z * step_y * step_x * between + (plane * layers + z // step_z) * rows * columns
            phase = 0
            for y in range(height):
                source, target, i = first + phase * step_x * between, ((plane * depth + z) * height + y) * width, 0
                while i < width and step_x <= 2:
                    # The next row overwrites the surplus of a whole vector.
                    at = source + (i >> (step_x - 1))
                    value = load(x, at, len(x) - at)
                    if step_x == 2:
                        value = permute(value, load(x, at + between, len(x) - at - between), _ZIPPED)
                    store(out, target + i, stop - target - i, value)
                    i += LANES
                for column in range(step_x if step_x > 2 else 0):
                    at, i = source + column * between, column
                    while i < width:
                        out[target + i] = x[at]
                        at, i = at + 1, i + step_x
                first, phase = (first, phase + 1) if phase + 1 < step_y else (first + columns, 0)


def interleave(stack: Buffer, out: Buffer) -> None:
    """Write `out` from `stack`, which has an axis of starts for each spatial axis, and then the shape of a phase."""
    rank, planes = out.ndim - 2, len(out) * out.shape[1]
    volumes = out.reshape(planes, *three_axes(out.shape[2:]))
    _interleave[out.dtype](
        planes, grain_for(2 * math.prod(out.shape[2:])), stack, *three_axes(stack.shape[:rank]), volumes
    )
