"""The geometry of sliding windows, which the devices share."""

from typing import NamedTuple

from nbtensor_ops.layout import Shape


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

    def in_three_axes(self) -> "Window":
        """The same window, with leading axes of size 1 added."""
        return Window(
            three_axes(self.kernel), three_axes(self.stride), three_axes(self.dilate), three_axes(self.pad, 0)
        )


def three_axes(sizes: Shape, filler: int = 1) -> Shape:
    """`sizes`, with `filler` in front until there are three."""
    return (filler,) * (3 - len(sizes)) + sizes
