"""Strided arrays within contiguous buffers: the arithmetic that the devices' copies share."""

from collections.abc import Sequence

from nbtensor_ops.layout import Shape

# The first element, and the step along each axis, in elements.
Walk = tuple[int, Sequence[int]]
# The size of an axis, its step in the source and its step in the target.
Axis = tuple[int, int, int]


def strides_of(shape: Shape) -> list[int]:
    """The step along each axis of a contiguous array, in elements."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def repeating(own: Shape, shape: Shape) -> Walk:
    """The walk that broadcasts an array of shape `own` to `shape`."""
    if any(size not in (1, wanted) for size, wanted in zip(own[::-1], shape[::-1] + (1,) * len(own), strict=False)):
        raise ValueError(f"cannot broadcast the shape {own} to {shape}")
    steps = [0 if size == 1 else stride for size, stride in zip(own, strides_of(own), strict=True)]
    return 0, ([0] * len(shape) + steps)[len(own) :]


def permuting(shape: Shape, axes: Shape) -> tuple[Shape, Walk]:
    """The shape and the walk of an array of `shape` with its axes in the order `axes`."""
    strides = strides_of(shape)
    return tuple([shape[axis] for axis in axes]), (0, [strides[axis] for axis in axes])


def within(shape: Shape, region: Sequence[range]) -> tuple[Shape, Walk]:
    """The shape and the walk of `region`, which has a range for each leading axis of `shape`."""
    start, sizes, steps = 0, list(shape), strides_of(shape)
    for axis, span in enumerate(region):
        start += span.start * steps[axis]
        sizes[axis] = len(span)
        steps[axis] *= span.step if len(span) > 1 else 1
    return tuple(sizes), (start, steps)


def merged_axes(shape: Shape, reading: Walk, writing: Walk) -> list[Axis]:
    """As few axes as can take both walks over `shape`, innermost first."""
    axes: list[Axis] = []
    for size, x_step, out_step in reversed(list(zip(shape, reading[1], writing[1], strict=True))):
        if axes and (x_step, out_step) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        elif size > 1:
            axes.append((size, x_step, out_step))
    return axes
