"""What the operators on boxes share. They compute with NumPy, on coordinates that lie along the first axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor.core.arguments import as_choice, as_float, as_items
from nbtensor.core.errors import InvalidArgument
from nbtensor.core.op import Op, kernel
from nbtensor.core.plan import Plan
from nbtensor.core.spec import Spec, computing_dtype
from nbtensor_ops import cpu
from nbtensor_ops.backend import Buffer, HostArray

Numbers = float | Sequence[float]


def host_values(plan: Plan, x: Buffer) -> HostArray:
    """An input as a NumPy array, in which float16 has become float32."""
    return plan.backend.to_host(x).astype(computing_dtype(x.dtype), copy=False)


class HostOp(Op):
    """An operator whose `compute` takes and gives NumPy arrays. Unless it says otherwise, its gradient is zero."""

    float_only = True

    def compute(self, *inputs: Any) -> Any:
        """The output, or a list of them, in any shape and dtype."""
        raise NotImplementedError

    @kernel()
    def on_host(self, plan: Plan, *inputs: Buffer) -> Buffer | list[Buffer]:
        with np.errstate(all="ignore"):
            found = self.compute(*[host_values(plan, x) for x in inputs])
            parts = zip(found if plan.is_multiple else [found], plan.outputs, strict=True)
            outputs = [plan.backend.from_host(part.reshape(spec.shape), spec.dtype) for part, spec in parts]
        return outputs if plan.is_multiple else outputs[0]


def as_format(value: Any, what: str) -> str:
    """The name of a way to write a box."""
    return str(as_choice(value, what, ("corner", "center")))


def as_scale(scale: Any, name: str) -> float:
    """The `spatial_scale` of the operator `name`."""
    if not 0 < as_float(scale, f"{name}: spatial_scale") < np.inf:
        raise InvalidArgument(f"{name}: spatial_scale must be positive and finite, not {scale}")
    return float(scale)


def as_floats(values: Any, what: str, count: int | None = None, above: float = -math.inf) -> tuple[float, ...]:
    """`count` finite numbers, or at least one, that are all greater than `above`."""
    numbers = tuple([as_float(value, what) for value in as_items(values)])
    if len(numbers) != (count or max(len(numbers), 1)) or not all(above < number < math.inf for number in numbers):
        bound = "" if above == -math.inf else f" above {above}"
        raise InvalidArgument(f"{what} must be {count or 'one or more'} finite numbers{bound}, not {values!r}")
    return numbers


def expect_axes(spec: Spec, what: str, *axes: int | str) -> None:
    """Check the rank of the input called `what`, and those of its sizes that `axes` gives as numbers."""
    if spec.ndim != len(axes) or any(
        isinstance(axis, int) and axis != size for axis, size in zip(axes, spec.shape, strict=True)
    ):
        raise InvalidArgument(f"{what} must have shape ({', '.join(map(str, axes))}), not {spec.shape}")


def coordinates(boxes: HostArray) -> HostArray:
    """A copy of `boxes` with its last axis first, so that each coordinate is contiguous."""
    return boxes.transpose(-1, *range(boxes.ndim - 1)).copy()


def boxes_at(boxes: HostArray, positions: HostArray) -> HostArray:
    """The `coordinates` of some of the boxes, counted through all images."""
    return coordinates(boxes.reshape(-1, 4).take(positions, 0))


def centred(corners: HostArray) -> HostArray:
    """The centres and sizes of boxes."""
    return np.concatenate([(corners[:2] + corners[2:]) * 0.5, corners[2:] - corners[:2]])


def cornered(centres: HostArray, sizes: HostArray) -> HostArray:
    """The corners of boxes."""
    return np.concatenate([centres - sizes * 0.5, centres + sizes * 0.5])


def corners_and_areas(boxes: HostArray, format: str = "corner") -> tuple[HostArray, HostArray]:
    """For boxes in either format. One with a negative side has no area."""
    sizes = np.maximum(boxes[2:] - boxes[:2] if format == "corner" else boxes[2:], 0)
    return boxes if format == "corner" else cornered(boxes[:2], boxes[2:]), sizes[0] * sizes[1]


def lowest_first(keys: HostArray, count: int) -> HostArray:
    """The positions of the `count` lowest keys of each row, in order. Ties keep their order, and NaN comes last."""
    return cpu.argsort(np.ascontiguousarray(keys + 0), keys.ndim - 1, True, count)  # adding 0 makes -0 tie with 0


def best_valid(scores: HostArray, is_valid: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """For each row, the positions of its `count` highest valid scores in order, and how many of those there are."""
    order = lowest_first(np.where(is_valid, -scores, np.nan), count)
    return order, np.take_along_axis(is_valid, order, 1).sum(1)
