"""Arrays that are made of several strided copies: joined, split and padded ones."""

import math
from collections.abc import Callable, Sequence

from nbtensor_ops.backend import DType
from nbtensor_ops.cuda.memory import concatenate, empty, full, put_region, take_region
from nbtensor_ops.cuda.runtime.buffer import Buffer
from nbtensor_ops.cuda.strided import copy_strided
from nbtensor_ops.layout import Shape
from nbtensor_ops.walks import within


def _matrices(shape: Shape, axis: int, part_shapes: Sequence[Shape]) -> list[Shape]:
    rows = math.prod(shape[:axis])
    return [(rows, math.prod(part) // (rows or 1)) for part in part_shapes]


def prepare_join(shape: Shape, axis: int, part_shapes: Sequence[Shape], dtype: DType) -> Callable[..., Buffer]:
    """A function that joins parts along `axis` of `shape`. Only their sizes matter, so they may lack that axis."""
    matrices = _matrices(shape, axis, part_shapes)
    return lambda *parts: concatenate(list(map(Buffer.reshape, parts, matrices)), 1).reshape(shape)


def prepare_split(
    shape: Shape, axis: int, part_shapes: Sequence[Shape], dtype: DType
) -> Callable[[Buffer], list[Buffer]]:
    """The inverse of `prepare_join`: a function that gives copies of the parts."""
    matrices = _matrices(shape, axis, part_shapes)

    def split(whole: Buffer) -> list[Buffer]:
        whole, start, parts = whole.reshape(math.prod(shape[:axis]), math.prod(shape[axis:])), 0, []
        for (rows, width), part in zip(matrices, part_shapes, strict=True):
            parts.append(take_region(whole, (range(rows), range(start, start + width))).reshape(part))
            start += width
        return parts

    return split


def prepare_pad(
    shape: Shape, widths: Sequence[tuple[int, int]], mode: str, value: float, dtype: DType
) -> Callable[[Buffer], Buffer]:
    """A function that extends each axis by its `widths`: with `value`, or as the "edge" or "reflect" `mode` says."""
    inside = [range(before, before + size) for size, (before, _) in zip(shape, widths, strict=True)]
    padded = tuple(span.stop + after for span, (_, after) in zip(inside, widths, strict=True))
    borders = []
    # Later axes are whole by the time that an axis is padded, so its borders include the corners.
    for axis in reversed(range(len(shape)) if mode != "constant" else ()):
        first, last = inside[axis].start, inside[axis].stop - 1
        for border, outwards in ((range(first - 1, -1, -1), -1), (range(last + 1, padded[axis]), 1)):
            sizes, (start, steps) = within(padded, (*inside[:axis], border))
            stride = outwards * math.prod(padded[axis + 1 :])
            back = stride if mode == "reflect" else 0
            reading = (start - stride - back, [*steps[:axis], -back, *steps[axis + 1 :]])
            borders.append((sizes, reading, (start, steps)))

    def pad(x: Buffer) -> Buffer:
        out = full(padded, dtype, value) if mode == "constant" else empty(padded, dtype)
        put_region(out, inside, x)
        for sizes, reading, writing in borders:
            copy_strided(sizes, out, reading, out, writing)
        return out

    return pad
