"""The geometry of sliding windows, which the devices share."""

import math
from typing import Any, NamedTuple

from nbtensor_ops.layout import Shape

# With no number of a window above this, every position along an axis fits an int64.
MAX_EXTENT = 2**60
# The tuples that `geometry` gives, as a kernel has them.
Geometry = Any

# The least and the greatest value that a result is clamped to. NaN stays NaN.
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)

# Each phase of a stride has a grid, or in a transposed convolution a pass, of its own.
MOST_PHASES = 4096
_MOST_NUMBERED_TAPS = 1 << 16


class Window(NamedTuple):
    """A window over one to three spatial axes, with a number for each axis in every field.

    Along an axis, tap `k` of the window at output position `o` lies on input position
    `o * stride + k * dilate - pad`. Taps that miss the input, at either end, are padding.
    """

    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape

    def spans(self) -> Shape:
        """How many input positions the window covers along each axis."""
        return tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilate, strict=True))

    def grid(self, out_size: Shape) -> Shape:
        """How many strides the windows of `out_size` outputs reach along each axis."""
        reaches = zip(out_size, self.spans(), self.stride, strict=True)
        return tuple(count + (span - 1) // step for count, span, step in reaches)

    def periods(self) -> Shape:
        """After how many taps along each axis one falls on the same phase of the stride again."""
        return tuple(step // math.gcd(step, gap) for step, gap in zip(self.stride, self.dilate, strict=True))

    def phase_count(self) -> int:
        """How many phases of the stride have a tap."""
        return math.prod(map(min, self.kernel, self.periods()))

    def meets_padding(self, size: Shape, out_size: Shape) -> bool:
        """Whether a tap of any of `out_size` windows misses a plane of `size`."""
        axes = zip(size, out_size, self.spans(), self.stride, self.pad, strict=True)
        return any(pad > 0 or (count - 1) * step + span - pad > length for length, count, span, step, pad in axes)

    def is_plane(self, size: Shape, out_size: Shape) -> bool:
        """Whether there is a single window, which is the whole of a plane of `size`."""
        return self.kernel == size and max(out_size) == 1 and not self.meets_padding(size, out_size)

    def in_three_axes(self) -> "Window":
        """The same window, with leading axes of size 1 added."""
        return Window(
            three_axes(self.kernel), three_axes(self.stride), three_axes(self.dilate), three_axes(self.pad, 0)
        )


def three_axes(sizes: Shape, filler: int = 1) -> Shape:
    """`sizes`, with `filler` in front until there are three."""
    return (filler,) * (3 - len(sizes)) + sizes


def geometry(size: Shape, out_size: Shape, window: Window) -> list[Shape]:
    """The sizes of an input and an output plane, then the window's fields: each three numbers and their product.

    A product that no buffer could have for its size is capped.
    """
    fields = (three_axes(size), three_axes(out_size), *window.in_three_axes())
    return [(*field, min(field[0] * field[1] * field[2], MAX_EXTENT)) for field in fields]


def is_modest(elements: int, size: Shape, window: Window, out_size: Shape) -> bool:
    """Whether a padded plane of this many elements is not vastly larger than the input, the window and the output."""
    useful = math.prod(size) + math.prod(window.kernel) + math.prod(out_size)
    return elements <= 2**14 + 32 * useful


def suits_grids(size: Shape, window: Window, out_size: Shape) -> bool:
    """Whether a grid for each phase of the stride, with all of its padding, is worth making."""
    phases = window.phase_count()
    return phases <= MOST_PHASES and is_modest(phases * math.prod(window.grid(out_size)), size, window, out_size)


def chooses_taps(size: Shape, window: Window, out_size: Shape) -> bool:
    """Whether max pooling on the CPU can number its choices by tap: taps are few, and no window misses the plane."""
    axes = zip(size, out_size, window.kernel, window.stride, window.pad, strict=True)
    return (
        math.prod(window.kernel) <= _MOST_NUMBERED_TAPS
        and all(pad < taps and (count - 1) * step - pad < length for length, count, taps, step, pad in axes)
        and suits_grids(size, window, out_size)
    )
