"""Finding the examples in a module's arrays, to leave out those that only fill the last batch."""

from collections.abc import Sequence

from nbtensor.core.arguments import Shape
from nbtensor.core.array import Tensor
from nbtensor.core.errors import MXNetError
from nbtensor.io import DataDesc
from nbtensor.module.inputs import batch_axis, part_of
from nbtensor.symbol import Symbol


def likely_axis(shape: Shape, size: int, preferred: Sequence[int]) -> int:
    """The first `preferred` axis with one row for each of `size` examples, else with several, else -1."""
    axes = [axis for axis in preferred if 0 <= axis < len(shape) and size]
    return next(iter([at for at in axes if shape[at] == size] + [at for at in axes if shape[at] % size == 0]), -1)


def growing_axes(symbol: Symbol, inputs: Sequence[DataDesc], size: int) -> list[list[int]] | None:
    """For each output, the axes that are proportional to the batch's `size`. None if the graph fixes that size."""

    def output_shapes(extra: int) -> Sequence[Shape] | None:
        shapes = {
            item.name: tuple(
                length + extra * (length // size) * (axis == batch_axis(item) and length % size == 0)
                for axis, length in enumerate(item.shape)
            )
            for item in inputs
        }
        return symbol.infer_shape(**shapes)[1]

    try:
        before, after = output_shapes(0), output_shapes(1)
    except MXNetError:
        return None
    if before is None or after is None:
        return None
    return [
        [axis for axis, (old, new) in enumerate(zip(*shapes, strict=False)) if old and old * (size + 1) == new * size]
        for shapes in zip(before, after, strict=True)
    ]


def first_examples(array: Tensor, axis: int, size: int, count: int, is_time_major: bool) -> Tensor:
    """`count` of the `size` examples along `axis`. Time-major examples of several rows each take turns along it."""
    if axis < 0 or count == size:
        return array
    shape, rows = array.shape, array.shape[axis] // size
    if rows == 1 or not is_time_major:
        return part_of(array, axis, range(count * rows))
    steps = array.reshape((*shape[:axis], rows, size, *shape[axis + 1 :]))
    return part_of(steps, axis + 1, range(count)).reshape((*shape[:axis], rows * count, *shape[axis + 1 :]))
