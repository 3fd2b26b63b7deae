"""Shape arithmetic that the devices share."""

import math

Shape = tuple[int, ...]


def around(shape: Shape, axis: int, stop: int | None = None) -> tuple[int, int, int]:
    """The sizes before, of, and after the axes from `axis` up to `stop`."""
    stop = axis + 1 if stop is None else stop
    return math.prod(shape[:axis]), math.prod(shape[axis:stop]), math.prod(shape[stop:])


def broadcast_layout(shape: Shape, *operands: Shape) -> tuple[list[int], list[list[int]]]:
    """The sizes of as few axes as can walk `shape`, and each operand's element strides on them."""
    sizes: list[int] = []
    strides: list[list[int]] = [[] for _ in operands]
    steps, previous = [1] * len(operands), None
    for back, size in enumerate(reversed(shape), 1):
        if size == 1:
            continue
        varies = [len(operand) >= back and operand[-back] != 1 for operand in operands]
        if varies == previous:
            sizes[0] *= size
        else:
            sizes.insert(0, size)
            for own, step, moves in zip(strides, steps, varies, strict=True):
                own.insert(0, step * moves)
        steps = [step * size if moves else step for step, moves in zip(steps, varies, strict=True)]
        previous = varies
    return sizes, strides


def runs_of_axes(shape: Shape, axes: tuple[int, ...]) -> list[tuple[int, int]]:
    """Sorted `axes` as (start, stop) runs of neighbours, last run first."""
    runs: list[tuple[int, int]] = []
    for axis in axes:
        if runs and all(size == 1 for size in shape[runs[0][1] : axis]):
            runs[0] = (runs[0][0], axis + 1)
        else:
            runs.insert(0, (axis, axis + 1))
    return runs


def power_of_two_from(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
